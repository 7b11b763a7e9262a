"""A GPT-2 or GPTBigCode model as people export it: constant weights and one growing past.

With `reported` it has the form in NVIDIA/TensorRT issue 3085: time is the past's last axis, and the
mask covers only the new tokens.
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

PAST = {False: ("past", "present"), True: ("past_key_values_in", "past_key_values_out")}


def past_shape(
    config: ModelConfig, time: int | str, batch: int | str = 1, reported: bool = False
) -> tuple[int | str, ...]:
    if reported:
        return config.layers, 2, batch, config.kv_heads * config.head_dim, time
    return 2 * config.layers, batch, config.kv_heads, time, config.head_dim


def export(checkpoint: Checkpoint, dtype: np.dtype, path: Path, reported: bool = False) -> None:
    config, graph = checkpoint.config, Graph("usual")
    if config.rope or config.activation != "gelu_tanh":
        raise Failed("The usual export is for GPT-2 and GPTBigCode models only.")
    heads, kv_heads, dim = config.heads, config.kv_heads, config.head_dim

    def constant(array: np.ndarray, kind: np.dtype = dtype) -> Value:
        initializers = graph.model.graph.initializer
        tensor = initializers.add(name=f"weight{len(initializers)}", dims=array.shape)
        tensor.data_type, tensor.data_location = np_dtype_to_tensor_dtype(kind), tensor.EXTERNAL
        tensor.external_data.add(key="location", value=tensor.name)  # ONNX itself ends at 2 GB
        np.ascontiguousarray(array, kind).tofile(path.with_name(tensor.name))
        return Value(graph, tensor.name, kind)

    def linear(x: Value, module: str) -> Value:
        weight, bias = (checkpoint.read(f"{module}.{part}") for part in ("weight", "bias"))
        return x.op("Gemm", constant(weight), constant(bias), transB=1)

    def norm(x: Value, module: str) -> Value:
        affine = (constant(checkpoint.read(f"{module}.{p}"), FLOAT32) for p in ("weight", "bias"))
        x = x.cast(FLOAT32).op("LayerNormalization", *affine, epsilon=config.norm_epsilon)
        return x.cast(dtype)

    def by_token(x: Value, *rest: int) -> Value:
        return x.op("Reshape", ids.op("Shape").concat(0, graph.constant(rest)))

    ids, positions = (
        graph.input(n, np.int64, ["batch", "new"]) for n in ("input_ids", "position_ids")
    )
    mask = graph.input("attention_mask", np.int64, ["batch", "new" if reported else "total"])
    past_name, present_name = PAST[reported]
    past = graph.input(past_name, dtype, past_shape(config, "old", "batch", reported))

    def cached(layer: int, part: int) -> Value:
        if not reported:
            return past.take(graph.constant(2 * layer + part))
        lines = past.take(graph.constant(layer)).take(graph.constant(part))
        return lines.op("Reshape", by_head, allowzero=1).transpose(0, 1, 3, 2)

    zero, one = graph.constant(0), graph.constant(1)
    if reported:
        batch, old = (past.op("Shape").slice(0, axis, axis + 1) for axis in (2, 4))
        by_head = batch.concat(0, graph.constant([kv_heads, dim]), old)
        mask = one.op("Expand", batch.concat(0, old)).concat(1, mask)
    total = mask.op("Shape").take(one)
    queries_at = (total - ids.op("Shape").take(one)).op("Range", total, one)
    causal = zero.op("Range", total, one).op("LessOrEqual", queries_at.expand(1), dtype=bool)
    visible = causal.op("And", mask.cast(bool).expand(1).expand(1))

    x = constant(checkpoint.read("embedding.weight")).take(ids)
    x += constant(checkpoint.read("position_embedding.weight")).take(positions)
    x, present = x.reshape(-1, config.hidden), []
    for index in range(config.layers):
        layer = f"layers.{index}"
        qkv = linear(norm(x, f"{layer}.attention_norm"), f"{layer}.qkv")
        qkv = by_token(qkv, heads + 2 * kv_heads, dim).transpose(0, 2, 1, 3)
        for part in (0, 1):
            new = qkv.slice(1, heads + part * kv_heads, heads + (part + 1) * kv_heads)
            present.append(cached(index, part).concat(2, new))
        keys, values = present[-2:]
        queries = qkv.slice(1, 0, heads) * config.attention_scales[index]
        scores = queries.op("MatMul", keys.transpose(0, 1, 3, 2))
        scores = visible.op("Where", scores, graph.constant(-1e4, dtype), dtype=dtype)
        mixed = scores.op("Softmax", axis=-1).op("MatMul", values).transpose(0, 2, 1, 3)
        x += linear(mixed.reshape(-1, heads * dim), f"{layer}.out")
        up = linear(norm(x, f"{layer}.mlp_norm"), f"{layer}.up")
        x += linear(up.op("Gelu", approximate="tanh"), f"{layer}.down")
    head = constant(checkpoint.read("embedding.weight" if config.tied else "head.weight"))
    logits = by_token(norm(x, "final_norm").op("Gemm", head, transB=1), config.vocabulary)
    graph.output(logits.op("Identity", name="logits"), ["batch", "new", config.vocabulary])
    first, *others = (tensor.expand(0) for tensor in present)
    stacked = first.concat(0, *others)
    if reported:
        size = graph.constant([config.layers, 2]).concat(
            0, batch, graph.constant([kv_heads * dim, -1])
        )
        stacked = stacked.transpose(0, 1, 2, 4, 3).op("Reshape", size)
    stacked = stacked.op("Identity", name=present_name)
    graph.output(stacked, past_shape(config, "total", "batch", reported))
    onnx.save(graph.model, path)


def build_plan(
    path: Path, config: ModelConfig, prompt: int, total: int, reported: bool = False
) -> bytes:
    """One profile for a prompt and one for single tokens, as that is the fastest."""
    trt = tensorrt.library()
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, settings = trt.OnnxParser(network, logger), builder.create_builder_config()
    if not parser.parse_from_file(str(path)):
        raise RuntimeError(parser.get_error(0).desc())
    least = 0 if reported else 1
    prompts, singles = [least, least, total - prompt], [least, (prompt + total) // 2, total - 1]
    for new, olds in (prompt, prompts), (1, singles):
        profile = builder.create_optimization_profile()
        for name in ("input_ids", "position_ids"):
            profile.set_shape(name, *[(1, new)] * 3)
        profile.set_shape("attention_mask", *((1, new if reported else old + new) for old in olds))
        profile.set_shape(
            PAST[reported][0], *(past_shape(config, old, 1, reported) for old in olds)
        )
        settings.add_optimization_profile(profile)
    if (plan := builder.build_serialized_network(network, settings)) is None:
        raise RuntimeError("TensorRT could not build the engine.")
    return bytes(plan)
