"""How the tensors of a graph or a plan are described."""

from typing import NamedTuple

from trtgen.graph.builder import DType

DYNAMIC = -1

Size = tuple[int, ...]
Profile = dict[str, tuple[Size, Size]]  # the least and the most that each input may be


class Tensor(NamedTuple):
    dtype: DType
    size: Size
