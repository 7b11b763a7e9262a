"""The blocks of one kind: which are in use, which are cached, and which go next.

Any number of sequences share a cached block. When the last lets go, it stays until its place is
needed, and the least recently used go first.
"""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.users = [0] * blocks
        self.cached: dict[bytes, int] = {}  # by their hashes
        self._hashes: dict[int, bytes] = {}
        self._empty = list(reversed(range(blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, and without a user

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def free_among(self, blocks: Iterable[int]) -> int:
        return sum(not self.users[block] for block in blocks)

    def take(self) -> int:
        if not self._empty:
            self.forget(next(iter(self._idle)))
        self.users[block := self._empty.pop()] = 1
        return block

    def share(self, block: int) -> int:
        self._idle.pop(block, None)
        self.users[block] += 1
        return block

    def give_back(self, block: int) -> None:
        """Steps run in order, so the next user's writes come after any that are still queued."""
        self.users[block] -= 1
        if not self.users[block]:
            if block in self._hashes:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def cache(self, block: int, key: bytes) -> None:
        if key in self.cached:  # it was computed twice, and the newer block takes over
            self.forget(self.cached[key])
        self.cached[key], self._hashes[block] = block, key

    def demote(self, key: bytes) -> None:
        """Let it go first, unless it has a user."""
        if (block := self.cached.get(key, -1)) in self._idle:
            self._idle.move_to_end(block, last=False)

    def forget(self, block: int) -> None:
        if block in self._hashes:
            del self.cached[self._hashes.pop(block)]
        if block in self._idle:
            del self._idle[block]
            self._empty.append(block)
