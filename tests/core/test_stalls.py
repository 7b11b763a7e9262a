"""The device runs on while the host's Python is held up."""

import asyncio
import gc
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

from tests.core.simulation import Simulation, StrictExecutor, text
from trtgen.core import stalls
from trtgen.core.loop import Loop
from trtgen.core.sequence import Sequence
from trtgen.core.streams import Streams
from trtgen.errors import TrtgenError
from trtgen.executor.limits import Limits
from trtgen.outputs import Chunk
from trtgen.sampling_params import SamplingParams

linux = pytest.mark.skipif(sys.platform != "linux", reason="the alarm is a timer of Linux")


class ClockedExecutor(StrictExecutor):
    """Each step ends a millisecond after the one before it, or after it was submitted."""

    device = "clocked"

    def __init__(self):
        self.ends = deque()
        super().__init__(Limits(1024, 4, blocks=64), depth=512, step=1e-3)

    def submit(self, batch):
        super().submit(batch)
        self.ends.append(max([time.perf_counter(), *list(self.ends)[-1:]]) + self.step)

    def ready(self):
        return time.perf_counter() >= self.ends[0]

    def wait(self):
        time.sleep(max(0, self.ends[0] - time.perf_counter()))

    def collect(self):
        self.ends.popleft()
        return super().collect()


@pytest.fixture
def loop():
    with closing(Loop(ClockedExecutor())) as loop:
        yield loop


def started(loop, limit):
    loop.submit(sequence := Sequence(text(5), SamplingParams(), limit))
    loop.wait_for_a_step()
    return sequence


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@linux
def test_a_sequence_finishes_while_nobody_drives_the_loop(loop):
    sequence = started(loop, 100)
    assert eventually(lambda: sequence.finished)
    assert eventually(
        lambda: not any(isinstance(c, stalls.BeforeCollections) for c in gc.callbacks)
    )


@linux
def test_no_thread_steps_in_while_the_driver_waits(loop, monkeypatch):
    started(loop, 500)
    past_due = []

    def wait():
        time.sleep(0.3)
        past_due.append(loop._alarm.is_past)

    monkeypatch.setattr(loop.executor, "wait", wait)
    loop.wait_until(lambda: bool(past_due))
    assert past_due == [False]


@linux
def test_closing_ends_the_thread():
    before = set(threading.enumerate())
    with closing(Loop(ClockedExecutor())) as loop:
        started(loop, 500)
    assert eventually(lambda: set(threading.enumerate()) <= before)


def test_every_sleeping_thread_wakes_for_its_token_and_for_closing(loop):
    def read(limit):
        loop.submit(sequence := Sequence(text(5), SamplingParams(), limit))
        for count in range(limit):
            loop.wait_until(lambda count=count: len(sequence.samples) > count)
        return len(sequence.samples)

    with ThreadPoolExecutor(40) as pool, closing(loop):
        waiting = [pool.submit(loop.wait_until, lambda: False) for _ in range(8)]
        assert list(pool.map(read, [1, 2, 9] * 20, timeout=20)) == [1, 2, 9] * 20
    assert all(isinstance(future.exception(), TrtgenError) for future in waiting)


def test_the_queue_is_filled_before_a_full_collection(monkeypatch):
    monkeypatch.setattr(sys, "platform", "other")  # so that no thread steps in
    monkeypatch.setattr(sys, "getallocatedblocks", lambda: 10**6)  # a collection of 0.1 s
    with closing(Loop(executor := ClockedExecutor())) as loop:
        started(loop, 500)
        gc.collect(1)
        assert len(executor.ends) < 100
        gc.collect()
        assert len(executor.ends) > 150


def test_collections_start_where_the_queue_can_be_filled(monkeypatch):
    monkeypatch.setattr(sys, "platform", "other")
    with closing(Loop(executor := ClockedExecutor())) as loop:
        monkeypatch.setattr(executor, "ready", lambda: len(executor.ends) > 1)
        sequence, kept, in_the_loop = started(loop, 1000), [], []
        watch = lambda phase, _: in_the_loop.append(loop._busy.locked())  # noqa: E731
        gc.callbacks.append(watch)
        try:
            for count in np.random.default_rng(0).integers(200, size=900):
                kept += [set() for _ in range(count)]
                loop.wait_for_a_step()
        finally:
            gc.callbacks.remove(watch)
    assert len(sequence.samples) > 800
    assert in_the_loop
    assert sum(in_the_loop) <= 2  # which another thread may set off


def test_the_queue_deepens_after_a_late_wake_and_then_shortens(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stalls, "perf_counter", lambda: now[0])
    lateness = stalls.Lateness()
    lateness.note(0.0002)
    assert lateness.queue_seconds == stalls.SHORTEST_QUEUE
    lateness.note(0.005)
    lateness.note(0.001)
    assert lateness.queue_seconds == pytest.approx(0.015)
    lateness.note(9)
    assert lateness.queue_seconds == stalls.LONGEST_QUEUE
    now[0] = 10
    assert lateness.queue_seconds == stalls.SHORTEST_QUEUE


def test_a_driver_that_wakes_late_deepens_the_queue(monkeypatch):
    monkeypatch.setattr(sys, "platform", "other")
    with closing(Loop(executor := ClockedExecutor())) as loop:
        monkeypatch.setattr(executor, "wait", lambda: time.sleep(0.02))
        monkeypatch.setattr(executor, "step", 5e-3)
        started(loop, 500)
        before = len(executor.batches)
        loop.wait_for_a_step()
        assert len(executor.batches) - before > 5


@pytest.mark.parametrize(("streams", "deepest"), [(4, 250), (64, 16), (256, 4)])
def test_a_late_host_queues_no_more_samples_than_it_can_hand_out(streams, deepest):
    simulation = Simulation(512, max_batch=256, blocks=1024)
    simulation.executor.seconds = lambda *_: 1.001e-3
    simulation.loop._lateness = SimpleNamespace(queue_seconds=stalls.LONGEST_QUEUE)
    for _ in range(streams):
        simulation.submit([1], 300)
    simulation.step(20)
    simulation.loop.poll()
    assert len(simulation.loop._in_flight) == deepest


@pytest.mark.parametrize(("streams", "expected"), [(4, 0.00225), (256, 0.01536)])
def test_the_alarm_leaves_the_host_time_to_hand_out_what_is_queued(streams, expected):
    simulation, settings = Simulation(3, max_batch=256, blocks=1024), []
    simulation.executor.seconds = lambda *_: 1e-3
    simulation.loop._lateness = SimpleNamespace(queue_seconds=stalls.LONGEST_QUEUE)
    for _ in range(streams):
        simulation.submit([1], 300)
    simulation.step(20)
    simulation.loop._alarm = SimpleNamespace(set=settings.append)
    simulation.loop.poll()
    assert settings == [pytest.approx(expected)]


@pytest.mark.parametrize(("streams", "longest"), [(2, 8), (128, 4), (256, 2), (300, 1)])
def test_the_more_tasks_are_behind_the_shorter_their_bursts(streams, longest):
    simulation, order = Simulation(), []
    reading = Streams(simulation.loop, spins=False)

    async def read(number):
        queue = SimpleNamespace(sequence=Sequence([1], SamplingParams(), 1), finish_reason=None)
        queue.ready, queue.read = lambda: True, lambda: Chunk("", 1, 0, None)
        async for _ in reading.astream(partial(asyncio.sleep, 0, [queue])):
            order.append(number)
            if len(order) > 4000:
                break

    async def everyone():
        await asyncio.gather(*map(read, range(streams)))

    asyncio.run(everyone())
    assert max(len(list(run)) for _, run in groupby(order[2000:4000])) == longest


def test_tokens_leave_nothing_for_a_full_collection_to_visit(tiny):
    stream = tiny.stream([5], max_new_tokens=550, logprobs=2)
    counts = []
    for index, _ in enumerate(stream):
        if index in (20, 520):
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert np.diff(counts)[0] < 100
