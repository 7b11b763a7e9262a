"""Who holds which block of the KV cache, and prefix caching.

A full block is known by a hash of its tokens and of all before them. Any number of sequences share
it. When the last lets go, it stays until its place is needed, and the least recently used go first.
"""

from array import array
from collections import OrderedDict
from hashlib import sha256

from trtgen.core.sequence import Sequence
from trtgen.kernels.span import BLOCK_SIZE, blocks_for


class BlockPool:
    def __init__(self, blocks: int, prefix_caching: bool) -> None:
        self._prefix_caching = prefix_caching
        self.users = [0] * blocks
        self._empty = list(reversed(range(blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, and without a user
        self._blocks: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._is_output = [False] * blocks  # it holds tokens that were generated

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Give it blocks for all its tokens, the cached ones first, if `spare` more stay free."""
        shared = self._find_prefix(sequence)
        new = blocks_for(len(sequence.tokens)) - len(shared)
        if new + sum(not self.users[block] for block in shared) + spare > self.free:
            return False
        for block in shared:
            self._idle.pop(block, None)
            self.users[block] += 1
        sequence.block_table, sequence.computed = array("i", shared), len(shared) * BLOCK_SIZE
        sequence.offered = len(shared)
        return self.grow(sequence, len(sequence.tokens))

    def grow(self, sequence: Sequence, positions: int) -> bool:
        """False means that too few blocks are free."""
        if (needed := blocks_for(positions) - len(sequence.block_table)) > self.free:
            return False
        for _ in range(needed):
            if not self._empty:
                self._forget(next(iter(self._idle)))
            sequence.block_table.append(block := self._empty.pop())
            self.users[block] = 1
        return True

    def offer(self, sequence: Sequence, positions: int) -> None:
        """Cache the full blocks among its first positions, which submitted steps fill."""
        first, sequence.offered = sequence.offered, positions // BLOCK_SIZE
        for index in range(first, sequence.offered) if self._prefix_caching else ():
            key = _hash(sequence, index)
            if key in self._blocks:  # it was computed twice, and the newer block takes over
                self._forget(self._blocks[key])
            self._blocks[key] = block = sequence.block_table[index]
            self._hashes[block] = key
            self._is_output[block] = (index + 1) * BLOCK_SIZE > len(sequence.prompt)

    def release(self, sequence: Sequence, spoiled: bool = False) -> None:
        """Steps run in order, so the next user's writes come after any that are still queued."""
        for block in reversed(sequence.block_table):  # a prefix outlasts what follows it
            if spoiled and block in self._hashes:
                self._forget(block)
            self.users[block] -= 1
            if not self.users[block]:
                if block in self._hashes:
                    self._idle[block] = None
                else:
                    self._empty.append(block)
        sequence.block_table, sequence.computed = array("i"), 0

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        """The last token is always computed, for its logits."""
        blocks: list[int] = []
        wanted = self._prefix_caching and sequence.logits is None and not sequence.unscored
        for index in range((len(sequence.tokens) - 1) // BLOCK_SIZE if wanted else 0):
            if (block := self._blocks.get(_hash(sequence, index))) is None:
                break
            blocks.append(block)
        # Other chunks round differently. So that a seed repeats its text when it runs alone, it
        # only continues an earlier answer, or shares with a sequence that runs beside it.
        while sequence.repeatable and blocks and not sequence.samples:
            if self.users[blocks[-1]] or self._is_output[blocks[-1]]:
                break
            blocks.pop()
        return blocks

    def _forget(self, block: int) -> None:
        del self._blocks[self._hashes.pop(block)]
        if block in self._idle:
            del self._idle[block]
            self._empty.append(block)


def _hash(sequence: Sequence, index: int) -> bytes:
    """Of a block, after those before it. A collision would let one client read another's prefix."""
    hashes = sequence.hashes
    if index == len(hashes):
        before = hashes[-1] if hashes else _root(sequence)
        tokens = array("i", sequence.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE])
        hashes.append(sha256(before + tokens.tobytes()).digest())
    return hashes[index]


def _root(sequence: Sequence) -> bytes:
    return sha256(repr((sequence.params.cache_salt, sequence.long)).encode()).digest()
