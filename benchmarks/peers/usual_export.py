"""A GPT-2 or GPTBigCode model as people export it: constant weights and one growing past tensor.

With `reported` it has the layout of NVIDIA/TensorRT issue 3085. Positions are then the past's last
axis, and the attention mask covers only the new tokens.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx.helper import np_dtype_to_tensor_dtype

from trtgen.backends import tensorrt
from trtgen.graph.builder import FLOAT32, Graph, Value
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.config import ModelConfig

from harness.worker import Failed

Dimension = int | str  # A string names a dynamic axis.


def cache_names(reported: bool) -> tuple[str, str]:
    """Return the names of the KV cache as an input and as an output."""
    return ("past_key_values_in", "past_key_values_out") if reported else ("past", "present")


def past_shape(
    config: ModelConfig, positions: Dimension, batch: Dimension = 1, reported: bool = False
) -> tuple[Dimension, ...]:
    if reported:
        return config.layers, 2, batch, config.kv_heads * config.head_dim, positions
    return 2 * config.layers, batch, config.kv_heads, positions, config.head_dim


def export(checkpoint: Checkpoint, dtype: np.dtype, path: Path, reported: bool = False) -> None:
    """Write the ONNX file, and beside it a file for each weight."""
    if checkpoint.config.rope or checkpoint.config.activation != "gelu_tanh":
        raise Failed("The usual export is for GPT-2 and GPTBigCode models only.")
    onnx.save(_Exporter(checkpoint, dtype, path.parent, reported).build(), path)


def build_plan(
    path: Path, config: ModelConfig, prompt_length: int, max_context: int, reported: bool = False
) -> bytes:
    """Build an engine with one profile for a prompt and one for single tokens, which is fastest."""
    trt = tensorrt.library()
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(path)):
        raise RuntimeError(parser.get_error(0).desc())

    # Each profile has a number of new tokens, and the least, the best and the most past positions.
    min_past = 0 if reported else 1
    profiles = [
        (prompt_length, [min_past, min_past, max_context - prompt_length]),
        (1, [min_past, (prompt_length + max_context) // 2, max_context - 1]),
    ]
    past_name, _ = cache_names(reported)
    settings = builder.create_builder_config()
    for num_new, past_lengths in profiles:
        profile = builder.create_optimization_profile()
        for name in ("input_ids", "position_ids"):
            profile.set_shape(name, *[(1, num_new)] * 3)
        mask_shapes = [(1, num_new if reported else n + num_new) for n in past_lengths]
        profile.set_shape("attention_mask", *mask_shapes)
        profile.set_shape(past_name, *(past_shape(config, n, 1, reported) for n in past_lengths))
        settings.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, settings)
    if plan is None:
        raise RuntimeError("TensorRT could not build the engine.")
    return bytes(plan)


class _Exporter:
    def __init__(
        self, checkpoint: Checkpoint, dtype: np.dtype, folder: Path, reported: bool
    ) -> None:
        self._checkpoint = checkpoint
        self._config = checkpoint.config
        self._dtype = dtype
        self._folder = folder
        self._reported = reported
        self._presents: list[Value] = []  # These are each layer's keys and then its values.

        self._graph = graph = Graph("usual")
        self._ids = graph.input("input_ids", np.int64, ["batch", "new"])
        self._positions = graph.input("position_ids", np.int64, ["batch", "new"])
        mask_axis = "new" if reported else "total"
        self._mask = graph.input("attention_mask", np.int64, ["batch", mask_axis])
        past_name, _ = cache_names(reported)
        shape = past_shape(self._config, "old", "batch", reported)
        self._past = graph.input(past_name, dtype, shape)
        if reported:
            self._batch_size = self._past.op("Shape").slice(0, 2, 3)
            self._num_past = self._past.op("Shape").slice(0, 4, 5)

    def build(self) -> onnx.ModelProto:
        config = self._config
        visible = self._visible_positions()
        x = self._weight("embedding.weight").take(self._ids)
        x += self._weight("position_embedding.weight").take(self._positions)
        x = x.reshape(-1, config.hidden)
        for index in range(config.layers):
            x += self._attention(x, index, visible)
            x += self._mlp(x, index)

        lm_head = self._weight("embedding.weight" if config.tied else "head.weight")
        logits = self._norm(x, "final_norm").op("Gemm", lm_head, transB=1)
        logits = self._by_token(logits, config.vocabulary).op("Identity", name="logits")
        self._graph.output(logits, ["batch", "new", config.vocabulary])
        _, present_name = cache_names(self._reported)
        present = self._stacked_presents().op("Identity", name=present_name)
        self._graph.output(present, past_shape(config, "total", "batch", self._reported))
        return self._graph.model

    def _visible_positions(self) -> Value:
        """Combine the causal mask with the caller's attention mask."""
        zero = self._graph.constant(0)
        one = self._graph.constant(1)
        mask = self._mask
        if self._reported:  # The whole past is visible.
            mask = one.op("Expand", self._batch_size.concat(0, self._num_past)).concat(1, mask)
        num_total = mask.op("Shape").take(one)
        num_new = self._ids.op("Shape").take(one)
        query_positions = (num_total - num_new).op("Range", num_total, one)
        key_positions = zero.op("Range", num_total, one)
        causal = key_positions.op("LessOrEqual", query_positions.expand(1), dtype=bool)
        return causal.op("And", mask.cast(bool).expand(1).expand(1))

    def _attention(self, x: Value, index: int, visible: Value) -> Value:
        config = self._config
        keys_start = config.heads
        values_start = keys_start + config.kv_heads
        values_end = values_start + config.kv_heads
        qkv = self._linear(self._norm(x, f"layers.{index}.attention_norm"), f"layers.{index}.qkv")
        qkv = self._by_token(qkv, values_end, config.head_dim).transpose(0, 2, 1, 3)
        keys = self._cached(index, 0).concat(2, qkv.slice(1, keys_start, values_start))
        values = self._cached(index, 1).concat(2, qkv.slice(1, values_start, values_end))
        self._presents += [keys, values]

        queries = qkv.slice(1, 0, keys_start) * config.attention_scales[index]
        scores = queries.op("MatMul", keys.transpose(0, 1, 3, 2))
        masked_score = self._graph.constant(-1e4, self._dtype)
        scores = visible.op("Where", scores, masked_score, dtype=self._dtype)
        attended = scores.op("Softmax", axis=-1).op("MatMul", values).transpose(0, 2, 1, 3)
        attended = attended.reshape(-1, config.heads * config.head_dim)
        return self._linear(attended, f"layers.{index}.out")

    def _mlp(self, x: Value, index: int) -> Value:
        up = self._linear(self._norm(x, f"layers.{index}.mlp_norm"), f"layers.{index}.up")
        return self._linear(up.op("Gelu", approximate="tanh"), f"layers.{index}.down")

    def _cached(self, layer: int, which: int) -> Value:
        """Return a layer's past keys (0) or values (1), as [batch, heads, positions, head_dim]."""
        constant = self._graph.constant
        if not self._reported:
            return self._past.take(constant(2 * layer + which))
        head_sizes = constant([self._config.kv_heads, self._config.head_dim])
        shape = self._batch_size.concat(0, head_sizes, self._num_past)
        cached = self._past.take(constant(layer)).take(constant(which))
        return cached.op("Reshape", shape, allowzero=1).transpose(0, 1, 3, 2)

    def _stacked_presents(self) -> Value:
        first, *others = (present.expand(0) for present in self._presents)
        stacked = first.concat(0, *others)
        if not self._reported:
            return stacked
        config = self._config
        leading = self._graph.constant([config.layers, 2])
        trailing = self._graph.constant([config.kv_heads * config.head_dim, -1])
        shape = leading.concat(0, self._batch_size, trailing)
        return stacked.transpose(0, 1, 2, 4, 3).op("Reshape", shape)

    def _by_token(self, x: Value, *trailing: int) -> Value:
        """Reshape rows to [batch, new tokens, *trailing]."""
        return x.op("Reshape", self._ids.op("Shape").concat(0, self._graph.constant(trailing)))

    def _linear(self, x: Value, module: str) -> Value:
        weight = self._weight(f"{module}.weight")
        return x.op("Gemm", weight, self._weight(f"{module}.bias"), transB=1)

    def _norm(self, x: Value, module: str) -> Value:
        weight = self._weight(f"{module}.weight", FLOAT32)
        bias = self._weight(f"{module}.bias", FLOAT32)
        epsilon = self._config.norm_epsilon
        normed = x.cast(FLOAT32).op("LayerNormalization", weight, bias, epsilon=epsilon)
        return normed.cast(self._dtype)

    def _weight(self, name: str, dtype: np.dtype | None = None) -> Value:
        """Add a weight as external data, because an ONNX file cannot be larger than 2 GB."""
        dtype = self._dtype if dtype is None else dtype
        array = self._checkpoint.read(name)
        initializers = self._graph.model.graph.initializer
        tensor = initializers.add(name=f"weight{len(initializers)}", dims=array.shape)
        tensor.data_type = np_dtype_to_tensor_dtype(dtype)
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=tensor.name)
        np.ascontiguousarray(array, dtype).tofile(self._folder / tensor.name)
        return Value(self._graph, tensor.name, dtype)
