"""Fitting the default limits to a GPU's free memory, by computation alone.

A load first gives up what a small card misses least: a large batch, and large steps. Then it moves
the input embedding to the host. Only then does a default context fall under `MIN_CONTEXT`.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from trtgen.engine.weights import layout
from trtgen.errors import TrtgenError
from trtgen.executor.kv_cache_size import Margins, with_kv_cache
from trtgen.executor.limits import Limits, bucket_for
from trtgen.graph.inputs import ALIGNMENT, stored_tensors
from trtgen.graph.packing import round_up
from trtgen.kernels.compile import power_of_two
from trtgen.models.config import ModelConfig
from trtgen.step.model import Model
from trtgen.step.stages import StepStages

MIN_CONTEXT = 16384
# Each pair is a default `max_batch` and the most tokens of a step. Smaller ones would save little.
SMALLER_STEPS = ((128, 1024), (64, 1024), (32, 512))

# These are allowances for what the driver and TensorRT allocate. With a CUDA context of 0.5 GiB,
# they exceed what was measured for a model of 8B.
PROGRAM_BYTES = 192 * 2**20
GRAPH_BYTES = 32 * 2**20
GRAPH_BYTES_PER_LAYER = 4 * 2**20
ADAPTER_GRAPH_FACTOR = 2  # Steps with adapters have graphs of their own, with twice the kernels.

LOGIT_BYTES = 4
PENALTY_BYTES = 8  # This is `struct TokenPenalty` in choose.cuh.


class Footprint(NamedTuple):
    """The bytes that a model takes on its device, apart from the KV cache."""

    weights: int
    sampler: int = 0
    step_buffers: int = 0  # This includes TensorRT's workspace.
    programs: int = 0  # These are the plans, the kernels and the CUDA graphs.
    encoder: int = 0  # The vision encoder, with its buffers and its feature cache.
    adapters: int = 0


class MemoryPlan(NamedTuple):
    """The limits to load with. The KV cache gets its size later, from what is really left."""

    limits: Limits
    footprint: Footprint
    margins: Margins

    def with_kv_cache(self, stages: StepStages, memory: float | None, free: int) -> Limits:
        """Predict the final limits, if `free` bytes are free before the load."""
        left = free - sum(self.footprint) + self.margins.graph_bytes
        return with_kv_cache(self.limits, memory, stages.block_bytes(), left, self.margins)


def plan_memory(
    stages: StepStages, limits: Limits, kv_cache_memory: float | None, free: int
) -> MemoryPlan:
    """Return the first plan that reaches its context in `free` bytes, or else the smallest plan."""
    # A small share of the memory shortens the context however much is free, so it lowers nothing.
    cache_bytes = kv_cache_memory if kv_cache_memory and kv_cache_memory > 1 else None

    def context(plan: MemoryPlan, free: int) -> int:
        try:
            return plan.with_kv_cache(stages, cache_bytes, free).max_context
        except TrtgenError:
            return 0

    weight_bytes = sum(layout(model.config, model.precision)[1] for model in stages.models)
    for candidate in _candidates(limits, stages.target.config):
        plan = _plan(stages, candidate, weight_bytes)
        goal = context(plan, free=sys.maxsize)
        if limits.context_may_shrink:
            goal = min(goal, MIN_CONTEXT)
        if context(plan, free) >= goal:
            break
    return plan


def has_room_for_encoder(
    stages: StepStages, limits: Limits, kv_cache_memory: float | None, free: int
) -> bool:
    """Tell whether the load reaches its context with the vision encoder.

    A default context may fall to `MIN_CONTEXT`, or to what the KV cache would hold in any case.
    """
    plan = plan_memory(stages, limits, kv_cache_memory, free)
    try:
        context = plan.with_kv_cache(stages, kv_cache_memory, free).max_context
    except TrtgenError:
        return False
    without = plan.with_kv_cache(stages, kv_cache_memory, free + plan.footprint.encoder)
    return context >= min(without.max_context, MIN_CONTEXT)


def embedding_bytes(model: Model) -> int:
    """Return the bytes of the input embedding's matrix, with which a weights file starts."""
    matrix = stored_tensors(model.config, model.precision)["embedding.weight"]
    return round_up(matrix.size, ALIGNMENT)


def scores_bytes(limits: Limits, vocabulary: int) -> int:
    """Return the size of the sampler's working memory: the logits after the penalties."""
    return limits.max_rows * vocabulary * LOGIT_BYTES


def _candidates(limits: Limits, config: ModelConfig) -> Iterator[Limits]:
    """Yield the limits in the order in which we prefer them."""
    for host_embedding in sorted({limits.host_embedding, not config.tied}):
        yield replace(limits, host_embedding=host_embedding)
        for default_batch, max_tokens in SMALLER_STEPS:
            max_batch = limits.max_batch
            if limits.batch_may_shrink:
                max_batch = min(max_batch, default_batch)
            wanted = max(max_tokens, power_of_two(max_batch), limits.unsplit_tokens + max_batch)
            largest = bucket_for(min(wanted, limits.sizes[-1]), limits.sizes)
            yield replace(
                limits,
                max_batch=max_batch,
                sizes=tuple(size for size in limits.sizes if size <= largest),
                host_embedding=host_embedding,
            )


def _plan(stages: StepStages, limits: Limits, weight_bytes: int) -> MemoryPlan:
    if limits.host_embedding:
        weight_bytes -= embedding_bytes(stages.target)
    vocabulary = stages.target.config.vocabulary
    logits_bytes = scores_bytes(limits, vocabulary)
    num_layers = sum(model.config.layers for model in stages.models)
    pool = stages.target.adapter_pool
    if pool:
        num_layers += ADAPTER_GRAPH_FACTOR * stages.target.config.layers
    graph_bytes = GRAPH_BYTES + num_layers * GRAPH_BYTES_PER_LAYER

    rows = stages.buffer_row_bytes()
    between_layers = (sum(rows.values()) - rows["logits"]) * limits.max_tokens
    within_layer = max(map(_work_row_bytes, stages.models)) * limits.max_tokens
    workspace = max(within_layer, logits_bytes)  # The sampler's scores lie there too.
    footprint = Footprint(
        weights=weight_bytes,
        sampler=logits_bytes + limits.max_batch * vocabulary * PENALTY_BYTES,
        step_buffers=between_layers + within_layer + workspace,
        programs=PROGRAM_BYTES + graph_bytes,
        encoder=stages.encoder.num_bytes if stages.encoder else 0,
        adapters=pool.num_bytes + within_layer if pool else 0,  # The deltas have buffers too.
    )
    return MemoryPlan(limits, footprint, Margins(MIN_CONTEXT, graph_bytes))


def _work_row_bytes(model: Model) -> int:
    """Estimate one token's intermediate results in a layer, most of which are the MLP's."""
    config = model.config
    width = max(config.by_layer.get("intermediate", [config.intermediate]))
    num_outputs = 1
    if config.experts:
        width += config.experts.chosen * config.experts.intermediate
        num_outputs += config.experts.chosen
    fp32_bytes = 4 * (2 + num_outputs) * config.hidden
    return 3 * width * model.precision.dtype.itemsize + fp32_bytes
