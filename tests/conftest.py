import os
from functools import cache

import pytest

from tests.checkpoints import real, save, tiny_model
from trtgen import Generator, build
from trtgen.runtime.devices import gpu_count

# The tests compare FP32 engines with transformers far more closely than TF32 products allow.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def default_engines(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTGEN_ENGINES", str(tmp_path / "default-engines"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Every behaviour test runs on both executors."""
    return request.param


@pytest.fixture(scope="session")
def real_engine(tmp_path_factory):
    @cache
    def engine(hub_id):
        return build(real(hub_id), tmp_path_factory.mktemp("engine"), max_context=1024, max_batch=4)

    return engine


@pytest.fixture(scope="session")
def gpt2_engine(device, real_engine):
    """Real weights in FP16. The smaller model gives the same texts, and saves the CPU's time."""
    return real_engine("distilbert/distilgpt2" if device == "cpu" else "openai-community/gpt2")


@pytest.fixture(scope="session")
def gpt2(gpt2_engine, device):
    with Generator(gpt2_engine, device) as generator:
        yield generator


@pytest.fixture(scope="session")
def smollm_engine(real_engine):
    return real_engine("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="session")
def checkpoint(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def tiny_engine(checkpoint, tmp_path_factory):
    return build(checkpoint, tmp_path_factory.mktemp("engine"), dtype="float32", max_batch=3)


@pytest.fixture(scope="session")
def tiny(tiny_engine, device):
    with Generator(tiny_engine, device) as generator:
        if device == "cpu":  # run ahead as the GPU does
            generator._scheduler.executor.depth = 4
        yield generator
