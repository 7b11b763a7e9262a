"""Steady, fast text generation from Hugging Face checkpoints on TensorRT engines."""

from importlib import import_module
from typing import TYPE_CHECKING

from trtgen.errors import BatchError, DeviceError, TrtgenError
from trtgen.outputs import Chunk, Result, Timings, ToolCall, ToolCallDelta

if TYPE_CHECKING:
    from trtgen.engine.build import build
    from trtgen.generator import Generator
else:
    # The public names are imported on first use. They take a second to import, which small child
    # processes of trtgen would have to wait for.
    _MODULES = {"build": "trtgen.engine.build", "Generator": "trtgen.generator"}

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'trtgen' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__():
        return sorted({*globals(), *_MODULES})


__all__ = [
    "BatchError",
    "Chunk",
    "DeviceError",
    "Generator",
    "Result",
    "Timings",
    "ToolCall",
    "ToolCallDelta",
    "TrtgenError",
    "build",
]
