"""How the tensors of a graph or a plan are described."""

from typing import NamedTuple

from trtgen.graph.builder import DType

DYNAMIC = -1

Size = tuple[int, ...]
Profile = dict[str, tuple[Size, Size]]  # The smallest and the largest shape of each input.


class Tensor(NamedTuple):
    dtype: DType
    size: Size
