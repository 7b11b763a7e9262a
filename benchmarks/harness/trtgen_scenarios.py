"""The workloads that only trtgen runs. Most show what speculative decoding costs a program."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from statistics import fmean

from harness import Row
from harness.conditions import computing_thread
from harness.gpu_idle import summarize_idle_time, trace_kernels
from harness.models import GREEDY
from harness.scenarios import LONE_ANSWER_LENGTH, LONE_PROMPT_LENGTH, Scenarios
from harness.traffic import Traffic
from peers.async_trtgen import AsyncTrtgen

NUM_PROFILED_STEPS = 48
PROFILED_PROMPT_LENGTH = (
    16  # The prompts of a batch end within the steps that a profile leaves out.
)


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

        durations = _repeat(generate, self.plan.seconds)
        num_tokens = len(durations) * batch_size * LONE_ANSWER_LENGTH
        row = {"tokens/s": num_tokens / sum(durations)}
        if drafts_before is not None:
            row |= self.peer.draft_counts().per_step(drafts_before, num_tokens)
        return row

    def capacity(self) -> Row:
        """Count the tokens that a GiB of KV cache holds."""
        return {"tokens/GiB": self.peer.num_cache_tokens() / self.plan.cache_bytes * 2**30}

    def thread(self) -> Row:
        """Time a lone stream's whole requests beside a thread that computes, and without it."""
        prompts = self._prompts()

        def request_times() -> list[float]:
            durations = _repeat(
                lambda: self._stream(next(prompts), LONE_ANSWER_LENGTH), self.plan.seconds
            )
            return [seconds * 1e3 for seconds in durations]

        quiet = request_times()
        with computing_thread():
            busy = request_times()
        return {
            "request": fmean(busy),
            "quiet request": fmean(quiet),
            "each request": busy,
            "each quiet request": quiet,
        }

    def idle(self, batch: str | None = None) -> Row:
        """Measure how long the GPU idles between the steps of a lone stream, or of a batch."""
        if self.model.device == "cpu":
            return {"error": "This case needs a GPU."}
        prompts = self._prompts()
        run = partial(self._stream, next(prompts), NUM_PROFILED_STEPS)
        if batch:
            short = [prompt[:PROFILED_PROMPT_LENGTH] for prompt in islice(prompts, int(batch))]
            generate = self.peer.generator.generate
            run = partial(generate, short, max_new_tokens=NUM_PROFILED_STEPS, **GREEDY)
        return summarize_idle_time(trace_kernels(run))

    def _prompts(self) -> Iterator[list[int]]:
        traffic = Traffic(self.name, [LONE_PROMPT_LENGTH], [LONE_ANSWER_LENGTH])
        return (request.prompt for request in traffic.requests())

    def _stream(self, prompt: list[int], num_tokens: int) -> None:
        chunks = self.peer.generator.stream(prompt, max_new_tokens=num_tokens, **GREEDY)
        with closing(chunks):
            for _ in chunks:
                pass


def _repeat(run: Callable[[], None], seconds: float) -> list[float]:
    """Call `run` until this much time has passed, and return the seconds of each call."""
    durations: list[float] = []
    while not durations or sum(durations) < seconds:
        started = time.perf_counter()
        run()
        durations.append(time.perf_counter() - started)
    return durations
