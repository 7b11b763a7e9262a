"""Imitating a GPU with little memory. No other process may use the GPU meanwhile."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from trtgen import build
from trtgen.engine.locations import default_folder

from harness.models import Model

GIB = 2**30


@contextmanager
def small_card(num_free_bytes: int) -> Iterator[None]:
    """Allocate all of the GPU's memory but this much."""
    from trtgen.executor.cuda.driver import Gpu  # Not every platform has cuda-python.

    with closing(Gpu(0)) as gpu:
        with gpu:
            gpu.zeros(gpu.free_bytes() - num_free_bytes)
            gpu.synchronize()
        yield


def build_engine(model: Model, folder: Path | None) -> None:
    """Build an engine, by default where a load of the checkpoint looks for it."""
    build(model.source, folder or default_folder(model.source, **model.settings), **model.settings)


def free_gpu_bytes() -> int:
    from trtgen.executor.cuda.driver import Gpu

    with closing(Gpu(0)) as gpu, gpu:
        return gpu.free_bytes()
