"""Intel's AutoRound, which stores its integers as GPTQ or AWQ does.

`extra_config` may give some modules other bits or groups. The shapes of a module's tensors tell
which it has.
"""

from trtgen.models.quantized import awq, gptq
from trtgen.models.quantized.arrays import Bytes
from trtgen.models.quantized.format import Format, Parts, Settings, forbid, require
from trtgen.models.quantized.packed import Packed, bits_of, group_indices

# For each `packing_format`, the format whose layout it has.
LAYOUTS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto": "gptq",
}


def check(settings: Settings) -> None:
    require(settings, _packing_field(settings), [None, *LAYOUTS])
    forbid(settings, "rotation_config", "hadamard_config", "spinquant_config")
    for scheme in _schemes(settings):
        if scheme.get("bits") not in (16, 32):  # Such a module is not quantized.
            require(scheme, "bits", [None, 4] if _layout(settings) == "awq" else [None, 4, 8])
            require(scheme, "data_type", [None, "int", "int_sym", "int_asym"])


def outline(parts: Parts, settings: Settings) -> Packed:
    layout = _layout(settings)
    scales = parts["scales"]
    bits = bits_of(parts["qzeros"].shape[1], scales.shape[1])
    num_inputs = len(parts["qweight"]) * (1 if layout == "awq" else 32 // bits)
    sizes = [scheme.get("group_size") or 0 for scheme in _schemes(settings)]
    groups = group_indices(num_inputs, len(scales), sizes)
    of_module = {"bits": bits, "group_size": int((groups == 0).sum()), "format": layout}
    return awq.outline(parts, of_module) if layout == "awq" else gptq.outline(parts, of_module)


def codes(parts: Parts) -> Bytes:
    packs_outputs = parts["qweight"].shape[1] != parts["scales"].shape[1]
    return awq.codes(parts) if packs_outputs else gptq.codes(parts)


def _packing_field(settings: Settings) -> str:
    """Early versions give the packing format as the backend."""
    return "packing_format" if "packing_format" in settings else "backend"


def _layout(settings: Settings) -> str:
    return LAYOUTS[(settings.get(_packing_field(settings)) or "auto").lower()]


def _schemes(settings: Settings) -> list[Settings]:
    return [settings, *(settings.get("extra_config") or {}).values()]


FORMAT = Format(check=check, marks=("qweight",), outline=outline, codes=codes, by_output=True)
