"""Engines with packed matrices, from a quantized checkpoint or from `quantize`."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints import logits_of, save, tiny_model
from tests.loaders import LOADERS, each_way, opened
from tests.models.adapters import SMALL, adapt, assert_runs_as
from tests.quantizing import quantized
from trtgen import build
from trtgen.diagnostics.original import load_original
from trtgen.diagnostics.verify_w8a8 import without_w8a8
from trtgen.engine.folder import Engine
from trtgen.engine.manifest import Manifest
from trtgen.errors import DamagedEngine
from trtgen.executor.checks import relative_error, replay, without_outliers
from trtgen.graph.packing import INT8, Packing
from trtgen.models.checkpoint import Checkpoint

BIASES = {"attention_bias": True, "mlp_bias": True}
DENSE, SPARSE = "qkv out gate up down", "qkv out experts_gate_up experts_down"
UNGATED, EXPERTS = "qkv out up down", "experts_gate_up experts_down"
INPUTS = "input_embedding input_projection input_gate input_out"
SHARED = {"shared_expert_intermediate_size": 32}
FUSED = {"save_original_format": False}


def made(folder, family, method=None, config={}, saving={}, **options):  # noqa: B006
    save(tiny_model(family, **config), folder, **saving)
    return quantized(folder, method, **options) if method else folder


def case(family, method, packed, quantize=None, **options):
    return partial(made, family=family, method=method, **options), quantize, set(packed.split())


def own_order(name):
    return sum(name.encode())


# How to make the checkpoint, `quantize`, and the last layer's packed matrices.
ON_GPU = {
    "int4": case("llama", None, DENSE, "int4", config={"intermediate_size": 256}),
    "fp8-layer-norm": case("gpt2", None, UNGATED, "fp8"),
    "act-order-biases": case("llama", "act-order", DENSE, config=BIASES),
    "skipped": case("llama", "awq", "gate down", modules=r"1\.mlp\.(gate|down)_proj"),
    "mxfp4-experts": case("gpt_oss", "mxfp4", EXPERTS, modules="experts", transposed=True),
    "nvfp4": case("llama", "nvfp4", DENSE, config={"intermediate_size": 128}),
    "input-scales": case("llama", "modelopt-awq", DENSE, config={"intermediate_size": 128}),
}
CASES = ON_GPU | {
    "transposed": case("gpt2", "gptq", UNGATED, transposed=True),
    "split-heads": case("gpt_neox", "act-order", UNGATED),
    "moved-rows": case("codegen", "awq", UNGATED),
    "one-gate-and-up": case("phi3", "fp8", DENSE),
    "sandwich": case("gemma2", "w4a16", DENSE),
    "recurrent": case("qwen3_5_moe_text", "fp8", f"{DENSE} {EXPERTS}", config=SHARED),
    "layer-inputs": case("gemma4_text", None, f"{DENSE} {INPUTS}", "int4"),
    "projections": case("opt", None, UNGATED, "int4", config={"word_embed_proj_dim": 32}),
    "odd-width": case("llama", None, DENSE, "int4", config={"intermediate_size": 77}),
    "awq-experts": case("qwen3_moe", "awq", SPARSE),
    "nvfp4-experts": case("qwen3_moe", "nvfp4", SPARSE),
    "input-scales-experts": case("qwen3_moe", "modelopt-awq", SPARSE),
    "gptq-experts": case("mixtral", "gptq", SPARSE),
    "w4a16-experts": case("qwen3_moe", "w4a16", SPARSE),
    "fused-fp8-experts": case("qwen3_moe", "fp8", SPARSE, saving=FUSED),
    "int4-experts": case("gpt_oss", None, SPARSE, "int4"),
    "int8-experts": case("mixtral", None, SPARSE, "int8"),
    "packed-and-int8": case("llama", "awq", DENSE, "int8", modules="q_proj|k_proj|v_proj|gate"),
}


def packed_in(engine, layer=1):
    names = [name.rpartition(".") for name in engine.precision.packings]
    return {module for owner, _, module in names if owner == f"layers.{layer}"}


@pytest.mark.parametrize(
    ("loader", "name"),
    each_way(CASES, on_gpu=ON_GPU, ways=["gpu-lowering", "cuda"]) + each_way(ON_GPU, ways=["cpu"]),
)
def test_all_steps_give_the_logits_of_the_dequantized_weights(loader, name, tmp_path):
    make, quantize, packed = CASES[name]
    dtype, tolerance = ("float16", 0.03) if loader is LOADERS["cuda"] else ("float32", 2e-4)
    options = {"dtype": dtype, "quantize": quantize, "max_context": 24, "max_batch": 2}
    engine = Engine(build(folder := make(tmp_path / "model"), **options))
    assert packed_in(engine) == packed

    tokens, columns, expected = engine.reference
    theirs = logits_of(load_original(folder, engine.manifest), tokens.tolist())[:, columns]
    errors = list(map(relative_error, expected, theirs))
    assert np.median(errors) < 0.08 if quantize else without_outliers(enumerate(errors)) < tolerance
    # test_fp8_dynamic.py covers the 8-bit activations that an FP8 checkpoint declares.
    with opened(loader, without_w8a8(engine)) as executor:
        for step, replayed in replay(executor, tokens.tolist()):
            errors = [(at, relative_error(row[columns], expected[at])) for at, row in replayed]
            assert without_outliers(errors) < tolerance, step


def test_mxfp4_experts_are_what_transformers_makes_of_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = CASES["mxfp4-experts"][0](tmp_path)
    tensors, model = load_file(folder / "model.safetensors"), tiny_model("gpt_oss")
    for name, weight in model.named_parameters():
        if name.endswith("_proj"):
            parts = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
            weight.data = convert_moe_packed_tensors(*parts).float()
    assert_runs_as(folder, model)
    packings = Engine(build(folder, **SMALL)).precision.packings
    assert packings["layers.0.experts_gate_up"] == Packing("e2m1", 32, "bfloat16")


def test_fused_fp8_experts_are_what_transformers_makes_of_them(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    folder = CASES["fused-fp8-experts"][0](tmp_path)
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.experts.down_proj"
    parts = {"weight": [tensors[name]], "weight_scale_inv": [tensors[f"{name}_scale_inv"]]}
    (expected,) = Fp8Dequantize(None).convert(parts, full_layer_name=name).values()
    ours = Checkpoint(str(folder)).packed("layers.0.experts_down.weight").widen()
    np.testing.assert_array_equal(ours, expected.to(torch.float32).flatten(0, 1))


@pytest.mark.parametrize(
    ("family", "method", "options", "named"),
    [
        ("llama", "awq", {"modules": "q_proj|down"}, "layers.*.qkv"),
        ("llama", "act-order", {"order_of": own_order}, "layers.*.qkv, layers.*.gate"),
        ("llama", "awq", {"modules": "lm_head|down", "config": {"vocab_size": 216}}, "head"),
        ("mixtral", "act-order", {"modules": r"1\.block.*w[13]"}, "layers.1.experts_gate_up"),
        ("llama", "modelopt-awq", {"order_of": own_order}, "layers.*.qkv, layers.*.gate"),
        ("gpt2", "fp8", {"modules": "c_attn"}, "layers.*.qkv"),
    ],
)
def test_what_cannot_stay_packed_is_widened_with_one_notice(
    family, method, options, named, tmp_path, caplog
):
    folder = made(tmp_path / "model", family, method, **options)
    assert_runs_as(folder, load_original(folder))
    (notice,) = [message for message in caplog.messages if "widened" in message]
    assert f"widened to float32: {named}. They take" in notice and "GiB" in notice


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_quantize_keeps_what_is_packed_and_names_what_it_rounds_again(tmp_path, caplog):
    adapter, _ = adapt(tiny_model("llama"), tmp_path, target_modules=["v_proj"])
    quantized(tmp_path / "base", "awq")
    packings = Engine(build(adapter, quantize="fp8", **SMALL)).precision.packings
    kinds = [packings[f"layers.0.{module}"].kind for module in ("qkv", "down")]
    assert kinds == ["e4m3", "uint4"] and packings["head"] == packings["embedding"] == INT8
    (notice,) = [message for message in caplog.messages if "quantized already" in message]
    assert "rounded a second time: layers.*.qkv." in notice


@pytest.fixture(scope="module")
def int4_engine(checkpoint, tmp_path_factory):
    return build(checkpoint, tmp_path_factory.mktemp("int4"), quantize="int4", max_context=8)


def test_the_manifest_lists_each_kind_of_matrix_once(int4_engine):
    record = json.loads((int4_engine / "trtgen.json").read_text())["packings"]
    assert record.keys() == {"embedding", "head", *(f"layers.*.{m}" for m in DENSE.split())}
    assert Packing(**record["layers.*.up"]) == Packing("uint4", 64, "float16", None)


@pytest.mark.parametrize(
    ("module", "fields", "named"),
    [
        ("layers.*.up", {"kind": "uint3"}, "uint3"),
        ("layers.*.up", {"group": 48}, "layers.0.up cannot have"),
        ("layers.*.up", {"group": -64}, "layers.0.up cannot have"),
        ("layers.*.up", {"scales": "int16"}, "layers.0.up cannot have"),
        ("layers.*.up", {"zero": 16}, "layers.0.up cannot have"),
        ("layers.*.down", {"ordered": 32}, "layers.0.down cannot have"),
        ("layers.*.up", {"zero": 8}, "offsets"),
        ("head", {}, "head cannot have"),
        ("layers.2.up", {}, "other matrices"),
    ],
)
def test_its_packings_are_validated(module, fields, named, int4_engine, tmp_path):
    manifest = Manifest.read(int4_engine)
    changed = {module: replace(manifest.packings["layers.*.up"], **{"group": 32} | fields)}
    edited = replace(manifest, packings=manifest.packings | changed)
    (tmp_path / "trtgen.json").write_bytes(edited.to_bytes())
    with pytest.raises(DamagedEngine, match=named):
        Manifest.read(tmp_path)
