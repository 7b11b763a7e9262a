"""The CPU executor: ONNX Runtime runs the graphs that TensorRT gets, and NumPy samples."""
