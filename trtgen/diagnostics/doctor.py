"""Checking that the install works, with a cure for whatever does not."""

import json
import math
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from trtgen import Generator, TrtgenError, build, host
from trtgen.backends import tensorrt
from trtgen.child import failure, run_in_child
from trtgen.diagnostics.profile import GET_NSYS
from trtgen.executor.devices import MIN_CAPABILITY, gpu_count
from trtgen.models.catalog import describe

GET_TENSORRT = "Run: pip install 'tensorrt>=10.15'. trtgen prefers it when it is installed."
ENGINE_SECONDS = 300


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "error"]
    detail: str
    cure: str = ""


def examine() -> Iterator[Finding]:
    capabilities: list[int] = []
    yield from _check_gpus(capabilities)
    try:
        yield check_tensorrt(tensorrt.version(), capabilities)
    except TrtgenError as error:
        cure = "Reinstall it: pip install --force-reinstall 'tensorrt-rtx>=1.6.1,<1.7'"
        yield Finding("TensorRT", "error" if capabilities else "warning", str(error), cure)
    installed = (d for d in metadata.distributions() if "Name" in (d.metadata or ()))
    versions = {d.name.lower().replace("_", "-"): d.version for d in installed}
    yield check_packages(versions)
    yield _check_nvrtc(needed=bool(capabilities))
    yield check_triton(versions, needed=bool(capabilities))
    nsys = shutil.which("nsys")
    yield Finding("nsys", "ok", nsys) if nsys else Finding("nsys", "warning", "not found", GET_NSYS)
    yield check_quota(host.cpu_quota(), host.visible_cores(), os.environ)
    yield _check_engine("cuda" if capabilities else "cpu")


def _check_gpus(capabilities: list[int]) -> Iterator[Finding]:
    cure = (
        "Install NVIDIA driver 580 or later, and check that nvidia-smi lists the GPU. Start a "
        "container with --gpus all. CUDA_VISIBLE_DEVICES must not hide the GPU."
    )
    try:
        if not (count := gpu_count()):
            yield Finding(
                "GPU", "warning", "No NVIDIA driver or GPU: trtgen runs on the CPU.", cure
            )
            return
        from trtgen.executor.cuda.driver import Gpu, cuda_version

        major, minor = cuda_version()
        yield Finding("driver", "ok", f"supports CUDA {major}.{minor}")
        for ordinal in range(count):
            with closing(Gpu(ordinal)) as gpu, gpu:
                free = f"{gpu.free_bytes() / 2**30:.1f} GiB free"
            name, capability, *_ = gpu.target
            capabilities.append(capability)
            detail = f"cuda:{ordinal} is {name}, compute capability {capability / 10}, {free}"
            yield Finding("GPU", "ok", detail)
    except TrtgenError as error:
        yield Finding("driver", "error", str(error), cure)


def check_tensorrt(version: str, capabilities: list[int]) -> Finding:
    flavour, number = version.split()
    for capability in capabilities:
        card = f"compute capability {capability / 10}"
        if capability < MIN_CAPABILITY:
            cure = 'Use a card of compute capability 8.0 (Ampere) or more, or device="cpu".'
            return Finding("TensorRT", "error", f"trtgen does not run on {card}.", cure)
        if flavour == "TensorRT-RTX" and 90 <= capability < 120:
            if tuple(map(int, number.split(".")[:2])) >= (1, 7):
                cure = f"{GET_TENSORRT} Or go back: pip install 'tensorrt-rtx<1.7'"
                return Finding("TensorRT", "error", f"{version} refuses {card}.", cure)
            detail = f"NVIDIA does not list {card} as supported by {version}."
            return Finding("TensorRT", "warning", detail, GET_TENSORRT)
    return Finding("TensorRT", "ok", version)


def check_packages(versions: Mapping[str, str]) -> Finding:
    """Each package that trtgen loads must be built for CUDA 13."""
    majors = {}
    for name, version in sorted(versions.items()):
        if tag := re.match(r"(?:tensorrt|tensorrt-rtx|nvidia-cuda-nvrtc)-cu(\d+)", name):
            majors[name] = int(tag[1])
        elif name in ("cuda-bindings", "nvidia-cuda-nvrtc"):
            majors[name] = int(version.split(".")[0])
        elif name == "torch" and (tag := re.search(r"\+cu(\d\d)", version)):
            majors[name] = int(tag[1])
    detail = ", ".join(f"{name} (CUDA {major})" for name, major in majors.items()) or "none"
    if not (others := [name for name, major in majors.items() if major != 13]):
        return Finding("CUDA packages", "ok", detail)
    fatal = any(name.startswith(("tensorrt", "cuda-bindings")) for name in others)
    cure = (
        f"Replace {', '.join(others)} with builds for CUDA 13, best in a new virtual environment."
    )
    return Finding("CUDA packages", "error" if fatal else "warning", detail, cure)


def _check_nvrtc(needed: bool) -> Finding:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        cure = "Run: pip install 'cuda-bindings>=13,<14' 'nvidia-cuda-nvrtc>=13,<14'"
        return Finding("NVRTC", "error" if needed else "warning", str(error), cure)
    return Finding("NVRTC", "ok", f"{major}.{minor}")


def check_triton(versions: Mapping[str, str], needed: bool) -> Finding:
    """By its version alone. On a GPU, the tiny engine then compiles its kernels with it."""
    version = versions.get("triton") or versions.get("triton-windows")
    if version and tuple(map(int, version.split(".")[:2])) >= (3, 6):
        return Finding("Triton", "ok", version)
    detail = f"{version} is too old" if version else "not installed"
    cure = "A GPU needs it. Run: pip install 'triton>=3.6' (on Windows, triton-windows)"
    return Finding("Triton", "error" if needed else "warning", detail, cure)


def check_quota(quota: float | None, cores: int, variables: Mapping[str, str]) -> Finding:
    if quota is None:
        return Finding("CPU quota", "ok", f"none, on {cores} cores")
    pools = [variables.get(f"{name}_NUM_THREADS") for name in ("OMP", "MKL", "OPENBLAS")]
    sizes = [size or pools[0] or "" for size in pools]  # the other two follow OpenMP's
    threads = max(int(size) if size.isdecimal() else cores for size in sizes)
    detail = f"{quota:g} cores, and thread pools such as torch's start {threads} threads"
    cures = []
    if quota <= 1:
        cures.append('Pass wait="sleep", as a spinning wait takes a whole core.')
    if threads > math.ceil(quota):
        cures.append(
            f"Set OMP_NUM_THREADS={max(1, int(quota) - 1)}. Idle threads spin and spend the quota, "
            "and the kernel then freezes the whole process for up to 100 ms."
        )
    return Finding("CPU quota", "warning" if cures else "ok", detail, " ".join(cures))


def _check_engine(device: str) -> Finding:
    cure = "Fix the findings above. If there are none, install trtgen in a new virtual environment."
    with tempfile.TemporaryDirectory() as folder:
        try:
            child = run_in_child(_run_tiny_engine, folder, device, timeout=ENGINE_SECONDS)
        except subprocess.TimeoutExpired:
            return Finding("engine", "error", f"It hung for {ENGINE_SECONDS} s on {device}.", cure)
    if child.returncode:
        return Finding("engine", "error", failure(child), cure)
    return Finding("engine", "ok", f"a tiny model was built, and generated tokens on {device}")


def _run_tiny_engine(folder: str, device: str) -> None:
    """On a GPU, loading also checks each plan's logits against those from the CPU."""
    config = {
        "model_type": "gpt_bigcode",
        "vocab_size": 99,
        "n_embd": 64,
        "n_head": 2,
        "n_layer": 1,
    }
    family, model_config = describe(config)
    random, tensors = np.random.default_rng(0), {}
    for name, shape in model_config.weight_shapes().items():
        (stored,) = family.stored_names(name)
        tensors[stored] = random.normal(0, 0.1, shape)
    save_file(tensors, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(config))
    engine = build(folder, Path(folder, "engine"), max_context=32, max_batch=1)
    with Generator(engine, device) as generator:
        generator.generate([1, 2], max_new_tokens=8, temperature=1, top_p=0.9)
