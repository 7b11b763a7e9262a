"""Deciding whether the server has room for a request, in its queue and in its memory."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from trtgen.serve import limits
from trtgen.serve.errors import ApiError


class Admission:
    """Counts each client's open choices, which are those that run or wait to run.

    Any client may fill the `capacity`. Beyond it lies a reserve as large as the queue, in which a
    client gets room only while it has no more open choices than half of what is free there.
    So a client that floods the server leaves room for a newcomer, and so does that newcomer.
    """

    def __init__(self, max_batch: int, max_queue: int) -> None:
        self.capacity = max_batch + max_queue
        self.capacity_with_reserve = self.capacity + max_queue
        self.num_open = 0
        self._num_open_by_client = Counter[str]()

    def check_room(self, client: str, num_choices: int) -> None:
        if num_choices > self.capacity:
            raise ApiError(400, f"This server takes at most {self.capacity} choices at once.", "n")
        if self.num_open + num_choices <= self.capacity:
            return
        num_free = self.capacity_with_reserve - self.num_open
        if self._num_open_by_client[client] + num_choices > (num_free + 1) // 2:
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")

    @contextmanager
    def admit(self, client: str, num_choices: int) -> Iterator[None]:
        """Count the choices as open for the length of a `with` block, or refuse them."""
        self.check_room(client, num_choices)
        self._count(client, num_choices)
        try:
            yield
        finally:
            self._count(client, -num_choices)

    def _count(self, client: str, change: int) -> None:
        self.num_open += change
        self._num_open_by_client[client] += change
        if not self._num_open_by_client[client]:
            del self._num_open_by_client[client]


class MemoryBudget:
    """The bytes of waiting bodies, of open requests' pixels, and of unsent responses."""

    def __init__(self) -> None:
        self.num_bytes = 0


class MemoryLease:
    """One request's part of the memory budget."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._num_bytes = 0

    def add(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        self._budget.num_bytes += num_bytes

    def check(self) -> None:
        """Refuse the request if the budget is used up, unless the request holds little of it."""
        if self._budget.num_bytes > limits.MAX_HELD_BYTES and self._num_bytes > limits.SMALL_BYTES:
            message = (
                f"Over {limits.MAX_HELD_BYTES >> 20} MiB of bodies, images and unsent responses "
                "are held. Try again shortly, or stream a large response and read it as it comes."
            )
            raise ApiError(429, message, code="queue_full")

    def release(self) -> None:
        self.add(-self._num_bytes)
