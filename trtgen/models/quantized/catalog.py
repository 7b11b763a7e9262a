"""The formats by `quant_method`, and a checkpoint's tensors as its format reads them."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.family import Family
from trtgen.models.quantized import awq, compressed_tensors, fp8, gptq, mxfp4
from trtgen.models.quantized.format import INSTEAD, Parts, Settings, refusal
from trtgen.models.quantized.packed import Packed
from trtgen.models.tensors import Readers

FORMATS = {
    "awq": awq.FORMAT,
    "compressed-tensors": compressed_tensors.FORMAT,
    "fbgemm_fp8": fp8.FORMAT,
    "fp8": fp8.FORMAT,
    "gptq": gptq.FORMAT,
    "mxfp4": mxfp4.FORMAT,
}
# A tensor with a matrix for each expert is no module. Its parts have its name, and an ending.
FUSED = re.compile(r".*\.experts\.[a-z_]+_proj")
ENDINGS = {"": "weight", "_scale": "weight_scale", "_scale_inv": "weight_scale_inv"}
ENDINGS |= {"_blocks": "blocks", "_scales": "scales"}


@dataclass(frozen=True, eq=False)
class Quantized:
    """The reader of a quantized tensor. Calling it gives the tensor widened."""

    packed: Callable[[bool], Packed]  # with its codes, or as an outline
    transposed: bool  # the tensor has the packed rows as its columns
    stack: tuple[int, ...] = ()  # the number of experts, if it has an axis for them

    def __call__(self) -> NDArray[np.float32]:
        return self.as_stored(self.packed(True).widen())

    def as_stored(self, rows: NDArray[Any]) -> NDArray[Any]:
        tensor = rows.reshape(*self.stack, -1, rows.shape[1])
        return tensor.mT if self.transposed else tensor


class Quantization:
    def __init__(self, settings: Settings) -> None:
        """Refuses what the settings show that we cannot read, before any weight is fetched."""
        try:
            self.method = str(settings.get("quant_method")).lower()
            if self.method not in FORMATS:
                named = [str(settings[f]) for f in ("quant_method", "quant_algo") if f in settings]
                raise refusal(" ".join(named) or f"{settings!r:.200}")
            self._settings, self._format = settings, FORMATS[self.method]
            self._format.check(settings)
        except (AttributeError, TypeError) as error:
            raise TrtgenError(
                f"The checkpoint's quantization_config is not valid: {settings!r:.200}"
            ) from error
        if settings.get("kv_cache_scheme"):
            raise TrtgenError(
                "The checkpoint asks for a quantized KV cache, which trtgen does not have. To run "
                "it with a cache in the engine's dtype, remove kv_cache_scheme from config.json."
            )

    def modules(self, stored: Readers) -> dict[str, Readers]:
        """The tensors of each quantized module. Those that the quantizer skipped have no marks."""
        modules: dict[str, Readers] = defaultdict(dict)
        for name, read in stored.items():
            if name.endswith(".act.scales"):  # AutoAWQ adds them to GPT-NeoX and the StarCoders
                raise refusal(f"scaled activations ({name})")
            module, part = _split(name)
            modules[module][part] = read
        return {name: parts for name, parts in modules.items() if parts.keys() & self._format.marks}

    def packed(self, module: str, parts: Readers, codes: bool = True) -> Packed:
        def one(tensors: Parts) -> Packed:
            outline = self._format.outline(tensors, self._settings)
            return replace(outline, codes=self._format.codes(tensors)) if codes else outline

        try:
            tensors = {part: read() for part, read in parts.items()}
            if not FUSED.fullmatch(module):
                return one(tensors)
            each = zip(*tensors.values(), strict=True)
            experts = Packed.stacked([one(dict(zip(tensors, own, strict=True))) for own in each])
            assert experts  # their parts have the same sizes
            return experts
        except KeyError as error:
            raise TrtgenError(
                f"The checkpoint lacks the tensor {module}.{error.args[0]}."
            ) from error
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            raise TrtgenError(
                f"Cannot read {module} as {self.method}: {error}. {INSTEAD}"
            ) from error

    def widened(self, stored: Readers, family: Family) -> Readers:
        """The tensors as an unquantized checkpoint has them. Each is widened as it is read."""
        modules, tensors = self.modules(stored), Readers()
        for name, read in stored.items():
            module, part = _split(name)
            if module not in modules or part == "bias":
                tensors[name] = read
        for module, parts in modules.items():
            packed, by_output = partial(self.packed, module, parts), self._format.by_output
            if FUSED.fullmatch(module):
                tensors[module] = Quantized(packed, by_output, min(parts.items())[1]().shape[:1])
                continue
            transposed = family.fan_in_fan_out and family.bare(module) not in family.modules["head"]
            tensors[f"{module}.weight"] = Quantized(packed, transposed and by_output)
        return tensors


def _split(name: str) -> tuple[str, str]:
    """A tensor's module, and its part in that."""
    if (fused := FUSED.match(name)) and (part := ENDINGS.get(name[fused.end() :])):
        return fused[0], part
    module, _, part = name.rpartition(".")
    return module, part


def split_config(config: dict[str, Any]) -> tuple[dict[str, Any], Quantization | None]:
    """The config of the unquantized model, and the quantization if there is one."""
    plain = dict(config)
    settings = plain.pop("quantization_config", None)
    if isinstance(early := plain.pop("compression_config", None), dict) and early:
        settings = settings or {"quant_method": "compressed-tensors"} | early
    if isinstance(plain.get("text_config"), dict):
        text = plain["text_config"] = dict(plain["text_config"])
        inner = text.pop("quantization_config", None)
        settings = settings or inner
    return plain, Quantization(settings) if settings else None
