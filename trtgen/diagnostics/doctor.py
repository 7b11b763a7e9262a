"""Checking that the install works, with a cure for whatever does not.

Every check that imports a dependency runs in a child process. So a library that fails to import,
crashes or hangs becomes a finding, and the other checks still run.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib import metadata
from typing import Any, TypeVar

from trtgen import host
from trtgen.child import Worker
from trtgen.diagnostics import probes
from trtgen.diagnostics.findings import (
    Finding,
    check_packages,
    check_quota,
    check_tensorrt,
    check_triton,
)
from trtgen.diagnostics.profile import GET_NSYS
from trtgen.errors import TrtgenError

T = TypeVar("T")

PROBE_SECONDS = 300


class Prober:
    """Calls functions in a child process, which is replaced if one of them kills it."""

    def __init__(self) -> None:
        self._worker = Worker()

    def call(self, probe: Callable[..., T], *arguments: Any) -> T:
        """Return the probe's result. Every way in which it can fail is a TrtgenError."""
        if not self._worker.alive:
            self._worker.close()
            self._worker = Worker()
        try:
            guarded = partial(probes.guarded, probe, *arguments)
            return self._worker.call(guarded, timeout=PROBE_SECONDS)
        except TimeoutError:
            raise TrtgenError(f"It hung for {PROBE_SECONDS} seconds.") from None

    def close(self) -> None:
        self._worker.close()


def examine() -> list[Finding]:
    """Run every check."""
    with closing(Prober()) as prober:
        gpu_findings, capabilities = _check_gpus(prober)
        has_gpu = bool(capabilities)
        device = "cuda" if has_gpu else "cpu"
        tensorrt = _check_tensorrt(prober, capabilities)
        uses_rtx = not tensorrt.detail.startswith("TensorRT ")
        return [
            _check_imports(prober),
            *gpu_findings,
            tensorrt,
            check_packages(_installed_versions(), uses_rtx),
            _check_nvrtc(prober, needed=has_gpu),
            _check_triton(prober, needed=has_gpu),
            _check_nsys(),
            check_quota(host.cpu_quota(), host.visible_cores(), os.environ),
            _check_engines(prober, "engine", device, [None]),
            _check_engines(prober, "quantized matmul", device, ["int8", "int4"]),
        ]


def _installed_versions() -> dict[str, str]:
    # A package that was half removed leaves a distribution without a name.
    installed = (each for each in metadata.distributions() if "Name" in (each.metadata or ()))
    return {each.name.lower().replace("_", "-"): each.version for each in installed}


def _check_imports(prober: Prober) -> Finding:
    failures = []
    for module in probes.DEPENDENCIES:
        try:
            prober.call(probes.import_module, module)
        except TrtgenError as error:
            failures.append(f"{module} cannot be imported. {error}".strip())
    if not failures:
        return Finding("imports", "ok", "every library that the CPU needs can be imported")
    cure = "Reinstall what fails with pip install --force-reinstall. `pip check` shows conflicts."
    return Finding("imports", "error", "\n".join(failures), cure)


def _check_gpus(prober: Prober) -> tuple[list[Finding], list[int]]:
    """Return the findings for the driver and each GPU, and each GPU's compute capability."""
    cure = (
        "Install NVIDIA driver 580 or later, and check that nvidia-smi lists the GPU. Start a "
        "container with --gpus all. CUDA_VISIBLE_DEVICES must not hide the GPU."
    )
    try:
        gpus = prober.call(probes.list_gpus)
        if not gpus:
            detail = "No NVIDIA driver or GPU: trtgen runs on the CPU."
            return [Finding("GPU", "warning", detail, cure)], []
        findings = [Finding("driver", "ok", f"supports CUDA {prober.call(probes.driver_version)}")]
    except TrtgenError as error:
        return [Finding("driver", "error", str(error), cure)], []
    for ordinal, gpu in enumerate(gpus):
        detail = (
            f"cuda:{ordinal} is {gpu.name}, compute capability {gpu.capability / 10}, "
            f"{gpu.free_bytes / 2**30:.1f} GiB free"
        )
        findings.append(Finding("GPU", "ok", detail))
    return findings, [gpu.capability for gpu in gpus]


def _check_tensorrt(prober: Prober, capabilities: list[int]) -> Finding:
    try:
        return check_tensorrt(prober.call(probes.tensorrt_version), capabilities)
    except TrtgenError as error:
        cure = "Reinstall it: pip install --force-reinstall 'tensorrt-rtx>=1.6.1,<1.7'"
        return Finding("TensorRT", "error" if capabilities else "warning", str(error), cure)


def _check_nvrtc(prober: Prober, needed: bool) -> Finding:
    try:
        return Finding("NVRTC", "ok", prober.call(probes.nvrtc_version))
    except TrtgenError as error:
        cure = "Run: pip install -U 'cuda-bindings>=13.5,<14' cuda-core 'nvidia-cuda-nvrtc>=13,<14'"
        return Finding("NVRTC", "error" if needed else "warning", str(error), cure)


def _check_triton(prober: Prober, needed: bool) -> Finding:
    try:
        version, location = prober.call(probes.triton_version)
    except TrtgenError as error:
        return check_triton(None, str(error), needed)
    return check_triton(version, f"{version}, imported from {location}", needed)


def _check_nsys() -> Finding:
    nsys = shutil.which("nsys")
    if nsys is None:
        return Finding("nsys", "warning", "not found", GET_NSYS)
    return Finding("nsys", "ok", nsys)


def _check_engines(prober: Prober, check: str, device: str, formats: list[str | None]) -> Finding:
    """Build and run a tiny engine for each value of `quantize` in `formats`."""
    cure = "Fix the findings above. If there are none, install trtgen in a new virtual environment."
    for quantize in formats:
        with tempfile.TemporaryDirectory() as folder:
            try:
                prober.call(probes.run_tiny_engine, folder, device, quantize)
            except TrtgenError as error:
                detail = f"With {quantize}: {error}" if quantize else str(error)
                return Finding(check, "error", detail.strip(), cure)
    weights = " and ".join(quantize or "16 bits" for quantize in formats)
    return Finding(check, "ok", f"a tiny model in {weights} generated tokens on {device}")
