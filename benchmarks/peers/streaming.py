"""The peers of the jitter benchmark, which hand over each token of one request as it comes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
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

# A peer calls this with each token and the GPU's seconds for it, or None if it does not know them.
# A third argument is the token's time of arrival, if that was not just now.
OnToken = Callable[..., None]


class Workload(NamedTuple):
    model: Model
    prompt_length: int
    answer_length: int
    folder: Path  # This run's export is written here.
    reported: bool = False  # The export has the layout of NVIDIA/TensorRT issue 3085.

    @property
    def max_context(self) -> int:
        return self.prompt_length + self.answer_length

    def exported_engine(self) -> Path:
        """Return the file that both "by-hand" and "trtgen-on-export" run. The first builds it."""
        onnx_path = self.folder / "usual.onnx"
        plan_path = self.folder / "usual.engine"
        with FileLock(self.folder / "usual.lock"):
            checkpoint = Checkpoint(self.model.source)
            if not onnx_path.exists():
                dtype = DTYPES[self.model.dtype]
                usual_export.export(checkpoint, dtype, onnx_path, self.reported)
            if self.model.device == "cpu":
                return onnx_path
            if not plan_path.exists():
                plan = usual_export.build_plan(
                    onnx_path,
                    checkpoint.config,
                    self.prompt_length,
                    self.max_context,
                    self.reported,
                )
                plan_path.write_bytes(plan)
        return plan_path


class Trtgen:
    def __init__(self, work: Workload) -> None:
        self._model = work.model
        self._load(wait="spin")

    def set_wait(self, wait: str) -> None:
        """Load the model again if this setting changes."""
        if wait != self._wait:
            self._generator.close()
            self._load(wait)

    def stream(self, prompt: list[int], length: int, on_token: OnToken, **options: Any) -> None:
        last_time = 0.0
        for chunk in self._generator.stream(prompt, max_new_tokens=length, **GREEDY | options):
            on_token(chunk.token_id, chunk.device_time - last_time)
            last_time = chunk.device_time

    def astream(self, prompt: list[int], length: int, on_token: OnToken) -> None:
        async def read() -> None:
            last_time = 0.0
            chunks = self._generator.astream(prompt, max_new_tokens=length, **GREEDY)
            async with aclosing(chunks):
                async for chunk in chunks:
                    on_token(chunk.token_id, chunk.device_time - last_time)
                    last_time = chunk.device_time

        asyncio.run(read())

    def generate(self, prompt: list[int], length: int, on_token: OnToken) -> None:
        """Replay the result's `timings` once the whole answer is there."""
        started = time.perf_counter()
        result = self._generator.generate(prompt, max_new_tokens=length, **GREEDY)
        timings = result.timings
        arrivals = accumulate(timings.gaps, initial=started + timings.time_to_first_token)
        gpu_steps = [None, *timings.device_gaps]
        for token, gpu_seconds, arrival in zip(result.token_ids, gpu_steps, arrivals, strict=True):
            on_token(token, gpu_seconds, arrival)

    def _load(self, wait: str) -> None:
        model = self._model
        self._wait = wait
        self._generator = Generator(model.source, model.device, wait=wait, **model.settings)


class TrtgenOnExport(Trtgen):
    """trtgen on the very engine that the hand-written loop runs."""

    def __init__(self, work: Workload) -> None:
        self._generator = Generator(
            work.exported_engine(),
            work.model.device,
            tokenizer=work.model.source,
            max_context=work.max_context,
            max_batch=1,
        )


class Transformers:
    def __init__(self, work: Workload, **options: str) -> None:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(work.model.source, dtype=work.model.dtype)
        model.generation_config.eos_token_id = None
        self._model = model.to(work.model.device)
        self._options = options

    def stream(self, prompt: list[int], length: int, on_token: OnToken) -> None:
        import torch

        def put(tokens: torch.Tensor) -> None:
            if tokens.ndim == 1:  # A streamer gets the prompt first, which has a batch axis.
                on_token(int(tokens[0]), None)

        input_ids = torch.tensor([prompt], device=self._model.device)
        self._model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=length,
            do_sample=False,
            streamer=SimpleNamespace(put=put, end=lambda: None),
            **self._options,
        )


def by_hand(work: Workload) -> Any:
    from peers.by_hand import ByHand  # It imports torch, which trtgen's process must be without.

    config = Checkpoint(work.model.source).config
    return ByHand(work.exported_engine(), config, work.model.dtype, work.reported)


PEERS: dict[str, Callable[[Workload], Any]] = {
    "trtgen": Trtgen,
    "by-hand": by_hand,
    "trtgen-on-export": TrtgenOnExport,
    "transformers": Transformers,
    # On a GPU, transformers compiles the step when the cache is static.
    "transformers-static": partial(Transformers, cache_implementation="static"),
}
