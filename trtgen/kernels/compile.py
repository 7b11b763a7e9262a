"""Compiling our Triton and CUDA C++ kernels. This needs no GPU, no torch and no C compiler."""

import importlib
import importlib.util
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from trtgen.errors import TrtgenError

HOPPER = 90  # This is Hopper's compute capability.
TMEM_COLUMNS = 512  # The size of an SM's tensor memory.
PREFETCH_SOURCE = Path(__file__).with_name("prefetch.py")

# Triton's type for a pointer to each dtype.
POINTERS = {
    "float16": "*fp16",
    "bfloat16": "*bf16",
    "float32": "*fp32",
    "int16": "*i16",
    "int32": "*i32",
}

Arguments = dict[str, str | float]  # A string is the name of a buffer or of a weight.


class Target(NamedTuple):
    """A GPU to compile for."""

    name: str
    capability: int  # For example, this is 86 for compute capability 8.6.
    multiprocessors: int
    shared_bytes: int  # The most shared memory that one thread block can have.
    ordinal: int = 0  # Its CUDA device number.
    exclusive: bool = False  # Its compute mode admits only one process at a time.
    bandwidth: float = 0  # The bytes a second that its memory can deliver.

    @property
    def has_tensor_memory(self) -> bool:
        """Whether the GPU has tensor memory, as only data-centre Blackwell GPUs do."""
        return 100 <= self.capability < 120


class Binary(NamedTuple):
    code: bytes  # A cubin.
    launch: bytes = b""  # For a Triton kernel, this is JSON with what a launch must know.


class TritonKernel(NamedTuple):
    """A Triton function with its compile-time settings.

    `types` and `constants` may have entries that the function has no parameter for.

    A function with the parameter EARLY uses programmatic dependent launch if EARLY is true: it
    starts while the kernel before it still runs. Each of its programs must then call `gdc_wait`
    before it writes anything, and before it reads anything but weights and the step's inputs. EARLY
    is true only on Hopper, as on later GPUs a waiting kernel might hold the tensor memory.
    """

    module: str
    function: str
    types: Mapping[str, str]  # The Triton type of each runtime parameter.
    constants: Mapping[str, object]
    num_warps: int
    num_stages: int  # The kernel gets fewer if the GPU's memories do not hold this many.
    max_registers: int | None = None  # The most registers for each thread.
    allow_wgmma: bool = True  # False keeps `tl.dot` on Ampere's mma instructions on Hopper too.

    @property
    def name(self) -> str:
        return f"{self.function}-{sha256(repr(self).encode()).hexdigest()[:12]}"

    def key(self) -> bytes:
        """Return all that the binary depends on, apart from the GPU, without importing Triton."""
        found = importlib.util.find_spec(self.module)
        assert found and found.origin
        # A kernel may call functions from the other files in its folder, and from prefetch.py.
        paths = [*sorted(Path(found.origin).parent.glob("*.py")), PREFETCH_SOURCE]
        sources = b"".join(path.read_bytes() for path in paths)
        return f"{_version('triton', 'triton-windows')} {self}".encode() + sources

    def build(self, target: Target) -> Binary:
        compiled = self.compile(target)
        return Binary(compiled.asm["cubin"], self.launch_json(compiled, target))

    def compile(self, target: Target) -> Any:
        """Return Triton's compiled kernel, with as many pipeline stages as the GPU has room for."""
        import triton
        from triton.backends.compiler import GPUTarget

        source = self._ast_source(target)
        gpu = GPUTarget("cuda", target.capability, warp_size=32)
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder  # Our plan cache keeps the result, so Triton need not.
            for num_stages in range(self.num_stages, 0, -1):
                options = {
                    "num_warps": self.num_warps,
                    "num_stages": num_stages,
                    "maxnreg": self.max_registers,
                    "enable_fp_fusion": True,
                }
                with _wgmma(self.allow_wgmma):
                    compiled = triton.compile(source, gpu, options)
                shortage = _shortage(compiled.metadata, target)
                if shortage is None:
                    return compiled
        raise TrtgenError(f"For this model, the kernel {self.function} needs {shortage}")

    def launch_json(self, compiled: Any, target: Target) -> bytes:
        parameters = self._function().arg_names
        launch = {
            "arguments": {name: self.types[name] for name in parameters if name in self.types},
            "threads": 32 * self.num_warps,
            "shared": compiled.metadata.shared,
            "early": "EARLY" in parameters and target.capability == HOPPER,
        }
        return json.dumps(launch).encode()

    def _function(self) -> Any:
        return getattr(importlib.import_module(self.module), self.function)

    def _ast_source(self, target: Target) -> Any:
        from triton.compiler import ASTSource

        function = self._function()
        signature = {name: self.types.get(name, "constexpr") for name in function.arg_names}
        known = {**self.constants, "EARLY": target.capability == HOPPER}
        constants = {name: known[name] for name in signature if name not in self.types}
        aligned_pointers = {
            (index,): [["tt.divisibility", 16]]
            for index, kind in enumerate(signature.values())
            if kind.startswith("*")
        }
        return ASTSource(function, signature, constants, aligned_pointers)


@contextmanager
def _wgmma(allowed: bool) -> Iterator[None]:
    """Allow or forbid Hopper's wgmma instructions while a kernel compiles.

    Triton has no compile option for this, but its compiler reads an environment variable.
    """
    before = os.environ.get("DISABLE_MMA_V3", "0")
    os.environ["DISABLE_MMA_V3"] = before if allowed else "1"
    try:
        yield
    finally:
        os.environ["DISABLE_MMA_V3"] = before


def _shortage(usage: Any, target: Target) -> str | None:
    """Describe the on-chip memory that a compiled kernel needs and the GPU lacks, if there is any.

    Triton checks this only in its own launcher. A kernel with too much tensor memory compiles
    without an error, to a trap.
    """
    if usage.shared > target.shared_bytes:
        return (
            f"{usage.shared} bytes of shared memory, and the {target.name} has "
            f"{target.shared_bytes}. A 16-bit dtype needs less."
        )
    if (usage.tmem_size or 0) > TMEM_COLUMNS:
        return (
            f"{usage.tmem_size} columns of tensor memory, and the {target.name} has "
            f"{TMEM_COLUMNS}. A newer Triton may need fewer."
        )
    return None


class Launch(NamedTuple):
    """A kernel with its grid and its arguments, which stay the same from step to step."""

    kernel: TritonKernel
    grid: int
    arguments: Arguments  # A pointer that is left out is null.
    scratch: Mapping[str, int] = {}  # The bytes of each scratch buffer. They start as zeros.


class CudaSource(NamedTuple):
    """CUDA C++, for what Triton cannot express. It is compiled as one text: macros, then files."""

    files: tuple[Path, ...]
    constants: Mapping[str, object]

    def key(self) -> bytes:
        return _version("nvidia-cuda-nvrtc").encode() + self._text().encode()

    def build(self, target: Target) -> Binary:
        from cuda.core import Program, ProgramOptions

        try:
            options = ProgramOptions(arch=f"sm_{target.capability}", std="c++17")
            return Binary(bytes(Program(self._text(), "c++", options).compile("cubin").code))
        except Exception as error:  # NVRTC may fail to load, or be too old for the GPU.
            raise TrtgenError(
                f"NVRTC failed: {error}\nRun: pip install -U 'nvidia-cuda-nvrtc>=13,<14'"
            ) from error

    def _text(self) -> str:
        macros = [f"#define {name} {value}" for name, value in self.constants.items()]
        return "\n".join([*macros, *(path.read_text("utf-8") for path in self.files)])


def power_of_two(number: int) -> int:
    """Round up to a power of two."""
    return 1 << (number - 1).bit_length()


@cache
def _version(*packages: str) -> str:
    """Return the versions of those of the packages that are installed."""
    installed = [found for name in packages for found in metadata.distributions(name=name)]
    return " ".join(distribution.version for distribution in installed)
