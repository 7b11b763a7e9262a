"""Every graph of every family gives the logits that transformers gives."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.checkpoints import CONFIGS, logits_of, random_tokens, save, tiny_model
from trtgen import Generator, build
from trtgen.engine.folder import Engine
from trtgen.executor.devices import choose_gpu, open_executor
from trtgen.executor.checks import relative_error, replay

TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}


def rope(**parameters):
    return "llama", {"rope_parameters": {"rope_theta": 500.0, **parameters}}


TRAINED = {"original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1 + n / 4 for n in range(8)]}
LONGROPE["long_factor"] = [9.0] * 8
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
    "longrope": rope(**LONGROPE, original_max_position_embeddings=64),
    "mistral-plain": ("mistral", {"sliding_window": None, "tie_word_embeddings": True}),
    "qwen2-yarn": (
        "qwen2",
        rope(rope_type="yarn", factor=4.0, **TRAINED)[1] | {"use_sliding_window": False},
    ),
    "qwen3-sliding": (
        "qwen3",
        {
            "attention_bias": True,
            "use_sliding_window": True,
            "sliding_window": 7,
            "max_window_layers": 0,
        },
    ),
    "phi3-plain": ("phi3", {"sliding_window": None, "partial_rotary_factor": 1.0}),
    "gemma2-uncapped": (
        "gemma2",
        {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True},
    ),
    "gemma3-scaled": (
        "gemma3_text",
        {
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_local_base_freq": 50.0,
            "final_logit_softcapping": 2.0,
            "tie_word_embeddings": False,
        },
    ),
    "neox-serial": (
        "gpt_neox",
        {
            "use_parallel_residual": False,
            "attention_bias": False,
            "rotary_pct": 1.0,
            "rotary_emb_base": 50,
        },
    ),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    "opt-bare": (
        "opt",
        {
            "enable_bias": False,
            "layer_norm_elementwise_affine": False,
            "_remove_final_layer_norm": True,
        },
    ),
    "starcoder2-bare": (
        "starcoder2",
        {"use_bias": False, "sliding_window": None, "norm_epsilon": 0.1},
    ),
}


def assert_matches(model, folder, device, dtype, proposals=0, **limits):
    engine = Engine(build(save(model, folder / "model"), folder / "engine", dtype=dtype, **limits))
    engine.buckets = replace(engine.buckets, proposals=proposals)
    tokens = random_tokens(engine.buckets.max_context)
    expected, dtype = logits_of(model, tokens), engine.manifest.dtype
    with closing(open_executor(engine, choose_gpu(device))) as executor:
        for shape in engine.buckets.shapes:
            for position, logits in replay(executor, shape, tokens):
                error = relative_error(logits, expected[position])
                assert error < TOLERANCE[dtype], (shape, position)
                assert abs(logits.mean() - expected[position].mean()) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("family", ["gpt2", "gpt_bigcode", "llama"])
def test_every_shape(family, dtype, device, tmp_path):
    """These three have one key head for each query head, one for all, and one for each group."""
    assert_matches(tiny_model(family), tmp_path, device, dtype, max_context=300, max_batch=7)


@pytest.mark.parametrize("dtype", ["float32", None], ids=["float32", "default"])
@pytest.mark.parametrize("family", CONFIGS)
def test_every_family(family, dtype, device, tmp_path):
    assert_matches(tiny_model(family), tmp_path, device, dtype, 4, max_context=60, max_batch=2)


def test_many_queries_for_one_key_in_a_large_batch(device, tmp_path):
    model = tiny_model("gpt_bigcode", n_head=16, n_embd=128)
    assert_matches(model, tmp_path, device, "float16", max_context=256, max_batch=32)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["opt", "llama"])
def test_rows_that_are_long_enough_to_be_cut(family, dtype, device, tmp_path, monkeypatch):
    monkeypatch.setattr("trtgen.graph.decoder.WIDE", 256)
    wide = {"ffn_dim" if family == "opt" else "intermediate_size": 8192}
    model = tiny_model(family, std=0.04, hidden_size=256, **wide)
    assert_matches(model, tmp_path, device, dtype, max_context=60, max_batch=2)


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_longrope_switches_at_its_threshold(family, device, tmp_path):
    trained = {"original_max_position_embeddings": 40}
    options = {"rope_parameters": LONGROPE | trained | {"rope_theta": 500.0}}
    model = tiny_model(family, partial_rotary_factor=1.0, **trained, **options)
    engine = build(save(model, tmp_path / "model"), dtype="float32", max_context=60, max_batch=2)
    prompts = [random_tokens(length, length) for length in (33, 39, 40, 41, 3)]
    with Generator(engine, device) as generator:
        generator._scheduler.executor.depth = 4
        results = generator.generate(prompts, max_new_tokens=12, logprobs=0)
        for prompt, result in zip(prompts, results, strict=True):
            assert relative_error(generator.logits(prompt), logits_of(model, prompt)) < 1e-4
            fresh = [logits_of(model, prompt + result.token_ids[:n])[-1] for n in range(12)]
            best = np.max(fresh, axis=1) - np.logaddexp.reduce(fresh, axis=1)
            np.testing.assert_allclose(result.logprobs, best, atol=1e-3)


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
@pytest.mark.parametrize(
    ("limit", "trained", "longest"), [(16, 16, 64), (16, None, 64), (20, 16, 64), (70, 16, 70)]
)
def test_yarn_extends_the_context(family, limit, trained, longest, tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0}
    scaling |= {"original_max_position_embeddings": trained} if trained else {}
    model = tiny_model(family, max_position_embeddings=limit, rope_scaling=scaling)
    folder, tokens = save(model, tmp_path / "model"), random_tokens(longest)
    with Generator(build(folder, dtype="float32", max_batch=1), "cpu") as generator:
        assert relative_error(generator.logits(tokens), logits_of(model, tokens)) < 1e-4
    with pytest.raises(ValueError, match=f"from 2 to {longest}"):
        build(folder, max_context=longest + 1)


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


def test_float16_holds_the_large_scores_of_qwen2(device, tmp_path):
    model = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e15})
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):  # in a dimension that hardly turns
        projection.weight.data[7::16], projection.bias.data[7::16] = 0, 256
    assert_matches(model, tmp_path, device, "float16", max_context=60, max_batch=1)
