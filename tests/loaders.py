"""The three ways to run an engine, for tests that drive an executor themselves."""

from contextlib import closing, contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest

from trtgen import Generator
from trtgen.executor.limits import BUCKETS, bucket_for
from trtgen.graph.mlp import mlp
from trtgen.loading import Loader

LOADERS = {"cpu": Loader(), "gpu-lowering": Loader(gpu_lowering=True), "cuda": Loader(0)}
FEW_SIZES = (1, 64)  # one token and many have different graphs. Each size costs a GPU its plans.


def each_way(cases, on_gpu=None, ways=LOADERS):
    """Parameters of a loader and a case. The GPU takes only the cases `on_gpu`, if it is given."""
    parameters = []
    for case in cases:
        values = case if isinstance(case, tuple) else (case,)
        for way in ways:
            name, marks = "-".join(map(str, (way, *values))), [pytest.mark.gpu] * (way == "cuda")
            if not marks or on_gpu is None or case in on_gpu:
                parameters.append(pytest.param(LOADERS[way], *values, id=name, marks=marks))
    return parameters


def opened(loader, engine, sizes=FEW_SIZES, draft=None):
    """An executor whose steps have these sizes."""
    executor = loader.executor(engine, replace(loader.limits(engine), sizes=sizes), draft)
    executor.limits = replace(executor.limits, sizes=sizes)  # The CPU has sizes of its own.
    return closing(executor)


@contextmanager
def few_buckets(sizes=(1, 8, 64, 384)):
    """Give these buckets to the GPU's loads in a `with` block or in a decorated test.

    This is for tests whose subject is not the buckets. The CPU keeps its own sizes.
    """
    limits = Loader.limits

    def fewer(*arguments):
        return replace(limits(*arguments), sizes=sizes)

    with patch.object(Loader, "limits", fewer):
        yield


def with_plans(engine, device):
    """Save the plans in an engine's folder, as another process cannot take the shared ones."""
    if device != "cpu":
        Generator(engine, device).close()
    return engine


def running_ahead(engine, device, **settings):
    """A Generator that queues steps as the GPU does, on the CPU too."""
    generator = Generator(engine, device, **settings)
    if device == "cpu":
        generator._loop.executor.depth = 4
    return generator


def break_bucket(monkeypatch, size):
    """From now on, the MLPs in the GPU's forms give wrong results in steps of this bucket."""

    def faulty(modules, x, norm):
        return mlp(modules, x, norm) * (
            -1.0 if bucket_for(modules.tokens, BUCKETS) == size else 1.0
        )

    monkeypatch.setattr("trtgen.graph.writer.mlp", faulty)
