"""The ops that bring images into the decoder. Only steps with prompt chunks have them."""

from collections.abc import Sequence
from dataclasses import dataclass

from trtgen.kernels.compile import Launch, Target
from trtgen.kernels.images.launches import insert_features_launch, mrope_launch
from trtgen.kernels.images.reference import fill_mrope_rows, insert_features
from trtgen.kernels.span import Span
from trtgen.models.encoders.config import EncoderConfig
from trtgen.step.layer_cache import Lookup
from trtgen.step.model import Model
from trtgen.step.ops import KernelOp, Op
from trtgen.step.shape import PassShape


@dataclass(frozen=True, kw_only=True)
class InsertFeatures(KernelOp):
    """Puts the features of images into the decoder's hidden states.

    After the embedding, features replace the hidden states. After a layer, they are added.
    """

    features: str  # The name of their plane of the feature cache.

    def launches(self, gpu: Target) -> list[Launch]:
        launch = insert_features_launch(
            self.model.config,
            self.model.precision.dtype,
            self.features,
            adds=self.layer >= 0,
            num_tokens=self.shape.num_tokens,
        )
        return [launch]

    def run_reference(self, find: Lookup, spans: Sequence[Span]) -> None:
        insert_features(self.model.config, find, self.features, adds=self.layer >= 0)


@dataclass(frozen=True, kw_only=True)
class FillMropeRows(KernelOp):
    """Write the spare rows of the RoPE table, at which the spans with an image's tokens point."""

    def launches(self, gpu: Target) -> list[Launch]:
        return [mrope_launch(2 * len(self.model.mrope_axes), self.shape.num_tokens)]

    def run_reference(self, find: Lookup, spans: Sequence[Span]) -> None:
        positions = find("mrope_positions").reshape(-1, 3)[: self.shape.num_tokens]
        fill_mrope_rows(find("rope"), positions, find("mrope_axes"))


def image_ops(encoder: EncoderConfig, model: Model, layer: int, shape: PassShape) -> list[Op]:
    """Return the ops that follow a layer of the decoder. The embedding counts as layer -1."""
    ops: list[Op] = []
    if layer + 1 < len(encoder.mergers):
        features = f"features.{encoder.mergers[layer + 1]}"
        ops.append(InsertFeatures(model=model, layer=layer, shape=shape, features=features))
    if layer == -1 and encoder.mrope_axes:
        ops.append(FillMropeRows(model=model, layer=layer, shape=shape))
    return ops


def is_bidirectional(encoder: EncoderConfig, model: Model, layer: int) -> bool:
    """Tell whether the tokens of a crop see each other both ways in this layer of the decoder."""
    if encoder.bidirectional == "sliding":
        return layer in model.config.sliding_layers
    return encoder.bidirectional == "all"


def image_input_words(encoder: EncoderConfig) -> dict[str, int]:
    """Return the step inputs of `Batch.image_inputs`, each with its words for one token."""
    words = {"feature_rows": 1}
    if encoder.mrope_axes:
        words["mrope_positions"] = 3
    if encoder.bidirectional != "none":
        words["last_keys"] = 1
    return words
