"""The vision encoder's dense work as small ONNX graphs. Attention runs between them.

As in the decoder, weights are inputs, so all layers share the subgraphs, and everything between two
matmuls is FP32. The weights of the layer or merger that a subgraph runs as have the prefix "own.".
"""

from typing import Literal

import numpy as np
import onnx

from trtgen.graph.builder import FLOAT32, INT32, DType, Graph, Value
from trtgen.graph.matmuls import Gemm, add_all
from trtgen.graph.matrix import Matrix
from trtgen.graph.mlp import HEADROOM, activate
from trtgen.graph.packing import Stored
from trtgen.models.encoders.config import EncoderConfig
from trtgen.models.encoders.crop import GEOMETRY_WIDTH, NUM_TAPS

SubgraphKind = Literal["embed", "qkv", "mlp", "gated_down", "merger", "deepstack"]
MERGERS = "merger", "deepstack"  # A row of these subgraphs is a token, and not a patch.


def encoder_tensors(config: EncoderConfig, dtype: DType) -> dict[str, Stored]:
    """List every tensor of the encoder's weights file, in its order. Vectors are FP32."""
    shapes = config.weight_shapes()
    matrices = {name: Stored(dtype, shape) for name, shape in shapes.items() if len(shape) == 2}
    vectors = {name: Stored(FLOAT32, shape) for name, shape in shapes.items() if len(shape) == 1}
    return matrices | vectors


def patch_rows(config: EncoderConfig, dtype: DType) -> dict[str, Stored]:
    """Return one patch's row of each buffer that passes between the encoder's ops."""
    rows = {
        "pixels": Stored(np.dtype(np.uint8), (config.patch_bytes,)),
        "geometry": Stored(FLOAT32, (GEOMETRY_WIDTH,)),
        "residual": Stored(FLOAT32, (config.hidden,)),
        "output": Stored(FLOAT32, (config.hidden,)),
    }
    for name in "query", "key", "value", "attended":
        rows[name] = Stored(dtype, (config.attention_width,))
    if config.rope_frequencies:
        rows["cos_sin"] = Stored(FLOAT32, (config.head_dim,))
    if config.gated:
        rows["gate"] = rows["up"] = Stored(dtype, (config.intermediate,))
    return rows


def lower_encoder_subgraph(
    config: EncoderConfig, dtype: DType, kind: SubgraphKind, num_patches: int | None
) -> onnx.ModelProto:
    """Write one subgraph. Without `num_patches` it takes any number of rows."""
    lowering = _Lowering(config, dtype, kind, num_patches)
    getattr(lowering, kind)()
    return lowering.graph.finish()


class _Lowering:
    """Writes one of the encoder's subgraphs. Each kind has a public method of the same name."""

    def __init__(
        self, config: EncoderConfig, dtype: DType, kind: SubgraphKind, num_patches: int | None
    ) -> None:
        self.config = config
        self.graph = Graph(f"encoder-{kind}-{num_patches}")
        self._dtype = dtype
        self._buffers = patch_rows(config, dtype)
        self._num_rows: int | str = num_patches or "rows"
        own_prefix = "layers.0."
        if kind in MERGERS:
            own_prefix = "merger." if kind == "merger" else "deepstack.0."
            self._num_rows = num_patches // config.patches_per_token if num_patches else "rows"
            self._buffers["residual"] = Stored(FLOAT32, (config.patches_per_token * config.hidden,))
            self._buffers["merged"] = Stored(dtype, (config.output_size,))
        self._tensors = {
            name.replace(own_prefix, "own."): tensor
            for name, tensor in encoder_tensors(config, dtype).items()
        }

    def embed(self) -> None:
        """Turn pixels into the first residual stream, and compute each patch's rotation."""
        config = self.config
        pixels = self._read("pixels") * self._for_each_pixel(config.pixel_scale)
        pixels += self._for_each_pixel(config.pixel_shift)
        geometry = self._read("geometry")
        table = self._weight("positions.weight")
        taps = []
        for column in range(2, 2 + NUM_TAPS):
            indices = geometry.slice(1, column, column + 1).cast(INT32).reshape(-1)
            weights = geometry.slice(1, column + NUM_TAPS, column + NUM_TAPS + 1)
            taps.append(table.take(indices).cast(FLOAT32) * weights)
        self._write("output", self._linear(pixels, "patches") + add_all(taps))
        if config.rope_frequencies:
            frequencies = self.graph.constant([config.rope_frequencies], FLOAT32)
            by_row = geometry.slice(1, 0, 1) * frequencies
            angles = by_row.concat(1, geometry.slice(1, 1, 2) * frequencies)
            self._write("cos_sin", angles.op("Cos").concat(1, angles.op("Sin")))

    def qkv(self) -> None:
        config = self.config
        x = self._norm(self._read("residual"), "own.attention_norm")
        cos_sin = self._read("cos_sin").expand(1) if config.rope_frequencies else None
        for part in "query", "key", "value":
            heads = self._linear(x, f"own.{part}").reshape(-1, config.heads, config.head_dim)
            if config.qkv_norm:
                heads = self._norm(heads, f"own.{part}_norm")
            if cos_sin and part != "value":
                first, second = heads.split(2, config.head_dim, 2)
                cos, sin = cos_sin.split(2, config.head_dim, 2)
                heads = (first * cos - second * sin).concat(2, second * cos + first * sin)
            self._write(part, heads.reshape(-1, config.attention_width))

    def mlp(self) -> None:
        """Compute the rest of a layer. A gated MLP stops before the gating."""
        attention = self._linear(self._read("attended"), "own.out")
        x = self._add_residual(self._read("residual"), attention, "attention")
        normed = self._norm(x, "own.mlp_norm")
        up = self._linear(normed, "own.up")
        if self.config.gated:
            self._write("gate", self._linear(normed, "own.gate"))
            self._write("up", up)
            self._write("output", x)
        else:
            self._finish_mlp(x, activate(self.config.activation, up))

    def gated_down(self) -> None:
        """Apply a gated MLP's gating and its down projection.

        In the plan before, TensorRT would fuse the gating into a matmul that has a race.
        """
        gated = activate(self.config.activation, self._read("gate")) * self._read("up")
        self._finish_mlp(self._read("residual"), gated)

    def merger(self) -> None:
        """Turn each square of patches into the features of one token."""
        config = self.config
        x = self._read("residual").reshape(-1, config.patches_per_token, config.hidden)
        if config.final_norm:
            x = self._norm(x, "own.norm")
        if config.merger != "average":
            self._project(x.reshape(-1, config.patches_per_token * config.hidden))
            return
        x = x.sum(1) / config.patches_per_token
        x = x * self._weight("own.average.weight") + self._weight("own.average.bias")
        self._project(self._norm(x, "own.average_norm", kind="rms"))

    def deepstack(self) -> None:
        self._project(self._norm(self._read("residual"), "own.norm"))

    def _project(self, x: Value) -> None:
        if self.config.merger == "mlp":
            x = activate("gelu", self._linear(x, "own.up"))
        self._write("merged", self._linear(x, "own.down"))

    def _finish_mlp(self, residual: Value, activated: Value) -> None:
        down = self._linear(activated, "own.down", headroom=HEADROOM)
        self._write("output", self._add_residual(residual, down, "mlp"))

    def _add_residual(self, residual: Value, output: Value, branch: str) -> Value:
        if self.config.sandwich:
            output = self._norm(output, f"own.{branch}_output_norm")
        return output + residual

    def _linear(self, x: Value, module: str, headroom: int = 1) -> Value:
        """Apply a linear layer, whose 16-bit result is computed `headroom` times smaller."""
        limits = []
        if f"{module}.limits" in self._tensors:
            limits = self._weight(f"{module}.limits").split(0, 4, 4)
            x = x.op("Max", limits[0]).op("Min", limits[1])
        name = f"{module}.weight"
        matrix = Matrix({"weight": self._weight(name)}, self._tensors[name].shape)
        if headroom == 1:
            y = Gemm().linear(x, matrix)
        else:
            y = Gemm().linear(x * (1 / headroom), matrix) * headroom
        if f"{module}.bias" in self._tensors:
            y += self._weight(f"{module}.bias")
        return y.op("Max", limits[2]).op("Min", limits[3]) if limits else y

    def _norm(self, x: Value, module: str, kind: str | None = None) -> Value:
        if (kind or self.config.norm) == "layer":
            x -= x.mean()
        x /= ((x * x).mean() + self.config.norm_epsilon).op("Sqrt")
        if f"{module}.weight" in self._tensors:
            x *= self._weight(f"{module}.weight")
        if f"{module}.bias" in self._tensors:
            x += self._weight(f"{module}.bias")
        return x

    def _for_each_pixel(self, by_channel: list[float]) -> Value:
        return self.graph.constant([np.repeat(by_channel, self.config.patch_size**2)], FLOAT32)

    def _weight(self, name: str) -> Value:
        return self.graph.input(name, *self._tensors[name])

    def _read(self, buffer: str) -> Value:
        dtype, row_shape = self._buffers[buffer]
        return self.graph.input(buffer, dtype, [self._num_rows, *row_shape]).cast(FLOAT32)

    def _write(self, buffer: str, value: Value) -> None:
        dtype, row_shape = self._buffers[buffer]
        output = value.cast(dtype).op("Identity", name=buffer)
        self.graph.output(output, [self._num_rows, *row_shape])
