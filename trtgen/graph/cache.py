"""Writing new keys and values into the cache in place, and reading a window of it."""

from dataclasses import dataclass

from trtgen.graph.builder import FLOAT32, DType, Value
from trtgen.graph.inputs import UPDATED
from trtgen.graph.shapes import Shape
from trtgen.models.spec import Spec


@dataclass(frozen=True)
class Cache:
    spec: Spec
    dtype: DType
    capacity: int
    shape: Shape
    starts: Value  # the position of each row's first token
    columns: Value  # the positions in the window

    def window(self, name: str, new: Value, axis: int) -> Value:
        """The window of a plane whose positions lie along `axis`, with `new` written into it."""
        (_, rows, tokens, window), heads, dim = self.shape, self.spec.kv_heads, self.spec.head_dim
        # The scatter only writes along axis 2, so it may see each dimension as a head of width 1.
        lines, width = (heads, dim) if axis == 2 else (heads * dim, 1)
        size, new = [rows, lines, self.capacity, width], new.cast(self.dtype)
        old = new.graph.input(name, self.dtype, size)
        written = new.reshape(rows, lines, tokens, width)
        updated = old.op("TensorScatter", written, self.starts, name=name + UPDATED, axis=2)
        new.graph.output(updated, size)
        if tokens == window:  # such a chunk starts its prompt
            return new

        # If each key has one query and no rotation, a lone token is quicker read from where it is.
        # Nothing then waits for the scatters, and those of all layers share a kernel.
        bypass = rows == tokens == 1 and heads == self.spec.heads and not self.spec.rope
        plane = old if bypass else updated
        plane = (plane if axis == 2 else plane.reshape(rows, heads, dim, -1)).slice(axis, 0, window)
        if not bypass:
            return plane
        is_new = self.columns.op("Equal", self.starts.reshape(rows, 1, 1, 1), dtype=bool)
        is_new = is_new.transpose(0, 1, 3, 2) if axis == 2 else is_new
        return is_new.op("Where", new.cast(FLOAT32), plane.cast(FLOAT32), dtype=FLOAT32)
