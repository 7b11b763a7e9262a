"""The KV cache of a model with recent blocks: sliding windows, or recurrent states.

A sequence holds only the recent blocks that its next span needs. The ones that it gives back stay
cached, and a prefix counts as cached only with those before its end. There is room for few of them,
so a sequence has **checkpoints**: the ends of the prefixes that a later prompt is likely to share.
Blocks that serve neither a checkpoint nor its latest block boundary are the first to go.
"""

from array import array

from trtgen.core.kv_cache.block_pool import BlockPool
from trtgen.core.kv_cache.manager import KvCache
from trtgen.core.sequence import Sequence
from trtgen.executor.limits import Limits
from trtgen.kernels.span import BLOCK_SIZE, blocks_for

REWRITTEN = 16  # tokens at a prompt's end, which a template may render otherwise in the next turn
SPARE_STATES = 0.05  # the share that is left for snapshots when as many sequences run as can


def kv_cache_for(limits: Limits, prefix_caching: bool) -> KvCache:
    if not limits.num_hybrid_blocks:
        return KvCache(limits, prefix_caching)
    return (StateCache if limits.recurrent else WindowCache)(limits, prefix_caching)


class RecentCache(KvCache):
    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        super().__init__(limits, prefix_caching)
        self.recent = BlockPool(limits.num_hybrid_blocks)

    def slide(self, running: list[Sequence]) -> None:
        reach = self._limits.window - 1
        for sequence in running:
            if (first := (sequence.computed - reach) // BLOCK_SIZE) > sequence.passed:
                self.offer(sequence, min(sequence.computed, len(sequence.tokens)))
                self._pass(sequence, first)

    def release(self, sequence: Sequence, invalid: bool) -> None:
        for key in sequence.hashes if invalid else ():
            self.recent.forget(self.recent.cached.get(key, -1))
        for block in reversed(_table(sequence)[sequence.passed :]):
            if block >= 0:
                self.recent.give_back(block)
        sequence.hybrid_table = None
        super().release(sequence, invalid)

    def _pass(self, sequence: Sequence, first: int) -> None:
        """Give back those before the index `first`."""
        table, checkpoints = _table(sequence), list(map(self._before, sequence.checkpoints))
        for index in range(sequence.passed, first):
            if table[index] >= 0:
                self.recent.give_back(table[index])
                table[index] = -1
            if 0 < index <= len(sequence.hashes) and not any(index - 1 in c for c in checkpoints):
                self.recent.demote(sequence.hashes[index - 1])
        sequence.passed = first

    def _before(self, blocks: int) -> range:
        """The indices of the recent blocks that a span reads, if it starts after so many blocks."""
        return range(max(0, blocks - blocks_for(self._limits.window - 1)), blocks)

    def _recent_of(self, sequence: Sequence, shared: list[int]) -> list[int]:
        return [self.recent.cached[sequence.hashes[index]] for index in self._before(len(shared))]

    def _may_resume(self, sequence: Sequence, shared: list[int]) -> bool:
        keys = (sequence.hashes[index] for index in reversed(self._before(len(shared))))
        found = all(key in self.recent.cached for key in keys)
        return found and super()._may_resume(sequence, shared)

    def _resume(self, sequence: Sequence, shared: list[int], known: int) -> None:
        super()._resume(sequence, shared, known)
        recent, sequence.passed = self._recent_of(sequence, shared), self._before(len(shared)).start
        sequence.hybrid_table = array("i", [-1] * sequence.passed)
        sequence.hybrid_table.extend(map(self.recent.share, recent))
        ends = len(sequence.prompt) - REWRITTEN, len(sequence.prompt), len(sequence.tokens)
        checkpoints = known, *((end - 1) // BLOCK_SIZE for end in ends), len(shared)
        sequence.checkpoints = checkpoints if self._prefix_caching else ()

    def _extend(self, sequence: Sequence, blocks: int) -> None:
        super()._extend(sequence, blocks)
        _table(sequence).extend([-1] * blocks)


class WindowCache(RecentCache):
    """A span has a recent block for each of its positions, and for the window before them."""

    def reserve(self, sequence: Sequence, end: int) -> int:
        while sequence.room < end and self.recent.free:
            _table(sequence)[sequence.room // BLOCK_SIZE] = self.recent.take()
            sequence.room += BLOCK_SIZE
        return min(end, sequence.room)

    def _has_room(self, sequence: Sequence, shared: list[int], running: int) -> bool:
        """For its window. The chunks of its prompt make do with what is free."""
        needed = blocks_for(len(sequence.tokens)) - len(shared)
        needed += self.recent.free_among(self._recent_of(sequence, shared))
        needed = min(needed, self._limits.window_blocks)
        return needed + running <= self.recent.free and super()._has_room(sequence, shared, running)

    def _cache(self, sequence: Sequence, index: int) -> None:
        super()._cache(sequence, index)
        if (block := _table(sequence)[index]) >= 0:  # queued steps may be a window ahead
            self.recent.cache(block, sequence.hashes[index])


class StateCache(RecentCache):
    """A sequence needs one state. At a block boundary it leaves a snapshot, if another is free."""

    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        super().__init__(limits, prefix_caching)
        self._most_running = int(limits.num_hybrid_blocks * (1 - SPARE_STATES))
        self._unwritten: set[int] = set()  # cached by the step that is being filled

    def reserve(self, sequence: Sequence, end: int) -> int:
        table, recent = _table(sequence), self.recent
        first, last = sequence.room // BLOCK_SIZE, (end - 1) // BLOCK_SIZE
        if last < first:
            return end
        if recent.free:
            table[last] = recent.take()
            for blocks in sequence.checkpoints:
                if first < blocks <= last and table[blocks - 1] < 0 and recent.free:
                    table[blocks - 1] = recent.take()
        elif first and sequence.computed == sequence.room and self._owns(table, table[first - 1]):
            recent.forget(table[first - 1])  # one token takes the state over the boundary, in place
            table[first], end = recent.share(table[first - 1]), sequence.computed + 1
        else:
            return sequence.room
        sequence.room = blocks_for(end) * BLOCK_SIZE
        return end

    def slide(self, running: list[Sequence]) -> None:
        super().slide(running)
        self._unwritten.clear()

    def _owns(self, table: "array[int]", block: int) -> bool:
        return self.recent.users[block] == table.count(block)

    def _pass(self, sequence: Sequence, first: int) -> None:
        """It keeps a snapshot until the host has its tokens, which its hash needs."""
        super()._pass(sequence, min(first, sequence.offered))

    def _has_room(self, sequence: Sequence, shared: list[int], running: int) -> bool:
        """For its state and a snapshot. If this step writes the one that it needs, it waits."""
        start = self._recent_of(sequence, shared)
        return (
            running < self._most_running
            and self.recent.free_among(start) + 2 <= self.recent.free
            and self._unwritten.isdisjoint(start)
            and super()._has_room(sequence, shared, running)
        )

    def _cache(self, sequence: Sequence, index: int) -> None:
        super()._cache(sequence, index)
        block, *following = _table(sequence)[index : index + 2]
        if block >= 0 and block not in following:
            self.recent.cache(block, sequence.hashes[index])
            self._unwritten.add(block)


def _table(sequence: Sequence) -> "array[int]":
    assert sequence.hybrid_table is not None
    return sequence.hybrid_table
