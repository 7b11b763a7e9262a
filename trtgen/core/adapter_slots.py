"""Which LoRA adapter is in each of the device's slots. The least recently used is evicted."""

from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass

from trtgen.core.sequence import Sequence
from trtgen.core.step import Step
from trtgen.engine.adapter import LoraAdapter
from trtgen.executor.protocol import AdapterMemory
from trtgen.kernels.span import AdapterPages


@dataclass(slots=True)
class AdapterSlot:
    index: int
    pages: AdapterPages
    upload: Future[None]
    num_running: int = 0  # The running sequences that use it.


class AdapterSlots:
    def __init__(self, memory: AdapterMemory) -> None:
        self._memory = memory
        # The keys are the adapters' digests, and the first is evicted first.
        self._slots: OrderedDict[bytes, AdapterSlot] = OrderedDict()
        # The scheduler sets this while nothing decodes, as waiting then holds up no stream.
        self.may_block = False

    def preload(self, adapters: Iterable[LoraAdapter]) -> None:
        """Fill the empty slots before the first request, which then need not wait for an upload."""
        for adapter in adapters:
            if len(self._slots) < self._memory.pool.num_slots and adapter.digest not in self._slots:
                self._upload(adapter)
        for slot in self._slots.values():
            slot.upload.result()

    def make_resident(self, sequence: Sequence) -> bool:
        """Tell whether the sequence's adapter is on the device. If not, start to upload it."""
        adapter = sequence.adapter
        if adapter is None:
            return True
        slot = self._slots.get(adapter.digest) or self._upload(adapter)
        if slot is None or not (self.may_block or slot.upload.done()):
            return False
        slot.upload.result()
        return True

    def acquire(self, sequence: Sequence) -> None:
        """Keep the sequence's resident adapter in its slot until `release`."""
        if sequence.adapter:
            self._slots[sequence.adapter.digest].num_running += 1

    def release(self, sequence: Sequence) -> None:
        if sequence.adapter:
            self._slots[sequence.adapter.digest].num_running -= 1
            self._slots.move_to_end(sequence.adapter.digest)

    def assign(self, step: Step) -> None:
        """Give each span of a scheduled step the pages of its sequence's adapter."""
        for sequence, span in zip(step.sequences, step.batch.spans, strict=True):
            if sequence.adapter:
                span.adapter = self._slots[sequence.adapter.digest].pages
                step.batch.has_adapters = True

    def _upload(self, adapter: LoraAdapter) -> AdapterSlot | None:
        """Return the adapter's new slot, or None if running sequences use all slots."""
        pool = self._memory.pool
        index = len(self._slots)
        if index == pool.num_slots:
            idle = (digest for digest, slot in self._slots.items() if not slot.num_running)
            evicted = next(idle, None)
            if evicted is None:
                return None
            index = self._slots.pop(evicted).index
        pages = AdapterPages(index * pool.pages_per_slot, len(adapter.pages))
        slot = AdapterSlot(index, pages, self._memory.upload(pages.first, adapter.pages))
        self._slots[adapter.digest] = slot
        return slot
