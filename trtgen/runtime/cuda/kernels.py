"""Compiling and launching our own kernels, which run around the engine."""

from array import array
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, NamedTuple

from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from trtgen.errors import TrtgenError
from trtgen.runtime.cuda.driver import Gpu, call

Grid = tuple[int, int, int]
Argument = int | tuple[int, ...]  # an address or a 64-bit integer, or a struct of them


class Source(NamedTuple):
    files: tuple[str, ...]
    constants: Mapping[str, object]

    def compile(self, capability: int) -> bytes:
        """Machine code. This needs no GPU."""
        macros = "".join(f"#define {name} {value}\n" for name, value in self.constants.items())
        parts = (files(__package__).joinpath(name).read_bytes() for name in self.files)
        source = b"\n".join([macros.encode(), *parts])
        cure = "Run: pip install -U 'nvidia-cuda-nvrtc>=13,<14'"
        try:
            program = call(nvrtc.nvrtcCreateProgram, source, b"trtgen.cu", 0, [], [])
        except RuntimeError as error:
            raise TrtgenError(f"NVRTC does not load: {error}\n{cure}") from error
        try:
            (failed,) = nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_%d" % capability])
            if failed:
                messages = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
                call(nvrtc.nvrtcGetProgramLog, program, messages)
                raise TrtgenError(f"NVRTC failed: {messages[:-1].decode()}\n{cure}")
            code = bytearray(call(nvrtc.nvrtcGetCUBINSize, program))
            call(nvrtc.nvrtcGetCUBIN, program, code)
            return bytes(code)
        finally:
            nvrtc.nvrtcDestroyProgram(program)


class Module:
    """Kernels on a GPU."""

    def __init__(self, gpu: Gpu, source: Source) -> None:
        self._stream = gpu.stream
        self._module = call(cu.cuModuleLoadData, source.compile(gpu.capability))
        gpu.on_close(cu.cuModuleUnload, self._module)
        self._kernels: dict[str, Any] = {}

    def launch(
        self,
        name: str,
        grid: Grid,
        threads: int,
        arguments: tuple[Argument, ...],
        together: bool = False,
    ) -> None:
        """With `together`, all blocks are resident at once, so they can wait for each other."""
        if name not in self._kernels:
            self._kernels[name] = call(cu.cuModuleGetFunction, self._module, name.encode())
        launch = self._kernels[name], *grid, threads, 1, 1, 0, self._stream
        values = [array("Q", each if isinstance(each, tuple) else [each]) for each in arguments]
        addresses = array("Q", [value.buffer_info()[0] for value in values])
        packed, _ = addresses.buffer_info()
        if together:
            call(cu.cuLaunchCooperativeKernel, *launch, packed)
        else:
            call(cu.cuLaunchKernel, *launch, packed, 0)
