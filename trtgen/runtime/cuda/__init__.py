"""The CUDA executor. Importing these modules needs cuda-python, but no driver."""
