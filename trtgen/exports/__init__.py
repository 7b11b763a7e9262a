"""Users' own ONNX files and TensorRT engines."""
