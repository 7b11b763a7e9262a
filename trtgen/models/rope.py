"""Reading a config's RoPE. Every kind of scaling comes down to frequencies and an amplitude."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.models.config import Rope
from trtgen.models.family import HfConfig, unsupported, usual_fields


def read_rope(hf_config: HfConfig, *, partial: bool = False, layer_type: str | None = None) -> Rope:
    """Compute a model's RoPE. `partial` says that the family may rotate only a part of a head."""
    rope = hf_config.rope_parameters[layer_type] if layer_type else hf_config.rope_parameters
    rotary_fraction = rope.get("partial_rotary_factor", 1.0)
    if rope["rope_type"] == "proportional":  # It applies the fraction to the frequencies, below.
        rotary_fraction = 1.0
    head_dim = int(usual_fields(hf_config)["head_dim"] * rotary_fraction)
    if (rotary_fraction != 1 and not partial) or head_dim % 2 or not head_dim:
        raise unsupported("partial_rotary_factor", rotary_fraction)

    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    amplitude = 1.0
    max_positions = hf_config.max_position_embeddings
    original_length = rope.get("original_max_position_embeddings", max_positions)
    factor = rope.get("factor") or max_positions / original_length

    def interpolate(ramp: NDArray[np.float64]) -> NDArray[np.float64]:
        """Divide each frequency by `factor`: fully where the ramp is 1, and not at all at 0."""
        return np.asarray(frequencies * (1 + ramp.clip(0, 1) * (1 / factor - 1)))

    match rope["rope_type"]:
        case "default" | "dynamic":  # Dynamic scaling only sets in past max_positions.
            pass
        case "linear":
            frequencies /= factor
        case "proportional":  # Pairs span the whole head, and the later ones are not rotated.
            frequencies[int(rope.get("partial_rotary_factor", 1.0) * head_dim // 2) :] = 0
            frequencies /= rope.get("factor", 1.0)
        case "llama3":
            rotations = frequencies * original_length / math.tau
            low = rope["low_freq_factor"]
            high = rope["high_freq_factor"]
            frequencies = interpolate((high - rotations) / max(high - low, 1e-9))
        case "yarn":
            frequencies = interpolate(_yarn_ramp(rope, head_dim, original_length))
            amplitude = rope.get("attention_factor") or _yarn_amplitude(rope, factor)
        case "longrope":
            growth = math.log(max(factor, 1), original_length)
            amplitude = rope.get("attention_factor") or math.sqrt(1 + growth)
            return Rope(
                frequencies=(frequencies / rope["short_factor"]).tolist(),
                amplitude=amplitude,
                threshold=original_length,
                long_frequencies=(frequencies / rope["long_factor"]).tolist(),
            )
        case other:
            raise unsupported("rope_type", other)
    return Rope(frequencies.tolist(), amplitude)


def read_ropes(hf_config: HfConfig) -> tuple[Rope, Rope]:
    """Compute the RoPE of the full-attention layers, and that of the sliding-window layers."""
    full = read_rope(hf_config, layer_type="full_attention")
    sliding = read_rope(hf_config, layer_type="sliding_attention")
    return full, sliding


def _yarn_ramp(rope: dict[str, Any], head_dim: int, original_length: int) -> NDArray[np.float64]:
    """Rise from 0 at the pair with `beta_fast` rotations to 1 at the pair with `beta_slow`."""

    def pair_with(rotations: float) -> float:
        """Return the index of the pair that rotates this often within the original context."""
        exponent = math.log(original_length / (rotations * math.tau), rope["rope_theta"])
        return head_dim / 2 * exponent

    first = pair_with(rope.get("beta_fast") or 32)
    last = pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, head_dim - 1)
    return np.asarray((np.arange(head_dim // 2) - first) / (last - first or 1e-3))


def _yarn_amplitude(rope: dict[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
