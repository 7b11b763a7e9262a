"""Engines whose large steps quantize their activations (W8A8)."""

import json
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

from tests.checkpoints import edit_json, save, tiny_model
from tests.loaders import LOADERS, each_way, opened
from tests.quantizing import quantized
from trtgen import build
from trtgen.diagnostics.verify import verify
from trtgen.engine.folder import Engine
from trtgen.executor.checks import check_engine, relative_error, run
from trtgen.kernels.matmul import reference
from trtgen.kernels.span import Span, own_blocks
from trtgen.models.quantized.catalog import split_config

LIMITS = {"max_context": 128, "max_batch": 2}


def fp8_dynamic(folder, family="llama", dtype="float16"):
    checkpoint = save(tiny_model(family), folder / "model")
    return Engine(
        build(checkpoint, folder / "engine", dtype=dtype, quantize="fp8-dynamic", **LIMITS)
    )


def median_error(executor, engine, num_tokens):
    """Run a prompt in one step, and compare its last logits with those without rounding."""
    tokens, columns, expected = engine.reference
    span = Span(tokens[:num_tokens].tolist(), 0, own_blocks(num_tokens), num_samples=16)
    rows = run(executor, [span])
    return np.median([relative_error(row[columns], expected[at]) for at, row in rows])


@pytest.mark.parametrize(
    ("loader", "family"), each_way(["llama", "qwen3_moe"], ways=["gpu-lowering", "cuda"])
)
def test_only_large_steps_round_their_activations(loader, family, tmp_path):
    engine = fp8_dynamic(tmp_path, family)
    measured = engine.manifest.w8a8_error
    with opened(loader, engine, sizes=(1, 16, 64)) as executor:
        small = median_error(executor, engine, 16)
        large = median_error(executor, engine, 60)
        check_engine(executor, engine, new_plans=True)
    assert small < 0.02
    assert large < 2 * measured < 0.8
    if loader is not LOADERS["cuda"]:  # A GPU without FP8 does not round.
        assert large > max(4 * small, measured / 4)


def test_verify_prints_the_cost_and_catches_a_faulty_w8a8_matmul(tmp_path, monkeypatch):
    engine = fp8_dynamic(tmp_path, dtype="float32")
    loader = replace(LOADERS["cpu"], gpu_lowering=True)
    report = verify(engine, loader, 128)
    assert report.passed
    assert {"w8a8-text", "w8a8-mixed-128"} <= {each.step for each in report.comparisons}
    assert report.w8a8_perplexity != report.perplexities[0]
    console = Console(width=200)
    with console.capture() as printed:
        console.print(report)
    assert "With 8-bit activations" in printed.get()

    monkeypatch.setattr(reference, "round_activations", lambda x, packing: np.roll(x, 1, axis=1))
    assert "only the steps with 8-bit activations" in verify(engine, loader, 128).verdict


def test_an_engine_without_w8a8_has_no_field_for_it(checkpoint, tmp_path):
    folder = build(checkpoint, tmp_path / "engine", quantize="fp8", max_context=16)
    manifest = json.loads((folder / "trtgen.json").read_text())
    assert "w8a8_error" not in manifest
    assert "quantizes_activations" not in manifest["packings"]["layers.*.qkv"]


@pytest.mark.parametrize(("quantize", "expected"), [(None, True), ("fp8", False), ("int8", True)])
def test_an_fp8_checkpoint(quantize, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.quantizing.GROUP", 128)
    model = tiny_model("qwen3_moe", moe_intermediate_size=256, num_attention_heads=8, head_dim=32)
    folder = quantized(save(model, tmp_path / "model"), "fp8", modules="down_proj|o_proj")
    settings = {"quant_method": "fp8", "weight_block_size": [16, 128]}
    edit_json(folder / "config.json", quantization_config=settings)
    engine = Engine(build(folder, tmp_path / "engine", quantize=quantize, max_context=16))
    packing = engine.precision.packings["layers.0.experts_down"]
    assert (packing.group, packing.quantizes_activations) == (128, expected)
    assert (engine.manifest.w8a8_error > 0) == expected
    # With block scales, a dense matmul is faster on 16-bit activations.
    dense = engine.precision.packings["layers.0.out"]
    assert (dense.group, dense.quantizes_activations) == (128, False)


@pytest.mark.parametrize(
    ("weight_bits", "activations", "declared"),
    [(8, {"num_bits": 8}, True), (8, None, False), (4, {"num_bits": 8}, False)],
)
def test_which_compressed_tensors_schemes_are_w8a8(weight_bits, activations, declared):
    scheme = {"weights": {"num_bits": weight_bits}, "input_activations": activations}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    _, quantization = split_config(
        {"quantization_config": settings | {"config_groups": {0: scheme}}}
    )
    assert quantization.declares_8_bit_activations == declared
