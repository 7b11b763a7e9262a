"""Our own GPU kernels, for what TensorRT cannot do. Each has a reference in Python or NumPy."""
