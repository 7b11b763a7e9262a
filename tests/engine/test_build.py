import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import assert_greedy, edit_json, save, tiny_model
from tests.engine.generating import assert_generates
from trtgen import Generator, TrtgenError, build
from trtgen.engine import load
from trtgen.engine.folder import Engine
from trtgen.engine.load import open_engine
from trtgen.engine.reference import Reference
from trtgen.host import default_root

BUILD = "import sys, trtgen; trtgen.build(*sys.argv[1:], dtype='float32')"
DIE_HALFWAY = (
    "import os; from trtgen.engine.reference import Reference; "
    "Reference.to_bytes = lambda self: os._exit(9); " + BUILD
)


@pytest.fixture
def engine(tiny_engine, tmp_path):
    return shutil.copytree(tiny_engine, tmp_path / "engine")


@pytest.fixture
def other(tmp_path):
    return save(tiny_model("gpt2"), tmp_path / "other")


def test_a_failed_build_leaves_the_engine_as_it_was(engine, model, other, monkeypatch):
    def disk_full(self):
        raise OSError("No space left on device")

    before = {path.name for path in engine.iterdir()}
    monkeypatch.setattr(Reference, "to_bytes", disk_full)
    with pytest.raises(TrtgenError, match="No space left"):
        build(other, engine)
    assert {path.name for path in engine.iterdir()} == before
    assert_generates(engine, model)


def test_a_killed_build_leaves_the_engine_whole(engine, model, other):
    assert subprocess.run([sys.executable, "-c", DIE_HALFWAY, other, engine]).returncode == 9
    assert_generates(engine, model)
    build(other, engine, dtype="float32")
    assert len(list(engine.glob("data-*"))) == 1
    assert_generates(engine, tiny_model("gpt2"))


def test_what_killed_builds_left_is_gone_before_a_build_writes(
    engine, checkpoint, other, monkeypatch
):
    def disk_full(path, *arguments):
        assert not any(folder.exists() for folder in left)
        raise OSError("No space left on device")

    for arguments in [other, engine], [other]:
        assert subprocess.run([sys.executable, "-c", DIE_HALFWAY, *arguments]).returncode == 9
    kept = Engine(engine).data
    left = {*engine.glob("data-*"), *default_root().glob("*/data-*")} - {kept}
    assert len(left) == 2
    monkeypatch.setattr(sys.modules["trtgen.engine.build"], "write_weights", disk_full)
    with pytest.raises(TrtgenError, match="No space left"):
        build(checkpoint, engine)
    assert list(engine.glob("data-*")) == [kept]


def test_a_build_leaves_one_that_is_running_alone(checkpoint, model, other, monkeypatch):
    to_bytes = Reference.to_bytes

    def during_another_build(self):
        monkeypatch.setattr(Reference, "to_bytes", to_bytes)
        with ThreadPoolExecutor() as pool:
            pool.submit(build, other).result()
        return to_bytes(self)

    monkeypatch.setattr(Reference, "to_bytes", during_another_build)
    assert_generates(build(checkpoint, dtype="float32"), model)


def test_a_killed_first_build_does_not_load_and_can_be_repeated(checkpoint, model, tmp_path):
    folder = tmp_path / "new"
    assert subprocess.run([sys.executable, "-c", DIE_HALFWAY, checkpoint, folder]).returncode == 9
    with pytest.raises(TrtgenError, match="neither an engine"):
        Generator(folder, "cpu")
    assert_generates(build(checkpoint, folder, dtype="float32"), model)


def test_processes_build_and_load_at_once(engine, checkpoint, model):
    again_and_again = BUILD + "; trtgen.build(*sys.argv[1:], dtype='float32')" * 5
    command = [sys.executable, "-c", again_and_again, checkpoint, engine]
    builds = [subprocess.Popen(command) for _ in range(2)]
    with Generator(engine, "cpu") as early:
        while any(process.poll() is None for process in builds):
            Generator(engine, "cpu").close()
        assert_greedy(model, [3], early.generate([3], max_new_tokens=5).token_ids)
    assert [process.returncode for process in builds] == [0, 0]
    assert_generates(engine, model)


def test_other_folders_and_files_are_never_overwritten(checkpoint, engine, tmp_path):
    (tmp_path / "mine").mkdir()
    (notes := tmp_path / "mine" / "notes.txt").write_text("keep")
    for destination in (notes, notes.parent, checkpoint):
        with pytest.raises(TrtgenError, match="not an engine folder"):
            build(checkpoint, destination)
    assert list(notes.parent.iterdir()) == [notes]
    shutil.copy(notes, notes.with_name("trtgen.json"))
    with pytest.raises(TrtgenError, match="not an engine folder"):
        build(checkpoint, notes.parent)
    shutil.copy(notes, engine)
    build(checkpoint, engine)
    assert notes.read_text() == (engine / "notes.txt").read_text() == "keep"


def test_built_on_first_use_and_again_when_the_checkpoint_changes(other, tmp_path):
    Generator(other, "cpu").close()
    (manifest,) = (tmp_path / "default-engines").glob("*/trtgen.json")
    build(other, dtype="float32")
    built = manifest.read_bytes()
    (other / "output.txt").write_text("This is not a part of the checkpoint.")
    assert_generates(other, tiny_model("gpt2"))
    assert manifest.read_bytes() == built
    tuned = tiny_model("gpt2", seed=1)
    assert_generates(save(tuned, other), tuned)
    assert '"float32"' in manifest.read_text()


def test_processes_that_first_use_a_checkpoint_together_build_it_once(checkpoint):
    command = [
        sys.executable,
        "-c",
        "import sys, trtgen; trtgen.Generator(sys.argv[1], 'cpu')",
        checkpoint,
    ]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    assert sum("Writing weights" in process.communicate()[1] for process in processes) == 1
    assert [process.returncode for process in processes] == [0, 0, 0]


@pytest.mark.parametrize("name", [None, "", "a long prompt " * 50, "no/such/model"])
def test_names_that_are_no_model(name, tmp_path):
    with pytest.raises(TrtgenError):
        Generator(name, "cpu")
    assert not (tmp_path / "default-engines").exists()


def test_a_later_format_is_refused(engine):
    edit_json(engine / "trtgen.json", format=99)
    with pytest.raises(TrtgenError, match=r"format 99.*Upgrade"):
        Generator(engine, "cpu")


@pytest.mark.parametrize(
    "settings", [{"dtype": "int4"}, {"max_batch": 0}, {"max_context": 601}, {"max_context": 1.5}]
)
def test_bad_settings(checkpoint, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        build(checkpoint, **settings)


def test_a_checkpoint_that_is_saved_during_its_build_is_built_again(tmp_path, monkeypatch):
    model, writing = save(tiny_model("llama"), tmp_path / "model"), load.writing

    def after_a_save(folder):
        monkeypatch.setattr(load, "writing", writing)
        edit_json(model / "config.json", rms_norm_eps=0.5)
        return writing(folder)

    monkeypatch.setattr(load, "writing", after_a_save)
    open_engine(model)
    assert open_engine(model).config.norm_epsilon == 0.5
