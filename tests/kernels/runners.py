"""Running launches on named arrays, in Triton's interpreter or on a GPU."""

import importlib

import numpy as np

from trtgen.engine import compiler
from trtgen.kernels.compile import Binary, Target

SMALL_GPU = Target("A small GPU", 86, 4, 99 * 1024)


def with_scratch(arrays, launches):
    """Memory for partial results starts as NaN, as nothing may rely on what it holds."""
    sizes = {}
    for launch in launches:
        kinds = {value: launch.kernel.types.get(name) for name, value in launch.arguments.items()}
        for name, size in launch.scratch.items():
            kind, most = sizes.get(name, (None, 4))
            sizes[name] = kinds.get(name) or kind, max(size, most)
    fills = {"*fp32": np.float32("nan"), "*fp16": np.float16("nan")}
    for name, (kind, size) in sizes.items():
        fill = fills.get(kind, np.int32(0))
        arrays.setdefault(name, np.full(-(-size // 4) * 4 // fill.itemsize, fill))
    return arrays


@np.errstate(all="ignore")  # rows that only pad a tile divide zero by zero
def interpret(arrays, launches):
    """For a process that was started with TRITON_INTERPRET=1."""
    import torch

    def tensor(x):
        if x.dtype.name != "bfloat16":
            return torch.from_numpy(x)
        return torch.from_numpy(x.view("i2")).view(torch.bfloat16)

    tensors = {name: tensor(x) for name, x in with_scratch(arrays, launches).items()}
    for kernel, grid, arguments, _ in launches:
        function = getattr(importlib.import_module(kernel.module), kernel.function)
        known = dict.fromkeys(kernel.types, torch.zeros(1)) | kernel.constants | {"EARLY": False}
        known |= {k: tensors[v] if isinstance(v, str) else v for k, v in arguments.items()}
        function[(grid,)](**{name: known[name] for name in function.arg_names})
    return arrays


class OnGpu:
    def __init__(self, gpu):
        self.gpu, self.target = gpu, gpu.target

    def __call__(self, arrays, launches):
        from trtgen.executor.cuda.programs import Module

        gpu, kernels = self.gpu, {launch.kernel.name: launch.kernel for launch in launches}
        binaries = compiler.build_all(list(kernels.values()), gpu.target, 1)
        modules = {name: Module(gpu, Binary(*b)) for name, b in zip(kernels, binaries, strict=True)}
        padded = {
            name: np.pad(np.ravel(x).view(np.uint8), (0, -x.nbytes % 4))
            for name, x in with_scratch(arrays, launches).items()
        }
        at = {name: gpu.uploaded(x) for name, x in padded.items()}
        for kernel, grid, arguments, _ in launches:
            values = {k: at[v] if isinstance(v, str) else v for k, v in arguments.items()}
            modules[kernel.name].launch_triton(kernel.function, grid, values)
        return {
            name: np.ndarray(x.shape, x.dtype, gpu.download(at[name], len(padded[name]) // 4))
            for name, x in arrays.items()
        }
