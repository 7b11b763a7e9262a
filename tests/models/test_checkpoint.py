import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_json, logits_of, save, tiny_model
from trtgen import Generator, TrtgenError, build


@pytest.fixture
def folder(tmp_path):
    return save(tiny_model("gpt2"), tmp_path / "modèle à tester")


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def assert_runs_as(folder, model):
    with Generator(build(folder, dtype="float32"), "cpu") as generator:
        np.testing.assert_allclose(generator.logits([5, 6]), logits_of(model, [5, 6]), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("gpt2", {"model_type": "t5", "architectures": ["T5Model"]}, "T5Model"),
        ("gpt2", {"architectures": ["GPT2ForTokenClassification"]}, "GPT2ForTokenClassification"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "mish"}, "activation_function to 'mish'"),
        ("gpt2", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("gpt2", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("gpt2", {"n_layer": 3}, "h.2.ln_1.weight"),
        ("gpt2", {"n_inner": 8}, "mlp.c_fc.weight"),
        ("gpt2", {"n_head": "many"}, "n_head"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"rope_type": "spiral", "rope_theta": 9.0}}, "spiral"),
    ],
)
def test_refused_by_name(family, fields, named, tmp_path):
    edit_json(save(tiny_model(family), tmp_path / "model") / "config.json", **fields)
    with pytest.raises(TrtgenError, match=named):
        build(tmp_path / "model", tmp_path / "engine")
    assert not (tmp_path / "engine" / "trtgen.json").exists()


def test_checkpoint_code_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model"})
    with pytest.raises(TrtgenError, match="auto_map"):
        build(folder)
    assert not (folder / "ran").exists()


def test_names_without_prefix_and_mask_buffers(folder):
    mask = {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8)}
    edit_tensors(folder, lambda t: {n.removeprefix("transformer."): t[n] for n in t} | mask)
    assert_runs_as(folder, tiny_model("gpt2"))


def test_sharded_bfloat16(tmp_path):
    model = tiny_model("gpt2").bfloat16()
    assert_runs_as(save(model, tmp_path / "model", max_shard_size="50KB"), model.float())


def test_a_stored_head_that_differs_is_used(tmp_path):
    model = tiny_model("gpt2", tie_word_embeddings=False)
    edit_json(save(model, tmp_path / "model") / "config.json", tie_word_embeddings=True)
    assert_runs_as(tmp_path / "model", model)


def test_rope_as_transformers_4_writes_it(tmp_path):
    model = tiny_model(
        "llama", rope_parameters={"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}
    )
    config = save(model, tmp_path / "model") / "config.json"
    fields = json.loads(config.read_text())
    del fields["rope_parameters"]
    fields |= {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}}
    config.write_text(json.dumps(fields))
    assert_runs_as(config.parent, model)


def test_config_saved_on_windows(folder):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_runs_as(folder, tiny_model("gpt2"))


@pytest.mark.parametrize(("value", "message"), [(1e6, "overflows float16"), (np.nan, "NaN")])
def test_weights_that_are_not_finite(folder, value, message):
    edit_tensors(folder, lambda t: t | {"transformer.wpe.weight": torch.full([600, 64], value)})
    with pytest.raises(TrtgenError, match=f"position_embedding.*{message}"):
        build(folder)


def test_cut_or_missing_files(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(TrtgenError, match=r"model\.safetensors is missing or damaged"):
        build(folder)
    weights.unlink()
    with pytest.raises(TrtgenError, match=r"neither model\.safetensors"):
        build(folder)
    with pytest.raises(TrtgenError, match="not a folder"):
        build(folder / "absent")
