"""Lowering a model's dense layers to the ONNX subgraphs that TensorRT compiles.

Start at `lower_subgraph`. Nothing in this package touches a device.
"""
