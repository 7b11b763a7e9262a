import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from unittest import mock

import pytest

from tests.kernels.runners import RTX_3090, SMALL_GPU, OnGpu, interpret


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


@pytest.fixture(params=[None, RTX_3090], ids=["own-code", "sm_86-code"])
def on_gpu(request):
    """Run launches on the GPU: as it gets them, and with the tiles and code of an RTX 3090."""
    from trtgen.executor.cuda.driver import Gpu

    with closing(Gpu(0)) as gpu, gpu:
        if request.param and gpu.target.capability < request.param.capability:
            pytest.skip("PTX does not run on an older GPU")
        yield OnGpu(gpu, written_for=request.param)
