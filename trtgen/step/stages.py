"""A step as one list of stages. The CUDA executor captures it, and the CPU's interprets it."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from trtgen.kernels.layers import BlockBytes
from trtgen.kernels.span import BLOCK_SIZE
from trtgen.step.drafters.drafter import Drafter
from trtgen.step.encoder import Encoder
from trtgen.step.forward import decoder_layer, embed, lm_head
from trtgen.step.image_ops import image_ops, is_bidirectional
from trtgen.step.model import Model
from trtgen.step.ops import Accept, Op, Prepare, SampleTokens
from trtgen.step.shape import PassShape, ProposalShape, StepShape

StageName = Literal["prepare", "embed", "layer", "lm_head", "sample", "accept", "draft"]


class Stage(NamedTuple):
    name: StageName
    ops: tuple[Op, ...]


def stage(name: StageName, ops: Iterable[Op]) -> Stage:
    return Stage(name, tuple(ops))


class StepStages:
    """The stages of every step of one target model, with its drafter and encoder if it has them.

    The `encode` stage has no fixed size, so it is not in the list. See `Batch.encodes`.
    """

    def __init__(
        self, target: Model, drafter: Drafter | None = None, encoder: Encoder | None = None
    ) -> None:
        self.target = target
        self.drafter = drafter
        self.encoder = encoder
        target.mrope_axes = encoder.config.mrope_axes if encoder else []
        self.models = [target, drafter.model] if drafter and drafter.model else [target]
        # Many shapes have these stages in common.
        self._layers = lru_cache(maxsize=64)(self._make_layers)
        self._accept = lru_cache(maxsize=64)(self._make_accept)
        self._draft = lru_cache(maxsize=64)(self._make_draft)

    def of(self, shape: StepShape) -> list[Stage]:
        forward = shape.forward
        stages = [
            stage("prepare", [Prepare()]),
            stage("embed", embed(self.target, forward) + self._image_ops(-1, forward)),
            *self._layers(forward),
            stage("lm_head", lm_head(self.target, shape.num_rows, select=forward.mode == "mixed")),
            stage("sample", [SampleTokens(shape.num_rows)]),
        ]
        if shape.updates_drafter:
            stages.append(self._accept(forward._replace(has_adapters=False)))
        if shape.proposal:
            stages.append(self._draft(shape.proposal))
        return stages

    def block_bytes(self, itemsize: int | None = None) -> BlockBytes:
        """Return the size of a block over all caches. By default they have their model's dtype."""
        sizes = [
            model.block_bytes(itemsize or model.precision.dtype.itemsize) for model in self.models
        ]
        token_cache_bytes = 4 * BLOCK_SIZE if self.drafter and self.drafter.looks_up else 0
        return BlockBytes(sum(size.full for size in sizes) + token_cache_bytes, sizes[0].hybrid)

    def buffer_row_bytes(self) -> dict[str, int]:
        """Return one token's bytes in each buffer of all models, by global name."""
        sizes: dict[str, int] = {}
        for model in self.models:
            for name, size in model.buffer_rows():
                sizes[name] = max(size, sizes.get(name, 0))
        return sizes

    def _make_layers(self, shape: PassShape) -> list[Stage]:
        encoder = self.encoder if shape.mode == "mixed" else None
        stages = []
        for layer in range(self.target.config.layers):
            causal = not (encoder and is_bidirectional(encoder.config, self.target, layer))
            ops = decoder_layer(self.target, layer, shape, causal)
            stages.append(stage("layer", ops + self._image_ops(layer, shape)))
        return stages

    def _image_ops(self, layer: int, shape: PassShape) -> list[Op]:
        if self.encoder is None or shape.mode != "mixed":
            return []
        return image_ops(self.encoder.config, self.target, layer, shape)

    def _make_accept(self, shape: PassShape) -> Stage:
        """Settle the drafts that were verified, and let the drafter read the step's tokens."""
        assert self.drafter
        accept = Accept(shape.max_spans, shift=self.drafter.lookahead)
        return stage("accept", [accept, *self.drafter.update(shape)])

    def _make_draft(self, shape: ProposalShape) -> Stage:
        assert self.drafter
        return stage("draft", self.drafter.propose(shape))
