"""Model configs of one layer, for the tests of attention and of the delta rule."""

import numpy as np

from trtgen.models.config import ModelConfig, Rope


def config_of(
    heads, kv_heads, head_dim, rotary_dim=0, window=None, softcap=None, threshold=None, **fields
):
    """With a `threshold`, the model has LongRoPE."""
    frequencies = (500.0 ** -np.linspace(0, 1, rotary_dim // 2)).tolist()
    long_frequencies = [frequency / 3 for frequency in frequencies] if threshold else None
    return ModelConfig(
        vocabulary=1,
        layers=1,
        hidden=1,
        intermediate=1,
        max_positions=2**17,
        tied=True,
        norm="rms",
        norm_epsilon=1e-5,
        activation="relu",
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        attention_scales=[head_dim**-0.5],
        attention_cap=softcap,
        rope=Rope(frequencies, 1.1, threshold, long_frequencies) if rotary_dim else None,
        sliding_window=window,
        sliding_layers=[0] if window else [],
        **fields,
    )
