"""The queue of waiting requests, which is fair among clients."""

from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain

from trtgen.core.sequence import Sequence


class WaitingQueue:
    """A queue that admits preempted sequences first, and is otherwise fair among clients.

    The client with the fewest running sequences goes first. Tied clients take turns, and each
    client's requests keep their order. Any thread may call `add`. The other methods are for the
    scheduler.
    """

    def __init__(self) -> None:
        self.num_streamed = 0  # The streams that wait for their first admission.
        self._arrivals: deque[Sequence] = deque()
        self._preempted: deque[Sequence] = deque()
        # The keys are in the order of the clients' turns.
        self._by_client: dict[str, deque[Sequence]] = {}
        self._num_running = Counter[str]()

    def __bool__(self) -> bool:
        return bool(self._arrivals or self._preempted or self._by_client)

    def __iter__(self) -> Iterator[Sequence]:
        return chain(self._preempted, *self._by_client.values(), self._arrivals.copy())

    def add(self, sequence: Sequence) -> None:
        self._arrivals.append(sequence)

    def add_preempted(self, sequence: Sequence) -> None:
        self._preempted.appendleft(sequence)

    def take_arrivals(self) -> None:
        """Put the sequences that were added since the last call into their clients' queues."""
        while self._arrivals:
            sequence = self._arrivals.popleft()
            self._by_client.setdefault(sequence.request.client, deque()).append(sequence)
            self.num_streamed += sequence.request.streamed

    def peek(self) -> Sequence | None:
        """Return the next sequence to admit. Sequences that ended while they waited are dropped."""
        while self._preempted or self._by_client:
            queue = self._preempted or self._by_client[self._next_client()]
            if not queue[0].finished:
                return queue[0]
            self._remove_first(queue[0])
        return None

    def admit(self, sequence: Sequence) -> None:
        """Remove the sequence that `peek` returned, and count it as running."""
        self._remove_first(sequence)
        self._num_running[sequence.request.client] += 1

    def release(self, sequence: Sequence) -> None:
        """Stop counting a sequence as running."""
        client = sequence.request.client
        self._num_running[client] -= 1
        if not self._num_running[client]:
            del self._num_running[client]

    def _next_client(self) -> str:
        for client in self._by_client:  # At most `max_batch` clients are passed over here.
            if client not in self._num_running:
                return client
        return min(self._by_client, key=self._num_running.__getitem__)

    def _remove_first(self, sequence: Sequence) -> None:
        if self._preempted:
            self._preempted.popleft()
            return
        client = sequence.request.client
        queue = self._by_client.pop(client)
        queue.popleft()
        self.num_streamed -= sequence.request.streamed
        if queue:
            self._by_client[client] = queue  # The client's next turn comes after all others'.
