"""The process that has the device. It runs the loop, and sends a message for each step."""

import gc
import pickle
import time
from collections.abc import Mapping
from queue import Empty
from typing import Any

import msgspec

from trtgen.core.inputs import Input
from trtgen.core.loop import Loop
from trtgen.core.sequence import Sequence
from trtgen.errors import TrtgenError
from trtgen.executor.devices import choose_gpu
from trtgen.executor.limits import LARGEST_SHARE
from trtgen.generator import Generator, core_of
from trtgen.kernels.sampling.sampler import Sample
from trtgen.reporting import log
from trtgen.serve.channel import Parent

News = list[tuple[int, list[Sample], int]]  # sequences' numbers, new samples and cached tokens
StepMessage = News | str  # or why the loop failed

QUIET_SECONDS = 1  # without work, after which it collects garbage and gives a sign of life
INTAKE_SECONDS = 0.001  # between two steps, for taking new sequences in


def main(*channel: str) -> None:
    parent = Parent(*channel)
    try:
        generator = Generator(**for_serving(pickle.loads(parent.messages.get())))
    except TrtgenError as error:
        return parent.send(pickle.dumps(str(error)))
    loop, model = core_of(generator)
    gc.collect()
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 2**30)  # a full collection would stall the GPU
    parent.send(pickle.dumps(model))
    try:
        Relay(loop, parent).run()
    except Exception as error:
        if not isinstance(error, TrtgenError):
            log.exception("The loop failed.")
        parent.send(msgspec.msgpack.encode(str(error) or type(error).__name__))


def for_serving(given: Mapping[str, Any]) -> dict[str, Any]:
    """Generator's arguments. A server has its GPU to itself, but shares the host's memory."""
    if choose_gpu(given.get("device", "auto")) is None:
        return {**given, "device": "cpu"}
    return {"kv_cache_memory": LARGEST_SHARE, **given}


class Relay:
    """The other end of a RemoteLoop."""

    def __init__(self, loop: Loop, parent: Parent) -> None:
        self._loop, self._parent = loop, parent
        self._open: dict[int, Sequence] = {}
        self._sent: dict[int, int] = {}  # how many samples of each
        self._ended: list[Sequence] = []

    def run(self) -> None:
        messages, encode = self._parent.messages, msgspec.msgpack.Encoder().encode
        while True:
            if not self._open:
                try:
                    self._obey(messages.get(timeout=QUIET_SECONDS))
                except Empty:
                    self._ended.clear()
                    gc.collect()
            deadline = time.perf_counter() + INTAKE_SECONDS
            while not messages.empty() and time.perf_counter() < deadline:
                self._obey(messages.get())
            if self._open:
                self._loop.wait_for_a_step()
            self._parent.send(encode(news := self._news()))
            self._tidy(news)

    def _obey(self, message: bytes) -> None:
        """Each number comes with an input to submit, or with None to cancel."""
        orders: dict[int, Input | None] = pickle.loads(message)
        for number, given in orders.items():
            if given:
                self._open[number], self._sent[number] = given.sequence(), 0
                self._loop.submit(self._open[number])
            elif number in self._open:
                self._end(number)

    def _news(self) -> News:
        news = []
        for number, sequence in self._open.items():
            if new := sequence.samples[self._sent[number] :]:
                self._sent[number] += len(new)
                news.append((number, [sample for sample, _ in new], sequence.cached_tokens))
        return news

    def _tidy(self, news: News) -> None:
        """Memory is freed a little in each step, as much at once would stall the GPU."""
        del self._ended[: 1 + len(self._ended) // 32]
        for number, samples, _ in news:
            for sample in samples:
                if sample.top_logprobs:
                    sample.top_logprobs.clear()
            if self._open[number].finished:
                self._end(number)

    def _end(self, number: int) -> None:
        self._loop.cancel(sequence := self._open.pop(number))
        self._ended.append(sequence)
        del self._sent[number]
