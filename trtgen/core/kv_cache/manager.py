"""The KV cache manager: block tables and prefix caching.

The prefix cache knows a full block by a hash of its tokens and of all tokens before them.
"""

from array import array
from hashlib import sha256

from trtgen.core.kv_cache.block_pool import BlockPool
from trtgen.core.sequence import Sequence, SequenceBlocks
from trtgen.executor.limits import Limits
from trtgen.executor.protocol import DrafterInfo
from trtgen.kernels.span import BLOCK_SIZE, blocks_for


class KVCacheManager:
    """Manages the blocks of full attention. hybrid.py adds sliding windows and recurrent states."""

    def __init__(self, limits: Limits, prefix_caching: bool, drafter: DrafterInfo | None) -> None:
        self.prefix_caching = prefix_caching
        self.pool = BlockPool(limits.num_blocks)
        self._limits = limits
        self._hash_lookahead = drafter.hash_lookahead if drafter else 0

    @property
    def usage(self) -> float:
        """The share of the KV cache that running sequences hold."""
        return self.pool.usage

    def admit(self, sequence: Sequence, num_running: int) -> bool:
        """Give a waiting sequence the blocks for its tokens, starting with its cached prefix.

        Return False, and take nothing, unless each running sequence can still grow by a block.
        """
        long_rope = len(sequence.tokens) > self._limits.longrope_threshold
        if long_rope != sequence.blocks.long_rope:
            sequence.blocks = SequenceBlocks(long_rope=long_rope)
        prefix = self._find_prefix(sequence)
        num_common = len(prefix)
        while prefix and not self._can_resume(sequence, len(prefix)):
            prefix.pop()
        if not self._has_room(sequence, prefix, num_running):
            return False
        self._resume(sequence, prefix, num_common)
        self.extend_table(sequence, len(sequence.tokens))
        return True

    def grow(self, sequence: Sequence, end: int, num_spare: int = 0) -> bool:
        """Allocate all that a decoding span needs for the positions below `end`.

        Return False if that is not possible with `num_spare` blocks left free.
        """
        return self.extend_table(sequence, end, num_spare) and self.reserve(sequence, end) == end

    def extend_table(self, sequence: Sequence, end: int, num_spare: int = 0) -> bool:
        """Make the block table reach `end`. Return False unless `num_spare` blocks stay free."""
        num_needed = blocks_for(end) - len(sequence.blocks.table)
        if num_needed > 0:
            if num_needed + num_spare > self.pool.num_free:
                return False
            self._append_blocks(sequence, num_needed)
        return True

    def reserve(self, sequence: Sequence, end: int) -> int:
        """Reserve cache space for the positions below `end`, which the block table must reach.

        Return the end actually reserved, which is smaller if a hybrid model's blocks run out.
        """
        sequence.blocks.num_allocated = len(sequence.blocks.table) * BLOCK_SIZE
        return end

    def free_passed_blocks(self, running: list[Sequence]) -> None:
        """Between two steps, free the blocks that no later span reads. Full attention has none."""

    def cache_full_blocks(self, sequence: Sequence, end: int) -> None:
        """Enter the full blocks below `end` into the prefix cache. Submitted steps fill them."""
        blocks = sequence.blocks
        num_full = min(end, len(sequence.tokens) - self._hash_lookahead) // BLOCK_SIZE
        for index in range(blocks.num_cached_blocks, num_full):
            blocks.num_cached_blocks = index + 1
            if self.prefix_caching:
                self._cache_block(sequence, index)

    def release(self, sequence: Sequence, invalid: bool) -> None:
        """Free a sequence's blocks. If they are `invalid`, the prefix cache drops them too."""
        blocks = sequence.blocks
        for block in reversed(blocks.table):  # A prefix is then evicted after what follows it.
            if invalid:
                self.pool.evict(block)
            self.pool.free(block)
        sequence.blocks = SequenceBlocks(hashes=blocks.hashes, long_rope=blocks.long_rope)
        sequence.num_computed = 0

    def max_prefix_blocks(self, sequence: Sequence) -> int:
        """Return the most blocks that a hit can have. The last token is computed for its logits."""
        return max(len(sequence.tokens) - max(self._hash_lookahead, 1), 0) // BLOCK_SIZE

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        """Return the blocks of the longest cached prefix."""
        prefix: list[int] = []
        if self.prefix_caching and not sequence.needs_every_row:
            for index in range(self.max_prefix_blocks(sequence)):
                block = self.pool.cached.get(self._prefix_hash(sequence, index))
                if block is None:
                    break
                prefix.append(block)
        return prefix

    def _can_resume(self, sequence: Sequence, num_blocks: int) -> bool:
        """Tell whether a sequence can resume after this many cached blocks, in every layer."""
        return True

    def _has_room(self, sequence: Sequence, prefix: list[int], num_running: int) -> bool:
        num_new = blocks_for(len(sequence.tokens)) - len(prefix)
        return num_new + self.pool.num_free_among(prefix) + num_running <= self.pool.num_free

    def _resume(self, sequence: Sequence, prefix: list[int], num_common: int) -> None:
        """Share the blocks of `prefix`. `num_common` is its length before `_can_resume` cut it."""
        sequence.num_computed = len(prefix) * BLOCK_SIZE
        sequence.blocks.table = array("i", map(self.pool.share, prefix))
        sequence.blocks.num_allocated = sequence.num_computed
        sequence.blocks.num_cached_blocks = len(prefix)

    def _append_blocks(self, sequence: Sequence, count: int) -> None:
        for _ in range(count):
            sequence.blocks.table.append(self.pool.allocate())

    def _cache_block(self, sequence: Sequence, index: int) -> None:
        self.pool.cache(sequence.blocks.table[index], self._prefix_hash(sequence, index))

    def _prefix_hash(self, sequence: Sequence, index: int) -> bytes:
        """Return a block's hash. The blocks before it must have been hashed.

        The hash is SHA-256, because a collision would let one client read another's prefix.
        """
        hashes = sequence.blocks.hashes
        if index == len(hashes):
            parent = hashes[-1] if hashes else _root_hash(sequence)
            start = index * BLOCK_SIZE
            end = start + BLOCK_SIZE + self._hash_lookahead
            block_hash = sha256(parent + array("i", sequence.tokens[start:end]).tobytes())
            for crop in sequence.request.crops:  # All images have the same token ids.
                if crop.start < end and start < crop.end:
                    block_hash.update(crop.digest + crop.start.to_bytes(4))
            hashes.append(block_hash.digest())
        return hashes[index]


def _root_hash(sequence: Sequence) -> bytes:
    adapter = sequence.adapter.digest if sequence.adapter else None
    scope = sequence.request.params.cache_salt, sequence.blocks.long_rope, adapter
    return sha256(repr(scope).encode()).digest()
