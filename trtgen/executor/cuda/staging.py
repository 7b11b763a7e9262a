"""How a step's inputs reach the GPU, without a copy for the host to launch or wait for.

The host writes a packet of inputs into a ring in pinned memory, the staging buffer. The step's
first kernel, `prepare`, reads the packet and puts each input at a fixed address, where the captured
kernels expect it. Behind each input it leaves zeros, which every kernel takes for padding.
"""

import struct
from array import array
from collections.abc import Mapping

import numpy as np

from trtgen.errors import TrtgenError
from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.programs import Module
from trtgen.kernels.sampling.source import SLOT_BYTES
from trtgen.kernels.slots.source import MAX_INPUTS, PREPARE_THREADS

WORD = 4  # All inputs consist of 32-bit words.
MIN_RING_WORDS = 2**17

StepInputs = dict[str, list[int] | bytes]


class StagingBuffer:
    """The ring of packets on the host, and the GPU's address of each step input."""

    def __init__(
        self, gpu: Gpu, module: Module, input_sizes: Mapping[str, int], num_slots: int
    ) -> None:
        """Allocate the ring. `input_sizes` has the most words of each input, including "tokens"."""
        sizes = {"tokens": 0, "positions": input_sizes["tokens"], **input_sizes}
        if len(sizes) > MAX_INPUTS:
            raise TrtgenError(
                f"This model's steps need {len(sizes)} inputs, and the limit is {MAX_INPUTS}. "
                "It has too many kinds of attention layer."
            )
        self._gpu = gpu
        self._module = module
        self.addresses = {name: gpu.zeros(size * WORD) for name, size in sizes.items()}
        self.slots = gpu.zeros(num_slots * SLOT_BYTES)

        self._ring_words = 2 << max(MIN_RING_WORDS, sum(sizes.values())).bit_length()
        ring_address, ring = gpu.pinned(self._ring_words * WORD)
        self._ring = ring.cast("i")
        self._cursor = gpu.zeros(WORD)
        table = np.array([(address, 0) for address in self.addresses.values()], np.uint64)
        self._arguments = (
            ring_address,
            self._ring_words - 1,
            self._cursor,
            gpu.uploaded(table),
            len(table),
            self.slots,
        )
        self.words_sent = 0
        self.words_read = 0  # The executor raises this when a step has finished.

    def prepare(self) -> None:
        """Queue the kernel that reads a packet. Each packet needs one run of it."""
        self._module.launch("prepare", (1,), PREPARE_THREADS, *self._arguments)

    def send(self, inputs: StepInputs, keep_others: bool = False) -> None:
        """Write a packet. The inputs that it lacks become empty, unless `keep_others` is set."""
        packet = array("i", [-1 if keep_others else 0]) * len(self.addresses)
        for index, name in enumerate(self.addresses):
            if words := inputs.get(name):
                if isinstance(words, list):  # This is several times as quick as making an array.
                    words = struct.pack(f"{len(words)}i", *words)
                packet.frombytes(words)
                packet[index] = len(words) // WORD

        if self.words_sent + len(packet) - self.words_read > self._ring_words:
            self._gpu.synchronize()
            self.words_read = self.words_sent
        start = self.words_sent % self._ring_words
        fitting = min(len(packet), self._ring_words - start)
        self._ring[start : start + fitting] = packet[:fitting]
        if fitting < len(packet):
            self._ring[: len(packet) - fitting] = packet[fitting:]
        self.words_sent += len(packet)

    def reset(self) -> None:
        """Empty the ring. Until a packet is sent, `prepare` then finds only empty ones."""
        self._gpu.fill(self._cursor, 0, WORD)
        self._gpu.synchronize()
        self._ring[:] = array("i", bytes(WORD * self._ring_words))
        self.words_sent = self.words_read = 0
