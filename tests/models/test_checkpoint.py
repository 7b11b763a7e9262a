import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, Gemma3Config, PreTrainedTokenizerFast

from tests.checkpoints import edit_json, logits_of, random_tokens, rename_shards, save, tiny_model
from trtgen import Generator, TrtgenError, build


@pytest.fixture
def folder(tmp_path):
    return save(tiny_model("gpt2"), tmp_path / "modèle à tester")


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def assert_runs_as(folder, model):
    tokens = random_tokens(30)
    with Generator(build(folder, dtype="float32"), "cpu") as generator:
        np.testing.assert_allclose(generator.logits(tokens), logits_of(model, tokens), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("gpt2", {"model_type": "t5", "architectures": ["T5Model"]}, "T5Model"),
        ("gpt2", {"architectures": ["GPT2ForTokenClassification"]}, "GPT2ForTokenClassification"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "mish"}, "activation_function to 'mish'"),
        ("gpt2", {"quantization_config": {"quant_method": "hqq"}}, "is quantized.*hqq"),
        ("gpt2", {"model_type": "t5", "is_encoder_decoder": True}, "is an encoder-decoder"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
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


def test_tied_weights_under_the_name_of_the_head(folder):
    edit_tensors(folder, lambda t: {n.replace("transformer.wte", "lm_head"): t[n] for n in t})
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
    with pytest.raises(TrtgenError, match=r"model\.safetensors is incomplete or damaged"):
        build(folder)
    weights.unlink()
    with pytest.raises(TrtgenError, match="holds no weights"):
        build(folder)
    with pytest.raises(TrtgenError, match=r"The path .*absent does not exist"):
        build(folder / "absent")


def test_a_missing_shard(tmp_path):
    folder = save(tiny_model("gpt2"), tmp_path / "model", max_shard_size="200KB")
    next(folder.glob("model-00002-*")).unlink()
    with pytest.raises(TrtgenError, match=r"incomplete: .*model-00002.* is missing"):
        build(folder)


def test_the_index_decides_whatever_the_shards_are_called_or_also_hold(tmp_path):
    model = tiny_model("gpt2")
    folder = rename_shards(save(model, tmp_path / "model", max_shard_size="200KB"), "w/{}.st")
    stale = {name: tensor.clone() for name, tensor in tiny_model("gpt2", 1).state_dict().items()}
    for shard in folder.glob("w/*"):
        save_file(stale | {n: t.clone() for n, t in load_file(shard).items()}, shard)
    assert_runs_as(folder, model)


@pytest.mark.parametrize(
    ("index", "message"),
    [({"wte": "all.safetensors"}, "places wte in all.safetensors"), ([], "has no weight_map")],
)
def test_an_index_that_is_wrong(folder, index, message):
    (folder / "model.safetensors").rename(folder / "all.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    with pytest.raises(TrtgenError, match=message):
        build(folder)


def test_weights_that_the_config_names(folder):
    save_file(load_file(folder / "model.safetensors"), folder / "tuned.safetensors")
    edit_tensors(folder, lambda tensors: {name: -tensors[name] for name in tensors})
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_runs_as(folder, tiny_model("gpt2"))


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_bin_files_in_shards(folder, zipped):
    model = tiny_model("gpt2").bfloat16()
    tensors = model.state_dict()
    files = {name: f"pytorch_model-{len(name) % 2}.bin" for name in tensors}
    for file in set(files.values()):
        shard = {name: tensors[name] for name in tensors if files[name] == file}
        torch.save(shard, folder / file, _use_new_zipfile_serialization=zipped)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    assert_runs_as(folder, model.float())
    os.truncate(folder / "pytorch_model-0.bin", 5000)
    with pytest.raises(TrtgenError, match=r"pytorch_model-0\.bin is .*damaged"):
        build(folder)


def test_a_pickle_is_never_run(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"wte.weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(TrtgenError, match="holds more than tensors"):
        build(folder)
    assert not (folder / "ran").exists()


def test_the_text_model_of_a_gemma_3_that_takes_images(tmp_path):
    text = tiny_model("gemma3_text")
    vision = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = Gemma3Config(text_config=text.config.to_dict(), vision_config=vision)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    assert_runs_as(save(model, tmp_path / "model"), model)


def test_phi_3_as_transformers_4_writes_it(tmp_path):
    factors = {"short_factor": [2.0] * 6, "long_factor": [5.0] * 6}
    trained = {"original_max_position_embeddings": 16}
    model = tiny_model("phi3", rope_scaling={"type": "longrope", **factors}, **trained)
    edit_json(
        save(model, tmp_path / "model") / "config.json",
        rope_parameters=None,
        rope_scaling={"type": "longrope", **factors},
        partial_rotary_factor=0.75,
        auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    )
    assert_runs_as(tmp_path / "model", model)


def test_a_padded_vocabulary_and_several_end_tokens(folder):
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    edit_json(folder / "generation_config.json", eos_token_id=[1, 2])
    with Generator(folder, "cpu") as generator:
        for end in (1, 2):
            assert generator.generate("a", logit_bias={end: 99}).token_ids == [end]
        padding = generator.generate("a", logit_bias={200: 99}, max_new_tokens=3)
        assert (padding.token_ids, padding.text) == ([200] * 3, "")
