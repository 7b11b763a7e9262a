"""The functions that `trtgen doctor` calls in a child process. Each imports what it examines."""

import importlib
import json
import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import trtgen
from trtgen.errors import TrtgenError

T = TypeVar("T")

# The main libraries that trtgen needs on any device. Importing the generator reaches the others.
# ONNX Runtime is left to the tiny engine, as only its backend may import it.
DEPENDENCIES = (
    *("numpy", "ml_dtypes", "onnx", "safetensors", "tokenizers", "huggingface_hub"),
    *("transformers", "llguidance", "trtgen.generator"),
)
TINY_CONFIG = {
    "model_type": "gpt_bigcode",
    "vocab_size": 99,
    "n_embd": 128,
    "n_head": 2,
    "n_layer": 1,
}


class GpuInfo(NamedTuple):
    name: str
    capability: int  # Such as 86 for the compute capability 8.6.
    free_bytes: int


def guarded(probe: Callable[..., T], *arguments: Any) -> T:
    """Call a probe, and turn any exception into a TrtgenError, which the parent receives."""
    logging.disable(logging.WARNING)  # Notices about the tiny model would only confuse.
    try:
        return probe(*arguments)
    except TrtgenError as error:
        raise TrtgenError(str(error)) from None
    except Exception as error:
        raise TrtgenError(f"{type(error).__name__}: {error}") from None


def import_module(name: str) -> None:
    importlib.import_module(name)


def list_gpus() -> list[GpuInfo]:
    from trtgen.executor.devices import gpu_count

    gpus = []
    for ordinal in range(gpu_count()):
        from trtgen.executor.cuda.driver import Gpu

        with closing(Gpu(ordinal)) as gpu, gpu:
            gpus.append(GpuInfo(gpu.target.name, gpu.target.capability, gpu.free_bytes()))
    return gpus


def driver_version() -> str:
    """Return the newest CUDA version that the driver supports."""
    from trtgen.executor.cuda.driver import cuda_version

    major, minor = cuda_version()
    return f"{major}.{minor}"


def tensorrt_version() -> str:
    from trtgen.backends import tensorrt

    return tensorrt.version()


def nvrtc_version() -> str:
    from cuda.bindings import nvrtc

    importlib.import_module("cuda.core")  # trtgen calls NVRTC through this package.
    _, major, minor = nvrtc.nvrtcVersion()
    return f"{major}.{minor}"


def triton_version() -> tuple[str, str]:
    """Return the version and the folder of the Triton that an import finds.

    Several distributions provide that module, so their metadata may name another version.
    """
    import triton

    return triton.__version__, str(Path(triton.__file__).parent)


def run_tiny_engine(folder: str, device: str, quantize: str | None) -> None:
    """Build a random model and sample from it. A load on a GPU checks each plan and kernel."""
    import numpy as np
    from safetensors.numpy import save_file

    from trtgen.models.catalog import describe

    family, config = describe(TINY_CONFIG)
    random = np.random.default_rng(0)
    tensors = {}
    for name, shape in config.weight_shapes().items():
        (stored_name,) = family.stored_names(name)
        tensors[stored_name] = random.normal(0, 0.1, shape)
    save_file(tensors, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(TINY_CONFIG))

    engine = Path(folder, "engine")
    trtgen.build(folder, engine, quantize=quantize, max_context=32, max_batch=1)
    with trtgen.Generator(engine, device) as generator:
        generator.generate([1, 2], max_new_tokens=8, temperature=1, top_p=0.9)
