"""The workloads that trtgen and vLLM both serve. They run inside the peer's process.

Each case is a method. The case "step-8" calls `step("8")`. A method returns a row, or else several
rows by name.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from dataclasses import replace
from statistics import fmean, median
from typing import Any, NamedTuple

from harness import Row
from harness.cases import LARGE_MODEL, Plan
from harness.gpu_monitor import monitoring_gpu
from harness.images import IMAGE_SIDE
from harness.traffic import Outcome, Request, Traffic, closed_loop, perform, poisson, summarize
from peers import AsyncPeer


class Mix(NamedTuple):
    """A mixed workload. Its lengths are uniform between the two bounds."""

    prompt_lengths: tuple[int, int]
    answer_lengths: tuple[int, int]
    share_of_requests: float = 1


MIXES = {
    "usual": Mix(prompt_lengths=(50, 1000), answer_lengths=(25, 500)),
    "short": Mix(prompt_lengths=(20, 200), answer_lengths=(100, 400)),
    "long": Mix(prompt_lengths=(1000, 3000), answer_lengths=(20, 200), share_of_requests=1 / 4),
}
LONE_PROMPT_LENGTH = 128
LONE_ANSWER_LENGTH = 256
SUSTAINED_SECONDS = 30

NUM_UNTIMED_STEPS = 4
NUM_TIMED_STEPS = 40
NUM_TIMED_DRAFT_STEPS = 200
# Below this, vLLM's outputs of several tokens come from a late reader and not from right drafts.
MIN_TOKENS_PER_DRAFT_STEP = 1.05

NUM_RUNNING_STREAMS = 16
NUM_ARRIVALS = 15
ARRIVAL_LENGTH = 1000

NUM_LONE_IMAGES = 6
NUM_IMAGE_ARRIVALS = 8
IMAGES_PER_SECOND = 2

NUM_CHATS = 32
NUM_TURNS = 5
SYSTEM_PROMPT_LENGTH = 1000


class Scenarios:
    """The cases for one peer and one model.

    `name` seeds the traffic, and `run` runs a coroutine on the peer's event loop.
    """

    def __init__(
        self, peer: AsyncPeer, plan: Plan, name: str, run: Callable[[Coroutine], Any]
    ) -> None:
        self.peer = peer
        self.plan = plan
        self.model = plan.model
        self.name = name
        self._run = run

    def warm_up(self) -> None:
        count = self.peer.NUM_WARM_UP_REQUESTS
        traffic = Traffic(self.name, self._lengths(16, 1000), range(4, 17), num_requests=count)
        self._send_all(traffic, count)

    def lone(self) -> Row:
        """Time one stream, with nothing else running."""
        return self._lone_stream(self.plan.seconds / 2)

    def sustained(self) -> Row:
        """Time one stream for so long that a power cap would show."""
        with monitoring_gpu(self.model.device) as gpu:
            row = self._lone_stream(self.plan.seconds * SUSTAINED_SECONDS)
        return row | gpu

    def step(self, batch: str) -> Row:
        """Time a decoding step of this many streams."""
        seconds, _ = self._decode_together(int(batch), NUM_TIMED_STEPS)
        return {"step": seconds * 1e3}

    def draft(self, batch: str) -> Row:
        """Time a speculative step, which verifies drafts and proposes the next ones.

        A random head is almost never right, so a step usually gives each stream one token.
        """
        num_steps = max(8, int(NUM_TIMED_DRAFT_STEPS * min(1, self.plan.seconds)))
        seconds, counts = self._decode_together(int(batch), num_steps)
        if counts["tokens/step"] >= MIN_TOKENS_PER_DRAFT_STEP:
            seconds *= counts["tokens/step"]
        return {"step": seconds * 1e3} | counts

    def mixed(self, kind: str = "usual") -> Row:
        """Send requests of many lengths, all at once."""
        mix = MIXES[kind]
        shortest, longest = mix.prompt_lengths
        longest = min(longest, int(self.model.max_positions * 0.9))
        count = max(1, int(self.plan.num_requests * mix.share_of_requests))
        traffic = Traffic(
            self.name,
            prompt_lengths=self._lengths(min(shortest, longest // 3), longest),
            answer_lengths=self._lengths(*mix.answer_lengths),
            num_requests=count,
        )
        return summarize(self._send_all(traffic, count))

    def ttft(self, length: str) -> Row:
        """Time the first token of a prompt of this length."""
        if int(length) <= 8000:  # A new shape may be slow once, which only a long prompt hides.
            self._one_by_one(Traffic(f"{self.name} first", [int(length)], [1]), seconds=0)
        traffic = Traffic(self.name, [int(length)], [1])
        row = summarize(self._one_by_one(traffic, self.plan.seconds / 10))
        return {"requests": row["requests"], "TTFT p50": row["TTFT p50"]}

    def arrivals(self) -> dict[str, Row]:
        """Time running streams while long prompts arrive. Both peers must serve all of those."""
        rate = 5 if self.model.num_parameters > LARGE_MODEL else 10
        seconds = self.plan.seconds * NUM_ARRIVALS / rate
        running = Traffic(self.name, [128], self._lengths(128, 768))
        length = min(ARRIVAL_LENGTH, self.model.max_positions - 16)
        arriving = Traffic(f"{self.name} long", [length], [16])
        streamed, arrived = self._together(
            closed_loop(self.peer.send, running.requests(), NUM_RUNNING_STREAMS, seconds),
            poisson(self.peer.send, arriving, rate, seconds),
        )
        share_served = fmean(outcome.endings == ["length"] for outcome in arrived)
        return {
            "arrivals": summarize(streamed),
            "those arrivals": summarize(arrived) | {"served": share_served},
        }

    def images(self) -> dict[str, Row]:
        """Time an image's first token, and then running streams while images arrive."""
        side = min(IMAGE_SIDE, self.model.max_positions // 4)
        lone = Traffic(f"{self.name} lone", [8], [1], num_requests=NUM_LONE_IMAGES, image_side=side)
        _first, *alone = self._send_all(lone, num_clients=1)  # A new shape may be slow once.
        seconds = self.plan.seconds * NUM_IMAGE_ARRIVALS / IMAGES_PER_SECOND
        running = Traffic(self.name, [128], self._lengths(128, 768))
        arriving = Traffic(f"{self.name} arriving", [8], [16], image_side=side)
        # The arrivals come first, so that their pictures are made before any stream starts.
        arrived, streamed = self._together(
            poisson(self.peer.send, arriving, IMAGES_PER_SECOND, seconds),
            closed_loop(self.peer.send, running.requests(), NUM_RUNNING_STREAMS, seconds),
        )
        return {
            "image": {"requests": len(alone), "TTFT p50": summarize(alone)["TTFT p50"]},
            "beside images": summarize(streamed),
            "those images": summarize(arrived),
        }

    def chats(self) -> Row:
        """Time chats that share a system prompt. Each turn sends the whole chat so far."""
        system_lengths = self._lengths(SYSTEM_PROMPT_LENGTH, SYSTEM_PROMPT_LENGTH)
        system_prompt = next(Traffic(self.name, system_lengths, [1]).requests()).prompt

        async def chat(index: int) -> list[Outcome]:
            turns = Traffic(
                f"{self.name} {index}",
                prompt_lengths=self._lengths(20, 80),
                answer_lengths=self._lengths(40, 120),
                num_requests=NUM_TURNS,
            )
            history = system_prompt
            outcomes = []
            for turn in turns.requests():
                history = history + turn.prompt
                outcomes.append(await perform(self.peer.send, turn._replace(prompt=history)))
                history = history + outcomes[-1].tokens
            return outcomes

        num_chats = min(NUM_CHATS, self.plan.num_requests)
        by_chat = self._together(*map(chat, range(num_chats)))
        return summarize([outcome for outcomes in by_chat for outcome in outcomes])

    def sweep(self) -> dict[str, Row]:
        """Measure the throughput and the p99 gap with ever more clients."""
        counts = sorted({min(count, self.plan.num_requests) for count in (4, 16, 64, 256)})
        return {f"sweep-{count}": self._steady_state(count) for count in counts}

    def _steady_state(self, num_clients: int) -> Row:
        """Count only the time from when all clients have begun until the last request is sent."""
        traffic = Traffic(
            f"{self.name} {num_clients}",
            prompt_lengths=self._lengths(50, 500),
            answer_lengths=self._lengths(32, 128),
            num_requests=2 * num_clients + 4,
        )
        outcomes = sorted(self._send_all(traffic, num_clients), key=lambda outcome: outcome.sent)
        begin = max(outcome.token_times[0] for outcome in outcomes[:num_clients])
        end = outcomes[-1].sent
        within = [
            replace(outcome, token_times=[t for t in outcome.token_times if begin <= t <= end])
            for outcome in outcomes
        ]
        num_tokens = sum(len(outcome.token_times) for outcome in within)
        return {"tokens/s": num_tokens / (end - begin), "ITL p99": summarize(within)["ITL p99"]}

    def _lone_stream(self, seconds: float) -> Row:
        traffic = Traffic(self.name, [LONE_PROMPT_LENGTH], [LONE_ANSWER_LENGTH])
        outcomes = self._one_by_one(traffic, seconds)
        row = summarize(outcomes)
        row["ITL mean"] = fmean(_mean_gap(outcome.token_times) for outcome in outcomes) * 1e3
        return row | {"p99/p50": row["ITL p99"] / row["ITL p50"]}

    def _decode_together(self, num_streams: int, num_tokens: int) -> tuple[float, Row]:
        """Return a stream's seconds for each token while all decode, and the counts of drafts."""
        num_behind = num_streams

        async def stream(request: Request) -> list[float]:
            nonlocal num_behind
            times = []
            async with aclosing(self.peer.send(request)) as tokens:
                async for _ in tokens:
                    times.append(time.perf_counter())
                    if len(times) == NUM_UNTIMED_STEPS + num_tokens:
                        num_behind -= 1
                    if not num_behind:
                        break
            return times

        longest_answer = min(900, self.model.max_positions - 32)
        traffic = Traffic(self.name, [32], [longest_answer], num_requests=num_streams)
        drafts_before = self.peer.draft_counts() if self.model.head else None
        streams = self._together(*map(stream, traffic.requests()))

        begin = max(times[NUM_UNTIMED_STEPS] for times in streams)
        end = min(times[-1] for times in streams)
        if begin >= end:
            raise RuntimeError("The first stream ended before the last one began.")
        shared = [[t for t in times if begin <= t <= end] for times in streams]
        seconds = median(_mean_gap(times) for times in shared if len(times) > 1)
        if drafts_before is None:
            return seconds, {"tokens/step": 1.0}
        return seconds, self.peer.draft_counts().per_step(drafts_before, sum(map(len, streams)))

    def _one_by_one(self, traffic: Traffic, seconds: float) -> list[Outcome]:
        """Send whole requests, at least one, until this much time has passed."""
        requests = traffic.requests()
        outcomes = []
        while not outcomes or time.perf_counter() - outcomes[0].sent < seconds:
            outcomes.append(self._run(perform(self.peer.send, next(requests))))
        return outcomes

    def _send_all(self, traffic: Traffic, num_clients: int) -> list[Outcome]:
        requests = list(traffic.requests())  # Making them is not part of the time.
        return self._run(closed_loop(self.peer.send, iter(requests), num_clients))

    def _together(self, *coroutines: Coroutine) -> list[Any]:
        async def gather() -> list[Any]:
            return await asyncio.gather(*coroutines)

        return self._run(gather())

    def _lengths(self, shortest: int, longest: int) -> range:
        """Return these lengths, scaled down for a model with fewer than 2,048 positions."""
        scale = min(1, self.model.max_positions / 2048)
        return range(int(shortest * scale), int(longest * scale) + 1)


def _mean_gap(times: list[float]) -> float:
    return (times[-1] - times[0]) / (len(times) - 1)
