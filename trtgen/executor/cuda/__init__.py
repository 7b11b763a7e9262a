"""The CUDA executor: it captures a step's TensorRT plans and kernels as CUDA graphs."""
