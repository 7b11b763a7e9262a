"""Imitating a GPU with little memory. No other test may use the GPU meanwhile."""

from contextlib import closing, contextmanager


@contextmanager
def small_card(num_free_bytes):
    """Allocate all of the GPU's memory but this much."""
    from trtgen.executor.cuda.driver import Gpu

    with closing(Gpu(0)) as gpu:
        with gpu:
            gpu.zeros(gpu.free_bytes() - num_free_bytes)
            gpu.synchronize()
        yield


def free_gpu_bytes():
    from trtgen.executor.cuda.driver import Gpu

    with closing(Gpu(0)) as gpu, gpu:
        return gpu.free_bytes()
