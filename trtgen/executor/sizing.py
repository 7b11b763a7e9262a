"""Sizing one load, and telling the user what takes how much when the memory is short."""

from collections.abc import Iterator
from contextlib import contextmanager

from trtgen.engine.weights import layout
from trtgen.errors import TrtgenError
from trtgen.executor.kv_cache_size import Margins, NumBlocks, gib, with_kv_cache
from trtgen.executor.limits import Limits
from trtgen.executor.memory_plan import SMALLER_STEPS, Footprint, has_room_for_encoder, plan_memory
from trtgen.kernels.layers import BlockBytes
from trtgen.reporting import log
from trtgen.step.stages import StepStages

PARTS = {
    "weights": "weights",
    "sampler": "sampler",
    "step_buffers": "step buffers",
    "programs": "plans and CUDA graphs",
    "encoder": "vision encoder",
    "adapters": "adapters",
}


class DoesNotFit(TrtgenError):
    """The device ran out of memory during a load."""


class Sizing:
    """Fits the limits of one load to the device's memory.

    The loader calls `fit_gpu` or `note_cpu` before it allocates, and `size_kv_cache` afterwards.
    For a user's own ONNX file or plan, whose sizes are unknown, it calls only `size_kv_cache`.
    """

    def __init__(self, kv_cache_memory: float | None) -> None:
        self._kv_cache_memory = kv_cache_memory
        self._stages: StepStages | None = None
        self._footprint = Footprint(weights=0)
        self._margins = Margins()
        self._free = 0  # These bytes were free on a GPU before the load.
        self._limits: Limits | None = None
        self._context_may_shrink = False
        self._savings: list[str] = []

    def note_cpu(self, stages: StepStages) -> None:
        self._stages = stages
        sizes = [layout(model.config, model.precision)[1] for model in stages.models]
        self._footprint = Footprint(weights=sum(sizes))

    def without_encoder_if_short(self, stages: StepStages, wanted: Limits, free: int) -> StepStages:
        """Leave a vision encoder out, with a notice, if the text model needs its memory."""
        if not stages.encoder or has_room_for_encoder(stages, wanted, self._kv_cache_memory, free):
            return stages
        log.warning(
            f"To fit the memory, the vision encoder of {gib(stages.encoder.num_bytes)} is left "
            "out, so images are refused. images=True loads it all the same."
        )
        return StepStages(stages.target, stages.drafter)

    def fit_gpu(self, stages: StepStages, wanted: Limits, free: int) -> Limits:
        """Lower the defaults as far as needed. Refuse what cannot fit before any plan is built."""
        plan = plan_memory(stages, wanted, self._kv_cache_memory, free)
        self._stages = stages
        self._free = free
        self._context_may_shrink = wanted.context_may_shrink
        self._limits, self._footprint, self._margins = plan
        self._savings = list(_savings(wanted, plan.limits))

        # The other parts are estimates, on which no load is refused.
        left = free - plan.footprint.weights - plan.footprint.sampler
        if pool := stages.target.adapter_pool:
            left -= pool.num_bytes
        if left < 0:
            raise TrtgenError(f"The model does not fit on the GPU. {self._explanation()}")
        self._with_kv_cache(plan.limits, stages.block_bytes(), left)
        return plan.limits

    def size_kv_cache(self, wanted: Limits, block_bytes: BlockBytes, free: int) -> Limits:
        """Return the final limits, and log one notice of all that was lowered to fit the memory."""
        self._context_may_shrink = wanted.context_may_shrink
        limits = self._with_kv_cache(wanted, block_bytes, free)
        savings = self._savings
        if limits.max_context < wanted.max_context:
            savings = [
                f"max_context is {limits.max_context} and not {wanted.max_context}",
                *savings,
            ]
        if savings:
            num_blocks = NumBlocks(limits.num_blocks, limits.num_hybrid_blocks)
            cache_bytes = num_blocks.num_bytes(block_bytes)
            explanation = self._explanation(cache_bytes, unused_bytes=free - cache_bytes)
            log.warning(f"To fit the memory, {'; '.join(savings)}. {explanation}")
        return limits

    @contextmanager
    def explaining_shortage(self) -> Iterator[None]:
        try:
            yield
        except DoesNotFit as error:
            raise TrtgenError(f"{error} {self._explanation()}") from None

    def _with_kv_cache(self, limits: Limits, block_bytes: BlockBytes, free: int) -> Limits:
        try:
            return with_kv_cache(limits, self._kv_cache_memory, block_bytes, free, self._margins)
        except TrtgenError as error:
            raise type(error)(f"{error} {self._explanation()}") from None

    def _explanation(self, cache_bytes: int = 0, unused_bytes: int = 0) -> str:
        sizes = {PARTS[part]: size for part, size in self._footprint._asdict().items()}
        sizes["KV cache"] = cache_bytes
        parts = ", ".join(f"{name} {gib(size)}" for name, size in sizes.items() if size)
        sentences = [f"The GPU had {gib(self._free)} free."] if self._free else []
        if parts:
            sentences.append(f"The memory goes to about this: {parts}.")
        remedies = ", ".join(self._remedies(cache_could_grow=unused_bytes > cache_bytes / 4))
        return " ".join([*sentences, f"What would help: {remedies}."])

    def _remedies(self, cache_could_grow: bool) -> Iterator[str]:
        if cache_could_grow:
            yield "a larger kv_cache_memory, such as 0.9"
        elif self._kv_cache_memory:
            yield "another kv_cache_memory"
        if not self._context_may_shrink:
            yield "a lower max_context"
        smallest_default_batch, _ = SMALLER_STEPS[-1]
        if self._stages is None or (
            self._limits and self._limits.max_batch > smallest_default_batch
        ):
            yield "a lower max_batch"
        if self._stages:
            if "head" not in self._stages.target.precision.packings:
                yield 'quantize="int4" or "int8"'
            if not self._stages.target.kv_cache_dtype:
                yield 'kv_cache_dtype="int8"'
            if len(self._stages.models) > 1:
                yield "leaving speculate out"
            if self._stages.encoder:
                yield "images=False"
            if self._stages.target.adapter_pool:
                yield "a lower max_adapters or max_adapter_rank"
        yield "more free memory, or a smaller model"


def _savings(wanted: Limits, limits: Limits) -> Iterator[str]:
    if limits.max_batch < wanted.max_batch:
        yield f"max_batch is {limits.max_batch} and not {wanted.max_batch}"
    if limits.max_tokens < wanted.max_tokens:
        yield f"a step takes {limits.max_tokens} tokens and not {wanted.max_tokens}"
    if limits.host_embedding:
        yield "the input embedding stays in host memory"
