"""Every graph of every family gives the logits that transformers gives."""

from contextlib import closing

import pytest

from tests.checkpoints import CONFIGS, VOCABULARY, logits_of, random_tokens, save, tiny_model
from trtgen import build
from trtgen.engine.folder import Engine
from trtgen.runtime.devices import choose_gpu, open_executor
from trtgen.runtime.replay import relative_error, replay

TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}


def rope(**parameters):
    return "llama", {"rope_parameters": {"rope_theta": 500.0, **parameters}}


TRAINED = {"original_max_position_embeddings": 32}
VARIANTS = {
    "untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 40, "layer_norm_epsilon": 0.1}),
    "unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    "by-layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu"}),
    "multi-head": ("gpt_bigcode", {"multi_query": False}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "wide-heads": (
        "llama",
        {"head_dim": 24, "num_key_value_heads": 4, "tie_word_embeddings": True},
    ),
    "odd-sizes": ("llama", {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 1}),
    "linear": rope(rope_type="linear", factor=4.0),
    "dynamic": rope(rope_type="dynamic", factor=4.0),
    "llama3": rope(
        rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED
    ),
    "yarn": rope(rope_type="yarn", factor=4.0, **TRAINED),
    "yarn-mscale": rope(
        rope_type="yarn", factor=4.0, mscale=2.0, mscale_all_dim=0.5, truncate=False, **TRAINED
    ),
    "longrope": rope(
        rope_type="longrope",
        short_factor=[1.0 + n / 4 for n in range(8)],
        long_factor=[9.0] * 8,
        original_max_position_embeddings=64,
    ),
}


def assert_matches(model, folder, device, dtype, **limits):
    engine = Engine(build(save(model, folder / "model"), folder / "engine", dtype=dtype, **limits))
    tokens = random_tokens(engine.buckets.max_context)
    expected = logits_of(model, tokens)
    with closing(open_executor(engine, choose_gpu(device))) as executor:
        for shape in engine.buckets.shapes:
            for position, logits in replay(executor, shape, tokens, VOCABULARY):
                error = relative_error(logits, expected[position])
                assert error < TOLERANCE[dtype], (shape, position)
                assert abs(logits.mean() - expected[position].mean()) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("family", CONFIGS)
def test_every_shape(family, dtype, device, tmp_path):
    assert_matches(tiny_model(family), tmp_path, device, dtype, max_context=300, max_batch=7)


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_options(variant, device, tmp_path):
    family, options = VARIANTS[variant]
    model = tiny_model(family, **options)
    assert_matches(model, tmp_path, device, "float32", max_context=60, max_batch=1)


def test_float16_holds_a_residual_stream_past_its_range(device, tmp_path):
    model = tiny_model("llama")
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data *= 40_000
    states = model.model.layers[0].mlp(model.model.norm(model.model.embed_tokens.weight))
    assert states.abs().max() > 65_504
    assert_matches(model, tmp_path, device, "float16", max_context=60, max_batch=2)
