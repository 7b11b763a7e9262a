"""KV cache managers for hybrid models, which have sliding windows or recurrent states.

Those layers use a second pool of blocks and a second block table, `hybrid_table`. A sequence holds
only the hybrid blocks that its next span needs. The ones that it frees stay cached, and a prefix is
a hit only if the hybrid blocks just before its end are cached too.

There is room for few hybrid blocks, so a sequence has **prefix boundaries**: the ends of the
prefixes that a later prompt is likely to share. The blocks that serve neither such a boundary nor
the sequence's latest full block are evicted first.
"""

from array import array

from trtgen.core.kv_cache.block_pool import BlockPool
from trtgen.core.kv_cache.manager import KVCacheManager
from trtgen.core.sequence import Sequence
from trtgen.executor.limits import Limits
from trtgen.executor.protocol import DrafterInfo
from trtgen.kernels.span import BLOCK_SIZE, blocks_for

NO_BLOCK = -1
# A chat template may render this many last tokens differently in the next turn.
NUM_REWRITTEN_TOKENS = 16
SPARE_STATES = 0.05  # The share of the states that is left for snapshots when the batch is full.


def kv_cache_manager(
    limits: Limits, prefix_caching: bool, drafter: DrafterInfo | None
) -> KVCacheManager:
    """Return the manager for the model's kinds of layer."""
    if not limits.num_hybrid_blocks:
        return KVCacheManager(limits, prefix_caching, drafter)
    if limits.recurrent:
        return RecurrentStateManager(limits, prefix_caching, drafter)
    return SlidingWindowManager(limits, prefix_caching, drafter)


class HybridKVCacheManager(KVCacheManager):
    """The base class of the managers for sliding windows and for recurrent states."""

    def __init__(self, limits: Limits, prefix_caching: bool, drafter: DrafterInfo | None) -> None:
        super().__init__(limits, prefix_caching, drafter)
        self.hybrid_pool = BlockPool(limits.num_hybrid_blocks)

    @property
    def usage(self) -> float:
        return max(self.pool.usage, self.hybrid_pool.usage)

    def free_passed_blocks(self, running: list[Sequence]) -> None:
        reach = self._limits.window - 1
        for sequence in running:
            first_needed = (sequence.num_computed - reach) // BLOCK_SIZE
            if first_needed > sequence.blocks.num_freed_hybrid:
                self.cache_full_blocks(sequence, sequence.num_computed)
                self._free_before(sequence, first_needed)

    def release(self, sequence: Sequence, invalid: bool) -> None:
        if invalid:
            for prefix_hash in sequence.blocks.hashes:
                self.hybrid_pool.evict(self.hybrid_pool.cached.get(prefix_hash, NO_BLOCK))
        for block in reversed(_hybrid_table(sequence)[sequence.blocks.num_freed_hybrid :]):
            if block != NO_BLOCK:
                self.hybrid_pool.free(block)
        super().release(sequence, invalid)

    def _free_before(self, sequence: Sequence, first_needed: int) -> None:
        """Free the hybrid blocks before an index, and demote those that serve no boundary."""
        blocks = sequence.blocks
        table = _hybrid_table(sequence)
        kept = [self._window_before(boundary) for boundary in blocks.prefix_boundaries]
        for index in range(blocks.num_freed_hybrid, first_needed):
            if table[index] != NO_BLOCK:
                self.hybrid_pool.free(table[index])
                table[index] = NO_BLOCK
            previous = index - 1  # The block at `index` may still serve the latest full block.
            if 0 <= previous < len(blocks.hashes) and not any(previous in each for each in kept):
                self.hybrid_pool.demote(blocks.hashes[previous])
        blocks.num_freed_hybrid = first_needed

    def _window_before(self, num_blocks: int) -> range:
        """Return the indices of the hybrid blocks that a span reads after so many full blocks."""
        return range(max(0, num_blocks - blocks_for(self._limits.window - 1)), num_blocks)

    def _cached_window(self, sequence: Sequence, num_blocks: int) -> list[int]:
        hashes = sequence.blocks.hashes
        return [self.hybrid_pool.cached[hashes[i]] for i in self._window_before(num_blocks)]

    def _can_resume(self, sequence: Sequence, num_blocks: int) -> bool:
        hashes = sequence.blocks.hashes
        indices = reversed(self._window_before(num_blocks))
        return all(hashes[index] in self.hybrid_pool.cached for index in indices)

    def _resume(self, sequence: Sequence, prefix: list[int], num_common: int) -> None:
        super()._resume(sequence, prefix, num_common)
        blocks = sequence.blocks
        window = self._cached_window(sequence, len(prefix))
        blocks.num_freed_hybrid = len(prefix) - len(window)
        blocks.hybrid_table = array("i", [NO_BLOCK] * blocks.num_freed_hybrid)
        blocks.hybrid_table.extend(map(self.hybrid_pool.share, window))
        blocks.num_prefill_tokens = len(sequence.tokens)
        if self.prefix_caching:
            prompt_length = len(sequence.request.prompt)
            blocks.prefix_boundaries = (
                len(prefix),  # This is the prefix that was found in the cache.
                num_common,  # This prefix would have been a hit, such as a system prompt.
                # The next turn of a chat shares this.
                (prompt_length - NUM_REWRITTEN_TOKENS - 1) // BLOCK_SIZE,
                (prompt_length - 1) // BLOCK_SIZE,  # The same prompt shares this if it comes again.
                self.max_prefix_blocks(sequence),  # The sequence resumes here if it is preempted.
            )

    def _append_blocks(self, sequence: Sequence, count: int) -> None:
        super()._append_blocks(sequence, count)
        _hybrid_table(sequence).extend([NO_BLOCK] * count)


class SlidingWindowManager(HybridKVCacheManager):
    """The KV cache manager for a model with sliding-window attention.

    A span has sliding-window blocks for its own positions and for the window before them.
    """

    def grow(self, sequence: Sequence, end: int, num_spare: int = 0) -> bool:
        num_needed = blocks_for(end - sequence.blocks.num_allocated)
        if num_needed > 0 and num_needed + num_spare > self.hybrid_pool.num_free:
            return False
        return super().grow(sequence, end, num_spare)

    def reserve(self, sequence: Sequence, end: int) -> int:
        blocks = sequence.blocks
        table = _hybrid_table(sequence)
        while blocks.num_allocated < end and self.hybrid_pool.num_free:
            table[blocks.num_allocated // BLOCK_SIZE] = self.hybrid_pool.allocate()
            blocks.num_allocated += BLOCK_SIZE
        return min(end, blocks.num_allocated)

    def _has_room(self, sequence: Sequence, prefix: list[int], num_running: int) -> bool:
        """Tell whether the hybrid pool can admit a sequence.

        One window must fit. The prompt's chunks make do with the blocks that are free.
        """
        num_needed = blocks_for(len(sequence.tokens)) - len(prefix)
        num_needed += self.hybrid_pool.num_free_among(self._cached_window(sequence, len(prefix)))
        num_needed = min(num_needed, self._limits.window_blocks)
        fits = num_needed + num_running <= self.hybrid_pool.num_free
        return fits and super()._has_room(sequence, prefix, num_running)

    def _cache_block(self, sequence: Sequence, index: int) -> None:
        super()._cache_block(sequence, index)
        block = _hybrid_table(sequence)[index]
        if block != NO_BLOCK:  # It is freed already if queued steps are a window ahead.
            self.hybrid_pool.cache(block, sequence.blocks.hashes[index])


class RecurrentStateManager(HybridKVCacheManager):
    """The KV cache manager for a model with recurrent layers.

    A hybrid block holds the recurrent state after the last computed position of its block.

    A sequence needs one live state. At a block boundary it moves on to a free one, and leaves the
    old one behind as a snapshot for the prefix cache.

    With a drafter, the host does not know in which block a decoding span falls. All the entries
    that such a span may touch then alias the live state, and only prompts leave snapshots.
    """

    def __init__(self, limits: Limits, prefix_caching: bool, drafter: DrafterInfo | None) -> None:
        super().__init__(limits, prefix_caching, drafter)
        self._has_drafter = drafter is not None
        self._max_running = int(limits.num_hybrid_blocks * (1 - SPARE_STATES))
        self._unwritten: set[int] = set()  # The snapshots of the step that is being filled.

    def reserve(self, sequence: Sequence, end: int) -> int:
        blocks = sequence.blocks
        table = _hybrid_table(sequence)
        pool = self.hybrid_pool
        first = blocks.num_allocated // BLOCK_SIZE
        last = (end - 1) // BLOCK_SIZE
        if last < first:
            return end
        if self._has_drafter and not sequence.is_prefilling:
            for index in range(first, last + 1):
                table[index] = pool.share(table[index - 1])
        elif pool.num_free:
            table[last] = pool.allocate()
            for boundary in blocks.prefix_boundaries:
                if first < boundary <= last and table[boundary - 1] == NO_BLOCK and pool.num_free:
                    table[boundary - 1] = pool.allocate()
        elif self._can_cross_in_place(sequence, first):
            pool.evict(table[first - 1])
            table[first] = pool.share(table[first - 1])
            end = sequence.num_computed + 1
        else:
            return blocks.num_allocated
        blocks.num_allocated = blocks_for(end) * BLOCK_SIZE
        return end

    def free_passed_blocks(self, running: list[Sequence]) -> None:
        super().free_passed_blocks(running)
        self._unwritten.clear()

    def _can_cross_in_place(self, sequence: Sequence, index: int) -> bool:
        """Whether one token can take the live state into the block at `index`, with no snapshot."""
        if not index or sequence.num_computed != index * BLOCK_SIZE:
            return False
        table = _hybrid_table(sequence)
        state = table[index - 1]
        return self.hybrid_pool.ref_counts[state] == table.count(state)

    def _free_before(self, sequence: Sequence, first_needed: int) -> None:
        """Free earlier states, but keep a snapshot until its tokens arrive and it is cached."""
        super()._free_before(sequence, min(first_needed, sequence.blocks.num_cached_blocks))

    def _has_room(self, sequence: Sequence, prefix: list[int], num_running: int) -> bool:
        """Tell whether the pool of recurrent states can admit a sequence.

        A state and a snapshot must fit, and this step must not write the one it starts from.
        """
        start = self._cached_window(sequence, len(prefix))
        return (
            num_running < self._max_running
            and self.hybrid_pool.num_free_among(start) + 2 <= self.hybrid_pool.num_free
            and self._unwritten.isdisjoint(start)
            and super()._has_room(sequence, prefix, num_running)
        )

    def _cache_block(self, sequence: Sequence, index: int) -> None:
        super()._cache_block(sequence, index)
        if self._has_drafter and (index + 1) * BLOCK_SIZE >= sequence.blocks.num_prefill_tokens:
            return  # This is the live state.
        state, *following = _hybrid_table(sequence)[index : index + 2]
        if state != NO_BLOCK and state not in following:
            self.hybrid_pool.cache(state, sequence.blocks.hashes[index])
            self._unwritten.add(state)


def _hybrid_table(sequence: Sequence) -> "array[int]":
    assert sequence.blocks.hybrid_table is not None
    return sequence.blocks.hybrid_table
