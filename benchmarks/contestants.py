"""The ways to generate that the benchmarks compare. All are greedy and ignore end tokens."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from filelock import FileLock

from trtgen import Generator, build
from trtgen.graph.builder import DTYPES
from trtgen.graph.shapes import Buckets
from trtgen.models.checkpoint import Checkpoint

import usual_export
from models import Model

# Called with each token as the application gets it, and the GPU's time for it if that is known.
Deliver = Callable[[int, float | None], None]


class Workload(NamedTuple):
    model: Model
    device: str
    prompt_tokens: int
    new_tokens: int
    max_context: int
    folder: Path  # for this run's engines

    @property
    def windows(self) -> list[int]:
        return Buckets(1, self.max_context).windows

    def usual_engine(self) -> Path:
        """The one file that two contestants run. The first to ask builds it."""
        onnx, plan = self.folder / "usual.onnx", self.folder / "usual.engine"
        with FileLock(self.folder / "usual.lock"):
            checkpoint = Checkpoint(self.model.source)
            if not onnx.exists():
                usual_export.export(checkpoint, DTYPES[self.model.dtype], onnx)
            if self.device != "cpu" and not plan.exists():
                sizes = self.prompt_tokens, self.prompt_tokens + self.new_tokens
                plan.write_bytes(usual_export.build_plan(onnx, checkpoint.spec, *sizes))
        return onnx if self.device == "cpu" else plan


class Trtgen:
    def __init__(self, work: Workload) -> None:
        model, self.device = work.model, work.device
        limits = {"max_context": work.max_context, "max_batch": 4}
        self.engine = build(model.source, work.folder / "trtgen", dtype=model.dtype, **limits)
        self.generator, self.wait = Generator(self.engine, self.device), "spin"

    def use(self, wait: Any) -> None:
        if wait != self.wait:
            self.generator.close()
            self.generator, self.wait = Generator(self.engine, self.device, wait=wait), wait

    def generate(self, prompt: list[int], count: int, deliver: Deliver, **options: Any) -> None:
        before = 0.0
        options = {"temperature": 0, "ignore_eos": True} | options
        for chunk in self.generator.stream(prompt, max_new_tokens=count, **options):
            deliver(chunk.token_id, chunk.device_time - before)
            before = chunk.device_time


class TrtgenOnExport(Trtgen):
    """trtgen on the very engine that the hand-written loop runs."""

    def __init__(self, work: Workload) -> None:
        limits = {"max_context": work.prompt_tokens + work.new_tokens, "max_batch": 1}
        self.generator = Generator(
            work.usual_engine(), work.device, tokenizer=work.model.source, **limits
        )


class Transformers:
    def __init__(self, work: Workload, **options: str) -> None:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(work.model.source, dtype=work.model.dtype)
        model.generation_config.eos_token_id = None
        self.model, self.options = model.to(work.device), options

    def generate(self, prompt: list[int], count: int, deliver: Deliver) -> None:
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
    from by_hand import ByHand

    return ByHand(work.usual_engine(), Checkpoint(work.model.source).spec, work.model.dtype)


CONTESTANTS: dict[str, Callable[[Workload], Any]] = {
    "trtgen": Trtgen,
    "by-hand": by_hand,
    "trtgen-on-export": TrtgenOnExport,
    "transformers": Transformers,
    # On a GPU, transformers compiles the step when the cache is static.
    "transformers-static": lambda work: Transformers(work, cache_implementation="static"),
}
