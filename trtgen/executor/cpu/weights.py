"""A model's weights on the CPU, which may be widened to FP32: reading them, and changing them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen import host
from trtgen.engine.convert import lm_head_name
from trtgen.engine.draft_head import DraftHeadEngine
from trtgen.engine.folder import Engine
from trtgen.engine.update import WeightUpdate
from trtgen.engine.weights import layout
from trtgen.errors import TrtgenError
from trtgen.executor.kv_cache_size import gib
from trtgen.graph.builder import FLOAT32
from trtgen.graph.inputs import Precision, aliases, stored_tensors
from trtgen.models.config import ModelConfig
from trtgen.models.quantized.arrays import blocks
from trtgen.models.state_dict import as_numpy
from trtgen.step.model import Arrays, Model, ModelWeights

FP32 = Precision(FLOAT32)


def weights_for_cpu(engine: Engine | DraftHeadEngine, gpu_lowering: bool) -> ModelWeights:
    """Read the weights, and widen them to FP32 if memory allows, as a CPU multiplies in FP32.

    With `gpu_lowering` they stay as they are, and run in the very graphs that TensorRT gets.
    """
    config = engine.config
    free = host.free_memory()
    if engine.weights.size > free:
        raise TrtgenError(
            f"The weights take {gib(engine.weights.size)}, and only {gib(free)} are free. "
            'Try quantize="int4" or "int8", or a smaller model.'
        )
    stored = engine.weights.load()
    if gpu_lowering or engine.precision == FP32 or layout(config, FP32)[1] >= free / 2:
        return ModelWeights(config, engine.precision, stored, static_shapes=gpu_lowering)
    arrays = _fp32_arrays(config)
    _widen(config, engine.precision, stored, arrays)
    return ModelWeights(config, FP32, arrays, static_shapes=False)


def write_update(model: Model, engine_precision: Precision, update: WeightUpdate) -> None:
    """Overwrite a model's weights in place, with what a load of the new values would give."""
    is_widened = model.precision != engine_precision
    layouts = stored_tensors(model.config, engine_precision)
    stored = {} if is_widened else dict(model.weights)
    for name, offset, values in update.blocks():
        if name not in stored:
            stored[name] = np.zeros(layouts[name].shape, layouts[name].dtype)
        content = _as_bytes(as_numpy(values))
        _as_bytes(stored[name])[offset : offset + content.size] = content
    if is_widened:
        _widen(model.config, engine_precision, stored, model.weights)


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _fp32_arrays(config: ModelConfig) -> dict[str, NDArray[Any]]:
    """Allocate the weights of an FP32 engine, in its layout."""
    offsets, num_bytes = layout(config, FP32)
    content = np.empty(num_bytes, np.uint8)
    arrays: dict[str, NDArray[Any]] = {
        name: np.ndarray(shape, FLOAT32, content, offsets[name])
        for name, (_, shape) in stored_tensors(config, FP32).items()
    }
    return arrays | {alias: arrays[name] for alias, (name, _) in aliases(config, FP32).items()}


def _widen(
    config: ModelConfig, precision: Precision, stored: Mapping[str, NDArray[Any]], arrays: Arrays
) -> None:
    """Write each weight that `stored` has into its FP32 array."""
    for name, (_, shape) in stored_tensors(config, FP32).items():
        if name not in stored:
            continue
        module = name.removesuffix(".weight")
        if packing := precision.packings.get(module):
            parts = {part: stored[f"{module}.{part}"] for part in packing.tensors(*shape)}
            for rows in blocks(*shape, times=8):
                arrays[name][rows] = packing.dequantize(parts, shape[1], rows)
        else:
            arrays[name][:] = stored[name]
    if "head.column_scales" in stored:
        lm_head = arrays[lm_head_name(config)]
        lm_head *= stored["head.column_scales"]
