"""The only modules that import TensorRT and ONNX Runtime."""
