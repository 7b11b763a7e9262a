"""Which engine a checkpoint gets, and when that is built again."""

import json
import os
import shutil

import pytest

from tests.checkpoints import edit_json, save, tiny_model
from tests.engine.generating import assert_generates
from tests.engine.released import FORMAT_1
from trtgen import build
from trtgen.engine.load import open_engine
from trtgen.engine.locations import default_folder
from trtgen.host import default_root
from trtgen.loading import Loader


@pytest.fixture
def source(tmp_path):
    return save(tiny_model("llama", max_position_embeddings=40), tmp_path / "model")


def settings_of(engine):
    manifest, limits = engine.manifest, Loader().limits(engine)
    return manifest.dtype, manifest.quantize, limits.max_context, limits.max_batch


def test_a_rebuild_takes_the_new_checkpoints_defaults(source):
    assert settings_of(open_engine(source)) == ("float16", None, 40, 256)
    save(tiny_model("gemma2"), source)
    assert settings_of(engine := open_engine(source)) == ("bfloat16", None, 600, 256)
    assert engine.manifest.max_context is engine.manifest.max_batch is None


def test_a_rebuild_keeps_what_the_user_set_also_if_that_was_the_default(source):
    build(source, dtype="float16", quantize="int8", max_context=40, max_batch=2)
    for seed in range(2):
        save(tiny_model("gemma2", seed), source)
        assert settings_of(open_engine(source)) == ("float16", "int8", 40, 2)


def test_a_context_that_the_new_checkpoint_lacks_is_dropped(source, caplog):
    build(source, max_context=40)
    save(tiny_model("llama", max_position_embeddings=20), source)
    assert Loader().limits(open_engine(source)).max_context == 20
    assert "max_context=40 is dropped" in caplog.text


@pytest.mark.parametrize(
    ("limits", "family", "expected"),
    [
        ({"max_context": 50}, "gpt2", ("float32", None, 50, 2)),
        ({"max_batch": 8}, "gemma2", ("bfloat16", None, 600, 256)),
    ],
)
def test_a_rebuild_of_format_1_keeps_what_was_no_default(limits, family, expected, tmp_path):
    sizes = {"n_positions": 96} if family == "gpt2" else {}
    source = str(save(tiny_model(family, **sizes), tmp_path / "model").resolve())
    folder = shutil.copytree(FORMAT_1 / "gpt2-float32", default_folder(source))
    edit_json(folder / "trtgen.json", source=source, **limits)
    assert settings_of(engine := open_engine(source)) == expected and engine.checksummed


def test_each_precision_has_a_folder_of_its_own(source):
    plain = build(source, dtype="bfloat16")
    wanted = [(None, None), ("float32", None), (None, "int8"), ("float32", "int8")]
    first, again = ([open_engine(source, *each) for each in wanted] for _ in range(2))
    assert [engine.data for engine in first] == [engine.data for engine in again]
    assert first[0].folder == plain
    assert [settings_of(engine)[:2] for engine in first] == [
        *(("bfloat16", None), ("float32", None), ("float16", "int8"), ("float32", "int8"))
    ]


def test_an_engine_folder_cannot_change_its_precision(tiny_engine, source):
    assert open_engine(tiny_engine, "float32").folder == tiny_engine
    for wanted in {"dtype": "float16"}, {"quantize": "int8"}:
        with pytest.raises(ValueError, match=r"built with dtype='float32'.*its checkpoint"):
            open_engine(tiny_engine, **wanted)
    with pytest.raises(ValueError, match="dtype must be"):
        open_engine(source, "../float16")


def test_no_two_names_share_a_default_folder():
    names = ["a/b", "a--b", "a--b/c", "a/b--c", "a-/b", "a/-b", "a/b+int8", "a/b@c/d", "a/b@c--d"]
    names += ["/a/model", "/b/model", "/" + "long" * 60, "..", "gpt2"]
    folders = [default_folder(name, quantize=q) for name in names for q in (None, "int8")]
    assert len(set(folders)) == len(folders)
    assert all(f.parent == default_root() and len(f.name) < 128 for f in folders)
    assert len(default_folder("/a/model").name.partition("@")[2]) == 32
    assert default_folder("gpt2").name != "gpt2"  # which a user may well have named a folder
    assert default_folder("openai-community/gpt2").name == "openai-community--gpt2"


def save_in_odd_shards(model, folder):
    index = save(model, folder, max_shard_size="100KB") / "model.safetensors.index.json"
    for shard in folder.glob("model-*"):
        shard.rename(shard.with_name(shard.name.replace("model-", "part-")))
    index.write_text(index.read_text().replace('"model-', '"part-'))
    assert len(set(json.loads(index.read_text())["weight_map"].values())) > 1
    return folder


@pytest.mark.parametrize("write", [save, save_in_odd_shards])
def test_new_weights_of_the_same_size_and_time_are_built(write, tmp_path):
    def as_in_an_image(model):
        for path in write(model, tmp_path / "model").iterdir():
            os.utime(path, (0, 0))
        return tmp_path / "model"

    build(as_in_an_image(tiny_model("llama")), dtype="float32")
    tuned = tiny_model("llama", seed=1)
    assert_generates(as_in_an_image(tuned), tuned)
