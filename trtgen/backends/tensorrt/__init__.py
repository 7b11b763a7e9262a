"""The only package that imports TensorRT. It hides how TensorRT and TensorRT-RTX differ."""

from trtgen.backends.tensorrt.builder import PARSE, build_plan
from trtgen.backends.tensorrt.flavour import TF32, is_rtx, library, loading, select_for, version
from trtgen.backends.tensorrt.logger import CURE, Rejected
from trtgen.backends.tensorrt.runtime import Context, Loaded, Plan

__all__ = [
    "CURE",
    "PARSE",
    "TF32",
    "Context",
    "Loaded",
    "Plan",
    "Rejected",
    "build_plan",
    "is_rtx",
    "library",
    "loading",
    "select_for",
    "version",
]
