import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from filelock import FileLock

from tests.checkpoints import DISTILGPT2, gpt2_for, real, save, tiny_model
from tests.inputs import kinds
from tests.loaders import running_ahead, with_plans
from tests.shared import SharedBuilds
from tests.smoke import SMOKE_SET
from trtgen import Generator, build
from trtgen.engine import compiler
from trtgen.engine.folder import PLANS, is_engine
from trtgen.executor.devices import gpu_count

OPTIMUM = """optimum-onnx==0.1.0 optimum==2.3.1 transformers==4.57.6 huggingface-hub==0.36.2
tokenizers==0.22.2 requests urllib3 charset-normalizer certifi"""

# These fixtures each keep a model on the GPU for several tests.
LOADED_MODELS = {"tiny", "generator", "spelling", "speculating", "twins"}

build_all = compiler.build_all

# The many small plans are built side by side.
os.environ.setdefault("TRTGEN_BUILDERS", "3" if "PYTEST_XDIST_WORKER" in os.environ else "8")


def pytest_configure(config):
    config.addinivalue_line("markers", "alone: needs the GPU to itself, so it is skipped with -n")
    config.addinivalue_line("markers", "smoke: is in the GPU's smoke set, which smoke.py lists")


@pytest.hookimpl(tryfirst=True)  # The marker must be there before -m selects by it.
def pytest_collection_modifyitems(config, items):
    gpu_tests = [item for item in items if item.get_closest_marker("gpu")]
    for entry in SMOKE_SET:
        matching = [item for item in gpu_tests if re.search(entry, item.nodeid)]
        if not matching and config.args_source == config.ArgsSource.TESTPATHS:
            raise pytest.UsageError(f"No test matches this entry of the smoke set: {entry}")
        for item in matching:
            item.add_marker("smoke")


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu") and (group := worker_group(item)):
        item.add_marker(pytest.mark.xdist_group(group))


def worker_group(item):
    """Name the tests that should share a worker, which then sets up their fixture only once."""
    if "gpt2" in item.fixturenames:
        return f"gpt2-{item.callspec.params['gpt2_kind']}"
    for server in "server", "spelling_server":
        if server in item.fixturenames:
            return server
    if LOADED_MODELS.intersection(item.fixturenames):
        return item.path.stem
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("alone") and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself: run `pytest -m alone` without -n")


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A temporary folder that all workers of a run share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def shared_plans(run_folder):
    """Each plan and kernel is built once in a run, or once for all in $TRTGEN_TEST_PLANS."""
    folder = Path(os.environ.get("TRTGEN_TEST_PLANS") or run_folder / "plans")
    with closing(SharedBuilds(folder)) as builds, pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "build_all", builds.build_all)
        yield


@pytest.fixture(scope="session", autouse=True)
def lasting_cuda_context():
    """Keep the GPU's context, which would otherwise be made and destroyed for nearly every test."""
    if not gpu_count():
        yield
        return
    from trtgen.executor.cuda.driver import Gpu

    with closing(Gpu(0)):
        yield


@pytest.fixture
def own_plans(monkeypatch):
    """Turn the sharing of plans off, for tests of the building itself."""
    monkeypatch.setattr(compiler, "build_all", build_all)


@pytest.fixture(scope="session", autouse=True)
def shared_engines(tmp_path_factory):
    os.environ["TRTGEN_ENGINES"] = str(tmp_path_factory.mktemp("shared-engines"))


@pytest.fixture(autouse=True)
def default_engines(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTGEN_ENGINES", str(tmp_path / "default-engines"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Every behaviour test runs on both executors."""
    return request.param


@pytest.fixture(scope="session")
def real_engine(run_folder):
    def engine(hub_id):
        folder = run_folder / hub_id.replace("/", "--")
        with FileLock(f"{folder}.built"):
            if not is_engine(folder):
                build(real(hub_id), folder, max_context=1024, max_batch=4)
        if gpu_count() and not (folder / PLANS).exists():  # Workers share this outside the lock.
            with_plans(folder, "cuda")
        return folder

    return engine


@pytest.fixture(scope="session")
def gpt2_engine(device, real_engine):
    return real_engine(gpt2_for(device))


@pytest.fixture(scope="session")
def optimum_export(run_folder):
    """distilgpt2 as Optimum exports it."""
    if "TRTGEN_TEST_MODELS" in os.environ:
        return Path(real(DISTILGPT2 + "-onnx"), "model.onnx")
    folder = run_folder / "export"
    with FileLock(f"{folder}.built"):
        if not folder.exists():
            export_with_optimum(run_folder / "optimum").rename(folder)
    return folder / "model.onnx"


def export_with_optimum(work):
    """Return the export's folder. Optimum needs transformers 4, so it is installed aside."""
    packages = work / "packages"
    folder = work / "export"
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", packages
    subprocess.run([sys.executable, *install, *OPTIMUM.split()], check=True)
    export = "-m", "optimum.exporters.onnx", "--task", "text-generation-with-past", "--model"
    variables = os.environ | {"PYTHONPATH": str(packages)}
    subprocess.run([sys.executable, *export, DISTILGPT2, folder], check=True, env=variables)
    return folder


@pytest.fixture(scope="session", params=["folder", "optimum"])
def gpt2_kind(request):
    return request.param


@pytest.fixture(scope="session")
def gpt2(gpt2_kind, device, request, real_engine):
    if gpt2_kind == "folder":
        generator = Generator(real_engine(gpt2_for(device)), device)
    else:
        export = request.getfixturevalue("optimum_export")
        generator = Generator(export, device, tokenizer=real("openai-community/gpt2"))
    with generator:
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
    with running_ahead(tiny_engine, device) as generator:
        yield generator


@pytest.fixture(scope="session")
def spelling_model():
    return tiny_model("llama", vocab_size=301)


@pytest.fixture(scope="session")
def spelling_engine(spelling_model, tmp_path_factory):
    """An engine with a token for each byte, and spare ids. Only its tokenizer has an end token."""
    folder = save(spelling_model, tmp_path_factory.mktemp("spelling"))
    settings = {"eos_token": "<|im_end|>", "clean_up_tokenization_spaces": True}
    kinds.make("byte level", **settings).save_pretrained(folder)
    return build(folder, tmp_path_factory.mktemp("engine"), dtype="float32", max_batch=3)
