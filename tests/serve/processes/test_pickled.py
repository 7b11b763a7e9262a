"""Large fields on their way from a worker, through the front end, to the model process."""

import asyncio
import tracemalloc

import pytest

from trtgen.models.encoders.crop import Crop
from trtgen.serve.processes.channel import Child, connect_to_front_end, send_to_front_end
from trtgen.serve.responses_api.store import StoredItems

NUM_BYTES = 16 * 2**20


def values():
    pixels = bytes(range(256)) * (NUM_BYTES // 512)
    crop = Crop(1, 2, pixels, geometry=b"small", digest=b"digest", start=3)
    return [crop, crop, StoredItems(pixels[::-1], b"")]


def send_and_compare(*channel):
    parent = connect_to_front_end(*channel)
    send_to_front_end(parent, values())
    returned = parent.messages.get().load()
    send_to_front_end(parent, returned == values() and type(returned[0].pixels) is bytes)


def test_the_front_end_passes_large_fields_on_without_a_copy():
    uvloop = pytest.importorskip("uvloop")  # Before Python 3.12, asyncio copies what it writes.

    async def main():
        child = await Child.start(send_and_compare)
        tracemalloc.start()
        try:
            received = await child.receive()
            child.send(received)
            return await child.receive(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            child.kill()

    is_unchanged, peak_bytes = uvloop.run(asyncio.wait_for(main(), 60))
    assert is_unchanged
    assert peak_bytes < 1.25 * NUM_BYTES
