"""A spec, written as ONNX. Nothing here knows a device."""
