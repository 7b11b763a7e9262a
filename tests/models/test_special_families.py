"""The families with experts, recurrent layers or other maths of their own, against transformers."""

import json
import re
from collections import Counter
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.checkpoints import edit_json, logits_of, random_tokens, save, tiny_model
from tests.loaders import LOADERS, each_way, opened
from tests.models.adapters import adapt
from tests.models.comparing import assert_matches, assert_same_logits
from tests.models.special_variants import (
    FULL,
    SLIDING,
    VARIANTS,
)
from tests.quantizing import quantized
from trtgen import TrtgenError, build
from trtgen.diagnostics.verify import verify
from trtgen.engine.folder import Engine
from trtgen.executor.checks import relative_error, replay
from trtgen.loading import Loader
from trtgen.models.catalog import describe
from trtgen.models.tensors import stored_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ON_GPU = ["qwen3_moe-dense-layers", "gpt_oss", "qwen3_5_moe_text", "gemma4_text", "gemma4-experts"]
ON_GPU += ["olmo3", "mixtral"]
# Rounding decides between experts that nearly tie, so here a token takes all of them.
# The heads have their published sizes, which need the most of a kernel's memory.
IN_16_BITS = {
    "qwen3_moe": {"num_experts_per_tok": 6},
    "mixtral": {"num_experts_per_tok": 4},
    "gpt_oss": {"num_experts_per_tok": 4, "head_dim": 64},
    "qwen3_5_text": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "qwen3_5_moe_text": {"num_experts_per_tok": 6},
    "gemma4_text": {"head_dim": 256, "global_head_dim": 512},
    "olmo2": {},
}


def variant_model(variant):
    family, options = VARIANTS[variant]
    return tiny_model(family, **options)


@pytest.mark.parametrize(("loader", "variant"), each_way(VARIANTS, ON_GPU))
def test_config_options(loader, variant, tmp_path):
    assert_matches(variant_model(variant), tmp_path, loader, "float32")


@pytest.mark.parametrize(
    ("loader", "family"),
    each_way(
        IN_16_BITS,
        on_gpu=["qwen3_moe", "gpt_oss", "qwen3_5_text", "gemma4_text", "olmo2"],
        ways=["gpu-lowering", "cuda"],
    ),
)
def test_the_default_dtype(loader, family, tmp_path):
    assert_matches(tiny_model(family, std=0.1, **IN_16_BITS[family]), tmp_path, loader, None)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text", "gemma4_text"])
def test_weights_of_8_bits(family, tmp_path):
    model, tokens = tiny_model(family, std=0.1, **IN_16_BITS[family]), random_tokens(70)
    settings = {"dtype": "float32", "quantize": "int8", "max_context": 70, "max_batch": 1}
    with opened(
        LOADERS["gpu-lowering"], Engine(build(save(model, tmp_path), **settings))
    ) as executor:
        logits = np.array([row for _, row in next(replay(executor, tokens))[1]])
    assert max(map(relative_error, logits, logits_of(model, tokens))) < 0.1


def test_the_limit_of_gpt_oss(tmp_path):
    model = tiny_model("gpt_oss", swiglu_limit=2.0)
    for layer in model.model.layers:  # transformers 5.17 does not read the field
        layer.mlp.experts.limit = 2.0
    assert_same_logits(save(model, tmp_path), model)


def save_as(tensors, model, folder):
    model.config.save_pretrained(folder)
    save_file({n: t.contiguous().clone() for n, t in tensors.items()}, folder / "model.safetensors")
    return folder


def apart(name, tensor, family):
    """The tensors of each expert, from a fused one."""
    match = re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", name)
    if not match:
        return {
            name.replace(".mlp.", ".block_sparse_moe.") if family == "mixtral" else name: tensor
        }
    module, part, bias = match.groups()
    if family == "gpt_oss":
        kind, each = ("bias", tensor) if bias else ("weight", tensor.mT)
        return {f"{module}.{part}_projs.{n}.{kind}": one for n, one in enumerate(each)}
    names = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    if family == "mixtral":
        module = module.replace(".mlp.", ".block_sparse_moe.")
        names = {"gate": "w1", "up": "w3", "down": "w2"}
    parts = part.split("_")
    return {
        f"{module}.{n}.{names[part]}.weight": rows
        for n, one in enumerate(tensor)
        for part, rows in zip(parts, one.chunk(len(parts)), strict=True)
    }


@pytest.mark.parametrize(
    ("variant", "fused"),
    list(
        product(["qwen3_moe", "mixtral", "gpt_oss", "qwen3_5_moe_text", "gemma4-experts"], [0, 1])
    ),
)
def test_both_layouts_of_experts(variant, fused, tmp_path):
    tensors = (model := variant_model(variant)).state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    if not fused:
        tensors = {n: t for item in tensors.items() for n, t in apart(*item, variant).items()}
    assert_same_logits(save_as(tensors, model, tmp_path), model)

    del tensors[lost := max(name for name in tensors if re.search(r"experts.*(down|w2)", name))]
    if not fused:
        with pytest.raises(TrtgenError, match=f"lacks the tensor {lost.removeprefix('model.')}"):
            build(save_as(tensors, model, tmp_path))


def with_images(family, **options):
    text = tiny_model(f"{family}_text", tie_word_embeddings=True, **options)
    vision = {"hidden_size": 8, "intermediate_size": 8, "out_hidden_size": 64}
    vision |= {"depth": 1, "num_heads": 1, "num_position_embeddings": 4}
    config = AutoConfig.for_model(
        family,
        text_config=text.config,
        vision_config=None if "gemma4" in family else vision,
        tie_word_embeddings=True,
    )
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    return model


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_unified"])
def test_the_text_model_of_a_checkpoint_that_takes_images(family, tmp_path):
    model = with_images(family)
    tensors = load_file(path := save(model, tmp_path / "model") / "model.safetensors")
    assert "model.language_model.norm.weight" in tensors
    # Published checkpoints also hold tensors that generating does not read.
    unread = {
        "mtp.norm.weight": torch.ones(64),
        "mtp.layers.0.input_layernorm.weight": torch.ones(64),
    }
    unread["model.language_model.layers.2.self_attn.k_proj.weight"] = torch.ones(32, 64)
    save_file(tensors | unread, path, {"format": "pt"})
    assert_same_logits(path.parent, model)
    engine = Engine(build(path.parent, dtype="float32", max_context=32, max_batch=1))
    report = verify(engine, Loader(), 32)
    assert report.comparisons[0].passed and report.divergence is None, report


@pytest.mark.parametrize(
    ("family", "method", "quantize"),
    [("qwen3_5", "awq", None), ("qwen3_5_moe", None, "int4"), ("gemma4", None, "fp8")],
)
def test_verifying_a_quantized_checkpoint_that_takes_images(family, method, quantize, tmp_path):
    folder = save(with_images(family, std=0.1), tmp_path)
    folder = quantized(folder, method, r"\.layers\..*_proj") if method else folder
    settings = {"dtype": "float32", "quantize": quantize, "max_context": 32, "max_batch": 1}
    report = verify(Engine(build(folder, **settings)), Loader(), 32)
    assert report.passed, report


def test_verifying_gemma_4_with_quantized_experts_that_are_saved_one_by_one(tmp_path):
    path = save(variant_model("gemma4-experts"), tmp_path) / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if ".experts." in name]:
        module, fused_name = name.rsplit(".", 1)
        parts = fused_name.removesuffix("_proj").split("_")
        for index, expert in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{module}.{index}.{part}_proj.weight"] = rows.clone()
    save_file(tensors, path)
    folder = quantized(tmp_path, "nvfp4", r"\.experts\.")
    report = verify(
        Engine(build(folder, dtype="float32", max_context=32, max_batch=1)), Loader(), 32
    )
    assert report.passed, report


def test_the_published_config_of_gemma_4_names_the_sizes_of_full_layers(tmp_path):
    folder = save(model := variant_model("gemma4-experts"), tmp_path)
    config = json.loads((path := folder / "config.json").read_text())
    del config["per_layer_config"]
    path.write_text(json.dumps(config))
    edit_json(path, global_head_dim=32, num_global_key_value_heads=1)
    assert_same_logits(folder, model)


def test_the_table_of_gemma_4_is_read_once(tmp_path, monkeypatch):
    reads = Counter()

    def counted(name, read):
        reads[name] += 1
        return read()

    folder = save(model := tiny_model("gemma4_text"), tmp_path)
    readers = {name: partial(counted, name, read) for name, read in stored_tensors(folder).items()}
    monkeypatch.setattr("trtgen.models.checkpoint.stored_tensors", lambda _: readers)
    assert_same_logits(folder, model)
    assert reads["model.embed_tokens_per_layer.weight"] == 1


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5_text", "all-linear"),
        ("qwen3_5_moe_text", r".*(shared_expert\.\w+_proj|shared_expert_gate|q_proj)"),
        ("gemma4_text", r".*(_proj|per_layer_\w*(projection|gate)|embed_tokens_per_layer)"),
        ("gpt_oss", ["q_proj", "o_proj"]),
    ],
)
def test_an_adapter(family, targets, tmp_path):
    assert_same_logits(*adapt(tiny_model(family), tmp_path, target_modules=targets))


def test_an_adapter_of_experts_is_refused(tmp_path):
    settings = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}
    with pytest.raises(TrtgenError, match=r"target_parameters.*experts\.down_proj"):
        build(adapt(tiny_model("gpt_oss"), tmp_path, **settings)[0])


def test_an_adapter_of_a_convolution_is_refused(tmp_path):
    folder, _ = adapt(tiny_model("qwen3_5_text"), tmp_path, target_modules=["q_proj"])
    module = "base_model.model.model.layers.0.linear_attn.conv1d"
    tensors = {f"{module}.lora_{part}.weight": torch.ones(2, 2, 4) for part in "AB"}
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(TrtgenError, match=r"linear_attn\.conv1d, which is no linear layer"):
        build(folder)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 129}),
        ("qwen3_moe", {"decoder_sparse_step": 0}),
        ("qwen3_moe", {"layer_types": [FULL] * 24, "use_sliding_window": True}),
        ("mixtral", {"num_experts_per_tok": 0}),
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("gpt_oss", {"swiglu_limit": 0.0}),
        ("qwen3_5_text", {"hidden_act": "gelu"}),
        ("qwen3_5_text", {"attn_output_gate": False}),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}),
        ("qwen3_5_text", {"layer_types": [SLIDING] * 32}),
        ("qwen3_5_text", {"linear_num_value_heads": 24}),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}),
        ("gemma4_text", {"num_kv_shared_layers": 28}),
        ("gemma4_text", {"top_k_experts": None, "enable_moe_block": True}),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 8}}}),
        ("gemma4_text", {"per_layer_config": {"0": {"intermediate_size": 8}}}),
        ("olmo2", {"clip_qkv": 8.0}),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(family, fields):
    with pytest.raises(TrtgenError, match=f"sets {next(iter(fields))} to"):
        describe({"model_type": family} | fields)
