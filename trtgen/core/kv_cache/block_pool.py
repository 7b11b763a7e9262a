"""A pool of KV cache blocks, with reference counts and least-recently-used eviction."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Allocates blocks, and finds cached blocks by their prefix hashes.

    Any number of sequences may share a cached block.

    A cached block that nobody uses counts as free, but keeps its content until it is evicted.
    """

    def __init__(self, num_blocks: int) -> None:
        self.ref_counts = [0] * num_blocks
        self.cached: dict[bytes, int] = {}  # The cached blocks, by their prefix hashes.
        self._hashes: dict[int, bytes] = {}
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # The first is evicted first.

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def usage(self) -> float:
        """The share of the blocks that running sequences hold."""
        return 1 - self.num_free / len(self.ref_counts)

    def num_free_among(self, blocks: Iterable[int]) -> int:
        return sum(not self.ref_counts[block] for block in blocks)

    def allocate(self) -> int:
        if not self._empty:
            self.evict(next(iter(self._evictable)))
        block = self._empty.pop()
        self.ref_counts[block] = 1
        return block

    def share(self, block: int) -> int:
        """Add a reference to a block, and return the block."""
        self._evictable.pop(block, None)
        self.ref_counts[block] += 1
        return block

    def free(self, block: int) -> None:
        """Drop a reference. Steps run in order, so queued steps may still use the block."""
        self.ref_counts[block] -= 1
        if self.ref_counts[block]:
            return
        if block in self._hashes:
            self._evictable[block] = None
        else:
            self._empty.append(block)

    def cache(self, block: int, prefix_hash: bytes) -> None:
        """Enter a full block into the prefix cache. It replaces an older one with that hash."""
        if prefix_hash in self.cached:
            self.evict(self.cached[prefix_hash])
        self.cached[prefix_hash] = block
        self._hashes[block] = prefix_hash

    def demote(self, prefix_hash: bytes) -> None:
        """Make the block with this hash the next to be evicted, unless it is in use."""
        block = self.cached.get(prefix_hash, -1)
        if block in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def evict(self, block: int) -> None:
        """Remove a block from the prefix cache. Sequences that hold the block keep it."""
        if block in self._hashes:
            del self.cached[self._hashes.pop(block)]
        if block in self._evictable:
            del self._evictable[block]
            self._empty.append(block)
