"""What `trtgen doctor` reports, and its rules for judging versions and limits."""

import math
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from trtgen.executor.devices import MIN_CAPABILITY

CUDA_MAJOR = 13
# The oldest and the newest minor version that the GPU tests have run with. See pyproject.toml.
OLDEST_TRITON = (3, 6)
NEWEST_TRITON = (3, 9)
DATA_CENTRE_CAPABILITIES = range(90, 120)  # Hopper, and the Blackwell cards that are not RTX.

USE_STANDARD_TENSORRT = (
    "For standard TensorRT, run pip install 'tensorrt>=10.15' and set TRTGEN_TENSORRT=standard. "
    "trtgen is tested only with TensorRT-RTX."
)


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "error"]
    detail: str
    cure: str = ""


def check_tensorrt(version: str, capabilities: list[int]) -> Finding:
    """Judge a flavour and version, such as "TensorRT-RTX 1.6.1", against each GPU."""
    flavour, number = version.split()
    for capability in capabilities:
        card = f"compute capability {capability / 10}"
        if capability < MIN_CAPABILITY:
            cure = 'Use a card of compute capability 8.0 (Ampere) or more, or device="cpu".'
            return Finding("TensorRT", "error", f"trtgen does not run on {card}.", cure)
        if flavour == "TensorRT-RTX" and capability in DATA_CENTRE_CAPABILITIES:
            if _minor_version(number) >= (1, 7):
                cure = f"Run: pip install 'tensorrt-rtx<1.7'. {USE_STANDARD_TENSORRT}"
                return Finding("TensorRT", "error", f"{version} refuses {card}.", cure)
            detail = f"NVIDIA does not list {card} as supported by {version}."
            return Finding("TensorRT", "warning", detail, USE_STANDARD_TENSORRT)
    return Finding("TensorRT", "ok", version)


def check_packages(versions: Mapping[str, str], uses_rtx: bool = True) -> Finding:
    """Check that the installed packages are built for the same major version of CUDA."""
    majors = {}
    for name, version in sorted(versions.items()):
        if major := _cuda_major(name, version):
            majors[name] = major
    detail = ", ".join(f"{name} (CUDA {major})" for name, major in majors.items()) or "none"
    mismatched = [name for name, major in majors.items() if major != CUDA_MAJOR]
    if not mismatched:
        return Finding("CUDA packages", "ok", detail)

    loaded_by_trtgen = "cuda-bindings", "tensorrt-rtx-cu" if uses_rtx else "tensorrt-cu"
    is_fatal = any(name.startswith(loaded_by_trtgen) for name in mismatched)
    cure = (
        f"Replace {', '.join(mismatched)} with builds for CUDA {CUDA_MAJOR}, "
        "best in a new virtual environment."
    )
    return Finding("CUDA packages", "error" if is_fatal else "warning", detail, cure)


def check_triton(version: str | None, detail: str, needed: bool) -> Finding:
    """Judge the version of the imported Triton, which is None if the import failed."""
    cure = "Run: pip install 'triton>=3.6,<3.10' (on Windows, triton-windows)"
    if version is None or _minor_version(version) < OLDEST_TRITON:
        return Finding(
            "Triton", "error" if needed else "warning", detail, f"A GPU needs it. {cure}"
        )
    if _minor_version(version) > NEWEST_TRITON:
        return Finding("Triton", "warning", detail, f"trtgen is not tested with it. {cure}")
    return Finding("Triton", "ok", detail)


def check_quota(quota: float | None, num_cores: int, variables: Mapping[str, str]) -> Finding:
    """Judge a CPU quota, in cores, against the threads that libraries would start."""
    if quota is None:
        return Finding("CPU quota", "ok", f"none, on {num_cores} cores")
    openmp = variables.get("OMP_NUM_THREADS", "")
    # The other two libraries follow OpenMP's variable unless they have their own.
    others = [variables.get(f"{name}_NUM_THREADS") or openmp for name in ("MKL", "OPENBLAS")]
    num_threads = max(int(size) if size.isdecimal() else num_cores for size in (openmp, *others))

    cures = []
    if quota <= 1:
        cures.append('Pass wait="sleep", as a spinning wait takes a whole core.')
    if num_threads > math.ceil(quota):
        cures.append(
            f"Set OMP_NUM_THREADS={max(1, int(quota) - 1)}. Idle threads spin and spend the quota, "
            "and the kernel then freezes the whole process for up to 100 ms."
        )
    detail = f"{quota:g} cores, and thread pools such as torch's start {num_threads} threads"
    return Finding("CPU quota", "warning" if cures else "ok", detail, " ".join(cures))


def _minor_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _cuda_major(package: str, version: str) -> int | None:
    """Return the major version of CUDA that a package is built for, if it is one that matters."""
    if package in ("cuda-bindings", "nvidia-cuda-nvrtc"):
        return _minor_version(version)[0]
    if package == "torch":
        tag = re.search(r"\+cu(\d\d)", version)
    else:
        tag = re.match(r"(?:tensorrt|tensorrt-rtx|nvidia-cuda-nvrtc)-cu(\d+)", package)
    return int(tag[1]) if tag else None
