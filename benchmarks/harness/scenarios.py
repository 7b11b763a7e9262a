"""The workloads that trtgen and vLLM both serve, from inside the peer's process."""

import asyncio
import gc
import pkgutil
import time
import traceback
from contextlib import aclosing
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from harness import Row
from harness.models import Model
from harness.traffic import Outcome, Request, Traffic, clients, perform, poisson, summarize

BATCHES, PROMPTS = (1, 8, 32, 64, 128, 256), (128, 512, 1000, 2000, 8000, 30000)
STEPS, TTFT = [f"step-{n}" for n in BATCHES], [f"ttft-{n}" for n in PROMPTS]
USUAL = ["lone", *STEPS, "mixed", *TTFT, "arrivals", "chats"]
CASES = [*USUAL, "mixed-short", "mixed-long", "sweep", "guessing", "verify", "http"]
GROUPS = {"usual": USUAL, "all": CASES, "steps": STEPS, "ttft": TTFT} | {c: [c] for c in CASES}
# The lengths of prompts and of answers, and the share of the requests.
MIXES = {"": ((50, 1000), (25, 500), 1), "short": ((20, 200), (100, 400), 1)}
MIXES["long"] = (1000, 3000), (20, 200), 1 / 4
STREAMS, LONG_PROMPT, LONG_PROMPTS = 16, 1000, 15
CHATS, TURNS, SYSTEM_PROMPT = 32, 5, 1000
TIMED_STEPS, LARGE = 40, 4e9


class Plan(NamedTuple):
    model: Model
    cases: list[str]
    seconds: float
    requests: int  # at once
    context: int
    cache_bytes: int


def plan_for(model: Model, groups: list[str], seconds: float, requests: int | None) -> Plan:
    """Those cases that fit the model, and a cache that has room for each of them."""
    requests = requests or (128 if model.parameters > LARGE else 256)
    chosen = {case for group in groups for case in GROUPS[group]}
    chosen -= {f"ttft-{n}" for n in PROMPTS if n + 2 > model.positions}
    longest = max([4000] + [n for n in PROMPTS if f"ttft-{n}" in chosen])
    sizes = [(n, 160 * n) for n in BATCHES if f"step-{n}" in chosen] + [(64, max(longest, 8000))]
    if chosen & {"arrivals", "chats", "guessing"}:
        sizes.append((32, 32 * 1024))
    if chosen & {"mixed", "mixed-short", "mixed-long", "sweep", "http"}:
        sizes.append((requests, int(requests * 640 * min(1, model.positions / 2048))))
    sequences, tokens = map(max, zip(*sizes, strict=True))
    context = min(longest + 96, model.positions)
    sequences = min(sequences, model.settings.get("max_batch", sequences))
    tokens = min(tokens, sequences * context)
    window = model.window or context
    sequence_bytes = model.sequence_bytes * min(context, window) // window
    cache = (tokens + 256) * model.token_bytes + (sequences + 16) * sequence_bytes
    return Plan(model, [c for c in CASES if c in chosen], seconds, requests, context, cache)


class Scenarios:
    """`make` names a peer. Without a plan it only gives a first token."""

    def __init__(self, make: str, model: Model, settings: Row, plan: Plan | None = None) -> None:
        async def load() -> None:
            self.peer = engine(model, settings)
            await perform(self.peer.send, Request([1], 1))

        async def listen() -> tuple[set[asyncio.Task], set[asyncio.Task]]:
            return await asyncio.wait([asyncio.create_task(self.peer.listen())])

        engine = pkgutil.resolve_name(make)
        self.model, self.plan = model, plan
        self._run = asyncio.Runner(loop_factory=engine.new_loop).run
        self._run(load())
        self.send, self.describe = self.peer.send, self.peer.describe
        if plan:
            warm_up = Traffic("warm-up", self._fit(16, 1000), range(4, 17), None, engine.WARM_UP)
            self._send_all(warm_up, engine.WARM_UP)
            if engine.COMPILES_LATE and "mixed" in plan.cases:
                self.run("mixed", -1)
            if "http" in plan.cases and hasattr(engine, "listen"):  # `port` raises its errors
                (task,), _ = self._run(listen())
                self.port = task.result
            gc.collect()
            gc.freeze()  # as both peers' servers do

    def serve(self) -> None:
        self._run(asyncio.Event().wait())

    def run(self, case: str, seed: int) -> dict[str, Row]:
        """The rows of a case, by name. A failure costs no other case."""
        self.name, (method, _, size) = f"{case} {seed}", case.partition("-")
        self._run(asyncio.sleep(0.03))  # for the requests that were cancelled to leave
        try:
            rows = getattr(self, method)(size) if size else getattr(self, method)()
        except Exception as error:
            traceback.print_exc()
            rows = {"error": f"{type(error).__name__}: {error}"[:500]}
        return rows if all(isinstance(row, dict) for row in rows.values()) else {case: rows}

    def lone(self) -> Row:
        row = summarize(self._repeat(Traffic(self.name, [128], [256]), self.plan.seconds / 2))
        return row | {"p99/p50": row["ITL p99"] / row["ITL p50"]}

    def step(self, batch: str) -> Row:
        """Only while all of them decode. Then they leave."""
        behind = count = int(batch)

        async def stream(request: Request) -> list[float]:
            nonlocal behind
            times = []
            async with aclosing(self.send(request)) as tokens:
                async for _ in tokens:
                    times.append(time.perf_counter())
                    behind -= len(times) == TIMED_STEPS + 4
                    if not behind:
                        break
            return times

        async def everyone() -> list[list[float]]:
            traffic = Traffic(self.name, [32], [min(900, self.model.positions - 32)], None, count)
            return await asyncio.gather(*map(stream, list(traffic.generate())))

        streams = self._run(everyone())
        begin, end = max(times[4] for times in streams), min(times[-1] for times in streams)
        if begin >= end:
            return {"error": "The first stream ended before the last one began."}
        shared = [[t for t in times if begin <= t <= end] for times in streams]
        return {"step": median((t[-1] - t[0]) / (len(t) - 1) for t in shared if t[1:]) * 1e3}

    def mixed(self, kind: str = "") -> Row:
        prompts, answers, share = MIXES[kind]
        most = min(prompts[1], int(self.model.positions * 0.9))
        prompts = self._fit(min(prompts[0], most // 3), most)
        count = max(1, int(self.plan.requests * share))
        traffic = Traffic(self.name, prompts, self._fit(*answers), requests=count)
        return summarize(self._send_all(traffic, count))

    def ttft(self, length: str) -> Row:
        """A first request may meet a new shape, so it is not counted, unless it is very long."""
        if int(length) <= 8000:
            self._repeat(Traffic(f"{self.name} first", [int(length)], [1]), 0)
        traffic = Traffic(self.name, [int(length)], [1])
        row = summarize(self._repeat(traffic, self.plan.seconds / 10))
        return {key: row[key] for key in ("requests", "TTFT p50")}

    def arrivals(self) -> dict[str, Row]:
        """Ten long prompts a second, or five for a large model. Both peers must serve them all."""
        rate = 5 if self.model.parameters > LARGE else 10
        seconds = self.plan.seconds * LONG_PROMPTS / rate
        streams = Traffic(self.name, [128], self._fit(128, 768)).generate()
        prompts = Traffic(f"{self.name} long", [min(LONG_PROMPT, self.model.positions - 16)], [16])

        async def both() -> list[list[Outcome]]:
            arriving = poisson(self.send, prompts, rate, seconds)
            return await asyncio.gather(clients(self.send, streams, STREAMS, seconds), arriving)

        streamed, arrived = self._run(both())
        served = {"served": sum(o.endings == ["length"] for o in arrived) / len(arrived)}
        return {"arrivals": summarize(streamed), "those arrivals": summarize(arrived) | served}

    def chats(self) -> Row:
        """They share a system prompt, and each turn sends the whole chat so far."""
        system = next(Traffic(self.name, self._fit(SYSTEM_PROMPT, SYSTEM_PROMPT), [1]).generate())

        async def chat(index: int) -> list[Outcome]:
            lengths, history, outcomes = (self._fit(20, 80), self._fit(40, 120)), system.prompt, []
            for turn in Traffic(f"{self.name} {index}", *lengths, None, TURNS).generate():
                history = history + turn.prompt
                outcomes.append(await perform(self.send, turn._replace(prompt=history)))
                history = history + outcomes[-1].tokens
            return outcomes

        async def everyone() -> list[list[Outcome]]:
            return await asyncio.gather(*map(chat, range(min(CHATS, self.plan.requests))))

        return summarize([outcome for part in self._run(everyone()) for outcome in part])

    def sweep(self) -> dict[str, Row]:
        """Ever more clients, from when all have begun until the first has nothing more to ask."""
        rows, lengths = {}, (self._fit(50, 500), self._fit(32, 128))
        for count in sorted({min(n, self.plan.requests) for n in (4, 16, 64, 256)}):
            traffic = Traffic(f"{self.name} {count}", *lengths, requests=2 * count + 4)
            outcomes = sorted(self._send_all(traffic, count), key=lambda outcome: outcome.sent)
            begin, end = max(o.times[0] for o in outcomes[:count]), outcomes[-1].sent
            within = [replace(o, times=[t for t in o.times if begin <= t <= end]) for o in outcomes]
            rate = sum(len(outcome.times) for outcome in within) / (end - begin)
            rows[f"sweep-{count}"] = {"tokens/s": rate, "ITL p99": summarize(within)["ITL p99"]}
        return rows

    def guessing(self) -> dict[str, Row]:
        """Text of ten tokens at random: n-grams match all the time, and foretell nothing."""
        options = {"temperature": 100, "seed": 0, "logit_bias": dict.fromkeys(range(10), 1e4)}
        rows = {}
        for count in (1, 8) if hasattr(self.peer, "verify") else ():
            traffic = Traffic(f"{self.name} {count}", [512], [256], options, count).generate()
            requests = [r._replace(prompt=[token % 10 for token in r.prompt]) for r in traffic]
            row = summarize(self._run(clients(self.send, iter(requests), count)))
            rows[f"guessing-{count}"] = {"tokens/s": row["tokens/s"]}
        return rows

    def verify(self) -> dict[str, Row]:
        sizes = [(1, 4), (1, 15), (8, 4), (32, 4)] if hasattr(self.peer, "verify") else []
        return {
            f"verify-{count}x{drafts}": self.peer.verify(count, drafts) for count, drafts in sizes
        }

    def _repeat(self, traffic: Traffic, seconds: float) -> list[Outcome]:
        source, outcomes = traffic.generate(), []
        while not outcomes or time.perf_counter() - outcomes[0].sent < seconds:
            outcomes.append(self._run(perform(self.send, next(source))))
        return outcomes

    def _send_all(self, traffic: Traffic, streams: int) -> list[Outcome]:
        return self._run(clients(self.send, iter(list(traffic.generate())), streams))

    def _fit(self, least: int, most: int) -> range:
        """Lengths for a context of 2,048 or more, which shrink with a smaller one."""
        scale = min(1, self.model.positions / 2048)
        return range(int(least * scale), int(most * scale) + 1)
