"""The process that has the device. It runs the loop, and sends a message for each step."""

import gc
import pickle
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty
from typing import Any

import msgspec

from trtgen.child import Parent
from trtgen.core.loop import Loop
from trtgen.core.sequence import Sequence
from trtgen.errors import TrtgenError
from trtgen.executor.devices import choose_gpu
from trtgen.executor.limits import LARGEST_SHARE
from trtgen.generator import Generator, core_of
from trtgen.inputs.processor import Input
from trtgen.kernels.sampling.sampler import Sample
from trtgen.reporting import log
from trtgen.serve.channel import connect_to_front_end
from trtgen.structured.compiler import GrammarCompiler

# Sequences' numbers, new samples and cached tokens. A prompt's scores come first, apart.
News = list[tuple[int, list[Sample], int]]
StepMessage = News | str  # or why the loop failed

QUIET_SECONDS = 1  # without work, after which it collects garbage and gives a sign of life
INTAKE_SECONDS = 0.001  # between two steps, for taking new sequences in
COMPILERS = 2  # threads
NO_ORDERS = pickle.dumps({})


def main(*channel: str) -> None:
    parent = connect_to_front_end(*channel)
    try:
        generator = Generator(**for_serving(pickle.loads(parent.messages.get())))
    except TrtgenError as error:
        return parent.send(pickle.dumps(str(error)))
    loop, model = core_of(generator)
    grammars = GrammarCompiler(model.conventions, model.vocabulary)
    with suppress(TrtgenError):  # the workers then refuse what needs it
        grammars.prepare()
    gc.collect()
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 2**30)  # a full collection would stall the GPU
    parent.send(pickle.dumps(model))
    try:
        Relay(loop, parent, grammars).run()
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

    def __init__(self, loop: Loop, parent: Parent, grammars: GrammarCompiler) -> None:
        self._loop, self._parent, self._grammars = loop, parent, grammars
        self._compilers = ThreadPoolExecutor(COMPILERS)
        self._compiled = deque[Future[list[Sequence]]]()
        self._open: dict[int, Sequence] = {}
        self._sent: dict[int, int] = {}  # how many samples of each
        self._scores_sent: dict[int, int] = {}
        self._ended: list[Sequence] = []

    def run(self) -> None:
        messages, encode = self._parent.messages, msgspec.msgpack.Encoder().encode
        while True:
            if not self._loop.load:
                try:
                    self._obey(messages.get(timeout=QUIET_SECONDS))
                except Empty:
                    self._ended.clear()
                    gc.collect()
            deadline = time.perf_counter() + INTAKE_SECONDS
            while not messages.empty() and time.perf_counter() < deadline:
                self._obey(messages.get())
            while self._compiled:
                self._submit(self._compiled.popleft().result())
            if self._loop.load:
                self._loop.wait_for_a_step()
            news, complete = self._news()
            self._parent.send(encode(news))
            self._tidy(news, complete)

    def _obey(self, message: bytes) -> None:
        """Each number comes with an input to submit, or with None to cancel."""
        orders: dict[int, Input | None] = pickle.loads(message)
        new = []
        for number, given in orders.items():
            if given:
                new.append(sequence := given.sequence())
                self._open[number], self._sent[number], self._scores_sent[number] = sequence, 0, 0
            elif number in self._open:
                self._end(number)
        if any(sequence.params.masked for sequence in new):
            self._compilers.submit(self._compile, new).add_done_callback(self._wake)
        else:
            self._submit(new)

    def _compile(self, sequences: list[Sequence]) -> list[Sequence]:
        """In another thread, while steps go on."""
        for sequence in sequences:
            if not sequence.cancelled:
                sequence.guide = self._grammars.guide(sequence.params)
        return sequences

    def _wake(self, compiled: Future[list[Sequence]]) -> None:
        self._compiled.append(compiled)
        self._parent.messages.put(NO_ORDERS)

    def _submit(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if not sequence.cancelled:
                self._loop.submit(sequence)

    def _news(self) -> tuple[News, list[int]]:
        """And the numbers that will have no more.

        The alarm's thread may drive the loop at any point, so what comes last is read first.
        """
        news: News = []
        complete = []
        for number, sequence in self._open.items():
            if sequence.finished:
                complete.append(number)
            new = sequence.samples[self._sent[number] :]
            if sequence.scores and (scores := sequence.scores[self._scores_sent[number] :]):
                self._scores_sent[number] += len(scores)
                news.append((number, scores, sequence.cached_tokens))
            if new:
                self._sent[number] += len(new)
                news.append((number, new, sequence.cached_tokens))
        return news, complete

    def _tidy(self, news: News, complete: list[int]) -> None:
        """Memory is freed a little in each step, as much at once would stall the GPU."""
        del self._ended[: 1 + len(self._ended) // 32]
        for _, samples, _ in news:
            for sample in samples:
                if sample.top_logprobs:
                    sample.top_logprobs.clear()
        for number in complete:
            self._end(number)

    def _end(self, number: int) -> None:
        self._loop.cancel(sequence := self._open.pop(number))
        self._ended.append(sequence)
        del self._sent[number], self._scores_sent[number]
