"""Choosing which of an engine's matrices are quantized and how, and recording that choice."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from trtgen import host
from trtgen.engine.rounding import packing_for
from trtgen.errors import TrtgenError
from trtgen.graph import int8
from trtgen.graph.builder import DTYPES
from trtgen.graph.inputs import Precision, matrix_shapes
from trtgen.graph.packing import INT8, Packing
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.config import ModelConfig

# The endings of the modules that are never quantized, and of those that can only be INT8.
NEVER_PACKED = "position_embedding", "router", "delta_gates", "convolution"
ONLY_INT8 = "embedding", "head", "project_in", "project_out"

Packings = dict[str, Packing]


class Choice(NamedTuple):
    """The precision of a build."""

    precision: Precision
    kept: Packings  # The matrices that stay quantized as the checkpoint has them.
    notice: str | None  # A warning for the user.


def choose(checkpoint: Checkpoint, dtype: str, quantize: str | None) -> Choice:
    """Keep the checkpoint's quantization where our kernels run it. `quantize` covers the rest."""
    config = checkpoint.config
    shapes = matrix_shapes(config)
    quantized = [module for module in shapes if checkpoint.is_quantized(f"{module}.weight")]
    with ThreadPoolExecutor(host.threads()) as pool:
        packings = pool.map(partial(_packing_to_keep, checkpoint), quantized)
        kept = {module: found for module, found in zip(quantized, packings, strict=True) if found}
    is_declared = checkpoint.quantization and checkpoint.quantization.declares_8_bit_activations
    # With quantize="fp8", the user asks for FP8 weights alone.
    if quantize == "fp8-dynamic" or (is_declared and quantize != "fp8"):
        kept = {
            module: replace(packing, quantizes_activations=_gains_from_w8a8(module, packing))
            for module, packing in kept.items()
        }
    precision = Precision(DTYPES[dtype], rounded_packings(config, dtype, quantize) | kept)

    sentences = []
    if kept and quantize:
        sentences.append(
            f'The checkpoint is quantized already, so quantize="{quantize}" leaves its packed '
            "matrices as they are, and rounds only the others."
        )
    dequantized = [module for module in quantized if module not in kept]
    if checkpoint.quantization and dequantized:
        method = checkpoint.quantization.method
        sentences.append(_dequantization_notice(method, dequantized, config, precision))
    return Choice(precision, kept, " ".join(sentences) or None)


def _gains_from_w8a8(module: str, packing: Packing) -> bool:
    """Tell whether a matmul is faster with 8-bit activations. With block scales, only MoE is."""
    return packing.supports_w8a8 and (not packing.group or ".experts_" in module)


def rounded_packings(config: ModelConfig, dtype: str, quantize: str | None) -> Packings:
    """Return the packings that the setting `quantize` gives to an unquantized checkpoint."""
    if not quantize:
        return {}
    packings = Packings()
    for module, (_, num_columns) in _shapes_with_head(config).items():
        if module.endswith(NEVER_PACKED):
            continue
        method = "int8" if module.endswith(ONLY_INT8) else quantize
        if method == "int8" and num_columns % int8.PER_WORD:
            raise TrtgenError(f"For 8 bits, {module}.weight needs a width that 4 divides.")
        packings[module] = packing_for(method, num_columns, dtype)
    return packings


def recorded(packings: Mapping[str, Packing], config: ModelConfig) -> Packings:
    """Shorten the packings to the record that a manifest stores."""
    return _with_wildcards(packings, _shapes_with_head(config))


def from_record(record: Packings, config: ModelConfig) -> Packings:
    """Expand a manifest's record to the packing of each quantized module."""
    packings = Packings()
    for module in _shapes_with_head(config):
        if packing := record.get(module) or record.get(_wildcard(module)):
            packings[module] = packing
    return packings


def check_record(record: Packings, config: ModelConfig) -> None:
    """Raise ValueError if no build can have written this record for this model."""
    packings = from_record(record, config)
    shapes = _shapes_with_head(config)
    if recorded(packings, config) != record:
        raise ValueError("the packings name other matrices than the spec's")
    for module, packing in packings.items():
        if not (_is_supported(module, packing) and packing.is_valid_for(shapes[module][1])):
            raise ValueError(f"{module} cannot have its packing")
    if config.tied and packings.get("head") != packings.get("embedding"):
        raise ValueError("a tied head must have the packing of its embedding")


def _packing_to_keep(checkpoint: Checkpoint, module: str) -> Packing | None:
    """Return the packing of a checkpoint's quantized matrix, or None if it must be dequantized."""
    matrix = checkpoint.packed(f"{module}.weight", codes=False)
    if matrix is None:
        return None
    packing = Packing.for_matrix(matrix)
    if (packing.ordered or packing.scales_input) and module.endswith(".gate"):
        # With equal packings, one matmul reads `gate` and `up`, so they need one input.
        up = checkpoint.packed(f"{module.removesuffix('gate')}up.weight", codes=False)
        is_merged = up is not None and Packing.for_matrix(up) == packing
        if up and is_merged and not up.has_same_columns(matrix):
            return None
    return packing if _is_supported(module, packing) else None


def _is_supported(module: str, packing: Packing) -> bool:
    """Tell whether the lowering can run this module with this packing."""
    if module.endswith(NEVER_PACKED) or (".experts_" in module and packing.ordered):
        return False
    return packing == INT8 or not module.endswith(ONLY_INT8)


def _dequantization_notice(
    method: str, modules: list[str], config: ModelConfig, precision: Precision
) -> str:
    shapes = matrix_shapes(config)
    num_bytes = sum(
        tensor.size
        for module in modules
        for tensor in precision.matrix_tensors(module, *shapes[module]).values()
    )
    is_quantized_again = any(module in precision.packings for module in modules)
    fate = "and rounded a second time" if is_quantized_again else f"to {precision.dtype}"
    names = _with_wildcards(dict.fromkeys(modules, INT8), shapes)  # Only the keys matter.
    return (
        f"These {method} matrices cannot stay packed, and are widened {fate}: {', '.join(names)}. "
        f"They take {num_bytes / 2**30:.3g} GiB."
    )


def _shapes_with_head(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Return the shape of each matrix, and that of the LM head even if it is tied."""
    shapes = matrix_shapes(config)
    return shapes | {"head": shapes["embedding"]} if config.tied else shapes


def _with_wildcards(packings: Mapping[str, Packing], all_modules: Iterable[str]) -> Packings:
    """Write `layers.*.NAME` for a matrix that has the same packing in every layer."""
    packings_across_layers: dict[str, set[Packing | None]] = defaultdict(set)
    for module in all_modules:
        packings_across_layers[_wildcard(module)].add(packings.get(module))
    shortened = Packings()
    for module, packing in packings.items():
        is_uniform = len(packings_across_layers[_wildcard(module)]) == 1
        shortened[_wildcard(module) if is_uniform else module] = packing
    return shortened


def _wildcard(module: str) -> str:
    return re.sub(r"\d+", "*", module)
