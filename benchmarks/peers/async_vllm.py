"""vLLM, through `AsyncLLM`.

It is set up as `vllm serve` sets it up for the card: compiled, with CUDA graphs and prefix caching.
"""

import asyncio
import os
from contextlib import aclosing
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from harness import Row
from harness.adapters import RANK
from harness.images import PROMPT
from harness.models import GREEDY, Model
from harness.traffic import Request, TokenStream
from peers import DraftCounts

MAX_CONTEXT = 32768  # No case needs a longer one, which would only cost vLLM time.
SERVER_FLAGS = [
    "--served-model-name=model",
    "--host=127.0.0.1",
    "--port=0",
    "--uvicorn-log-level=warning",
    "--disable-log-stats",
    "--disable-uvicorn-access-log",
]


def engine_arguments(model: Model, settings: Row) -> Row:
    """Return the fields of vLLM's `AsyncEngineArgs`. The given settings override ours."""
    arguments = {
        "model": model.source,
        "dtype": model.dtype,
        "max_model_len": min(model.max_positions, MAX_CONTEXT),
        "skip_tokenizer_init": not any(Path(model.source).glob("tokenizer*")),
        "disable_log_stats": True,
        "served_model_name": "model",
        "language_model_only": not model.takes_images,
    }
    if model.takes_images:
        arguments["limit_mm_per_prompt"] = {"image": 1, "video": 0}
    if model.kv_cache_dtype:  # FlashAttention-3 reads a cache in FP8 only for a model in BF16.
        arguments |= {"kv_cache_dtype": model.kv_cache_dtype, "dtype": "bfloat16"}
    if "kv_cache_memory_bytes" in settings:
        # vLLM then measures no memory, and this share only says how much must be free at its start.
        arguments["gpu_memory_utilization"] = 0.01
        # No case has more sequences, and each further one would need a recurrent state.
        arguments["max_num_seqs"] = 256
    if head := model.head:
        speculation = {"method": head.method, "num_speculative_tokens": head.num_drafts}
        if head.folder:
            speculation["model"] = head.folder
        arguments["speculative_config"] = speculation
    if model.adapters:
        arguments |= {"enable_lora": True, "max_loras": len(model.adapters), "max_lora_rank": RANK}
    if not find_spec("flashinfer"):  # vLLM would choose it without looking whether it is there.
        arguments["gdn_prefill_backend"] = "triton"
    return arguments | settings


class AsyncVllm:
    NUM_WARM_UP_REQUESTS = 64
    COMPILES_LATE = True

    @staticmethod
    def new_event_loop() -> asyncio.AbstractEventLoop:
        import uvloop

        return uvloop.new_event_loop()

    def __init__(self, model: Model, settings: Row) -> None:
        _set_environment()  # vLLM reads it as it is imported.
        from vllm import SamplingParams
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.inputs.engine import tokens_input
        from vllm.lora.request import LoRARequest
        from vllm.sampling_params import RequestOutputKind
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        self.engine = AsyncLLM.from_engine_args(
            AsyncEngineArgs(**engine_arguments(model, settings)),
            usage_context=UsageContext.OPENAI_API_SERVER,
        )
        self._request_ids = map(str, count())
        self._tokens_input = tokens_input
        self._sampling_params = lambda max_tokens: SamplingParams(
            max_tokens=max_tokens, output_kind=RequestOutputKind.DELTA, **GREEDY
        )
        self._num_extra_tokens = 0
        self._model = model
        self._adapters = [
            LoRARequest(lora_name=str(number), lora_int_id=number, lora_path=folder)
            for number, folder in enumerate(model.adapters, start=1)
        ]

    def describe(self) -> Row:
        from vllm import __version__

        config = self.engine.vllm_config
        names = ["max_num_seqs", "max_num_batched_tokens", "async_scheduling"]
        settings = [f"{name}={getattr(config.scheduler_config, name)}" for name in names]
        settings.append(f"prefix_caching={config.cache_config.enable_prefix_caching}")
        return {
            "settings": " ".join(settings),
            "version": __version__,
            "without": None if find_spec("flashinfer") else "FlashInfer",
        }

    async def send(self, request: Request) -> TokenStream:
        """Send a request, and yield its tokens one by one.

        An output has several tokens if drafts were accepted, or if its reader was late.
        """
        adapter = (
            self._adapters[self._model.adapter_for(request.prompt)] if self._adapters else None
        )
        if request.image:  # As in vLLM's server, the image is processed outside the event loop.
            given = {"prompt": PROMPT, "multi_modal_data": {"image": request.image}}
            (prompt,) = await self.engine.renderer.render_cmpl_async([given])
        else:
            prompt = self._tokens_input(request.prompt)
        outputs = self.engine.generate(
            prompt,
            self._sampling_params(request.num_new_tokens),
            next(self._request_ids),
            lora_request=adapter,
        )
        async with aclosing(outputs):
            async for output in outputs:
                (delta,) = output.outputs
                num_tokens = len(delta.token_ids)
                self._num_extra_tokens += max(num_tokens - 1, 0)
                for position, token in enumerate(delta.token_ids, start=1):
                    yield token, delta.finish_reason if position == num_tokens else None

    def draft_counts(self) -> DraftCounts:
        """Estimate the drafts from the outputs, as vLLM's statistics would slow it down."""
        return DraftCounts(num_verified=None, num_accepted=self._num_extra_tokens)

    async def listen(self) -> int:
        """Start vLLM's OpenAI server on this engine and this event loop, and return its port."""
        from vllm.entrypoints.openai import api_server

        parser = api_server.make_arg_parser(api_server.FlexibleArgumentParser())
        options = parser.parse_args([*SERVER_FLAGS, "--model", self.engine.model_config.model])
        address, listener = api_server.setup_server(options, reuse_port=False)
        listener.listen()
        host, port = listener.getsockname()

        # The server is up once it answers this request.
        reader, writer = await asyncio.open_connection(host, port)
        writer.write(b"GET /health HTTP/1.0\r\n\r\n")
        self._server = asyncio.create_task(
            api_server.build_and_serve(self.engine, address, listener, options)
        )
        answer = asyncio.create_task(reader.readline())
        done, _ = await asyncio.wait([self._server, answer], return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()  # This raises the server's error, if it has failed.
        writer.close()
        return port


def _set_environment() -> None:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")  # It serves only FP8 with block scales.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if not find_spec("flashinfer"):
        os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
