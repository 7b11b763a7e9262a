"""Which sequence holds which block of the KV cache, and prefix caching.

A block that is filled is known by a hash of its tokens and of all before them.
"""

from array import array
from hashlib import sha256

from trtgen.core.kv_cache.block_pool import BlockPool
from trtgen.core.sequence import Sequence
from trtgen.executor.limits import Limits
from trtgen.kernels.span import BLOCK_SIZE, blocks_for


class KvCache:
    """For a model whose layers all attend to every position. recent.py extends it to the others."""

    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self._limits, self._prefix_caching = limits, prefix_caching
        self.pool = BlockPool(limits.blocks)
        self._is_output = [False] * limits.blocks  # it holds tokens that were generated

    def admit(self, sequence: Sequence, running: int) -> bool:
        """Give it blocks for its tokens, cached ones first, if those `running` can still grow."""
        shared = self._find_prefix(sequence)
        known = len(shared)
        while shared and not self._may_resume(sequence, shared):
            shared.pop()
        if not self._has_room(sequence, shared, running):
            return False
        self._resume(sequence, shared, known)
        self._extend(sequence, blocks_for(len(sequence.tokens)) - len(shared))
        return True

    def grow(self, sequence: Sequence, end: int) -> bool:
        """For a span up to `end` that may pass its tokens. False if too few blocks are free."""
        if (needed := blocks_for(end) - len(sequence.block_table)) > self.pool.free:
            return False
        self._extend(sequence, needed)
        return self.reserve(sequence, end) == end

    def reserve(self, sequence: Sequence, end: int) -> int:
        """For a span up to `end`, within its block table. The result is where that has to end."""
        sequence.room = len(sequence.block_table) * BLOCK_SIZE
        return end

    def slide(self, running: list[Sequence]) -> None:
        """Between two steps: take back the blocks that no later span reads."""

    def offer(self, sequence: Sequence, positions: int) -> None:
        """Cache the blocks that submitted steps fill among its first positions."""
        first, sequence.offered = sequence.offered, positions // BLOCK_SIZE
        for index in range(first, sequence.offered) if self._prefix_caching else ():
            self._cache(sequence, index)

    def release(self, sequence: Sequence, invalid: bool) -> None:
        for block in reversed(sequence.block_table):  # a prefix outlasts what follows it
            if invalid:
                self.pool.forget(block)
            self.pool.give_back(block)
        sequence.block_table, sequence.computed = array("i"), 0

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        """The last token is always computed, for its logits."""
        blocks: list[int] = []
        wanted = self._prefix_caching and sequence.logits is None and not sequence.unscored
        for index in range((len(sequence.tokens) - 1) // BLOCK_SIZE if wanted else 0):
            if (block := self.pool.cached.get(_hash(sequence, index))) is None:
                break
            blocks.append(block)
        return blocks

    def _may_resume(self, sequence: Sequence, shared: list[int]) -> bool:
        # Other chunks round differently. So that a seed repeats its text when it runs alone, it
        # only continues an earlier answer, or shares with a sequence that runs beside it.
        if sequence.repeatable and not sequence.samples:
            return self.pool.users[shared[-1]] > 0 or self._is_output[shared[-1]]
        return True

    def _has_room(self, sequence: Sequence, shared: list[int], running: int) -> bool:
        new = blocks_for(len(sequence.tokens)) - len(shared)
        return new + self.pool.free_among(shared) + running <= self.pool.free

    def _resume(self, sequence: Sequence, shared: list[int], known: int) -> None:
        """It has its first `known` blocks in common with an earlier one, and goes on from these."""
        sequence.block_table = array("i", map(self.pool.share, shared))
        sequence.computed = sequence.room = len(shared) * BLOCK_SIZE
        sequence.offered = len(shared)

    def _extend(self, sequence: Sequence, blocks: int) -> None:
        for _ in range(blocks):
            sequence.block_table.append(self.pool.take())

    def _cache(self, sequence: Sequence, index: int) -> None:
        self.pool.cache(block := sequence.block_table[index], _hash(sequence, index))
        self._is_output[block] = (index + 1) * BLOCK_SIZE > len(sequence.prompt)


def _hash(sequence: Sequence, index: int) -> bytes:
    """Of a block, after those before it. A collision would let one client read another's prefix."""
    hashes = sequence.hashes
    if index == len(hashes):
        before = hashes[-1] if hashes else _root(sequence)
        tokens = array("i", sequence.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE])
        hashes.append(sha256(before + tokens.tobytes()).digest())
    return hashes[index]


def _root(sequence: Sequence) -> bytes:
    return sha256(repr((sequence.params.cache_salt, sequence.long_rope)).encode()).digest()
