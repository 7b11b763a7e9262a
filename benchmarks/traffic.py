"""Requests for the serving benchmark, and the two ways to send them."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import NamedTuple

import aiohttp
import numpy as np

from trtgen import Generator

from models import PROMPT_IDS
from tables import Row


class Ask(NamedTuple):
    prompt: list[int]
    new_tokens: int
    top_p: float = 1.0  # below 1 it samples, and above 1 it is invalid
    leaves_after: int | None = None  # tokens


class Outcome(NamedTuple):
    sent: float
    times: list[float]  # of its tokens
    endings: list[str]


# Yields each token's finish reason, and raises ValueError if the request is refused.
Send = Callable[[Ask], AsyncGenerator[str | None, None]]


def options_of(ask: Ask) -> Row:
    return {"temperature": float(ask.top_p != 1), "top_p": ask.top_p, "ignore_eos": True}


def in_process(generator: Generator) -> Send:
    async def send(ask: Ask) -> AsyncGenerator[str | None, None]:
        stream = generator.astream(ask.prompt, max_new_tokens=ask.new_tokens, **options_of(ask))
        async with aclosing(stream):
            async for chunk in stream:
                yield chunk.finish_reason

    return send


def over_http(session: aiohttp.ClientSession) -> Send:
    async def send(ask: Ask) -> AsyncGenerator[str | None, None]:
        body = {"model": "model", "prompt": ask.prompt, "max_tokens": ask.new_tokens}
        body |= options_of(ask) | {"stream": True}
        async with session.post("/v1/completions", json=body) as response:
            if 400 <= response.status < 500:
                raise ValueError(await response.text())
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])["choices"][0]["finish_reason"]

    return send


async def perform(send: Send, ask: Ask) -> Outcome:
    outcome = Outcome(time.perf_counter(), [], [])
    try:
        async with aclosing(send(ask)) as reasons:
            async for reason in reasons:
                outcome.times.append(time.perf_counter())
                if reason:
                    outcome.endings.append(reason)
                elif len(outcome.times) == ask.leaves_after:
                    outcome.endings.append("cancelled")
                    break
    except ValueError:
        outcome.endings.append("refused")
    return outcome


def asks(seed: int, prompt_tokens: Iterable[int], new_tokens: Iterable[int]) -> Iterator[Ask]:
    """Without end. Both lengths are drawn from the given ones, and no two prompts start alike."""
    random, lengths = np.random.default_rng(seed), (list(prompt_tokens), list(new_tokens))
    while True:
        prompt, new = (choices[random.integers(len(choices))] for choices in lengths)
        yield Ask(random.integers(PROMPT_IDS, size=prompt).tolist(), new)


async def poisson(send: Send, source: Iterator[Ask], rate: float, seconds: float) -> list[Outcome]:
    """Requests arrive whether or not the earlier ones have ended."""
    random, started, tasks = np.random.default_rng(0), time.perf_counter(), []
    for due in np.sort(random.uniform(0, seconds, max(1, round(rate * seconds)))):
        await asyncio.sleep(started + due - time.perf_counter())
        tasks.append(asyncio.create_task(perform(send, next(source))))
    return await asyncio.gather(*tasks)


async def clients(send: Send, source: Iterator[Ask], count: int) -> list[Outcome]:
    """Each of `count` clients sends its next request when its last has ended."""

    async def client() -> list[Outcome]:
        return [await perform(send, ask) for ask in source]

    return [
        each for part in await asyncio.gather(*(client() for _ in range(count))) for each in part
    ]


def summarize(outcomes: list[Outcome]) -> Row:
    """Over the pooled raw gaps of all requests."""
    served = [outcome for outcome in outcomes if outcome.times]
    seconds = max(o.times[-1] for o in served) - min(o.sent for o in served)
    gaps = np.concatenate([np.diff(o.times) for o in served]) * 1e3
    firsts = [(o.times[0] - o.sent) * 1e3 for o in served]
    row = {"requests": len(outcomes), "refused": len(outcomes) - len(served)}
    row["tokens_per_s"] = sum(len(o.times) for o in served) / seconds
    row |= zip(("first_p50", "first_p99"), np.percentile(firsts, [50, 99]).tolist(), strict=True)
    row |= zip(("p50", "p99", "p999"), np.percentile(gaps, [50, 99, 99.9]).tolist(), strict=True)
    return row | {"ratio": row["p99"] / row["p50"]}
