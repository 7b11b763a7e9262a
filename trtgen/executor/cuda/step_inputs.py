"""Turning a batch into the inputs of an engine's step."""

from collections.abc import Sequence

from msgspec.structs import replace

from trtgen.executor.cuda.speculation import speculation_input_sizes, speculation_inputs
from trtgen.executor.cuda.staging import StepInputs
from trtgen.executor.limits import Limits
from trtgen.kernels.compile import Target
from trtgen.kernels.lora.tiles import TILE_WORDS, adapter_tiles, max_tiles
from trtgen.kernels.span import FlatSpans, Span, blocks_for, flatten
from trtgen.step.batch import Batch
from trtgen.step.image_ops import image_input_words
from trtgen.step.model import PROPOSAL, Model
from trtgen.step.shape import PassShape, ProposalShape, StepShape
from trtgen.step.stages import StepStages


class InputPacker:
    def __init__(self, stages: StepStages, gpu: Target) -> None:
        self._target = stages.target
        self._drafter = stages.drafter
        self._image_inputs = image_input_words(stages.encoder.config) if stages.encoder else {}
        self._planners = {model: model.planners(gpu) for model in stages.models}
        self._has_hybrid_tables = stages.block_bytes().hybrid > 0

    def sizes(self, limits: Limits) -> dict[str, int]:
        """Return the most words that each input can have."""
        table_words = limits.max_rows * blocks_for(limits.max_context)
        sizes = dict.fromkeys(("tokens", "positions", "rows"), limits.max_tokens)
        sizes |= {"count": 1, "block_tables": table_words}
        if self._has_hybrid_tables:
            sizes["hybrid_tables"] = table_words
        sizes |= {name: words * limits.max_tokens for name, words in self._image_inputs.items()}
        if pool := self._target.adapter_pool:
            sizes["adapter_tiles"] = max_tiles(limits.max_tokens, pool.num_slots) * TILE_WORDS
        for model, planners in self._planners.items():
            for planner in planners:
                for name, size in planner.input_sizes(limits.max_tokens, limits.max_rows).items():
                    sizes[model.prefix + name] = size
                    if model.target:
                        sizes[model.prefix + PROPOSAL + name] = size
        if self._drafter:
            sizes |= speculation_input_sizes(limits)
            sizes |= {PROPOSAL + "count": 1, PROPOSAL + "block_tables": table_words}
        return sizes

    def pack(self, batch: Batch, shape: StepShape, max_context: int) -> StepInputs:
        spans = batch.spans
        only_decodes = shape.forward.mode == "decode"
        tokens, positions, rows = _flatten_decoding(spans) if only_decodes else flatten(spans)
        inputs: StepInputs = {
            "tokens": tokens,
            "positions": positions,
            "rows": rows,
            "count": [len(tokens)],  # Our matmul kernels compute no more rows, also in the lm_head.
            "block_tables": b"".join([span.block_table for span in spans]),
        }
        if self._has_hybrid_tables:
            inputs["hybrid_tables"] = b"".join([span.hybrid_blocks for span in spans])
        if batch.image_inputs:
            inputs |= batch.image_inputs
        if batch.has_adapters:
            inputs["adapter_tiles"] = adapter_tiles(spans)
        inputs |= self._work_lists(self._target, spans, shape.forward, max_context)
        if batch.updates_drafter:
            assert self._drafter
            inputs |= speculation_inputs(batch)
            if self._drafter.model:
                if self._target.mrope_axes:  # A drafter has plain RoPE, and no spare rows.
                    spans = [replace(s, rope_offset=0) if s.rope_offset else s for s in spans]
                inputs |= self._work_lists(self._drafter.model, spans, shape.forward, max_context)
                if shape.proposal:
                    inputs |= self._proposal_inputs(spans, shape.proposal, max_context)
        return inputs

    def _proposal_inputs(
        self, spans: Sequence[Span], shape: ProposalShape, max_context: int
    ) -> StepInputs:
        """Return the inputs of the drafter's passes.

        All passes of a proposal share their work lists, which are planned for an upper bound.
        """
        assert self._drafter and self._drafter.model
        one_pass = self._drafter.proposal_pass(shape)
        span_tokens = 1 + shape.num_drafts if one_pass.mode == "verify" else 1
        proposing = [
            Span(
                tokens=[~span.slot] * span_tokens,
                start=span.start + len(span.tokens) + 1 + shape.num_drafts - span_tokens,
                block_table=span.block_table,
                long_rope=span.long_rope,
            )
            for span in spans
            if span.proposes
        ]
        return {
            PROPOSAL + "count": [len(proposing) * span_tokens],
            PROPOSAL + "block_tables": b"".join([span.block_table for span in proposing]),
            **self._work_lists(self._drafter.model, proposing, one_pass, max_context),
        }

    def _work_lists(
        self, model: Model, spans: Sequence[Span], shape: PassShape, max_context: int
    ) -> StepInputs:
        prefix = model.prefix + PROPOSAL if shape.proposal else model.prefix
        longrope_offset = model.longrope_offset(max_context)
        inputs: StepInputs = {}
        for planner in self._planners[model]:
            planned = planner.plan(spans, shape.mode, longrope_offset, shape.span_tokens)
            for name, words in planned.items():
                inputs[prefix + name] = words
        return inputs


def _flatten_decoding(spans: Sequence[Span]) -> FlatSpans:
    """A quicker `flatten`, for spans that each have one token and one sample."""
    tokens = [span.tokens[0] for span in spans]
    positions = [0 if span.tokens[0] < 0 else span.start for span in spans]
    return FlatSpans(tokens, positions, rows=list(range(len(spans))))
