"""Every kind of step of every family gives the logits that transformers gives."""

from itertools import product

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import Mistral3Config, Mistral3ForConditionalGeneration

from tests.checkpoints import (
    CONFIGS,
    DERIVED_CONFIGS,
    MINISTRAL_ROPE,
    logits_of,
    random_tokens,
    save,
    tiny_model,
)
from tests.loaders import each_way
from tests.models.comparing import (
    TOLERANCE,
    TRAINED,
    assert_matches,
    assert_same_logits,
)
from trtgen import Generator, TrtgenError, build
from trtgen.diagnostics.verify import verify
from trtgen.engine.folder import Engine
from trtgen.executor.checks import relative_error
from trtgen.executor.limits import BUCKETS
from trtgen.loading import Loader
from trtgen.models.catalog import FAMILIES, describe


def rope(**parameters):
    return "llama", {"rope_parameters": {"rope_theta": 500.0, **parameters}}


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
    "longrope": rope(**LONGROPE, original_max_position_embeddings=256),
    "wide-window": ("mistral", {"sliding_window": 100}),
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
DERIVED_VARIANTS = {
    "smollm3-sliding": (
        "smollm3",
        {"use_sliding_window": True, "sliding_window": 20, "no_rope_layers": [0, 1]}
        | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    ),
    "smollm3-yarn": (
        "smollm3",
        rope(rope_type="yarn", factor=8.0, **TRAINED)[1]
        | {"max_position_embeddings": 32, "sliding_window": 20},  # no layer has that window
    ),
    "smollm3-all-turn": (
        "smollm3",
        {"no_rope_layers": [1, 1], "use_sliding_window": True, "sliding_window": 20}
        | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "granite-biases": (
        "granite",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}
        | {"rms_norm_eps": 0.1, "embedding_multiplier": 2.0},
    ),
    "ministral3-unscaled": (
        "ministral3",
        {"rope_parameters": MINISTRAL_ROPE | TRAINED | {"llama_4_scaling_beta": 0.0}}
        | {"sliding_window": 20, "tie_word_embeddings": True},
    ),
    "phi-grouped": (
        "phi",
        {"num_key_value_heads": 2, "partial_rotary_factor": 0.25}
        | {"layer_norm_eps": 0.1, "hidden_act": "relu", "qk_layernorm": True},
    ),
    "gptj-whole-heads": (
        "gptj",
        {"rotary_dim": 16, "n_inner": 40, "layer_norm_epsilon": 0.1, "activation_function": "relu"},
    ),
}
# These differ from another case only in numbers that the host computes, so a GPU adds nothing.
LIKE_OTHERS = {"linear", "dynamic", "llama3", "yarn-mscale", "longrope", "qwen2-yarn"}
LIKE_OTHERS |= {"mistral-plain", "phi3-plain"}


@pytest.mark.parametrize(
    ("loader", "family", "dtype"),
    each_way(
        product(["gpt2", "gpt_bigcode", "llama"], TOLERANCE),
        on_gpu=[("gpt2", "float16"), ("gpt_bigcode", "bfloat16"), ("llama", "float32")],
    ),
)
def test_every_bucket(loader, family, dtype, tmp_path):
    """These three have one key head for each query head, one for all, and one for each group."""
    assert_matches(tiny_model(family), tmp_path, loader, dtype, BUCKETS, 300, max_batch=7)


@pytest.mark.parametrize(
    ("loader", "family", "dtype"), each_way(product(CONFIGS, ["float32", None]))
)
def test_every_family(loader, family, dtype, tmp_path):
    assert_matches(tiny_model(family), tmp_path, loader, dtype)


@pytest.mark.parametrize(
    ("loader", "family", "dtype"),
    each_way(product(DERIVED_CONFIGS, ["float32"]), ways=["cpu"])
    + each_way(product(DERIVED_CONFIGS, [None]), ways=["gpu-lowering", "cuda"]),
)
def test_every_derived_family(loader, family, dtype, tmp_path):
    assert_matches(tiny_model(family), tmp_path, loader, dtype)


@pytest.mark.parametrize(("loader", "batch"), each_way([256]))
def test_many_queries_for_one_key_in_a_large_batch(loader, batch, tmp_path):
    model = tiny_model("gpt_bigcode", n_head=16, n_embd=128)
    assert_matches(model, tmp_path, loader, "float16", (1, 32, batch), 256, batch)


@pytest.mark.parametrize(
    ("loader", "family", "dtype"),
    each_way(
        product(["opt", "llama"], ["float32", "bfloat16"]),
        on_gpu=[("opt", "float32"), ("llama", "bfloat16")],
        ways=["gpu-lowering", "cuda"],
    ),
)
def test_rows_that_are_long_enough_to_be_cut(loader, family, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("trtgen.graph.writer.SEPARATE_LOOKUP_WIDTH", 256)
    monkeypatch.setattr("trtgen.graph.modules.LARGE_MATRIX", 0)
    wide = {"ffn_dim" if family == "opt" else "intermediate_size": 8192}
    model = tiny_model(family, std=0.04, hidden_size=256, **wide)
    assert_matches(model, tmp_path, loader, dtype, max_context=132)


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_longrope_switches_at_its_threshold(family, device, tmp_path):
    trained = {"original_max_position_embeddings": 40}
    options = {"rope_parameters": LONGROPE | trained | {"rope_theta": 500.0}}
    model = tiny_model(family, partial_rotary_factor=1.0, **trained, **options)
    engine = build(save(model, tmp_path / "model"), dtype="float32", max_context=60, max_batch=2)
    prompts = [random_tokens(length, length) for length in (33, 39, 40, 41, 3)]
    with Generator(engine, device) as generator:
        generator._loop.executor.depth = 4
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


@pytest.mark.parametrize(("loader", "variant"), each_way(VARIANTS, VARIANTS.keys() - LIKE_OTHERS))
def test_config_options(loader, variant, tmp_path):
    family, options = VARIANTS[variant]
    model = tiny_model(family, **options)
    assert_matches(model, tmp_path, loader, "float32")


@pytest.mark.parametrize(
    ("loader", "variant"), each_way(DERIVED_VARIANTS, ways=["gpu-lowering", "cuda"])
)
def test_config_options_of_derived_families(loader, variant, tmp_path):
    family, options = DERIVED_VARIANTS[variant]
    assert_matches(tiny_model(family, **options), tmp_path, loader, "float32")


@pytest.mark.parametrize(("family", "tied"), [("ministral3", True), ("mistral", False)])
def test_the_text_model_of_a_mistral_that_takes_images(family, tied, tmp_path):
    text = tiny_model(family, tie_word_embeddings=tied)
    vision = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = Mistral3Config(text_config=text.config, vision_config=vision, tie_word_embeddings=tied)
    model = Mistral3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    folder = save(model, tmp_path / "model")
    assert "language_model.model.norm.weight" in load_file(folder / "model.safetensors")
    assert_same_logits(folder, model)
    report = verify(Engine(build(folder, max_context=32, max_batch=1)), Loader(), 32)
    assert report.passed and report.divergence is None, report


@pytest.mark.parametrize(
    ("family", "targets", "norm"),
    [("codegen", ["qkv_proj", "lm_head"], "ln_f"), ("granite", ["q_proj"], "model.norm")],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_is_merged_before_anything_is_folded(family, targets, norm, tmp_path):
    model = tiny_model(family)
    model.name_or_path = str(save(model, tmp_path / "base"))
    adapted = get_peft_model(model, LoraConfig(target_modules=targets, modules_to_save=[norm]))
    for parameter in adapted.parameters():
        parameter.data += 0.1 * parameter.requires_grad * torch.randn_like(parameter)
    assert_same_logits(save(adapted, tmp_path / "adapter"), adapted.eval())


@pytest.mark.parametrize(
    ("bias", "message"),
    [({}, "lacks the tensor lm_head.bias"), ({"lm_head.bias": torch.ones(1)}, "bias do not fit")],
)
def test_a_head_without_its_bias(bias, message, tmp_path):
    tensors = load_file(path := save(tiny_model("phi"), tmp_path) / "model.safetensors")
    del tensors["lm_head.bias"]
    save_file(tensors | bias, path)
    with pytest.raises(TrtgenError, match=message):
        build(tmp_path)


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("smollm3", {"no_rope_layers": [1], "layer_types": ["full_attention"] * 36}, "no_rope"),
        ("smollm3", {"sliding_window": 9, "layer_types": ["sliding_attention"] * 36}, "layer_type"),
        ("granite", {"residual_multiplier": 0.0}, "residual_multiplier"),
        ("granite", {"logits_scaling": 0.0}, "logits_scaling"),
        ("mistral3", {"text_config": {"model_type": "qwen2"}}, "model_type to 'qwen2'"),
        ("mistral3", {"text_config": {"model_type": "mistral", "is_causal": False}}, "is_causal"),
        ("phi", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("llama", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config.*head_dim"),
        ("codegen", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("gptj", {"rotary_dim": 258}, "rotary_dim"),
        ("gptj", {"architectures": ["GPTJModel"]}, "GPTJModel.*it runs GPTJForCausalLM"),
        ("mamba", {}, f"'mamba'.*{', '.join(sorted(FAMILIES))}.*adding-a-family.md"),
    ],
)
def test_what_a_spec_cannot_express_is_refused(family, fields, named):
    with pytest.raises(TrtgenError, match=named):
        describe({"model_type": family} | fields)


@pytest.mark.parametrize(("loader", "family"), each_way(["llama"]))
def test_float16_holds_a_residual_stream_past_its_range(loader, family, tmp_path):
    model = tiny_model(family)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data *= 40_000
    states = model.model.layers[0].mlp(model.model.norm(model.model.embed_tokens.weight))
    assert states.abs().max() > 65_504
    assert_matches(model, tmp_path, loader, "float16")


@pytest.mark.parametrize(("loader", "family"), each_way(["qwen2"]))
def test_float16_holds_large_scores(loader, family, tmp_path):
    model = tiny_model(family, rope_parameters={"rope_type": "default", "rope_theta": 1e15})
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):  # in a dimension that hardly turns
        projection.weight.data[7::16], projection.bias.data[7::16] = 0, 256
    assert_matches(model, tmp_path, loader, "float16")


def exact_rotation(rotary, inputs, output):
    """A hook for transformers, whose FP32 angles are off by a thousandth at late positions."""
    length, width = output[0].shape[1:]
    pairs = torch.arange(0, width, 2, dtype=torch.float64)
    frequencies = rotary.config.rope_parameters["rope_theta"] ** (-pairs / width)
    angles = (torch.arange(length)[None, :, None] * frequencies).tile(2)
    return angles.cos().float(), angles.sin().float()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_long_prompt(dtype, device, tmp_path):
    length, new = 32768 if device == "cuda" else 4200, 4
    model = tiny_model("llama", max_position_embeddings=length + new)
    for layer in model.model.layers:  # sharp attention makes single keys matter, and rounding too
        layer.self_attn.q_proj.weight.data *= 2 if dtype == "float32" else 1
    prompt = random_tokens(length)
    with Generator(save(model, tmp_path), device, dtype=dtype, max_batch=1) as generator:
        result = generator.generate(prompt, max_new_tokens=new, logprobs=20)
        logits = generator.logits(prompt)
    model.model.rotary_emb.register_forward_hook(exact_rotation)
    model.set_attn_implementation("sdpa")
    expected = logits_of(model, prompt + result.token_ids)
    assert max(map(relative_error, logits[::61], expected[:length:61])) < TOLERANCE[dtype]
    for best, row in zip(result.top_logprobs, expected[length - 1 : -1], strict=True):
        theirs = row[list(best)] - np.logaddexp.reduce(row)
        np.testing.assert_allclose(list(best.values()), theirs, atol=3 * TOLERANCE[dtype])
