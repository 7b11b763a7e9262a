"""What TensorRT cannot do: paged attention and sampling. Each has a reference in NumPy."""
