"""How a batch reaches the GPU, without a copy for the host to launch or wait for.

The host writes a message into a ring in pinned memory. A step's first kernel reads it, and puts
each of its sections at a fixed address, where the captured kernels expect it. Behind a section it
leaves zeros, which every kernel takes for padding.
"""

import struct
from array import array
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.programs import Module
from trtgen.kernels.compile import CudaSource

THREADS, MOST_SECTIONS, WORD = 512, 16, 4
SMALLEST_RING = 2**17  # words
SOURCE = CudaSource(
    (Path(__file__).with_name("fetch.cu"),), {"THREADS": THREADS, "MOST_SECTIONS": MOST_SECTIONS}
)

Message = dict[str, list[int] | bytes]  # words of 32 bits, by section


class Inbox:
    """`sections` gives the most words of each, with "tokens" first."""

    def __init__(self, gpu: Gpu, module: Module, sections: Mapping[str, int], slots: int) -> None:
        self._gpu, self._module = gpu, module
        self.at = {name: gpu.zeros(words * WORD) for name, words in sections.items()}
        self.last_sampled = gpu.zeros(slots * WORD)
        self._size = 2 << max(SMALLEST_RING, sum(sections.values())).bit_length()
        ring, content = gpu.pinned(self._size * WORD)
        self._ring, self._cursor = content.cast("i"), gpu.zeros(WORD)
        table = gpu.uploaded(np.array([(address, 0) for address in self.at.values()], np.uint64))
        self._arguments = ring, self._size - 1, self._cursor, table, len(self.at), self.last_sampled
        self.sent = self.fetched = 0  # in words. The executor knows when they have been fetched.

    def fetch(self) -> None:
        """Queue the kernel. Each message needs one run of it, before the next is sent."""
        self._module.launch("fetch", (1,), THREADS, *self._arguments)

    def send(self, message: Message) -> None:
        words = array("i", bytes(WORD * len(self.at)))
        for index, name in enumerate(self.at):
            if section := message.get(name):
                if isinstance(section, list):  # several times as quick as making an array of it
                    section = struct.pack(f"{len(section)}i", *section)
                words.frombytes(section)
                words[index] = len(section) // WORD
        if self.sent + len(words) - self.fetched > self._size:
            self._gpu.synchronize()
            self.fetched = self.sent
        start = self.sent % self._size
        fits = min(len(words), self._size - start)
        self._ring[start : start + fits] = words[:fits]
        if fits < len(words):
            self._ring[: len(words) - fits] = words[fits:]
        self.sent += len(words)

    def reset(self) -> None:
        """Until the next message is sent, a fetch finds an empty one."""
        self._gpu.fill(self._cursor, 0, WORD)
        self._gpu.synchronize()
        self._ring[:] = array("i", bytes(WORD * self._size))
        self.sent = self.fetched = 0
