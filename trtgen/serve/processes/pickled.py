"""Pickles whose large fields are not copied.

A request with images can have hundreds of megabytes, and each copy of those would stall all streams
for as many milliseconds. So large fields stay outside the pickle, as its out-of-band buffers.
"""

import io
import pickle
from collections.abc import Sequence
from typing import IO, Any, NamedTuple, Self, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from trtgen.child import HEADER_BYTES, read_message
from trtgen.models.encoders.crop import Crop

T = TypeVar("T")

LARGE_BYTES = 4096
Buffer = bytes | bytearray | memoryview

_out_of_band_types: set[type] = {Crop}


def out_of_band(record_type: type[T]) -> type[T]:
    """Keep the large bytes of a NamedTuple or a Struct outside its pickles.

    They are put back as they arrive, so in the front end those fields may hold a memoryview.
    """
    _out_of_band_types.add(record_type)
    return record_type


class Pickled(NamedTuple):
    """A pickle and its out-of-band buffers."""

    data: Buffer
    buffers: Sequence[Buffer]

    @classmethod
    def of(cls, value: Any) -> Self:
        file = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        _Pickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
        return cls(file.getvalue(), [buffer.raw() for buffer in buffers])

    @classmethod
    def read(cls, stream: IO[bytes]) -> Self:
        """Wait for all of `messages`. Raise EOFError if the other process is gone."""
        data, *buffers = [read_message(stream) for _ in range(int.from_bytes(read_message(stream)))]
        return cls(data, buffers)

    def messages(self) -> list[Buffer]:
        """Return the messages to send. The first is the number of the others."""
        return [(1 + len(self.buffers)).to_bytes(HEADER_BYTES), self.data, *self.buffers]

    def load(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) not in _out_of_band_types:
            return NotImplemented
        fields = astuple(value) if isinstance(value, Struct) else value
        return type(value), tuple(pickle.PickleBuffer(f) if _is_large(f) else f for f in fields)


def _is_large(field: Any) -> bool:
    return isinstance(field, Buffer) and len(field) >= LARGE_BYTES
