"""Rotary position embeddings: every scaling comes down to frequencies and an amplitude."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.models.config import Rope
from trtgen.models.family import HfConfig, unsupported, usual_fields


def read_rope(hf_config: HfConfig, *, partial: bool = False, layer_type: str | None = None) -> Rope:
    """`partial` says that the family can turn only the first part of each head."""
    rope = hf_config.rope_parameters[layer_type] if layer_type else hf_config.rope_parameters
    share = rope.get("partial_rotary_factor", 1.0)
    share = 1.0 if rope["rope_type"] == "proportional" else share
    head_dim = int(usual_fields(hf_config)["head_dim"] * share)
    if (share != 1 and not partial) or head_dim % 2 or not head_dim:
        raise unsupported("partial_rotary_factor", share)

    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    amplitude = 1.0
    trained = rope.get("original_max_position_embeddings", hf_config.max_position_embeddings)
    factor = rope.get("factor") or hf_config.max_position_embeddings / trained

    def stretch(share: NDArray[np.float64]) -> NDArray[np.float64]:
        """Slow each frequency down by `factor`, fully where its share is 1 and not at all at 0."""
        return np.asarray(frequencies * (1 + share.clip(0, 1) * (1 / factor - 1)))

    match rope["rope_type"]:
        case "default" | "dynamic":  # dynamic scaling only sets in past max_positions
            pass
        case "linear":
            frequencies /= factor
        case "proportional":  # pairs span the whole head, and the later ones do not turn
            frequencies[int(rope.get("partial_rotary_factor", 1.0) * head_dim // 2) :] = 0
            frequencies /= rope.get("factor", 1.0)
        case "llama3":
            turns = frequencies * trained / math.tau
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            frequencies = stretch((high - turns) / max(high - low, 1e-9))
        case "yarn":
            frequencies = stretch(_yarn_shares(rope, head_dim, trained))
            amplitude = rope.get("attention_factor") or _yarn_amplitude(rope, factor)
        case "longrope":
            growth = math.log(max(factor, 1), trained)
            amplitude = rope.get("attention_factor") or math.sqrt(1 + growth)
            short, long = (frequencies / rope[f"{kind}_factor"] for kind in ("short", "long"))
            return Rope(short.tolist(), amplitude, trained, long.tolist())
        case other:
            raise unsupported("rope_type", other)
    return Rope(frequencies.tolist(), amplitude)


def read_ropes(hf_config: HfConfig) -> tuple[Rope, Rope]:
    """Those of the full layers and of the sliding ones."""
    full, sliding = (read_rope(hf_config, layer_type=f"{k}_attention") for k in ("full", "sliding"))
    return full, sliding


def _yarn_shares(rope: dict[str, Any], head_dim: int, trained: int) -> NDArray[np.float64]:
    """A ramp between the pairs that make `beta_fast` and `beta_slow` turns in a trained context."""
    first, last = (
        head_dim / 2 * math.log(trained / (turns * math.tau), rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return np.asarray((np.arange(head_dim // 2) - first) / (last - first or 1e-3))


def _yarn_amplitude(rope: dict[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
