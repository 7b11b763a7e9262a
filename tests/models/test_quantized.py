"""Quantized checkpoints give the weights that their makers' libraries give."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_json, save, tiny_model
from tests.models.adapters import SMALL, adapt, assert_runs_as
from trtgen import Generator, TrtgenError, build
from trtgen.diagnostics.original import load_original
from trtgen.engine.folder import Engine
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.quantized import arrays

FIXTURES = Path(__file__).with_name("quantized")
NAMES = sorted(path.stem for path in FIXTURES.glob("*.safetensors"))
DOWN, UP = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.up_proj"
EXPERTS = "model.layers.0.mlp.experts"
COMPRESSED = {"quant_method": "compressed-tensors"}


def fixture(name):
    """A module's tensors, their quantization_config, and the maker's dequantized matrix."""
    with safe_open(path := FIXTURES / f"{name}.safetensors", "pt") as file:
        settings = json.loads(file.metadata()["quantization_config"])
    parts = load_file(path)
    return parts, settings, parts.pop("expected")


def quantize(folder, parts, settings, module=DOWN):
    tensors = load_file(folder / "model.safetensors")
    del tensors[f"{module}.weight"]
    tensors |= {f"{module}.{name}": part for name, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


def scheme(layout="pack-quantized", **weights):
    return {"format": layout, "config_groups": {"a": {"weights": {"num_bits": 4} | weights}}}


def llama():
    return tiny_model("llama", num_hidden_layers=1, hidden_size=32, intermediate_size=64)


def assert_equal(ours, expected, name):
    """Where the maker divides by a scale's reciprocal, the last bits of FP32 may differ."""
    divides = name.startswith(("compressed-nvfp4", "modelopt-awq", "modelopt-fp8"))
    np.testing.assert_allclose(ours, expected, rtol=2**-22 if divides else 0)


def down_of(folder):
    return Checkpoint(str(folder)).read("layers.0.down.weight")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save(llama(), tmp_path_factory.mktemp("plain"))


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "model")


@pytest.mark.parametrize("name", NAMES)
def test_the_values_are_exactly_the_makers(name, folder, plain, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", 5 * 64)
    parts, settings, expected = fixture(name)
    checkpoint = Checkpoint(str(quantize(folder, parts, settings)))
    assert_equal(checkpoint.read("layers.0.down.weight"), expected, name)
    skipped = load_file(plain / "model.safetensors")[f"{UP}.weight"]
    np.testing.assert_array_equal(checkpoint.read("layers.0.up.weight"), skipped)


@pytest.mark.parametrize(
    ("name", "dropped", "settings"),
    [
        ("compressed-fp8-tensor", None, {"quant_method": "fp8", "activation_scheme": "static"}),
        ("compressed-fp8-channel", None, {"quant_method": "fbgemm_fp8"}),
        ("gptq-4-zeros", "g_idx", {"quant_method": "gptq", "bits": 4, "group_size": 24}),
        ("gptqmodel-8-gptq", None, {"quant_method": "gptq", "bits": 4, "dynamic": {"down": {}}}),
        ("awq", None, {"quant_method": "AWQ", "version": "GEMM", "bits": 4, "group_size": 16}),
        ("modelopt-nvfp4", None, {"quant_algo": "NVFP4", "producer": {"name": "modelopt"}}),
        ("modelopt-nvfp4", "input_scale", {"quant_method": "modelopt_fp4"}),
        ("compressed-w4a16", "weight_shape", scheme(group_size=16) | COMPRESSED),
    ],
)
def test_the_same_tensors_as_other_tools_describe_them(name, dropped, settings, folder):
    parts, _, expected = fixture(name)
    parts.pop(dropped, None)
    np.testing.assert_array_equal(down_of(quantize(folder, parts, settings)), expected)


def test_modules_with_schemes_of_their_own_under_an_early_name(folder):
    parts, settings, expected = fixture("compressed-w4a16-zeros")
    for other in "w4a16", "w8a16", "fp8-block":
        settings["config_groups"][other] = fixture(f"compressed-{other}")[1]["config_groups"][
            "group_0"
        ]
    edit_json(quantize(folder, parts, None) / "config.json", compression_config=settings)
    np.testing.assert_array_equal(down_of(folder), expected)


@pytest.mark.parametrize("name", ["gptq-4-order", "fp8-block"])
def test_bin_files(name, folder):
    parts, settings, expected = fixture(name)
    weights = quantize(folder, parts, settings) / "model.safetensors"
    torch.save(load_file(weights), folder / "pytorch_model.bin")
    weights.unlink()
    np.testing.assert_array_equal(down_of(folder), expected)


@pytest.mark.parametrize("name", NAMES)
def test_an_engine_keeps_them_packed_and_exact(name, folder, caplog, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", 64)
    parts, settings, expected = fixture(name)
    engine = Engine(build(quantize(folder, parts, settings), max_context=16, max_batch=1))
    ((module, packing),) = engine.precision.packings.items()
    stored = {part: engine.weights[f"{module}.{part}"] for part in packing.tensors(32, 64)}
    assert_equal(packing.dequantize(stored, 64), expected, name)
    assert "widened" not in caplog.text


@pytest.mark.parametrize("name", ["fp8-tensor", "compressed-fp8-channel", None])
def test_a_checkpoint_with_scales_for_its_kv_cache(name, tmp_path):
    """Without a format's name, only the KV cache is quantized."""
    model = llama()
    folder = save(model, tmp_path / "model")
    settings = {"quant_method": "compressed-tensors", "config_groups": None, "format": "dense"}
    if name:
        parts, settings, expected = fixture(name)
        quantize(folder, parts, settings)
        model.get_submodule(DOWN).weight.data = expected
    tensors = load_file(folder / "model.safetensors")
    for scale in "k_scale", "v_scale", "kv_scale":
        tensors[f"model.layers.0.self_attn.{scale}"] = torch.full([1], 0.02)
    save_file(tensors, folder / "model.safetensors")
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    edit_json(folder / "config.json", quantization_config=settings | {"kv_cache_scheme": scheme})
    assert_runs_as(folder, model)


@pytest.mark.parametrize("name", ["modelopt-awq", "modelopt-fp8", "modelopt-nvfp4"])
def test_settings_that_are_only_in_hf_quant_config(name, folder):
    parts, settings, expected = fixture(name)
    quantize(folder, parts, None)
    (folder / "hf_quant_config.json").write_text(json.dumps(settings["hf_quant_config"]))
    assert_equal(down_of(folder), expected, name)
    assert_runs_as(folder, load_original(folder))


def test_a_change_to_hf_quant_config_is_noticed_and_checked(folder):
    sidecar = folder / "hf_quant_config.json"
    sidecar.write_text('{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}')
    before = Checkpoint(str(folder)).fingerprint
    edit_json(sidecar, quantization={"quant_algo": "FP8"})
    assert Checkpoint(str(folder)).fingerprint != before
    edit_json(sidecar, quantization={"quant_algo": "NVFP4_SVD"})
    with pytest.raises(TrtgenError, match="quant_algo='NVFP4_SVD'"):
        build(folder)


@pytest.mark.parametrize(
    "names", [("modelopt-nvfp4", "modelopt-fp8"), ("compressed-nvfp4", "compressed-fp8-channel")]
)
def test_nvfp4_among_fp8_and_unquantized_layers(names, tmp_path):
    model = tiny_model("llama", num_hidden_layers=3, hidden_size=32, intermediate_size=64)
    folder = save(model, tmp_path / "model")
    groups = {}
    for layer, name in enumerate(names):
        parts, settings, expected = fixture(name)
        groups[name] = settings["config_groups"]["group_0"]
        settings |= {"config_groups": groups, "format": "mixed-precision"}
        module = DOWN.replace("0", str(layer))
        quantize(folder, parts, settings | {"quant_algo": "MIXED_PRECISION"}, module)
        model.get_submodule(module).weight.data = expected
    assert_runs_as(folder, model)
    packings = Engine(build(folder, **SMALL)).precision.packings
    kinds = {module: packing.kind for module, packing in packings.items()}
    assert kinds == {"layers.0.down": "nvfp4", "layers.1.down": "e4m3"}


def with_fused_experts(folder, family, tensors, settings, projection="down_proj", **sizes):
    """Save a model with two experts, and replace one of their fused matrices by `tensors`."""
    model = tiny_model(family, num_hidden_layers=1, num_experts_per_tok=2, **sizes)
    path = save(model, folder, save_original_format=False) / "model.safetensors"
    stored = load_file(path)
    del stored[f"{EXPERTS}.{projection}"]
    save_file(stored | {f"{EXPERTS}.{name}": part for name, part in tensors.items()}, path)
    edit_json(folder / "config.json", quantization_config=settings)
    return model


@pytest.mark.parametrize(
    ("name", "separator", "dropped"),
    [
        ("compressed-w4a16-zeros", "_", "weight_shape"),
        ("compressed-w4a16-zeros", "_", None),
        ("compressed-mxfp4", "_", None),
        ("compressed-nvfp4", "_", None),
        ("compressed-nvfp4", ".weight_", None),
    ],
)
def test_fused_4_bit_experts(name, separator, dropped, tmp_path, caplog):
    parts, settings, expected = fixture(name)
    tensors = {
        f"gate_up_proj{separator}{part.removeprefix('weight_')}": torch.stack([tensor, tensor])
        for part, tensor in parts.items()
        if part != dropped
    }
    expected = torch.stack([expected, expected])
    if "nvfp4" in name:  # Each expert has one global scale for its gate, and one for its up.
        divisors = torch.tensor([[1.0, 2.0], [4.0, 8.0]])
        tensors[f"gate_up_proj{separator}global_scale"] = parts["weight_global_scale"] * divisors
        expected /= divisors.repeat_interleave(16, 1)[:, :, None]
    elif "w4a16" in name:
        tensors["gate_up_proj_scale"][1] *= 2
        expected[1] *= 2
    folder = tmp_path / "model"
    sizes = {"num_experts": 2, "moe_intermediate_size": 16}
    model = with_fused_experts(folder, "qwen3_moe", tensors, settings, "gate_up_proj", **sizes)
    model.get_submodule(EXPERTS).gate_up_proj.data = expected
    packed = Checkpoint(str(folder)).packed("layers.0.experts_gate_up.weight")
    assert_equal(packed.widen(), expected.flatten(0, 1), name)
    assert_runs_as(folder, model)
    assert "widened" not in caplog.text


def test_modelopts_transposed_experts(tmp_path):
    tensors, settings, expected = fixture("experts/modelopt-nvfp4")
    sizes = {"num_local_experts": 2, "hidden_size": 32, "intermediate_size": 64}
    with_fused_experts(tmp_path, "gpt_oss", tensors, settings, **sizes)
    checkpoint = Checkpoint(str(tmp_path))
    name = "layers.0.experts_down.weight"
    np.testing.assert_array_equal(checkpoint.packed(name).widen(), expected)
    np.testing.assert_array_equal(checkpoint.read(name), expected)


def test_layers_that_store_their_matrices_transposed(tmp_path):
    parts, settings, expected = fixture("gptq-4-order")
    model = tiny_model("gpt2", n_embd=32, n_inner=64, n_layer=1)
    folder = quantize(save(model, tmp_path / "m"), parts, settings, "transformer.h.0.mlp.c_proj")
    model.transformer.h[0].mlp.c_proj.weight.data = expected.T
    assert_runs_as(folder, model)


def test_a_quantized_head_is_not_transposed(tmp_path):
    parts, settings, expected = fixture("awq")
    model = tiny_model("gpt2", vocab_size=32, n_layer=1, tie_word_embeddings=False)
    folder = quantize(save(model, tmp_path / "model"), parts, settings, "lm_head")
    np.testing.assert_array_equal(Checkpoint(str(folder)).read("head.weight"), expected)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_a_quantized_base(tmp_path):
    (parts, settings, expected), model = fixture("awq"), llama()
    model.get_submodule(DOWN).weight.data = expected
    adapter, adapted = adapt(model, tmp_path)
    quantize(tmp_path / "base", parts, settings)
    assert_runs_as(adapter, adapted)


def test_reading_needs_no_torch(folder):
    parts, settings, expected = fixture("fp8-ue8m0")
    script = """
import sys
sys.modules["torch"] = None
from pathlib import Path
from trtgen.models.quantized.catalog import split_config
from trtgen.models.source import read_json
from trtgen.models.tensors import stored_tensors
folder = Path(sys.argv[1])
_, quantization = split_config(read_json(folder / "config.json"))
((module, parts),) = quantization.modules(stored_tensors(folder)).items()
print(quantization.packed(module, parts).widen().tolist())
"""
    command = [sys.executable, "-c", script, quantize(folder, parts, settings)]
    assert json.loads(subprocess.check_output(command)) == expected.tolist()


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes.*Use the unquantized original"),
        ("modelopt-fp8", {"quant_algo": "MXFP8"}, "quant_algo='MXFP8'"),
        ("modelopt-fp8", {"quantized_layers": {"a": {"quant_algo": "W8A16"}}}, "W8A16'"),
        ("auto-round-gptq", {"bits": 2}, "bits=2"),
        ("auto-round-gptq", {"extra_config": {"a": {"bits": 3}}}, "bits=3"),
        ("auto-round-gptq", {"data_type": "mx_fp"}, "data_type='mx_fp'"),
        ("auto-round-gptq", {"packing_format": "auto_round:fp8"}, "auto_round:fp8"),
        ("auto-round-awq", {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("awq", {"version": "gemv"}, "version='gemv'"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("gptq-4-order", {"bits": 3}, "bits=3"),
        ("gptq-4-order", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-4-order", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq-4-order", {"rotation": "hadamard"}, "rotation='hadamard'"),
        ("gptq-4-order", {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        ("fp8-block", {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ("compressed-w4a16", scheme("mxfp8-quantized"), "mxfp8"),
        ("compressed-w4a16", scheme("dense"), "format='dense'"),
        ("compressed-w4a16", scheme(num_bits=3), "num_bits=3"),
        ("compressed-w4a16", scheme(strategy="token"), "strategy='token'"),
        ("compressed-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("compressed-w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "transform_c"),
        ("compressed-w4a16", {"config_groups": ["W4A16"]}, "quantization_config is not valid"),
    ],
)
def test_variants_are_refused_by_name_from_the_config_alone(name, changes, named, folder):
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", quantization_config=fixture(name)[1] | changes)
    with pytest.raises(TrtgenError, match=named):
        build(folder)


@pytest.mark.parametrize(
    ("name", "part", "edit", "named"),
    [
        ("awq", "qzeros", None, "lacks the tensor .*down_proj.qzeros"),
        ("awq", "scales", lambda x: x[:3], "down_proj as awq: .* 3 groups of 64"),
        ("awq", "act.scales", lambda _: torch.ones(64), "scaled activations"),
        ("gptq-4-order", "g_idx", lambda x: x + 1, "a group that has no scale"),
        ("gptq-4-order", "qweight", lambda x: x[:6], "3 bits"),
        ("gptq-4-order", "qzeros", lambda x: x[:, :2], "differ in size"),
        ("gptq-4-order", "scales", lambda x: x * torch.nan, "NaN"),
        ("fp8-block", "weight", lambda x: (x.view(torch.uint8) | 127).view(x.dtype), "NaN"),
        ("fp8-block", "weight_scale_inv", None, "float8_e4m3fn in .*down_proj.weight"),
        ("fp8-block", "weight", lambda x: x.to(torch.float8_e5m2), "F8_E5M2"),
        ("compressed-w8a8", "weight", lambda x: x.half(), "float16, though it has a scale"),
        ("compressed-w4a16-zeros", "weight_zero_point", None, "lacks .*weight_zero_point"),
        ("compressed-nvfp4", "weight_global_scale", None, "lacks .*weight_global_scale"),
        ("compressed-nvfp4", "weight_global_scale", lambda x: x * 0, "not one finite number"),
        ("modelopt-nvfp4", "weight_scale_2", None, "lacks .*weight_scale_2"),
        ("modelopt-nvfp4", "weight_scale", lambda x: x[:, :2], "every 16 columns"),
        ("modelopt-nvfp4", "weight_scale", lambda x: (-x.float()).to(x.dtype), "negative"),
        ("modelopt-nvfp4", "weight_scale", lambda x: (x.float() * torch.nan).to(x.dtype), "NaN"),
        ("modelopt-awq", "pre_quant_scale", lambda x: x[:32], "one input scale for each column"),
        ("modelopt-awq", "pre_quant_scale", lambda x: x * torch.inf, "infinity"),
    ],
)
def test_tensors_that_do_not_fit_their_format(name, part, edit, named, folder):
    parts, settings, _ = fixture(name)
    old = parts.pop(part, None)
    parts |= {part: edit(old).contiguous()} if edit else {}
    with pytest.raises(TrtgenError, match=named):
        build(quantize(folder, parts, settings), **SMALL)


@pytest.mark.parametrize(("name", "named"), [("awq", "qweight"), ("compressed-w8a8", "int8")])
def test_codes_without_a_config(name, named, folder):
    with pytest.raises(TrtgenError, match=f"is quantized with .*{named}"):
        down_of(quantize(folder, fixture(name)[0], None))


def test_gguf_is_refused_by_name(folder):
    def refused(model):
        for use in build, Generator:
            with pytest.raises(TrtgenError, match=r"GGUF.*Use the unquantized original"):
                use(model)

    refused((folder / "model.safetensors").rename(folder / "model-Q4_K_M.gguf"))
    refused(folder)
    (folder / "config.json").unlink()
    refused(folder)
