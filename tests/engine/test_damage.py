"""No change to an engine's files may change an answer in silence."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.checkpoints import edit_json, save, tiny_model, with_tokenizer
from tests.engine.released import FORMAT_1
from trtgen import Generator, TrtgenError, build
from trtgen.engine.checksums import CHUNK
from trtgen.engine.folder import Engine
from trtgen.engine.load import load_engine
from trtgen.engine.manifest import Manifest
from trtgen.errors import DamagedEngine

FILES = ["weights.bin", "tokenizer.json", "reference.safetensors", "trtgen.json"]
SMALL = {"max_context": 32, "max_batch": 1}


def zero(path):
    content = path.read_bytes()
    at = len(content) // 2
    path.write_bytes(content[:at] + bytes(at // 4) + content[at + at // 4 :])


def swap(path):
    content = path.read_bytes()
    at = len(content) // 8 * 4
    path.write_bytes(content[at:] + content[:at])


def cut(path):
    os.truncate(path, path.stat().st_size - 1)


def find(engine, name):
    (path,) = engine.rglob(name)
    return path


def logits(location, device="cpu", **options):
    with Generator(location, device, **options) as generator:
        return generator.logits([3, 4, 5])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return with_tokenizer(save(tiny_model("llama"), tmp_path_factory.mktemp("source")))


@pytest.fixture(scope="module")
def whole(source, tmp_path_factory):
    return build(source, tmp_path_factory.mktemp("whole"), **SMALL)


@pytest.fixture
def engine(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "engine")


@pytest.fixture
def format1(tmp_path):
    return shutil.copytree(FORMAT_1 / "llama-float16", tmp_path / "format1")


@pytest.mark.parametrize("damage", [zero, swap, cut, os.remove])
@pytest.mark.parametrize("name", FILES)
def test_a_named_engine_is_an_error_that_names_the_file(engine, name, damage):
    damage(find(engine, name))
    with pytest.raises(TrtgenError, match=name):
        Generator(engine, "cpu")


@pytest.mark.parametrize("damage", [zero, os.remove])
@pytest.mark.parametrize("name", FILES)
def test_an_automatic_engine_is_built_again(source, whole, name, damage, caplog):
    folder = build(source, **SMALL)
    (folder / "plans").mkdir()
    damage(find(folder, name))
    np.testing.assert_allclose(logits(source), logits(whole), atol=0.02)
    if name != "trtgen.json":
        assert caplog.text.count(f"{name} is damaged") == 1
        assert Engine(folder).manifest.max_context == 32


def test_weights_are_checked_on_each_device(source, device, caplog):
    expected = logits(folder := build(source, **SMALL), device)
    zero(find(folder, "weights.bin"))
    with pytest.raises(DamagedEngine, match=r"weights\.bin is damaged"):
        Generator(folder, device)  # by this name it is the user's
    np.testing.assert_array_equal(logits(source, device), expected)


def test_an_engine_is_built_again_only_once(source):
    tried = []

    def use(engine):
        tried.append(engine.data)
        zero(engine.data / "weights.bin")
        engine.weights.load()

    with pytest.raises(DamagedEngine):
        load_engine(source, use)
    assert len(tried) == len(set(tried)) == 2


def test_a_damaged_draft_is_not_blamed_on_its_target(source, tmp_path):
    draft = shutil.copytree(source, tmp_path / "draft")
    target = Engine(build(source, **SMALL))
    zero(find(folder := build(draft), "weights.bin"))
    with pytest.raises(DamagedEngine, match=folder.name):
        Generator(source, "cpu", speculate=folder)
    Generator(source, "cpu", speculate=draft).close()
    assert Engine(target.folder).data == target.data and Engine(folder).weights.load()


def test_another_valid_tokenizer(engine, tmp_path):
    other = with_tokenizer(tmp_path / "other", first_word="b")
    shutil.copy(other / "tokenizer.json", find(engine, "tokenizer.json"))
    with pytest.raises(DamagedEngine, match=r"tokenizer\.json"):
        Generator(engine, "cpu")


@pytest.mark.parametrize(
    "edit",
    [
        {"generation": {"top_k": 1}},
        {"max_batch": 2},
        {"format": 1, "max_batch": 2},
        {"checksums": None},
    ],
)
def test_a_plausible_edit_of_the_manifest(engine, edit):
    edit_json(engine / "trtgen.json", **edit)
    with pytest.raises(DamagedEngine, match=r"trtgen\.json is damaged \(it fails its checksum"):
        Generator(engine, "cpu")


def test_a_manifest_that_an_editor_saved_again_is_whole(engine, whole):
    text = json.dumps(json.loads((engine / "trtgen.json").read_text()), indent=4, sort_keys=True)
    (engine / "trtgen.json").write_text(text + "\n\n", "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(logits(engine), logits(whole))


@pytest.mark.parametrize("folder", ["engine", "format1"])
def test_a_running_process_keeps_its_answers(folder, device, request):
    folder = request.getfixturevalue(folder)
    with Generator(folder, device) as generator:
        before = generator.logits("7")
        for name in FILES:
            find(folder, name).write_bytes(b"")
        np.testing.assert_array_equal(generator.logits("7"), before)


def test_weights_of_several_chunks(tmp_path):
    model = save(tiny_model("gpt2", n_positions=20000), tmp_path / "model")
    engine = Engine(build(model, dtype="float32", **SMALL))
    weights, path = engine.weights, engine.data / "weights.bin"
    content, chunks = path.read_bytes(), {}
    assert weights.size == len(content) > 2 * CHUNK

    def consume(offset, chunk):
        chunks[offset] = chunk.tobytes()

    weights.read(consume)
    assert b"".join(chunks[offset] for offset in sorted(chunks)) == content
    for name, array in weights.load().items():
        stored = content[weights.offsets[name] :][: array.nbytes]
        assert array.tobytes() == weights[name].tobytes() == stored

    chunks.clear()
    path.write_bytes(content[CHUNK : 2 * CHUNK] + content[:CHUNK] + content[2 * CHUNK :])
    for read in (weights.load, lambda: weights.read(consume), lambda: weights["head.weight"]):
        with pytest.raises(DamagedEngine, match=f"bytes 0 to {CHUNK}"):
            read()
    assert not chunks.keys() & {0, CHUNK}


def test_an_open_engine_outlasts_a_build_of_its_folder(engine, whole, tmp_path):
    opened = Engine(engine)
    build(save(tiny_model("gpt2"), tmp_path / "other"), engine)
    np.testing.assert_equal(opened.weights.load(), Engine(whole).weights.load())


@pytest.mark.parametrize("damage", [zero, swap, cut])
@pytest.mark.parametrize("name", FILES)
def test_format_1(format1, name, damage):
    damage(find(format1, name))
    with pytest.raises(DamagedEngine, match=name):
        Generator(format1, "cpu")


@pytest.mark.parametrize(
    "edit",
    [
        *({"max_batch": value} for value in (0, -1, 10**9, "2", 2.5, True)),
        *({"max_context": value} for value in (0, 601)),
        *({"data": value} for value in ("..", "../other", "/", 5)),
        *({"offsets": value} for value in ({}, [], {"embedding.weight": -256})),
        *({"format": value} for value in (None, 0, "1")),
        *({"dtype": value} for value in ("int4", "float32", "bfloat16", None)),
        *({"quantize": "int8"}, {"generation": []}, {"chat_template": 5}, {"spec": None}),
    ],
    ids=str,
)
def test_format_1_manifests_are_validated(format1, edit):
    edit_json(format1 / "trtgen.json", **edit)
    with pytest.raises(DamagedEngine, match=r"trtgen\.json"):
        Generator(format1, "cpu")


@pytest.mark.parametrize(
    "edit",
    [
        *({"layers": 10**9}, {"kv_heads": 0}, {"heads": "4"}, {"activation": "swish"}),
        *({"activation": "relu"}, {"norm_epsilon": 0.5}, {"attention_scales": [1]}),
        *({"rope": {"frequencies": []}}, {"rope": {"frequencies": [1] * 8}}),
        *({"sliding_layers": [0]}, {"vocabulary": 200}, {"a_later_field": 1}),
        *({"by_layer": {"heads": [4]}}, {"by_layer": {"kv_heads": [2, 0]}}, {"recurrent": True}),
        *({"by_layer": {"wings": [1, 2]}}, {"shares_kv": True}, {"query_period": 0}),
        {"experts": {"count": 0, "chosen": 1, "intermediate": 8}},
    ],
    ids=str,
)
def test_format_1_with_an_edited_spec(format1, edit):
    edit_json(path := format1 / "trtgen.json", spec=json.loads(path.read_text())["spec"] | edit)
    with pytest.raises(TrtgenError, match=r"trtgen\.json|reference\.safetensors"):
        Generator(format1, "cpu")


def test_format_1_knows_its_tokenizer_by_the_special_tokens(format1):
    edit_json(format1 / "trtgen.json", special_tokens={"unk_token": "a"})
    Generator(format1, "cpu").close()
    path = find(format1, "tokenizer.json")
    path.write_text(path.read_text().replace('"a"', '"b"'))
    with pytest.raises(DamagedEngine, match=r"tokenizer\.json.*lacks the model's unk_token"):
        Generator(format1, "cpu")
    path.unlink()
    with pytest.raises(DamagedEngine, match=r"tokenizer\.json"):
        Generator(format1, "cpu")


def test_a_switch_of_a_layer_must_be_true_or_false(tmp_path):
    folder = build(save(tiny_model("qwen3_5_text"), tmp_path), max_context=8)
    manifest = Manifest.read(folder)
    manifest.spec.by_layer["recurrent"][0] = 7
    (folder / "trtgen.json").write_bytes(manifest.to_bytes())
    with pytest.raises(TrtgenError, match="recurrent must be true or false"):
        Generator(folder, "cpu")
