"""Calling functions in a child process."""

import os
import pickle
import time
from contextlib import closing

import pytest

from trtgen.child import ChildDied, Worker, frame
from trtgen.errors import ArgumentError, whole_number


@pytest.fixture
def worker():
    with closing(Worker(cure="Try less.")) as worker:
        yield worker


def test_results_and_errors_come_back_from_one_child(worker):
    assert worker.call(print, "What a library prints is no result.") is None
    with pytest.raises(ArgumentError, match="n must be a whole number"):
        worker.call(whole_number, "n", -1, 0)
    assert worker.call(bytes, 2**22) == bytes(2**22)
    assert worker.call(os.getpid) == worker.process.pid


def test_a_child_starts_without_the_heavy_libraries(worker):
    assert not worker.call(eval, "{'numpy', 'onnx'} & {*__import__('sys').modules}")


def test_a_call_past_its_time_limit_ends_the_child(worker):
    with pytest.raises(TimeoutError):
        worker.call(time.sleep, 600, timeout=0.05)
    assert not worker.alive


def test_a_crash_is_reported_with_its_cure(worker):
    with pytest.raises(ChildDied, match=r"(?s)died with status 9.*Try less"):
        worker.call(os._exit, 9)


def test_a_busy_child_ends_when_its_parent_is_gone(worker):
    worker._socket.sendall(frame(pickle.dumps((time.sleep, (600,)))))
    worker._socket.close()
    assert worker.process.wait(60) == 0
