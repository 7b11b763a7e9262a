"""Seeded requests, the patterns in which they are sent, and the figures of their answers."""

import asyncio
import math
import time
import zlib
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import count, islice, takewhile
from typing import Any, NamedTuple

import numpy as np

from harness import Row
from harness.images import random_picture
from harness.models import NUM_PROMPT_IDS

GRACE_SECONDS = 0.5  # Requests may run on for this long after the last one has arrived.
MAX_REQUEST_SECONDS = 600


class Request(NamedTuple):
    prompt: list[int]
    num_new_tokens: int
    options: Row | None = None  # These override greedy decoding.
    leaves_after: int | None = None  # The client disconnects after this many tokens.
    image: Any = None  # If given, the prompt is this PIL image and a question about it.


class Traffic(NamedTuple):
    """Random requests, each with one of the given lengths of prompt and of answer."""

    name: str  # The name is the seed, so each name gives other prompts.
    prompt_lengths: Sequence[int]
    answer_lengths: Sequence[int]
    options: Row | None = None
    num_requests: int | None = None  # By default there is no end.
    image_side: int = 0  # If given, each request has a random picture of this width and height.

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode())

    def requests(self) -> Iterator[Request]:
        random = np.random.default_rng(self.seed)
        for _ in islice(count(), self.num_requests):
            prompt_length = self.prompt_lengths[random.integers(len(self.prompt_lengths))]
            answer_length = self.answer_lengths[random.integers(len(self.answer_lengths))]
            prompt = random.integers(NUM_PROMPT_IDS, size=prompt_length).tolist()
            image = random_picture(prompt, self.image_side) if self.image_side else None
            yield Request(prompt, answer_length, self.options, image=image)


@dataclass
class Outcome:
    """What a client saw of one request. All times are from `time.perf_counter`."""

    sent: float
    ended: float = 0
    token_times: list[float] = field(default_factory=list)
    tokens: list[int | None] = field(default_factory=list)
    # A finish reason, "cancelled" or "refused". A correct server gives each request exactly one.
    endings: list[str] = field(default_factory=list)


class Refused(Exception):
    """The server answered a request with an error status, or dropped the connection."""


# Each item is a token's id, which is None over HTTP, and its finish reason, if it is the last.
TokenStream = AsyncGenerator[tuple[int | None, str | None], None]
Send = Callable[[Request], TokenStream]


async def perform(send: Send, request: Request, deadline: float = math.inf) -> Outcome:
    """Send one request and read its answer. At the deadline, the client leaves."""
    outcome = Outcome(sent=time.perf_counter())
    timeout = min(deadline - outcome.sent, MAX_REQUEST_SECONDS)
    try:
        async with asyncio.timeout(timeout), aclosing(send(request)) as tokens:
            async for token, finish_reason in tokens:
                outcome.token_times.append(time.perf_counter())
                outcome.tokens.append(token)
                if finish_reason:
                    outcome.endings.append(finish_reason)
                elif len(outcome.tokens) == request.leaves_after:
                    raise TimeoutError
    except TimeoutError:
        outcome.endings.append("cancelled")
    except Refused:
        outcome.endings.append("refused")
    outcome.ended = time.perf_counter()
    return outcome


async def closed_loop(
    send: Send, requests: Iterator[Request], num_clients: int, seconds: float = math.inf
) -> list[Outcome]:
    """Let each client send the next request as soon as its last one has ended."""
    deadline = time.perf_counter() + seconds

    async def client() -> list[Outcome]:
        in_time = takewhile(lambda _: time.perf_counter() < deadline, requests)
        return [await perform(send, request, deadline) for request in in_time]

    by_client = await asyncio.gather(*(client() for _ in range(num_clients)))
    return [outcome for outcomes in by_client for outcome in outcomes]


async def poisson(send: Send, traffic: Traffic, rate: float, seconds: float) -> list[Outcome]:
    """Send `rate` requests a second at random times, whether or not earlier ones have ended."""
    num_requests = max(1, round(rate * seconds))
    random = np.random.default_rng(traffic.seed + 1)
    offsets = np.sort(random.uniform(0, seconds, num_requests)).tolist()
    requests = list(islice(traffic.requests(), num_requests))
    started = time.perf_counter()
    deadline = started + seconds + GRACE_SECONDS
    tasks = []
    for offset, request in zip(offsets, requests, strict=True):
        seconds_early = started + offset - time.perf_counter()
        if seconds_early > 0:
            await asyncio.sleep(seconds_early)
        tasks.append(asyncio.create_task(perform(send, request, deadline)))
    return await asyncio.gather(*tasks)


def summarize(outcomes: list[Outcome]) -> Row:
    """Return the throughput, and in ms the time to first token and the inter-token latency (ITL).

    The gaps of all requests are pooled. A request without a token counts with the time it waited.
    """
    num_failed = sum(outcome.endings in (["refused"], ["error"]) for outcome in outcomes)
    row: Row = {"requests": len(outcomes), "failed": num_failed or None}
    admitted = [each for each in outcomes if each.token_times or each.endings != ["refused"]]
    answered = [each for each in admitted if each.token_times]
    if not answered:
        return row | {"error": f"None of {len(outcomes)} requests got a token."}

    seconds = max(each.ended for each in admitted) - min(each.sent for each in admitted)
    row["tokens/s"] = sum(len(each.token_times) for each in answered) / seconds
    waits = [_first_token_time(each) - each.sent for each in admitted]
    row["TTFT p50"], row["TTFT p99"] = (np.percentile(waits, [50, 99]) * 1e3).tolist()

    gaps = np.concatenate([np.diff(each.token_times) for each in answered])
    if len(gaps):
        row["ITL p50"], row["ITL p99"] = (np.percentile(gaps, [50, 99]) * 1e3).tolist()
        # A stall has no gap if the client left during it.
        last_stall = max(each.ended - each.token_times[-1] for each in answered)
        row["ITL max"] = max(float(gaps.max()), last_stall) * 1e3
    return row


def _first_token_time(outcome: Outcome) -> float:
    return outcome.token_times[0] if outcome.token_times else outcome.ended
