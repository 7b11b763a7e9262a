"""Which of an engine's matrices are packed, and how."""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from trtgen import host
from trtgen.engine.rounding import packing_for
from trtgen.errors import TrtgenError
from trtgen.graph import int8
from trtgen.graph.builder import DTYPES
from trtgen.graph.inputs import Precision, matrix_shapes
from trtgen.graph.packing import INT8, Packing
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.config import ModelConfig

NEVER_PACKED = "position_embedding", "router", "delta_gates", "convolution"
ONLY_INT8 = "embedding", "head", "project_in", "project_out"

Packings = dict[str, Packing]


class Choice(NamedTuple):
    precision: Precision
    kept: Packings  # as the checkpoint has them. The build rounds the other packed ones.
    notice: str | None


def choose(checkpoint: Checkpoint, dtype: str, quantize: str | None) -> Choice:
    sizes = matrix_shapes(config := checkpoint.config)
    quantized = [m for m in sizes if checkpoint.is_quantized(f"{m}.weight")]
    kept = _kept(checkpoint, quantized)
    precision = Precision(DTYPES[dtype], rounded_packings(config, dtype, quantize) | kept)
    sentences = []
    if kept and quantize:
        sentences.append(
            f'The checkpoint is quantized already, so quantize="{quantize}" leaves its packed '
            "matrices as they are, and rounds only the others."
        )
    if checkpoint.quantization and (widened := [m for m in quantized if m not in kept]):
        size = sum(t.size for m in widened for t in precision.matrix_tensors(m, *sizes[m]).values())
        twice = precision.packings.keys() & widened
        sentences.append(
            f"These {checkpoint.quantization.method} matrices cannot stay packed, and are widened "
            f"{'and rounded a second time' if twice else f'to {dtype}'}: "
            f"{', '.join(_short(dict.fromkeys(widened, INT8), sizes))}. "
            f"They take {size / 2**30:.3g} GiB."
        )
    return Choice(precision, kept, " ".join(sentences) or None)


def rounded_packings(config: ModelConfig, dtype: str, quantize: str | None) -> Packings:
    """What `quantize` makes of an unquantized checkpoint."""
    packings = Packings()
    for module, (_, columns) in _modules(config).items():
        if quantize and not module.endswith(NEVER_PACKED):
            own = "int8" if module.endswith(ONLY_INT8) else quantize
            if own == "int8" and columns % int8.PER_WORD:
                raise TrtgenError(f"For 8 bits, {module}.weight needs a width that 4 divides.")
            packings[module] = packing_for(own, columns, dtype)
    return packings


def recorded(packings: Mapping[str, Packing], config: ModelConfig) -> Packings:
    """As a manifest has them."""
    return _short(packings, _modules(config))


def from_record(record: Packings, config: ModelConfig) -> Packings:
    found = {m: record.get(m) or record.get(_any_layer(m)) for m in _modules(config)}
    return {module: packing for module, packing in found.items() if packing}


def check_record(record: Packings, config: ModelConfig) -> None:
    packings, sizes = from_record(record, config), _modules(config)
    if recorded(packings, config) != record:
        raise ValueError("the packings name other matrices than the spec's")
    for module, packing in packings.items():
        if not (_runs(module, packing) and packing.is_valid_for(sizes[module][1])):
            raise ValueError(f"{module} cannot have its packing")
    if config.tied and packings.get("head") != packings.get("embedding"):
        raise ValueError("a tied head must have the packing of its embedding")


def _kept(checkpoint: Checkpoint, modules: list[str]) -> Packings:
    def keep(module: str) -> Packing | None:
        if not (matrix := checkpoint.packed(f"{module}.weight", codes=False)):
            return None
        if (packing := Packing.for_matrix(matrix)).ordered and module.endswith(".gate"):
            up = checkpoint.packed(f"{module.removesuffix('gate')}up.weight", codes=False)
            if (
                up
                and Packing.for_matrix(up) == packing
                and not np.array_equal(up.groups, matrix.groups)
            ):
                return None  # one product reads both, in the gate's order
        return packing if _runs(module, packing) else None

    with ThreadPoolExecutor(host.threads()) as pool:
        return {m: own for m, own in zip(modules, pool.map(keep, modules), strict=True) if own}


def _runs(module: str, packing: Packing) -> bool:
    """Whether the graphs take it."""
    if module.endswith(NEVER_PACKED) or (".experts_" in module and packing.ordered):
        return False
    return packing == INT8 or not module.endswith(ONLY_INT8)


def _modules(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    sizes = matrix_shapes(config)
    return sizes | {"head": sizes["embedding"]} if config.tied else sizes


def _short(packings: Mapping[str, Packing], modules: Iterable[str]) -> Packings:
    """With `layers.*.NAME` for a matrix that has the same packing in all layers."""
    kinds: dict[str, set[Packing | None]] = {}
    for module in modules:
        kinds.setdefault(_any_layer(module), set()).add(packings.get(module))
    return {_any_layer(m) if len(kinds[_any_layer(m)]) == 1 else m: p for m, p in packings.items()}


def _any_layer(module: str) -> str:
    return re.sub(r"\d+", "*", module)
