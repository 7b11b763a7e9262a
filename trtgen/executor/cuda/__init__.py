"""The CUDA executor: each step is a captured graph of TensorRT pieces and our kernels."""
