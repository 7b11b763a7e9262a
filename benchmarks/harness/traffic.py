"""Seeded requests, the patterns in which they are sent, and the figures of their answers."""

import asyncio
import math
import time
import zlib
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import count, islice, takewhile
from typing import NamedTuple

import numpy as np

from harness import Row
from harness.models import PROMPT_IDS

GRACE = 0.5  # seconds that requests may run on after the last has arrived


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int
    options: Row | None = None  # beyond greedy decoding
    leaves_after: int | None = None  # tokens


class Traffic(NamedTuple):
    """Requests whose lengths are drawn from the given ones. Each name gives other prompts."""

    name: str
    prompt_tokens: Sequence[int]
    new_tokens: Sequence[int]
    options: Row | None = None
    requests: int | None = None  # by default, without end

    def generate(self) -> Iterator[Request]:
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        for _ in islice(count(), self.requests):
            prompt, new = (
                n[random.integers(len(n))] for n in (self.prompt_tokens, self.new_tokens)
            )
            yield Request(random.integers(PROMPT_IDS, size=prompt).tolist(), new, self.options)


@dataclass
class Outcome:
    sent: float
    ended: float = 0
    times: list[float] = field(default_factory=list)  # of its tokens
    tokens: list[int | None] = field(default_factory=list)
    endings: list[str] = field(default_factory=list)


class Refused(Exception):
    pass


# Yields each token's id, if it is known, and its finish reason.
Send = Callable[[Request], AsyncGenerator[tuple[int | None, str | None], None]]


async def perform(send: Send, request: Request, end: float = math.inf) -> Outcome:
    """The client leaves at `end`, if the answer takes that long."""
    outcome = Outcome(time.perf_counter())
    try:
        async with asyncio.timeout(min(end - outcome.sent, 600)), aclosing(send(request)) as tokens:
            async for token, reason in tokens:
                outcome.times.append(time.perf_counter())
                outcome.tokens.append(token)
                if reason:
                    outcome.endings.append(reason)
                elif len(outcome.times) == request.leaves_after:
                    raise TimeoutError
    except TimeoutError:
        outcome.endings.append("cancelled")
    except Refused:
        outcome.endings.append("refused")
    outcome.ended = time.perf_counter()
    return outcome


async def clients(
    send: Send, source: Iterator[Request], streams: int, seconds: float = math.inf
) -> list[Outcome]:
    """Each of `streams` clients sends its next request when its last has ended."""
    end = time.perf_counter() + seconds

    async def client() -> list[Outcome]:
        in_time = takewhile(lambda _: time.perf_counter() < end, source)
        return [await perform(send, request, end) for request in in_time]

    parts = await asyncio.gather(*(client() for _ in range(streams)))
    return [outcome for part in parts for outcome in part]


async def poisson(send: Send, traffic: Traffic, rate: float, seconds: float) -> list[Outcome]:
    """Requests arrive whether or not the earlier ones have ended."""
    random = np.random.default_rng(zlib.crc32(traffic.name.encode()) + 1)
    times = np.sort(random.uniform(0, seconds, max(1, round(rate * seconds)))).tolist()
    requests, tasks = list(islice(traffic.generate(), len(times))), []
    started = time.perf_counter()
    for due, request in zip(times, requests, strict=True):
        if (early := started + due - time.perf_counter()) > 0:
            await asyncio.sleep(early)
        tasks.append(asyncio.create_task(perform(send, request, started + seconds + GRACE)))
    return await asyncio.gather(*tasks)


def summarize(outcomes: list[Outcome]) -> Row:
    """In ms, over the pooled raw gaps. A request without a token counts with the time it waited."""
    taken = [o for o in outcomes if o.times or o.endings != ["refused"]]
    failed = sum(o.endings in (["refused"], ["error"]) for o in outcomes)
    row: Row = {"requests": len(outcomes), "failed": failed or None}
    if not any(outcome.times for outcome in taken):
        return row | {"error": f"None of {len(outcomes)} requests got a token."}
    seconds = max(o.ended for o in taken) - min(o.sent for o in taken)
    row["tokens/s"] = sum(len(o.times) for o in taken) / seconds
    firsts = [((o.times or [o.ended])[0] - o.sent) * 1e3 for o in taken]
    row |= zip(("TTFT p50", "TTFT p99"), np.percentile(firsts, [50, 99]).tolist(), strict=True)
    if len(gaps := np.concatenate([np.diff(o.times) for o in taken]) * 1e3):
        row |= zip(("ITL p50", "ITL p99"), np.percentile(gaps, [50, 99]).tolist(), strict=True)
        stalls = (o.ended - o.times[-1] for o in taken if o.times)  # that the client left in
        row["ITL max"] = max(float(gaps.max()), max(stalls) * 1e3)
    return row


def highest_rate(
    name: str, positions: int, lone: Row, send_at: Callable[[Traffic, float], list[Outcome]]
) -> Row:
    """The most requests a second with an ITL p99 of three lone steps and a TTFT p99 of 500 ms.

    Five bisections of a range of 128 times find it to within a sixth.
    """
    prompts = [n for n in (16, 16, 64, 64, 128, 256, 512, 896) if n + 128 <= positions]
    low, high, best, probes = 5 / lone["ITL p50"], 640 / lone["ITL p50"], {"rate": 0.0}, []
    for index in range(5):
        rate, traffic = math.sqrt(low * high), Traffic(f"{name} {index}", prompts, range(32, 129))
        probes.append(row := {"rate": rate} | summarize(send_at(traffic, rate)))
        steady = row.get("ITL p99", math.inf) < 3 * lone["ITL p50"]
        if steady and row["TTFT p99"] < 500 and not row["failed"]:
            low, best = rate, row
        else:
            high = rate
    return best | {"probes": probes}
