"""Steady, fast text generation from Hugging Face checkpoints on TensorRT engines."""

from trtgen.engine.build import build
from trtgen.errors import BatchError, DeviceError, TrtgenError
from trtgen.generator import Generator
from trtgen.outputs import Chunk, Result, Timings, ToolCall, ToolCallDelta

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
