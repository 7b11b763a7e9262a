"""trtgen and vLLM through their async APIs. Each runs where the other cannot be imported."""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from harness import Row
from harness.models import GREEDY, Model
from harness.traffic import Request

Tokens = AsyncGenerator[tuple[int, str | None], None]

ENGINES = {"trtgen": "peers.engines:Trtgen", "vllm": "peers.engines:Vllm"}
VLLM_CONTEXT = 32768  # a longer one would only cost it time


class Trtgen:
    def __init__(self, model: Model, settings: dict[str, Any]) -> None:
        from trtgen import Generator

        self.generator = Generator(model.source, model.device, **settings)

    def describe(self) -> Row:
        generator = self.generator
        return {"settings": f"max_context={generator.max_context} max_batch={generator.max_batch}"}

    async def send(self, request: Request) -> Tokens:
        options = GREEDY | (request.options or {})
        stream = self.generator.astream(
            request.prompt, max_new_tokens=request.new_tokens, **options
        )
        async with aclosing(stream):
            async for chunk in stream:
                yield chunk.token_id, chunk.finish_reason


class Vllm:
    """As `vllm serve` sets it up for the card: compiled, with CUDA graphs and prefix caching."""

    def __init__(self, model: Model, settings: dict[str, Any]) -> None:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        from vllm import SamplingParams
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.inputs.engine import tokens_input
        from vllm.sampling_params import RequestOutputKind
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        ours = {
            "dtype": model.dtype,
            "max_model_len": min(model.positions, VLLM_CONTEXT),
            "skip_tokenizer_init": not any(Path(model.source).glob("tokenizer*")),
            "disable_log_stats": True,
        }
        if "kv_cache_memory_bytes" in settings:  # then this only says how much must be free
            ours["gpu_memory_utilization"] = 0.5
        arguments = AsyncEngineArgs(model=model.source, **ours | settings)
        self.engine = AsyncLLM.from_engine_args(
            arguments, usage_context=UsageContext.OPENAI_API_SERVER
        )
        self._ids, self._input = map(str, count()), tokens_input
        delta = RequestOutputKind.DELTA
        self._params = lambda n: SamplingParams(max_tokens=n, output_kind=delta, **GREEDY)

    def describe(self) -> Row:
        from vllm import __version__

        scheduler = self.engine.vllm_config.scheduler_config
        names = "max_num_seqs", "max_num_batched_tokens", "async_scheduling"
        return {
            "settings": " ".join(f"{name}={getattr(scheduler, name)}" for name in names),
            "version": __version__,
            "without": None if find_spec("flashinfer") else "FlashInfer",
        }

    async def send(self, request: Request) -> Tokens:
        """It joins the tokens that its reader was late for into one output."""
        params = self._params(request.new_tokens)
        stream = self.engine.generate(self._input(request.prompt), params, next(self._ids))
        async with aclosing(stream):
            async for output in stream:
                (delta,) = output.outputs
                for index, token in enumerate(delta.token_ids, 1):
                    yield token, delta.finish_reason if index == len(delta.token_ids) else None
