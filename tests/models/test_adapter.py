"""A merged adapter gives the logits that PEFT gives without merging."""

import json
import shutil

import pytest
from peft import IA3Config, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config

from tests.checkpoints import (
    CONFIGS,
    VOCABULARY,
    edit_json,
    save,
    tiny_model,
    with_tokenizer,
)
from tests.models.adapters import SMALL, adapt, assert_runs_as
from trtgen import Generator, TrtgenError, build
from trtgen.diagnostics.verify import verify
from trtgen.engine.folder import Engine
from trtgen.loading import Loader
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.source import fingerprint, is_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ENDS = ["embed_tokens", "lm_head"]


@pytest.fixture
def adapter(tmp_path):
    return adapt(tiny_model("llama"), tmp_path, target_modules=["v_proj"])[0]


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family(family, tmp_path):
    assert_runs_as(*adapt(tiny_model(family), tmp_path))


def test_beside_its_base_whatever_base_it_names(tmp_path):
    folder, model = adapt(tiny_model("llama"), tmp_path, beside=True)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    assert_runs_as(folder, model)


SETTINGS = {
    "patterns": {
        "rank_pattern": {"q_proj": 4, r"^model\.layers\.1\.mlp\..*": 3, ".*_proj": 5},
        "alpha_pattern": {"layers.0.self_attn.v_proj": 1, "up_proj": 2.5},
    },
    "rslora": {"use_rslora": True, "r": 4, "rank_pattern": {"o_proj": 9}},
    "one-layer": {"target_modules": ["k_proj"], "layers_to_transform": [1]},
    "all-biases": {"bias": "all", "target_modules": ["q_proj"]},
    "own-biases": {"bias": "lora_only", "lora_bias": True},
    "saved-modules": {"target_modules": ["q_proj"], "modules_to_save": ["mlp", "input_layernorm"]},
    "bin": {"saving": {"safe_serialization": False}},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(name, tmp_path):
    model = tiny_model("llama", attention_bias=True, mlp_bias=True)
    assert_runs_as(*adapt(model, tmp_path, **SETTINGS[name]))


AT_THE_ENDS = {
    "lora-embedding": {"target_modules": ENDS[:1]},
    "lora-head": {"target_modules": ENDS[1:]},
    "lora-both": {"target_modules": ENDS, "vocabulary": VOCABULARY + 5},
    "lora-tied": {"target_modules": ENDS, "ensure_weight_tying": True},
    "saved-embedding": {"modules_to_save": ENDS[:1]},
    "saved-head": {"modules_to_save": ENDS[1:], "vocabulary": VOCABULARY + 5},
    "saved-both": {"modules_to_save": ENDS, "vocabulary": VOCABULARY + 5, "beside": True},
    "saved-tied": {"modules_to_save": ENDS[:1], "ensure_weight_tying": True},
    "resized": {"vocabulary": VOCABULARY + 5},
}


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("name", AT_THE_ENDS)
def test_embedding_and_head(name, tied, tmp_path):
    model = tiny_model("llama", tie_word_embeddings=tied, num_hidden_layers=1)
    assert_runs_as(*adapt(model, tmp_path, **AT_THE_ENDS[name]))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2"])
def test_transposed_renamed_and_scaled_ends(family, tmp_path):
    """The square matrices of GPT-2 fit either way, and its one flag cannot suit the head too."""
    model = tiny_model(family)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module in ends]
    assert_runs_as(*adapt(model, tmp_path, target_modules=[*names, "c_proj", "wpe"]))


def test_a_gemma_3_that_takes_images(tmp_path):
    text = tiny_model("gemma3_text").config.to_dict()
    vision = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = AutoModelForCausalLM.from_config(Gemma3Config(text_config=text, vision_config=vision))
    assert_runs_as(*adapt(model, tmp_path, target_modules=["v_proj"]))


def test_a_base_in_bfloat16_stays_tied(tmp_path):
    model = tiny_model("llama", tie_word_embeddings=True).bfloat16()
    folder, adapted = adapt(model, tmp_path, target_modules=["v_proj"])
    adapted.float().base_model.model.model.rotary_emb = tiny_model("llama").model.rotary_emb
    assert_runs_as(folder, adapted)
    assert Checkpoint(str(folder)).config.tied


def test_an_adapter_inherits_what_it_lacks(adapter):
    base = with_tokenizer(adapter.parent / "base", "base")
    edit_json(base / "generation_config.json", max_new_tokens=3)
    (base / "chat_template.jinja").write_text("base")
    (adapter / "config.json").write_text(json.dumps({"quantization_config": {"bits": 4}}))

    def decoded(prompt):
        with Generator(build(adapter, **SMALL), "cpu") as generator:
            return generator.generate(prompt, logit_bias={0: 99}).text.strip()

    assert is_checkpoint(adapter) and not is_checkpoint(adapter.parent)
    assert decoded([{"role": "user", "content": "Hi"}]) == "base base base"
    shutil.copy(base / "tokenizer_config.json", adapter)
    edit_json(adapter / "tokenizer_config.json", chat_template="own")
    assert Engine(build(adapter, **SMALL)).conventions.chat_template == "own"
    with_tokenizer(adapter, "own")
    assert decoded("own") == "own own own"
    (adapter / "generation_config.json").write_text(json.dumps({"max_new_tokens": 2}))
    assert decoded("own") == "own own"


def test_the_fingerprint_covers_the_adapter_and_its_base(adapter):
    seen, weights = {fingerprint(adapter)}, adapter / "adapter_model.safetensors"
    for change in (
        lambda: edit_json(adapter / "adapter_config.json", lora_alpha=9),
        lambda: save_file({name: -t for name, t in load_file(weights).items()}, weights),
        lambda: save(tiny_model("llama", seed=1), adapter.parent / "base"),
        lambda: with_tokenizer(adapter.parent / "base"),
    ):
        change()
        seen.add(fingerprint(adapter))
    assert len(seen) == 5


def test_verify_compares_with_the_adapted_model(adapter):
    engine = Engine(build(adapter, **SMALL))
    assert verify(engine, Loader(), 20).passed
    assert not verify(engine, Loader(), 20, str(adapter.parent / "base")).passed


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_dora": True}, "use_dora to True"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights to 'pissa_niter_4'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"a_later_variant": True}, "a_later_variant"),
        ({"r": 4}, "v_proj the rank 4"),
        ({"lora_alpha": "many"}, "lora_alpha or alpha_pattern .* not valid"),
        ({"lora_alpha": 10**400}, "lora_alpha or alpha_pattern .* not valid"),
        ({"modules_to_save": 5}, "modules_to_save .* must be a list"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern .* not valid"),
        ({"base_model_name_or_path": None}, "Name its base model"),
        ({"base_model_name_or_path": "/no/such/base"}, "base_model_name_or_path.*/no/such/base"),
    ],
)
def test_refused_by_name(adapter, fields, message):
    edit_json(adapter / "adapter_config.json", **fields)
    with pytest.raises(TrtgenError, match=message):
        build(adapter, **SMALL)


def test_another_method_is_refused(tmp_path):
    folder = save(model := tiny_model("llama"), tmp_path / "model")
    with pytest.raises(TrtgenError, match="peft_type to 'IA3'"):
        build(save(get_peft_model(model, IA3Config()), folder))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"num_hidden_layers": 1}, r"layers\.1\.self_attn\.v_proj\.lora_A.*fits no weight"),
        ({"num_key_value_heads": 4}, "is for another base model"),
    ],
)
def test_the_wrong_base(adapter, sizes, message):
    save(tiny_model("llama", **sizes), adapter.parent / "base")
    with pytest.raises(TrtgenError, match=message):
        build(adapter, **SMALL)


def test_an_adapter_that_is_incomplete_or_stacked(adapter):
    save_file({}, adapter / "adapter_model.safetensors")
    with pytest.raises(TrtgenError, match="holds no tensors"):
        build(adapter)
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(TrtgenError, match=r"adapter_model\.safetensors is missing"):
        build(adapter)
    shutil.copy(adapter / "adapter_config.json", adapter.parent / "base")
    with pytest.raises(TrtgenError, match="has an adapter too"):
        fingerprint(adapter)
