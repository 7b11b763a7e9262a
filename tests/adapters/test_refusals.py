"""An adapter that cannot be served is refused by name, and the others go on working."""

import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file, save_file

from tests.adapters.trained import assert_greedy, tuned
from tests.checkpoints import tiny_model
from tests.images import checkpoints as with_images
from trtgen import Generator, TrtgenError, build
from trtgen.config import LoadConfig
from trtgen.engine.family import family_of
from trtgen.engine.folder import Engine
from trtgen.models.catalog import FAMILIES

Q_PROJ = {"target_modules": ["q_proj"]}
MERGE = "give it as the model"


@pytest.fixture(scope="module")
def generator(engine, sources, references):
    with Generator(engine, "cpu", adapters={"it": sources["all"]}) as generator:
        yield generator
        result = generator.generate([1, 2], adapter="it", max_new_tokens=4)
        assert_greedy(references["all"], [1, 2], result.token_ids)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (Q_PROJ | {"modules_to_save": ["mlp"]}, f"mlp.* is in modules_to_save.*{MERGE}"),
        (Q_PROJ | {"use_dora": True}, "use_dora"),
        (Q_PROJ | {"r": 17}, "rank 17, and max_adapter_rank is 16"),
        ({"target_modules": ["embed_tokens"]}, f"embed_tokens.*{MERGE}"),
        ({"target_modules": ["lm_head"]}, f"lm_head.*{MERGE}"),
        (Q_PROJ | {"lora_bias": True}, f"lora_B.bias.*{MERGE}"),
    ],
)
def test_what_can_only_be_merged(generator, base, tmp_path, settings, message):
    with pytest.raises(TrtgenError, match=message):
        generator.load_adapter("it", tuned(base, tmp_path, **settings).folder)


@pytest.mark.parametrize(
    ("family", "sizes", "message"),
    [
        ("gpt2", {}, "another architecture: it adapts transformer.h.0.attn.c_attn"),
        ("phi3", {}, "another architecture: it adapts layers.0.mlp.gate_up_proj"),
        ("llama", {"num_hidden_layers": 3}, "another architecture: it adapts layers.2"),
        ("llama", {"num_key_value_heads": 4}, "another model: .*k_proj has 64 inputs and 64 out"),
        ("llama", {"intermediate_size": 32}, "another model: .*gate_proj has 64 inputs and 32 out"),
    ],
)
def test_another_model(generator, tmp_path, family, sizes, message):
    with pytest.raises(TrtgenError, match=message):
        generator.load_adapter("it", tuned(tiny_model(family, **sizes), tmp_path).folder)


def test_an_adapter_of_the_vision_encoder_is_served_only_for_text(tmp_path):
    model = with_images.tiny_model("idefics3")
    engine = build(with_images.save("idefics3", model, tmp_path / "base"), dtype="float32")
    adapter = tuned(model, tmp_path / "adapter", **Q_PROJ)
    with pytest.raises(TrtgenError, match=r"changes the vision encoder.*images=False"):
        Generator(engine, "cpu", adapters={"it": adapter.folder})
    with Generator(engine, "cpu", adapters={"it": adapter.folder}, images=False) as generator:
        result = generator.generate([20, 21], adapter="it", max_new_tokens=8)
    assert_greedy(adapter.model, [20, 21], result.token_ids)


def test_bad_files(generator, checkpoint, sources, tmp_path):
    with pytest.raises(TrtgenError, match="is no LoRA adapter"):
        generator.load_adapter("it", checkpoint)

    path = shutil.copytree(sources["all"], tmp_path / "copy") / "adapter_model.safetensors"
    (name, first), *others = load_file(path).items()
    for change, message in [({name: first * float("nan")}, "not finite"), ({}, "only one of")]:
        save_file(dict(others) | change, path)
        with pytest.raises(TrtgenError, match=message):
            generator.load_adapter("it", path.parent)
    path.unlink()
    with pytest.raises(TrtgenError, match="incomplete"):
        generator.load_adapter("it", path.parent)


def test_bad_names_and_settings(generator, engine, sources):
    with pytest.raises(ValueError, match=r"no adapter 'other'\. Loaded are: 'it'"):
        generator.stream([1], adapter="other")
    for settings, message in [
        ({"adapters": ["sql"]}, "must map names"),
        ({"adapters": {"": "folder"}}, "name must be"),
        ({"adapters": {"sql": None}}, "needs a folder"),
        ({"max_adapters": 0}, "max_adapters"),
        ({"max_adapter_rank": 257}, "max_adapter_rank"),
    ]:
        with pytest.raises(ValueError, match=message):
            LoadConfig(**settings)
    with Generator(engine, "cpu") as plain:
        with pytest.raises(ValueError, match="loaded without memory for adapters"):
            plain.load_adapter("it", sources["all"])
        with pytest.raises(ValueError, match="loaded without memory for adapters"):
            plain.generate([1], adapter="it")


def test_an_engine_that_does_not_name_its_model_type(engine, tmp_path):
    older = Engine(engine)
    older.manifest = replace(older.manifest, model_type=None)
    assert family_of(older.manifest) is FAMILIES["llama"]
    older.manifest = replace(older.manifest, source=str(tmp_path))
    with pytest.raises(TrtgenError, match="Build the engine again"):
        family_of(older.manifest)
