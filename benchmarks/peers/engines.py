"""trtgen and vLLM through their async APIs. Each runs where the other cannot be imported."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

from harness import Row
from harness.models import GREEDY, Model, random_prompt
from harness.traffic import Request

Tokens = AsyncGenerator[tuple[int, str | None], None]

ENGINES = {"trtgen": "peers.engines:Trtgen", "vllm": "peers.engines:Vllm"}
VLLM_CONTEXT = 32768  # a longer one would only cost it time


class Trtgen:
    WARM_UP, COMPILES_LATE, new_loop = 4, False, None  # the first is a number of requests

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

    def verify(self, sequences: int, drafts: int) -> Row:
        """A step with drafts and a plain one, each waited for. It spoils the KV cache."""
        from trtgen.generator import core_of
        from trtgen.kernels.span import Span, own_blocks
        from trtgen.step.batch import Batch

        def step(*spans: Span) -> float:
            started = time.perf_counter()
            executor.submit(Batch(list(spans)))
            executor.collect()
            return (time.perf_counter() - started) * 1e3

        def typical(count: int) -> float:
            spans = [Span(text[:count], len(text), table, count, n) for n in range(sequences)]
            return median(step(*spans) for _ in range(9))

        executor, text = core_of(self.generator)[0].executor, random_prompt(200)
        executor.reset()
        step(Span(text, 0, table := own_blocks(256), 1))
        return {"step": typical(1 + drafts), "plain": typical(1)}


class Vllm:
    """As `vllm serve` sets it up for the card: compiled, with CUDA graphs and prefix caching."""

    WARM_UP, COMPILES_LATE = 64, True  # some kernels only when a batch of their size first comes

    @staticmethod
    def new_loop() -> asyncio.AbstractEventLoop:
        import uvloop

        return uvloop.new_event_loop()

    def __init__(self, model: Model, settings: dict[str, Any]) -> None:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")  # it serves only FP8 with block scales
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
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
            "served_model_name": "model",
            "language_model_only": True,
        }
        if "kv_cache_memory_bytes" in settings:
            # It then measures no memory, and the share only says how much must be free at first.
            # More sequences than any case has would need a recurrent state each.
            ours |= {"gpu_memory_utilization": 0.01, "max_num_seqs": 256}
        if not find_spec("flashinfer"):  # which it would choose for these without looking
            os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
            ours["gdn_prefill_backend"] = "triton"
        arguments = AsyncEngineArgs(model=model.source, **ours | settings)
        self.engine = AsyncLLM.from_engine_args(
            arguments, usage_context=UsageContext.OPENAI_API_SERVER
        )
        self._ids, self._input = map(str, count()), tokens_input
        delta = RequestOutputKind.DELTA
        self._params = lambda n: SamplingParams(max_tokens=n, output_kind=delta, **GREEDY)

    def describe(self) -> Row:
        from vllm import __version__

        config = self.engine.vllm_config
        names = "max_num_seqs", "max_num_batched_tokens", "async_scheduling"
        settings = [f"{name}={getattr(config.scheduler_config, name)}" for name in names]
        settings.append(f"prefix_caching={config.cache_config.enable_prefix_caching}")
        return {
            "settings": " ".join(settings),
            "version": __version__,
            "without": None if find_spec("flashinfer") else "FlashInfer",
        }

    async def listen(self) -> int:
        """Starts its OpenAI server on this engine and this loop, as `vllm serve` does. The port."""
        from vllm.entrypoints.openai import api_server as api

        flags = ["--served-model-name", "model", "--uvicorn-log-level", "warning"]
        flags += ["--disable-log-stats", "--disable-uvicorn-access-log"]
        flags += ["--model", self.engine.model_config.model, "--host", "127.0.0.1", "--port", "0"]
        options = api.make_arg_parser(api.FlexibleArgumentParser()).parse_args(flags)
        address, listener = api.setup_server(options, reuse_port=False)
        listener.listen()
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(b"GET /health HTTP/1.0\r\n\r\n")
        self._server = asyncio.create_task(
            api.build_and_serve(self.engine, address, listener, options)
        )
        either = [self._server, asyncio.create_task(reader.readline())]
        for task in (await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
        writer.close()
        return listener.getsockname()[1]

    async def send(self, request: Request) -> Tokens:
        """It joins the tokens that its reader was late for into one output."""
        params = self._params(request.new_tokens)
        stream = self.engine.generate(self._input(request.prompt), params, next(self._ids))
        async with aclosing(stream):
            async for output in stream:
                (delta,) = output.outputs
                for index, token in enumerate(delta.token_ids, 1):
                    yield token, delta.finish_reason if index == len(delta.token_ids) else None
