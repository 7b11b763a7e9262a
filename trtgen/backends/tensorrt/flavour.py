"""Choosing between the two flavours, TensorRT-RTX and standard TensorRT, and importing one.

A process uses one flavour. That is TensorRT-RTX whenever it is installed, as trtgen is tested with
it, unless $TRTGEN_TENSORRT or the user's own engine asks for standard TensorRT.
"""

import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from trtgen.errors import ArgumentError, TrtgenError

FLAVOUR_VARIABLE = "TRTGEN_TENSORRT"
MODULES = {"rtx": "tensorrt_rtx", "standard": "tensorrt"}  # In the order of preference.
NAMES = {"rtx": "TensorRT-RTX", "standard": "TensorRT"}
REQUIREMENTS = {"rtx": "tensorrt-rtx>=1.6.1,<1.7", "standard": "tensorrt>=10.15"}
OLDEST_STANDARD = (10, 15)
# NVIDIA does not document the first bytes of a plan file. A plan that starts with other bytes gets
# the default flavour.
PLAN_SIGNATURES = {b"vtrt": "rtx", b"ftrt": "standard"}

TF32 = "NVIDIA_TF32_OVERRIDE"

_loading_lock = threading.RLock()


def preferred_flavour() -> str:
    """Return "rtx" or "standard": the flavour that `library` imports at its first call."""
    named = os.environ.get(FLAVOUR_VARIABLE)
    if not named:
        return next(filter(_is_installed, MODULES), "rtx")
    if named not in MODULES:
        raise ArgumentError(f"{FLAVOUR_VARIABLE} must be rtx or standard, not {named!r:.80}.")
    return named


@cache
def library() -> Any:
    """Import the module of this process's flavour."""
    flavour = preferred_flavour()
    name = NAMES[flavour]
    if not _is_installed(flavour):
        raise TrtgenError(f"{name} is not installed. Run: pip install '{REQUIREMENTS[flavour]}'")
    try:
        trt = importlib.import_module(MODULES[flavour])
    except (ImportError, OSError) as error:
        raise TrtgenError(
            f"{name} is installed but does not load: {error}. Run `trtgen doctor`."
        ) from error
    if flavour == "standard" and tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST_STANDARD:
        raise TrtgenError(
            f"TensorRT {trt.__version__} is too old. Run: pip install '{REQUIREMENTS[flavour]}'"
        )
    return trt


def select_for(engine: Path | Any) -> None:
    """Make this process use the flavour that built a user's plan file or ICudaEngine."""
    flavour = _flavour_of(engine)
    if flavour is None:
        return
    built_by = f"The engine was built by {NAMES[flavour]}"
    if not _is_installed(flavour):
        raise TrtgenError(
            f"{built_by}, which is not installed. Run: pip install '{REQUIREMENTS[flavour]}'"
        )
    is_settled = library.cache_info().currsize or os.environ.get(FLAVOUR_VARIABLE)
    if not is_settled:
        if flavour != preferred_flavour():
            os.environ[FLAVOUR_VARIABLE] = flavour  # The children that build plans inherit it.
        library()
    elif library().__name__ != MODULES[flavour]:
        raise TrtgenError(
            f"{built_by}, and this process uses {version()}. "
            f"Start the process with {FLAVOUR_VARIABLE}={flavour}."
        )


def is_rtx() -> bool:
    return bool(library().__name__ == MODULES["rtx"])


def version() -> str:
    return f"{NAMES['rtx' if is_rtx() else 'standard']} {library().__version__}"


@contextmanager
def loading(exact_fp32: bool) -> Iterator[None]:
    """Hold this around building and loading plans. It admits one thread at a time.

    Whatever its builder flag says, TensorRT-RTX rounds FP32 operands to TF32's 11 bits unless an
    environment variable forbids that. It also makes a plan's context only under the value that the
    variable had when the plan was built.
    """
    with _loading_lock:
        sets_variable = exact_fp32 and TF32 not in os.environ
        try:
            if sets_variable:
                os.environ[TF32] = "0"
            yield
        finally:
            if sets_variable:
                os.environ.pop(TF32, None)


def _is_installed(flavour: str) -> bool:
    return importlib.util.find_spec(MODULES[flavour]) is not None


def _flavour_of(engine: Path | Any) -> str | None:
    if isinstance(engine, Path):
        with suppress(OSError), engine.open("rb") as file:  # Loading will report the error.
            return PLAN_SIGNATURES.get(file.read(4))
        return None
    # The module is tensorrt_rtx_bindings.tensorrt_rtx, for example.
    module = type(engine).__module__
    return next((flavour for flavour, name in MODULES.items() if module.startswith(name)), None)
