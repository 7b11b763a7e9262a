"""The workloads that only trtgen runs. They show what speculative decoding costs a program."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice

from harness import Row
from harness.conditions import computing_thread
from harness.gpu_idle import summarize_idle_time, trace_kernels
from harness.models import GREEDY
from harness.scenarios import LONE_ANSWER_LENGTH, LONE_PROMPT_LENGTH, Scenarios
from harness.traffic import Traffic
from peers.async_trtgen import AsyncTrtgen

NUM_PROFILED_STEPS = 48


class TrtgenScenarios(Scenarios):
    peer: AsyncTrtgen

    def throughput(self, batch: str) -> Row:
        """Time `generate` on batches of whole requests, prompts included."""
        prompts = self._prompts()
        batch_size = int(batch)
        drafts_before = self.peer.draft_counts() if self.model.head else None

        def generate() -> None:
            self.peer.generator.generate(
                list(islice(prompts, batch_size)), max_new_tokens=LONE_ANSWER_LENGTH, **GREEDY
            )

        num_calls, seconds = _repeat(generate, self.plan.seconds)
        num_tokens = num_calls * batch_size * LONE_ANSWER_LENGTH
        row = {"tokens/s": num_tokens / seconds}
        if drafts_before is not None:
            row |= self.peer.draft_counts().per_step(drafts_before, num_tokens)
        return row

    def thread(self) -> Row:
        """Time a lone stream's whole requests beside a thread that computes, and without it."""
        prompts = self._prompts()

        def request_seconds() -> float:
            num_requests, seconds = _repeat(
                lambda: self._stream(next(prompts), LONE_ANSWER_LENGTH), self.plan.seconds
            )
            return seconds / num_requests

        quiet = request_seconds()
        with computing_thread():
            busy = request_seconds()
        return {"request": busy * 1e3, "quiet request": quiet * 1e3}

    def idle(self) -> Row:
        """Measure how long the GPU idles between the steps of a lone stream."""
        if self.model.device == "cpu":
            return {"error": "This case needs a GPU."}
        prompt = next(self._prompts())
        return summarize_idle_time(trace_kernels(lambda: self._stream(prompt, NUM_PROFILED_STEPS)))

    def _prompts(self) -> Iterator[list[int]]:
        traffic = Traffic(self.name, [LONE_PROMPT_LENGTH], [LONE_ANSWER_LENGTH])
        return (request.prompt for request in traffic.requests())

    def _stream(self, prompt: list[int], num_tokens: int) -> None:
        chunks = self.peer.generator.stream(prompt, max_new_tokens=num_tokens, **GREEDY)
        with closing(chunks):
            for _ in chunks:
                pass


def _repeat(run: Callable[[], None], seconds: float) -> tuple[int, float]:
    """Call `run` until this much time has passed. Return the number of calls and their time."""
    started = time.perf_counter()
    num_calls = 0
    while not num_calls or time.perf_counter() - started < seconds:
        run()
        num_calls += 1
    return num_calls, time.perf_counter() - started
