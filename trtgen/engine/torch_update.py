"""Converting torch tensors to an engine's dtype on their own device, as convert.py does in NumPy.

Only a caller who passes torch tensors makes trtgen import this.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from trtgen.errors import ArgumentError
from trtgen.graph.builder import DType
from trtgen.models.quantized.arrays import Floats, blocks
from trtgen.models.state_dict import StateDict

BLOCKS_AT_ONCE = 64  # These are 16 million weights, which bounds the temporary memory.


class TorchConverter:
    def __init__(self, state: StateDict, names: Sequence[str], lm_head: str, dtype: DType) -> None:
        self._state = state
        self._names = names
        self._lm_head = lm_head
        self._dtype: torch.dtype = getattr(torch, dtype.name)
        if lm_head in names:
            head = state.arranged(lm_head)
            sums = [head[rows].sum(0, dtype=torch.float32) for rows in _row_blocks(head)]
            total = torch.stack(sums).sum(0)
            self._mean_row = (total / len(head)).to(self._dtype)
            extremes = torch.stack([head.amin(0), head.amax(0)]).float() - self._mean_row.float()
            require_in_range({lm_head: extremes}, dtype)

    def blocks(self) -> Iterator[tuple[str, int, torch.Tensor]]:
        """Yield a stored tensor's name, a byte offset in it, and the values that belong there."""
        for name in self._names:
            tensor = self._state.arranged(name)
            row_bytes = math.prod(tensor.shape[1:]) * self._dtype.itemsize
            for rows in _row_blocks(tensor):
                values = tensor[rows]
                if name == self._lm_head:
                    values = values.float() - self._mean_row.float()
                yield name, rows.start * row_bytes, values.to(self._dtype).contiguous()
            if name == self._lm_head:
                yield "head.mean", 0, self._mean_row

    def multiply(self, name: str, vectors: list[Floats]) -> list[Floats] | None:
        """Multiply a stored matrix by each vector. Return None unless it is one of these."""
        if name not in self._names:
            return None
        matrix = self._state.arranged(name).to(self._dtype).float()
        on_device = [torch.from_numpy(vector).to(matrix.device) for vector in vectors]
        return [(matrix * x).sum(1).cpu().numpy() for x in on_device]  # `@` might use TF32.


def require_in_range(tensors: Mapping[str, torch.Tensor], dtype: DType) -> None:
    """Refuse values that are not finite, or would not be in `dtype`."""
    largest = torch.finfo(getattr(torch, dtype.name)).max
    # The checks of all tensors are queued before the first result is waited for.
    extremes = {name: torch.stack(torch.aminmax(tensor)) for name, tensor in tensors.items()}
    for name, pair in extremes.items():
        lowest, highest = pair.tolist()
        if not (math.isfinite(lowest) and math.isfinite(highest)):
            raise ArgumentError(f"{name} holds NaN or infinity.")
        if max(-lowest, highest) > largest:
            raise ArgumentError(f"{name} overflows {dtype}. Load the model with dtype bfloat16.")


def _row_blocks(tensor: torch.Tensor) -> Iterator[slice]:
    return blocks(len(tensor), math.prod(tensor.shape[1:]), times=BLOCKS_AT_ONCE)
