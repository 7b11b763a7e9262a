"""The CPU executor: ONNX Runtime runs the subgraphs, and NumPy stands in for our kernels."""
