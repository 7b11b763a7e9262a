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
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from tests.core.simulation import Run, Simulation, assert_as_alone, text
from tests.core.strict_executor import StrictExecutor
from trtgen.core import stalls
from trtgen.core.loop import Loop
from trtgen.core.streams import Job, Streams
from trtgen.core.turns import Turns
from trtgen.errors import TrtgenError
from trtgen.executor.limits import Limits
from trtgen.outputs import Chunk
from trtgen.request import Request
from trtgen.sampling_params import SamplingParams

linux = pytest.mark.skipif(sys.platform != "linux", reason="the alarm is a timer of Linux")


class ClockedExecutor(StrictExecutor):
    """Each step ends a millisecond after the one before it, or after it was submitted."""

    device = "clocked"

    def __init__(self):
        self.ends = deque()
        super().__init__(Limits(1024, 4, num_blocks=64), depth=512, step=1e-3)

    def submit(self, batch):
        super().submit(batch)
        self.ends.append(max([time.perf_counter(), *list(self.ends)[-1:]]) + self.step)

    def ready(self):
        return time.perf_counter() >= self.ends[0]

    def wait(self):
        time.sleep(max(0, self.ends[0] - time.perf_counter()))

    def reset(self):
        self.ends.clear()
        super().reset()

    def collect(self):
        self.ends.popleft()
        return super().collect()


@pytest.fixture
def loop():
    with closing(Loop(ClockedExecutor())) as loop:
        yield loop


def request_for(limit):
    return Request(prompt=text(5), params=SamplingParams(max_new_tokens=limit))


def started(loop, limit):
    run = Run(loop, request_for(limit))
    loop.wait_for_a_step()
    return run


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@linux
def test_a_sequence_finishes_while_nobody_drives_the_loop(loop):
    run = started(loop, 100)
    assert eventually(lambda: run.ending)


@linux
def test_a_step_that_fails_in_the_background_is_logged_and_run_again(loop, monkeypatch, caplog):
    def fail(_):
        monkeypatch.undo()
        raise RuntimeError("It fell off the bus.")

    run = started(loop, 900)
    monkeypatch.setattr(loop.executor, "submit", fail)
    assert eventually(lambda: "It fell off the bus." in caplog.text)
    loop.wait_until(lambda: run.ending)
    assert_as_alone(run)


@linux
def test_no_thread_steps_in_while_the_driver_waits(loop, monkeypatch):
    started(loop, 500)
    past_due = []

    def wait():
        time.sleep(0.3)
        past_due.append(loop._alarm.is_due)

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
        run = Run(loop, request_for(limit))
        for count in range(limit):
            loop.wait_until(lambda count=count: len(run.samples) > count)
        return len(run.samples)

    with ThreadPoolExecutor(40) as pool, closing(loop):
        waiting = [pool.submit(loop.wait_until, lambda: False) for _ in range(8)]
        assert list(pool.map(read, [1, 2, 9] * 20, timeout=20)) == [1, 2, 9] * 20
    assert all(isinstance(future.exception(), TrtgenError) for future in waiting)


def test_turns_wake_no_second_thread_until_the_first_has_run():
    turns, has_token = Turns(may_drive=lambda: True), threading.Event()
    assert turns.try_take()
    with ThreadPoolExecutor(5) as pool:
        waiting = [pool.submit(turns.take_unless, has_token.is_set) for _ in range(5)]
        assert eventually(lambda: len(turns._sleepers) == 5)
        with turns.lock:  # No thread that is woken can run meanwhile.
            has_token.set()
            _, *later = turns._sleepers
            queues = dict(turns._sleepers)
            turns._sleepers |= dict.fromkeys(later, unwoken := SimpleQueue())
            for _ in range(3):
                turns.end()
                turns.try_take()
            turns._sleepers |= queues
        assert unwoken.empty()
        assert [future.result(timeout=20) for future in waiting] == [False] * 5


def test_ctrl_c_in_a_sleeping_thread_leaves_no_later_sleeper_behind(loop, monkeypatch):
    def sleep_until_interrupted():
        monkeypatch.undo()
        waiting.append(pool.submit(loop.wait_until, lambda: run.ending))
        assert eventually(lambda: len(loop._turns._sleepers) == 2)
        loop._turns.driving_thread = None
        raise KeyboardInterrupt

    run, waiting = Run(loop, request_for(3)), []
    wakeups = SimpleNamespace(get=sleep_until_interrupted)
    monkeypatch.setattr("trtgen.core.turns.SimpleQueue", lambda: wakeups)
    loop._turns.driving_thread = -1  # This stands for another thread.
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt):
            loop.wait_until(lambda: False)
        waiting[0].result(timeout=20)
    assert_as_alone(run)


def test_the_queue_deepens_after_a_late_wake_and_then_shortens(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stalls, "perf_counter", lambda: now[0])
    lateness = stalls.Lateness()
    lateness.note(0.0002)
    assert lateness.queue_seconds == stalls.MIN_QUEUE_SECONDS
    lateness.note(0.005)
    lateness.note(0.001)
    assert lateness.queue_seconds == pytest.approx(0.015)
    lateness.note(9)
    assert lateness.queue_seconds == stalls.MAX_QUEUE_SECONDS
    now[0] = 10
    assert lateness.queue_seconds == stalls.MIN_QUEUE_SECONDS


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
    simulation = Simulation(512, max_batch=256, num_blocks=1024)
    simulation.executor.seconds = lambda *_: 1.001e-3
    simulation.loop._lateness = SimpleNamespace(queue_seconds=stalls.MAX_QUEUE_SECONDS)
    for _ in range(streams):
        simulation.submit([1], 300)
    simulation.step(20)
    simulation.loop.poll()
    assert len(simulation.loop._queue.steps) == deepest


@pytest.mark.parametrize(("streams", "expected"), [(4, 0.00225), (256, 0.01536)])
def test_the_alarm_leaves_the_host_time_to_hand_out_what_is_queued(streams, expected):
    simulation, settings = Simulation(3, max_batch=256, num_blocks=1024), []
    simulation.executor.seconds = lambda *_: 1e-3
    simulation.loop._lateness = SimpleNamespace(queue_seconds=stalls.MAX_QUEUE_SECONDS)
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
        reader = SimpleNamespace(request=request_for(1), finished=False, add=None)
        reader.ready, reader.read = lambda: True, lambda: Chunk("", 1, 0, None)
        async for _ in reading.astream(partial(asyncio.sleep, 0, [Job(reader)])):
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
