"""The workloads that trtgen and vLLM both serve, from inside the peer's process."""

import asyncio
import gc
import pkgutil
import time
from functools import partial
from typing import Any

from harness import Row
from harness.models import Model
from harness.traffic import (
    Outcome,
    Request,
    Traffic,
    clients,
    highest_rate,
    perform,
    poisson,
    summarize,
)

TTFT_PROMPTS = {f"ttft-{n}": n for n in (128, 512, 1000, 2000, 8000, 30000)}
CASES = ["lone", "mixed", *TTFT_PROMPTS, "arrivals", "chats", "rate"]
STREAMS, LONG_PROMPT, LONG_PROMPTS_A_SECOND = 16, 1000, 10
CHATS, TURNS, SYSTEM_PROMPT = 32, 5, 1000


class Scenarios:
    """`make` names a peer with `send` and `describe`. It is made inside the event loop."""

    def __init__(self, make: str, model: Model, *arguments: Any) -> None:
        async def load() -> Any:
            return pkgutil.resolve_name(make)(model, *arguments)

        self.model, self._run = model, asyncio.Runner().run
        self.peer = self._run(load())
        self.send = self.peer.send
        self._run(perform(self.send, Request([1], 1)))

    def describe(self) -> Row:
        return self.peer.describe()

    def warm_up(self) -> None:
        self._send_all(Traffic("warm-up", self._fit(16, 1000), range(4, 17), requests=48), 48)
        gc.collect()
        gc.freeze()  # as both peers' servers do

    def run(self, case: str, seed: int, seconds: float, requests: int | None) -> dict[str, Row]:
        """The rows of a case, by name. There are none if it does not fit the model."""
        name, self.seconds = f"{case} {seed}", seconds
        self.requests = requests or (128 if self.model.parameters > 4e9 else 256)
        self._run(asyncio.sleep(0.05))  # for the requests that were cancelled to leave
        if case in TTFT_PROMPTS:
            fits = TTFT_PROMPTS[case] + 2 <= self.model.positions
            return {case: self.ttft(name, TTFT_PROMPTS[case])} if fits else {}
        return self.arrivals(name) if case == "arrivals" else {case: getattr(self, case)(name)}

    def lone(self, name: str, share: float = 0.5) -> Row:
        source = Traffic(name, [128], [256]).generate()
        return summarize(self._run(clients(self.send, source, 1, self.seconds * share)))

    def mixed(self, name: str) -> Row:
        traffic = Traffic(name, self._fit(50, 1000), self._fit(25, 500), requests=self.requests)
        return summarize(self._send_all(traffic, self.requests))

    def ttft(self, name: str, length: int) -> Row:
        """The first request is not counted, as it may meet a new shape."""
        source, outcomes = Traffic(name, [length], [2]).generate(), []
        while len(outcomes) < 3 or time.perf_counter() - outcomes[1].sent < self.seconds / 10:
            outcomes.append(self._run(perform(self.send, next(source))))
        row = summarize(outcomes[1:])
        return {key: row[key] for key in ("requests", "TTFT p50")}

    def arrivals(self, name: str) -> dict[str, Row]:
        """Both peers get the same arrivals, so the second row shows whether they were served."""
        streams = Traffic(name, [128], self._fit(128, 768)).generate()
        prompts = Traffic(f"{name} long", [min(LONG_PROMPT, self.model.positions - 16)], [16])

        async def both() -> list[list[Outcome]]:
            return await asyncio.gather(
                clients(self.send, streams, STREAMS, self.seconds),
                poisson(self.send, prompts, LONG_PROMPTS_A_SECOND, self.seconds),
            )

        streamed, arrived = map(summarize, self._run(both()))
        return {f"{STREAMS} streams beside arrivals": streamed, "those arrivals": arrived}

    def chats(self, name: str) -> Row:
        """They share a system prompt, and each turn sends the whole chat so far."""
        system = next(Traffic(name, self._fit(SYSTEM_PROMPT, SYSTEM_PROMPT), [1]).generate())

        async def chat(index: int) -> list[Outcome]:
            turns = Traffic(f"{name} {index}", self._fit(20, 80), self._fit(40, 120), None, TURNS)
            history, outcomes = system.prompt, []
            for turn in turns.generate():
                history = history + turn.prompt
                outcomes.append(await perform(self.send, turn._replace(prompt=history)))
                history = history + outcomes[-1].tokens
            return outcomes

        async def everyone() -> list[list[Outcome]]:
            return await asyncio.gather(*map(chat, range(min(CHATS, self.requests))))

        return summarize([outcome for part in self._run(everyone()) for outcome in part])

    def rate(self, name: str) -> Row:
        arrive = partial(poisson, self.send, seconds=self.seconds)
        lone = self.lone(name, share=0.2)
        return highest_rate(name, self.model.positions, lone, lambda *a: self._run(arrive(*a)))

    def _send_all(self, traffic: Traffic, streams: int) -> list[Outcome]:
        return self._run(clients(self.send, iter(list(traffic.generate())), streams))

    def _fit(self, least: int, most: int) -> range:
        """Lengths for a context of 2,048 or more, which shrink with a smaller one."""
        scale = min(1, self.model.positions / 2048)
        return range(int(least * scale), int(most * scale) + 1)
