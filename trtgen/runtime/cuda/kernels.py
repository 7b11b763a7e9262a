"""Compiling and launching our own kernels, which run around the engine."""

import ctypes
from importlib.resources import files
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from trtgen.engine.folder import Engine
from trtgen.errors import TrtgenError
from trtgen.runtime.cuda.driver import Gpu, call
from trtgen.runtime.options import MAX_LOGPROBS
from trtgen.runtime.sampling import sampler_dtype

SOURCES = ("team.cuh", "sample.cu", "move.cu")
RING = 16  # steps whose results the host can hold
THREADS, PARTS, BINS = 1024, 16, 256
EXCHANGE_BYTES = 8 * (2 * PARTS * BINS + 1)

DRAW = np.dtype(
    [
        ("nanoseconds", "u8"),
        ("token", "i4"),
        ("logprob", "f4"),
        ("top_tokens", "i4", (MAX_LOGPROBS,)),
        ("top_logprobs", "f4", (MAX_LOGPROBS,)),
    ]
)


def compile_kernels(engine: Engine, capability: int) -> bytes:
    """Machine code for an engine's sizes. This needs no GPU."""
    spec, buckets = engine.spec, engine.buckets
    constants = {
        "VOCABULARY": spec.vocabulary,
        "MAX_BATCH": buckets.max_batch,
        "MAX_CONTEXT": buckets.max_context,
        "CAPACITY": buckets.capacity,
        "HEAD_DIM": spec.head_dim,
        "ITEM_BYTES": engine.dtype.itemsize,
        "SAMPLER_BYTES": sampler_dtype(spec.vocabulary).itemsize,
        "DRAW_BYTES": DRAW.itemsize,
        "EXCHANGE_BYTES": EXCHANGE_BYTES,
        "MAX_LOGPROBS": MAX_LOGPROBS,
        "RING": RING,
        "THREADS": THREADS,
        "PARTS": PARTS,
        "BINS": BINS,
    }
    flags = [f"-arch=sm_{capability}", *(f"-D{name}={n}" for name, n in constants.items())]
    source = b"\n".join(files(__package__).joinpath(name).read_bytes() for name in SOURCES)
    cure = "Run: pip install -U 'nvidia-cuda-nvrtc>=13,<14'"
    try:
        program = call(nvrtc.nvrtcCreateProgram, source, b"trtgen.cu", 0, [], [])
    except RuntimeError as error:
        raise TrtgenError(f"NVRTC does not load: {error}\n{cure}") from error
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        if failed:
            messages = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
            call(nvrtc.nvrtcGetProgramLog, program, messages)
            raise TrtgenError(f"NVRTC failed: {messages[:-1].decode()}\n{cure}")
        code = bytearray(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, code)
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernels:
    def __init__(self, gpu: Gpu, engine: Engine) -> None:
        self._gpu, self._engine = gpu, engine
        module = call(cu.cuModuleLoadData, compile_kernels(engine, gpu.capability))
        gpu.on_close(cu.cuModuleUnload, module)
        self._sample = call(cu.cuModuleGetFunction, module, b"sample")
        self._move = call(cu.cuModuleGetFunction, module, b"move_row")

    def sample(self, rows: int, *addresses: int) -> None:
        parts = max(1, min(PARTS, self._gpu.multiprocessors // rows))
        launch = self._sample, parts, rows, 1, THREADS, 1, 1, 0, self._gpu.stream
        if parts == 1:
            call(cu.cuLaunchKernel, *launch, _arguments(*addresses), 0)
        else:  # the parts wait for each other, so they must all be resident
            call(cu.cuLaunchCooperativeKernel, *launch, _arguments(*addresses))

    def move_row(self, cache: int, source: int, target: int, length: int) -> None:
        spec = self._engine.spec
        launch = self._move, 16, spec.kv_heads, 2 * spec.layers, 256, 1, 1, 0, self._gpu.stream
        call(cu.cuLaunchKernel, *launch, _arguments(cache, source, target, length), 0)


def _arguments(*values: int) -> Any:
    return values, (ctypes.c_uint64,) * len(values)
