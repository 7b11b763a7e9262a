"""Runs kernel launches on named arrays, in Triton's interpreter or on a GPU."""

import importlib
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import msgspec
import numpy as np

from trtgen.engine import compiler
from trtgen.kernels.compile import Binary, Target, TritonKernel

SMALL_GPU = Target("A small GPU", 86, 4, 99 * 1024)
LARGE_GPU = Target("A large GPU", 90, 132, 227 * 1024)
RTX_3090 = Target("RTX 3090", 86, 82, 99 * 1024)


def step_inputs(planner, spans, mode, num_tokens, max_spans, longrope_offset=0, span_tokens=16):
    """Return the positions, tables and padded work lists of a step, as the executor sends them.

    Unless a span is a prompt chunk, the planner only gets an upper bound on its position.
    """
    positions = [span.start + index for span in spans for index in range(len(span.tokens))]
    lists = {
        "positions": [*positions, 0],
        "block_tables": [block for span in spans for block in span.block_table],
        "hybrid_tables": [block for span in spans for block in span.hybrid_blocks],
    }
    queued = []
    for index, span in enumerate(spans):
        if mode == "verify" or len(span.tokens) == 1:
            tokens = [~index] * len(span.tokens)
            span = msgspec.structs.replace(span, tokens=tokens, start=span.start + index % 3 * 70)
        queued.append(span)
    work_lists = planner.plan(queued, mode, longrope_offset, span_tokens)
    arrays = {name: np.array(words or [0], np.int32) for name, words in lists.items()}
    for name, size in planner.input_sizes(num_tokens, max_spans).items():
        words = np.array(work_lists[name], np.int32)
        arrays[name] = np.pad(words, (0, size - len(words)))
    return arrays


def with_scratch(arrays, launches):
    """Add the launches' scratch buffers. Floats start as NaN, as no kernel may rely on them."""
    sizes = {}
    types = {}
    for launch in launches:
        for name, size in launch.scratch.items():
            sizes[name] = max(size, sizes.get(name, 4))
        for parameter, name in launch.arguments.items():
            if parameter in launch.kernel.types:
                types[name] = launch.kernel.types[parameter]
    fills = {"*fp32": np.float32("nan"), "*fp16": np.float16("nan")}
    for name, size in sizes.items():
        fill = fills.get(types.get(name), np.int32(0))
        padded_size = size + -size % 4
        arrays.setdefault(name, np.full(padded_size // fill.itemsize, fill))
    return arrays


def resolve(arguments, buffers):
    """Replace the names of buffers among a launch's arguments by the buffers."""
    return {
        parameter: buffers[value] if isinstance(value, str) else value
        for parameter, value in arguments.items()
    }


@cache
def mend_fp8_rounding():
    """The interpreter loses the carry into the exponent when it rounds to FP8. A GPU does not."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def convert_exactly(values, source, target, rounding):
        if source.is_fp32() and target.is_fp8e4nv():
            return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        return convert(values, source, target, rounding)

    interpreter._convert_float = convert_exactly


@np.errstate(all="ignore")  # Rows that only pad a tile divide zero by zero.
def interpret(arrays, launches):
    """Run the launches in this process, which must have started with TRITON_INTERPRET=1."""
    import torch

    mend_fp8_rounding()

    def tensor(array):
        if array.dtype.name in ("bfloat16", "float8_e4m3fn"):  # NumPy itself lacks these.
            bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
            return bits.view(getattr(torch, array.dtype.name))
        return torch.from_numpy(array)

    tensors = {name: tensor(array) for name, array in with_scratch(arrays, launches).items()}
    for launch in launches:
        kernel = launch.kernel
        function = getattr(importlib.import_module(kernel.module), kernel.function)
        values = dict.fromkeys(kernel.types, torch.zeros(1)) | kernel.constants | {"EARLY": False}
        values |= resolve(launch.arguments, tensors)
        function[(launch.grid,)](**{name: values[name] for name in function.arg_names})
    return arrays


class PortedKernel(NamedTuple):
    """A recipe for the PTX that Triton writes for an older GPU, assembled for the GPU at hand."""

    kernel: TritonKernel
    written_for: Target

    def key(self):
        return repr(self.written_for).encode() + self.kernel.key()

    def build(self, target):
        import triton

        compiled = self.kernel.compile(self.written_for)
        with tempfile.TemporaryDirectory() as folder:
            ptx = Path(folder, "kernel.ptx")
            cubin = Path(folder, "kernel.cubin")
            ptx.write_text(compiled.asm["ptx"])
            ptxas = triton.knobs.nvidia.ptxas.path
            subprocess.run([ptxas, f"-arch=sm_{target.capability}", ptx, "-o", cubin], check=True)
            return Binary(cubin.read_bytes(), self.kernel.launch_json(compiled, self.written_for))


class OnGpu:
    """Compiles launches and runs them on a GPU, with its own code or with an older GPU's."""

    def __init__(self, gpu, written_for=None):
        self.gpu = gpu
        self.target = written_for or gpu.target
        self._modules = {}

    def __call__(self, arrays, launches):
        self._compile([launch.kernel for launch in launches])
        padded = {
            name: np.pad(np.ravel(array).view(np.uint8), (0, -array.nbytes % 4))
            for name, array in with_scratch(arrays, launches).items()
        }
        addresses = {name: self.gpu.uploaded(content) for name, content in padded.items()}
        for launch in launches:
            values = resolve(launch.arguments, addresses)
            module = self._modules[launch.kernel.name]
            module.launch_triton(launch.kernel.function, launch.grid, values)
        results = {}
        for name, array in arrays.items():
            content = self.gpu.download(addresses[name], len(padded[name]) // 4)
            results[name] = np.ndarray(array.shape, array.dtype, content)
        return results

    def _compile(self, kernels):
        from trtgen.executor.cuda.programs import Module

        missing = {kernel.name: kernel for kernel in kernels if kernel.name not in self._modules}
        if missing:
            recipes = list(missing.values())
            if self.target != self.gpu.target:
                recipes = [PortedKernel(kernel, self.target) for kernel in recipes]
            binaries = compiler.build_all(recipes, self.gpu.target, 1)
            for name, binary in zip(missing, binaries, strict=True):
                self._modules[name] = Module(self.gpu, Binary(*binary))
