"""Which heads are refused, and when a head's engine is converted again."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.checkpoints import VOCABULARY, edit_json, random_tokens
from tests.draft_heads.checkpoints import (
    DFLASH,
    EAGLE_LAYER,
    HEADS,
    HIDDEN,
    weight,
    write_case,
    write_head,
    write_target,
)
from tests.loaders import few_buckets
from trtgen import Generator, TrtgenError, build
from trtgen.engine.folder import WEIGHTS, Engine
from trtgen.engine.inventory import default_folders
from trtgen.step.drafters.catalog import open_draft_engine

VECTOR = np.ones(HIDDEN, np.float32)


def dflash_with(**options):
    return {"dflash_config": {"mask_token_id": 200} | options}


@pytest.fixture
def target(built):
    return Engine(built("dflash")[0])


@pytest.mark.parametrize(
    ("case", "fields", "message"),
    [
        ("dflash", {"hidden_size": 128}, "hidden size of 128, and the model has 64"),
        ("dflash", {"vocab_size": 300}, "vocabulary of 300 tokens"),
        ("dflash", {"num_target_layers": 36}, "for 36 layers, and the model has 8"),
        ("dflash", dflash_with(target_layer_ids=[1, 8]), r"layers \[1, 8\]"),
        ("dflash", dflash_with(target_layer_ids=[1, 2, 3]), "fc.weight of shape"),
        ("dflash", dflash_with(target_layer_ids=7), "config.json is not valid"),
        ("dflash", dflash_with(mask_token_id=None), "mask_token_id must be"),
        ("dflash", dflash_with(sample_from_anchor=True), "sample_from_anchor"),
        ("dflash", {"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ("dflash", {"architectures": ["Qwen3DSparkModel"]}, "DSpark, a method that trtgen lacks"),
        ("dflash2", {"num_hidden_layers": 0}, "num_hidden_layers to 0"),
        ("eagle3", {"num_hidden_layers": 2}, "num_hidden_layers"),
        ("eagle3", {"model_type": "deepseek_v3"}, "deepseek_v3"),
        ("eagle3", {"medusa_num_heads": 4}, "Medusa, a method"),
        ("speculators-eagle3", {"speculators_model_type": "peagle"}, "'peagle', a method"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(case, fields, message, target, tmp_path):
    edit_json(write_head(tmp_path / "head", HEADS[case]) / "config.json", **fields)
    with pytest.raises(TrtgenError, match=message):
        open_draft_engine(tmp_path / "head", target)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"midlayer.self_attn.sinks": VECTOR}, "has the tensor layers.0.self_attn.sinks"),
        ({"d2t": np.full(70, VOCABULARY - 5)}, "d2t does not name different tokens"),
        ({"norm.weight": VECTOR * np.nan}, "final_norm.weight holds NaN"),
    ],
)
def test_tensors_that_cannot_run_are_refused_by_name(tensors, message, target, tmp_path):
    with pytest.raises(TrtgenError, match=message):
        open_draft_engine(write_head(tmp_path / "head", HEADS["eagle3"], **tensors), target)


def test_a_head_with_the_config_of_a_llama_is_told_by_its_tensors(target, tmp_path):
    head = write_head(tmp_path / "head", EAGLE_LAYER)
    assert open_draft_engine(head, target).config.method == "eagle3"
    save_file({"fc.weight": VECTOR}, head / "model.safetensors")
    with pytest.raises(TrtgenError, match="EAGLE-1 or EAGLE-2"):
        open_draft_engine(head, target)


def test_layer_ids_inside_eagle_config_name_outputs(target, tmp_path):
    config = HEADS["eagle3"] | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}}
    named = open_draft_engine(write_head(tmp_path / "named", config), target)
    default = open_draft_engine(write_head(tmp_path / "default", HEADS["eagle3"]), target)
    assert named.config.target_layers == default.config.target_layers == [1, 3, 4]


def test_a_dflash_head_for_gemma_gets_the_scaled_embedding(tmp_path):
    checkpoint = write_target(tmp_path / "target", "gemma4_text")
    gemma = Engine(build(checkpoint, tmp_path / "engine"))

    def embedding_scale(config):
        return open_draft_engine(
            write_head(tmp_path / "head", config), gemma
        ).config.embedding_scale

    original = DFLASH | {"num_target_layers": 4} | dflash_with(target_layer_ids=[0, 2])
    assert embedding_scale(original) == HIDDEN**0.5
    assert embedding_scale(original | {"input_embedding_scale": 3}) == 3
    assert embedding_scale(HEADS["speculators-dflash2"]) == 1


def test_mtp_says_what_it_lacks(target, tmp_path):
    with pytest.raises(TrtgenError, match=r"Qwen3\.5 family, and this is llama"):
        open_draft_engine("mtp", target)
    checkpoint = write_target(tmp_path / "target", "qwen3_5_text")
    engine = Engine(build(checkpoint, tmp_path / "engine"))
    with pytest.raises(TrtgenError, match=r"needs the tensors mtp\.\*"):
        open_draft_engine("mtp", engine)
    write_case("mtp", tmp_path)
    with pytest.raises(TrtgenError, match="has changed"):
        open_draft_engine("mtp", engine)

    engine = Engine(build(checkpoint, tmp_path / "engine"))
    converted = open_draft_engine("mtp", engine)
    shutil.rmtree(checkpoint)
    assert open_draft_engine("mtp", engine).manifest == converted.manifest
    shutil.rmtree(converted.folder)
    with pytest.raises(TrtgenError, match=r"reads the checkpoint that .* was built from"):
        open_draft_engine("mtp", engine)


def test_a_head_is_converted_again_only_if_it_changed_or_is_damaged(target, tmp_path):
    head = write_head(tmp_path / "head", HEADS["dflash"])
    first = open_draft_engine(head, target)
    assert open_draft_engine(head, target).manifest.data == first.manifest.data
    assert [folder.source for folder in default_folders()] == [str(head)]
    with pytest.raises(TrtgenError, match="holds a converted draft head"):
        Generator(first.folder, "cpu")

    write_head(head, HEADS["dflash"], **{"norm.weight": VECTOR})
    second = open_draft_engine(head, target)
    assert (second.weights["final_norm.weight"] == 1).all()

    with (second.folder / second.manifest.data / WEIGHTS).open("r+b") as file:
        file.write(b"damage")
    Generator(target.folder, "cpu", speculate=head).close()
    assert open_draft_engine(head, target).manifest.checksums == second.manifest.checksums
    assert open_draft_engine(head, target).manifest.data != second.manifest.data


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_tied_target_lends_its_embedding_and_lm_head(quantize, tmp_path):
    checkpoint = write_target(tmp_path / "target", tie_word_embeddings=True)
    embedding = weight("target.model.embed_tokens.weight", (VOCABULARY, HIDDEN))
    engine = Engine(build(checkpoint, tmp_path / "engine", quantize=quantize))
    head = write_head(tmp_path / "head", HEADS["dflash"], **{"embed_tokens.weight": embedding})
    weights = open_draft_engine(head, engine).weights
    assert "embedding.weight" not in weights
    lm_head = weights["head.weight"][:VOCABULARY] + weights["head.mean"]
    np.testing.assert_allclose(lm_head, embedding, atol=0.005)


@few_buckets()
def test_a_bfloat16_head_keeps_values_that_overflow_the_targets_float16(built, tmp_path, device):
    folder, head = built("dflash", dtype="float16")
    tensors = load_file(head / "model.safetensors")
    rates = []
    for scale in 1, 2**20:  # A norm follows `fc`, so the scale changes no draft.
        copy = shutil.copytree(head, tmp_path / str(scale))
        scaled = tensors | {"fc.weight": tensors["fc.weight"] * scale}
        stored = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in scaled.items()}
        save_file(stored, copy / "model.safetensors")
        assert open_draft_engine(copy, Engine(folder)).manifest.dtype == "bfloat16"
        with Generator(folder, device, speculate=copy, num_draft_tokens=3) as generator:
            result = generator.generate(random_tokens(20), max_new_tokens=40)
        rates.append(result.timings.acceptance_rate)
    assert rates[0] == rates[1] > 0


def test_more_drafts_than_a_block_holds_are_refused(built):
    folder, head = built("dflash")
    with pytest.raises(TrtgenError, match="at most 3 are possible"):
        Generator(folder, "cpu", speculate=head, num_draft_tokens=DFLASH["block_size"])
