"""The peers of the jitter benchmark, which hand over each token of one request as it comes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from filelock import FileLock

from trtgen import Generator
from trtgen.graph.builder import DTYPES
from trtgen.models.checkpoint import Checkpoint

from harness.models import GREEDY, Model
from peers import usual_export

# Called with each token, the GPU's time for it if that is known, and when it came if not just now.
Deliver = Callable[..., None]


class Workload(NamedTuple):
    model: Model
    prompt_tokens: int
    new_tokens: int
    folder: Path  # for this run's export
    reported: bool = False  # it has the form in NVIDIA/TensorRT issue 3085

    def usual_engine(self) -> Path:
        """The one file that two peers run. The first to ask builds it."""
        onnx, plan = self.folder / "usual.onnx", self.folder / "usual.engine"
        with FileLock(self.folder / "usual.lock"):
            checkpoint = Checkpoint(self.model.source)
            if not onnx.exists():
                usual_export.export(checkpoint, DTYPES[self.model.dtype], onnx, self.reported)
            if self.model.device != "cpu" and not plan.exists():
                sizes = self.prompt_tokens, self.prompt_tokens + self.new_tokens
                plan.write_bytes(
                    usual_export.build_plan(onnx, checkpoint.config, *sizes, self.reported)
                )
        return onnx if self.model.device == "cpu" else plan


class Trtgen:
    def __init__(self, work: Workload) -> None:
        self.model, self.wait = work.model, "spin"
        self.generator = self._load()

    def _load(self) -> Generator:
        model = self.model
        return Generator(model.source, model.device, wait=self.wait, **model.settings)

    def use(self, wait: str) -> None:
        if wait != self.wait:
            self.generator.close()
            self.wait = wait
            self.generator = self._load()

    def stream(self, prompt: list[int], count: int, deliver: Deliver, **options: Any) -> None:
        before = 0.0
        for chunk in self.generator.stream(prompt, max_new_tokens=count, **GREEDY | options):
            deliver(chunk.token_id, chunk.device_time - before)
            before = chunk.device_time

    def astream(self, prompt: list[int], count: int, deliver: Deliver) -> None:
        async def read() -> None:
            before, stream = 0.0, self.generator.astream(prompt, max_new_tokens=count, **GREEDY)
            async with aclosing(stream):
                async for chunk in stream:
                    deliver(chunk.token_id, chunk.device_time - before)
                    before = chunk.device_time

        asyncio.run(read())

    def generate(self, prompt: list[int], count: int, deliver: Deliver) -> None:
        started = time.perf_counter()
        result = self.generator.generate(prompt, max_new_tokens=count, **GREEDY)
        timings = result.timings
        times = accumulate(timings.gaps, initial=started + timings.time_to_first_token)
        for each in zip(result.token_ids, [None, *timings.device_gaps], times, strict=True):
            deliver(*each)


class TrtgenOnExport(Trtgen):
    """trtgen on the very engine that the hand-written loop runs."""

    def __init__(self, work: Workload) -> None:
        limits = {"max_context": work.prompt_tokens + work.new_tokens, "max_batch": 1}
        self.generator = Generator(
            work.usual_engine(), work.model.device, tokenizer=work.model.source, **limits
        )


class Transformers:
    def __init__(self, work: Workload, **options: str) -> None:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(work.model.source, dtype=work.model.dtype)
        model.generation_config.eos_token_id = None
        self.model, self.options = model.to(work.model.device), options

    def stream(self, prompt: list[int], count: int, deliver: Deliver) -> None:
        import torch

        def put(tokens: torch.Tensor) -> None:
            if tokens.ndim == 1:  # the prompt comes first, with a batch axis
                deliver(int(tokens[0]), None)

        tokens = torch.tensor([prompt], device=self.model.device)
        self.model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=count,
            do_sample=False,
            streamer=SimpleNamespace(put=put, end=lambda: None),
            **self.options,
        )


def by_hand(work: Workload) -> Any:
    from peers.by_hand import ByHand

    config = Checkpoint(work.model.source).config
    return ByHand(work.usual_engine(), config, work.model.dtype, work.reported)


PEERS: dict[str, Callable[[Workload], Any]] = {
    "trtgen": Trtgen,
    "by-hand": by_hand,
    "trtgen-on-export": TrtgenOnExport,
    "transformers": Transformers,
    # On a GPU, transformers compiles the step when the cache is static.
    "transformers-static": lambda work: Transformers(work, cache_implementation="static"),
}
