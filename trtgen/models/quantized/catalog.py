"""The formats by `quant_method`, and a checkpoint's tensors as its format reads them."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.family import Family
from trtgen.models.quantized import awq, compressed_tensors, fp8, gptq
from trtgen.models.quantized.format import INSTEAD, Settings, refusal
from trtgen.models.quantized.packed import Packed
from trtgen.models.tensors import Readers

FORMATS = {
    "awq": awq.FORMAT,
    "compressed-tensors": compressed_tensors.FORMAT,
    "fbgemm_fp8": fp8.FORMAT,
    "fp8": fp8.FORMAT,
    "gptq": gptq.FORMAT,
}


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
            module, _, part = name.rpartition(".")
            modules[module][part] = read
        return {name: parts for name, parts in modules.items() if parts.keys() & self._format.marks}

    def packed(self, module: str, parts: Readers) -> Packed:
        try:
            return self._format.read({part: read() for part, read in parts.items()}, self._settings)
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

        def widen(module: str, parts: Readers) -> NDArray[np.float32]:
            weights = self.packed(module, parts).widen()
            transposed = family.fan_in_fan_out and family.bare(module) not in family.modules["head"]
            return weights.T if transposed and self._format.by_output else weights

        tensors = dict(stored)
        for module, parts in self.modules(stored).items():
            for part in parts.keys() - {"bias"}:
                del tensors[f"{module}.{part}"]
            tensors[f"{module}.weight"] = partial(widen, module, parts)
        return tensors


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
