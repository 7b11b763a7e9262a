"""Collecting a prompt's logits, which take a gigabyte for 2,000 tokens of a large vocabulary."""

from threading import Thread

import numpy as np
from numpy.typing import NDArray

from trtgen.host import threads
from trtgen.parsing.output_processor import not_finite_error
from trtgen.request import Ending, Request, RequestOutput

MIN_BYTES_PER_THREAD = 8 * 2**20
MAX_COPY_THREADS = 8


class LogitsCollector:
    """Collects the outputs of a request for its prompt's logits."""

    def __init__(self, request: Request, vocabulary: int) -> None:
        self.request = request
        self.finished = False
        self._logits = np.empty((len(request.prompt), vocabulary), np.float32)
        self._num_rows = 0
        self._ending: Ending | None = None

    def add(self, output: RequestOutput) -> None:
        rows = np.frombuffer(output.logits or b"", np.float32).reshape(-1, self._logits.shape[1])
        self._num_rows = output.start + len(rows)
        _copy(self._logits[output.start : self._num_rows], rows)
        self._ending = output.ending

    def ready(self) -> bool:
        return self._ending is not None

    def catch_up(self) -> None:
        self.finished = self.ready()

    def result(self) -> NDArray[np.float32]:
        if self._ending != "length":
            raise not_finite_error(self._num_rows)
        return self._logits


def _copy(target: NDArray[np.float32], source: NDArray[np.float32]) -> None:
    """Copy a large array in several threads. Most of the time goes to the target's page faults."""
    num_parts = min(source.nbytes // MIN_BYTES_PER_THREAD, MAX_COPY_THREADS)
    num_parts = min(num_parts, threads()) if num_parts > 1 else 1
    parts = zip(np.array_split(target, num_parts), np.array_split(source, num_parts), strict=True)
    own_part, *other_parts = parts
    # A ThreadPoolExecutor would refuse its work once the main thread has ended.
    copiers = [Thread(target=np.copyto, args=part) for part in other_parts]
    try:
        for copier in copiers:
            copier.start()
        np.copyto(*own_part)
    finally:  # After Ctrl-C too, as the next step overwrites the source.
        for copier in copiers:
            if copier.is_alive():
                copier.join()
