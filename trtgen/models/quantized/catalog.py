"""The registry of quantization formats, and reading a checkpoint's tensors through its format."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.family import Family
from trtgen.models.quantized import auto_round, awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from trtgen.models.quantized.format import INSTEAD, Parts, Settings, refusal
from trtgen.models.quantized.packed import Packed
from trtgen.models.tensors import Readers

FORMATS = {
    "auto-round": auto_round.FORMAT,
    "awq": awq.FORMAT,
    "compressed-tensors": compressed_tensors.FORMAT,
    "fbgemm_fp8": fp8.FORMAT,
    "fp8": fp8.FORMAT,
    "gptq": gptq.FORMAT,
    **dict.fromkeys(
        ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), modelopt.FORMAT
    ),
    "mxfp4": mxfp4.FORMAT,
}
# Fused experts, with a matrix for each expert in one tensor, are no module in the checkpoint. The
# names of their scales and codes are the tensor's name with a suffix.
FUSED_EXPERTS = re.compile(r".*\.experts\.[a-z_]+_proj")
PART_BY_SUFFIX = {
    "": "weight",
    "_packed": "weight_packed",
    "_shape": "weight_shape",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_global_scale": "weight_global_scale",
    "_zero_point": "weight_zero_point",
    "_g_idx": "weight_g_idx",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
    "_pre_quant_scale": "pre_quant_scale",
    "_blocks": "blocks",
    "_scales": "scales",
}
# One expert has a vector for each of these, so a vector for all experts is one that they share.
VECTOR_PARTS = "weight_shape", "weight_g_idx", "pre_quant_scale"


@dataclass(frozen=True, eq=False)
class Quantized:
    """The reader of a quantized tensor. Calling it dequantizes the tensor."""

    packed: Callable[[bool], Packed]  # Given False, it reads only the outline.
    transposed: bool  # The unquantized tensor is the transpose of the `Packed` matrix.
    stack: tuple[int, ...] = ()  # (num_experts,) for fused experts

    def __call__(self) -> NDArray[np.float32]:
        return self.as_stored(self.packed(True).widen())

    def as_stored(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Give the rows of the `Packed` matrix the shape of the unquantized tensor."""
        tensor = rows.reshape(*self.stack, -1, rows.shape[1])
        return tensor.mT if self.transposed else tensor


class Quantization:
    """A checkpoint's quantization_config. An unsupported one is refused before any download.

    Its `kv_cache_scheme` and the scales for that are not used. A quantized KV cache is a setting of
    the load, and computes a scale for each token.
    """

    def __init__(self, settings: Settings) -> None:
        try:
            self.method = str(settings.get("quant_method")).lower()
            if self.method not in FORMATS:
                fields = "quant_method", "quant_algo"
                named = [str(settings[field]) for field in fields if field in settings]
                raise refusal(" ".join(named) or f"{settings!r:.200}")
            self._settings = settings
            self._format = FORMATS[self.method]
            self._format.check(settings)
            self.declares_8_bit_activations = self._format.declares_8_bit_activations(settings)
        except (AttributeError, TypeError) as error:
            raise TrtgenError(
                f"The checkpoint's quantization_config is not valid: {settings!r:.200}"
            ) from error

    def modules(self, stored: Readers) -> dict[str, Readers]:
        """Group the tensors of each quantized module. Modules that were skipped are left out."""
        modules: dict[str, Readers] = defaultdict(dict)
        for name, read in stored.items():
            if name.endswith(".act.scales"):  # AutoAWQ adds them to GPT-NeoX and the StarCoders.
                raise refusal(f"scaled activations ({name})")
            module, part = _split(name)
            modules[module][part] = read
        return {name: parts for name, parts in modules.items() if parts.keys() & self._format.marks}

    def packed(self, module: str, parts: Readers, codes: bool = True) -> Packed:
        """Read a quantized module. Fused experts become one matrix, stacked by rows."""

        def read_matrix(tensors: Parts) -> Packed:
            outline = self._format.outline(tensors, self._settings)
            return replace(outline, codes=self._format.codes(tensors)) if codes else outline

        with self._naming(module):
            tensors = {part: read() for part, read in parts.items()}
            if not FUSED_EXPERTS.fullmatch(module):
                return read_matrix(tensors)
            if self._format.has_transposed_experts(tensors):
                tensors |= {part: each.mT for part, each in tensors.items() if each.ndim == 3}
            experts = Packed.stacked([read_matrix(expert) for expert in _each_expert(tensors)])
            if experts is None:
                raise ValueError("its experts differ in their groups or their input scales")
            return experts

    @contextmanager
    def _naming(self, module: str) -> Iterator[None]:
        """Turn a reader's error into one that names the module."""
        try:
            yield
        except KeyError as error:
            raise TrtgenError(
                f"The checkpoint lacks the tensor {module}.{error.args[0]}."
            ) from error
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            raise TrtgenError(
                f"Cannot read {module} as {self.method}: {error}. {INSTEAD}"
            ) from error

    def widened(self, stored: Readers, family: Family) -> Readers:
        """Return readers with the names and shapes that an unquantized checkpoint would have."""
        modules = self.modules(stored)
        tensors = Readers()
        for name, read in stored.items():
            module, part = _split(name)
            if module not in modules or part == "bias":
                tensors[name] = read
        by_output = self._format.by_output
        for module, parts in modules.items():
            packed = partial(self.packed, module, parts)
            if FUSED_EXPERTS.fullmatch(module):
                with self._naming(module):
                    fused = {part: read() for part, read in parts.items()}
                    transposed = by_output or self._format.has_transposed_experts(fused)
                    tensors[module] = Quantized(packed, transposed, stack=(_num_experts(fused),))
            else:
                is_head = family.bare(module) in family.modules["head"]
                is_in_by_out = family.fan_in_fan_out and not is_head
                tensors[f"{module}.weight"] = Quantized(packed, is_in_by_out and by_output)
        return tensors


def _num_experts(fused: Parts) -> int:
    return len(max(fused.values(), key=np.ndim))


def _each_expert(fused: Parts) -> Iterator[Parts]:
    """Slice the tensors of fused experts. A single number holds for all of the experts."""
    shared = {
        part: tensor
        for part, tensor in fused.items()
        if tensor.size == 1 or (part in VECTOR_PARTS and tensor.ndim == 1)
    }
    own = {part: tensor for part, tensor in fused.items() if part not in shared}
    for slices in zip(*own.values(), strict=True):
        yield shared | dict(zip(own, slices, strict=True))


def _split(name: str) -> tuple[str, str]:
    """Split a tensor's name into its module and its part, such as "qweight"."""
    fused = FUSED_EXPERTS.match(name)
    if fused and (part := PART_BY_SUFFIX.get(name[fused.end() :])):
        return fused[0], part
    module, _, part = name.rpartition(".")
    return module, part


def split_config(config: dict[str, Any]) -> tuple[dict[str, Any], Quantization | None]:
    """Split config.json into the unquantized model's config and its quantization, if any."""
    plain = dict(config)
    settings = plain.pop("quantization_config", None)
    legacy = plain.pop("compression_config", None)  # From early versions of compressed-tensors.
    if legacy and isinstance(legacy, dict):
        settings = settings or {"quant_method": "compressed-tensors"} | legacy
    if isinstance(plain.get("text_config"), dict):
        text = plain["text_config"] = dict(plain["text_config"])
        inner = text.pop("quantization_config", None)
        settings = settings or inner
    if isinstance(settings, dict) and "quant_method" not in settings:
        settings = modelopt.with_method(settings)
    return plain, Quantization(settings) if settings else None
