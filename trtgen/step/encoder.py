"""The vision encoder as the executors run it: its ops, and the names and sizes of its memory.

The encoder works on one crop at a time, and keeps that crop's hidden states between steps. So a
step may run any few of its layers, as the `encode` stage. After the last layer, the crop's features
are copied to the rows of the feature cache that the scheduler has chosen.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import onnx
from numpy.typing import NDArray

from trtgen.graph.builder import DType
from trtgen.graph.encoder import SubgraphKind, encoder_tensors, lower_encoder_subgraph, patch_rows
from trtgen.graph.packing import Stored
from trtgen.graph.subgraphs import MAX_TOKENS
from trtgen.models.encoders.config import MAX_PATCHES, EncoderConfig

# A GPU pads a crop to one of these numbers of patches, and runs plans of the two sizes in turns.
PATCH_BUCKETS = 1024, 2048, 4096, 8192, 12288, MAX_PATCHES
PLAN_PATCHES = 1024, 4096


class EncoderOp(NamedTuple):
    kind: SubgraphKind | Literal["attention"]
    module: str  # The layer or merger whose weights it reads.
    turn: int  # Two buffers take turns as the residual stream. This one is its input.

    def resolve(self, name: str) -> str:
        """Turn a name within the op's subgraph into the name of a weight or a buffer."""
        match name.partition("."):
            case "own", _, rest:
                return f"{self.module}.{rest}"
            case "residual", _, _:
                return f"residual.{self.turn}"
            case "output", _, _:
                return f"residual.{1 - self.turn}"
            case "merged", _, _:
                return f"merged.{self.module}"
        return name


class Encoder:
    def __init__(
        self, config: EncoderConfig, dtype: DType, weights: Mapping[str, NDArray[Any]]
    ) -> None:
        self.config = config
        self.dtype = dtype
        self.weights = weights
        self.layers = _ops_by_layer(config)
        self.buckets = _buckets(config)
        self.max_tokens = self.buckets[-1] // config.patches_per_token
        # The feature cache holds the largest crop beside the tokens of a whole step.
        self.num_feature_rows = self.max_tokens + MAX_TOKENS

    def lower(self, kind: SubgraphKind, num_patches: int | None) -> onnx.ModelProto:
        return lower_encoder_subgraph(self.config, self.dtype, kind, num_patches)

    def plan_patches(self, bucket: int) -> int:
        """Return the size of the plans that run a bucket. It divides the bucket."""
        if self.config.fixed_size:
            return bucket
        return max(size for size in PLAN_PATCHES if bucket % size == 0)

    def buffers(self) -> dict[str, Stored]:
        """Return the encoder's own buffers, each for the largest bucket."""
        rows = patch_rows(self.config, self.dtype)
        rows["residual.0"] = rows.pop("residual")
        rows["residual.1"] = rows.pop("output")
        num_patches = self.buckets[-1]
        buffers = {name: Stored(row.dtype, (num_patches, *row.shape)) for name, row in rows.items()}
        merged = Stored(self.dtype, (self.max_tokens, self.config.output_size))
        return buffers | {f"merged.{merger}": merged for merger in self.config.mergers}

    def feature_cache(self) -> dict[str, Stored]:
        """Return the planes of the feature cache, which the decoder reads too."""
        plane = Stored(self.dtype, (self.num_feature_rows, self.config.output_size))
        return {f"features.{merger}": plane for merger in self.config.mergers}

    @property
    def num_bytes(self) -> int:
        """The size of the weights, the buffers and the feature cache."""
        tensors = encoder_tensors(self.config, self.dtype) | self.buffers() | self.feature_cache()
        return sum(tensor.size for tensor in tensors.values())


def _ops_by_layer(config: EncoderConfig) -> list[list[EncoderOp]]:
    """List the ops of each of the encoder's layers.

    The first layer's ops start with the embedding, and those of the last end with the merger.
    """
    layers: list[list[EncoderOp]] = [[] for _ in range(config.layers)]
    layers[0].append(EncoderOp("embed", "", turn=1))
    turn = 0
    for index, ops in enumerate(layers):
        layer = f"layers.{index}"
        ops += [EncoderOp(kind, layer, turn) for kind in ("qkv", "attention", "mlp")]
        turn = 1 - turn
        if config.gated:
            ops.append(EncoderOp("gated_down", layer, turn))
            turn = 1 - turn
        if index in config.deepstack_layers:
            merger = f"deepstack.{config.deepstack_layers.index(index)}"
            ops.append(EncoderOp("deepstack", merger, turn))
    layers[-1].append(EncoderOp("merger", "merger", turn))
    return layers


def _buckets(config: EncoderConfig) -> tuple[int, ...]:
    if config.fixed_size:
        return (config.max_patches,)
    largest = min(bucket for bucket in PATCH_BUCKETS if bucket >= config.max_patches)
    return tuple(bucket for bucket in PATCH_BUCKETS if bucket <= largest)
