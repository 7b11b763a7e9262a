"""The CPU executor: ONNX Runtime runs the pieces, and NumPy attends and samples."""
