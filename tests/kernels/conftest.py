import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from unittest import mock

import pytest

from tests.kernels.runners import SMALL_GPU, OnGpu, interpret


@pytest.fixture(scope="package")
def in_interpreter():
    """Run launches in a new process, because Triton reads TRITON_INTERPRET on import."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            pool.submit(int).result()

        def run(*arguments):
            return pool.submit(interpret, *arguments).result()

        run.target = SMALL_GPU
        yield run


@pytest.fixture
def on_gpu():
    from trtgen.executor.cuda.driver import Gpu

    with closing(Gpu(0)) as gpu, gpu:
        yield OnGpu(gpu)
