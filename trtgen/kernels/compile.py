"""Compiling our kernels to machine code. That needs no GPU, no torch and no C compiler."""

import importlib
import importlib.util
import json
import tempfile
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from trtgen.errors import TrtgenError

POINTERS = {"float16": "*fp16", "bfloat16": "*bf16", "float32": "*fp32"}
POINTERS |= {"int16": "*i16", "int32": "*i32"}

Arguments = dict[str, str | float]  # a string names a buffer or a weight


class Target(NamedTuple):
    """A GPU to compile for."""

    name: str
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most for one block
    ordinal: int = 0
    exclusive: bool = False  # it admits one process at a time


class Binary(NamedTuple):
    code: bytes
    launch: bytes = b""  # JSON: what a launch of a Triton kernel must know


class TritonKernel(NamedTuple):
    """Of `types` and `constants`, it takes those that the function names.

    With the constant EARLY, it starts beside the kernel before it. Each of its programs must then
    call `gdc_wait` before it uses anything that an earlier kernel writes, apart from the step's
    message. That is only for Hopper: on later GPUs it might hold the tensor memory as it waits.
    """

    module: str
    function: str
    types: Mapping[str, str]
    constants: Mapping[str, object]
    warps: int
    stages: int  # at most: fewer, if the shared memory does not hold them

    @property
    def name(self) -> str:
        return f"{self.function}-{sha256(repr(self).encode()).hexdigest()[:12]}"

    def key(self) -> bytes:
        found = importlib.util.find_spec(self.module)
        assert found and found.origin
        # A kernel may call functions from the other files in its folder.
        sources = b"".join(map(_read, sorted(Path(found.origin).parent.glob("*.py"))))
        return f"{_version('triton', 'triton-windows')} {self}".encode() + sources

    def build(self, target: Target) -> Binary:
        import triton
        from triton.backends.compiler import GPUTarget

        function = getattr(importlib.import_module(self.module), self.function)
        signature = {name: self.types.get(name, "constexpr") for name in function.arg_names}
        known = {**self.constants, "EARLY": target.capability == 90}
        constants = {name: known[name] for name in signature if name not in self.types}
        pointers = (n for n, kind in enumerate(signature.values()) if kind.startswith("*"))
        aligned = {(n,): [["tt.divisibility", 16]] for n in pointers}
        source = triton.compiler.ASTSource(function, signature, constants, aligned)
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder  # the plan cache keeps the result
            for stages in range(self.stages, 0, -1):
                options = {"num_warps": self.warps, "num_stages": stages, "enable_fp_fusion": True}
                compiled = triton.compile(source, GPUTarget("cuda", target.capability, 32), options)
                if (shared := compiled.metadata.shared) <= target.shared_bytes:
                    arguments = {name: signature[name] for name in signature if name in self.types}
                    launch = {"arguments": arguments, "threads": 32 * self.warps, "shared": shared}
                    launch["early"] = constants.get("EARLY", False)
                    return Binary(compiled.asm["cubin"], json.dumps(launch).encode())
        raise TrtgenError(
            f"For this model, the kernel {self.function} needs {shared} bytes of shared memory, "
            f"and the {target.name} has {target.shared_bytes}. A 16-bit dtype needs less."
        )


class Launch(NamedTuple):
    kernel: TritonKernel
    grid: int
    arguments: Arguments  # those that are left out are null
    scratch: Mapping[str, int] = {}  # the bytes of its own buffers, which start as zeros


class CudaSource(NamedTuple):
    """CUDA C++, for what Triton cannot express. The files are joined, after the constants."""

    files: tuple[Path, ...]
    constants: Mapping[str, object]

    def key(self) -> bytes:
        return _version("nvidia-cuda-nvrtc").encode() + self._text().encode()

    def build(self, target: Target) -> Binary:
        from cuda.core import Program, ProgramOptions

        try:
            options = ProgramOptions(arch=f"sm_{target.capability}", std="c++17")
            return Binary(bytes(Program(self._text(), "c++", options).compile("cubin").code))
        except Exception as error:  # it may not load, or not know the GPU
            raise TrtgenError(
                f"NVRTC failed: {error}\nRun: pip install -U 'nvidia-cuda-nvrtc>=13,<14'"
            ) from error

    def _text(self) -> str:
        macros = [f"#define {name} {value}" for name, value in self.constants.items()]
        return "\n".join([*macros, *(_read(path).decode() for path in self.files)])


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _read(path: str | Path) -> bytes:
    return Path(path).read_bytes()


@cache
def _version(*packages: str) -> str:
    return " ".join(d.version for name in packages for d in metadata.distributions(name=name))
