"""Triton's interpreter, for a process that was started with TRITON_INTERPRET=1."""

import importlib

import numpy as np


@np.errstate(all="ignore")  # rows that only pad a tile divide zero by zero
def interpret(arrays, launches):
    """Each launch is a kernel, its grid and its arguments. A string stands for that array."""
    import torch

    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    for kernel, grid, values in launches:
        function = getattr(importlib.import_module(kernel.module), kernel.function)
        known = {**kernel.constants, **{k: tensors.get(v, v) for k, v in values.items()}}
        function[(grid,)](**{name: known[name] for name in function.arg_names})
    return arrays
