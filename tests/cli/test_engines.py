import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from trtgen import Generator, build
from trtgen.cli import app
from trtgen.engine.inventory import DefaultFolder, default_folders
from trtgen.engine.locations import default_folder
from trtgen.engine.publish import writing
from trtgen.host import default_root


def engines(*arguments):
    return CliRunner().invoke(app, ["engines", *map(str, arguments)])


@pytest.fixture
def built(checkpoint, tmp_path):
    """Return a checkpoint of this test's own, and its engine in the default folder."""
    source = shutil.copytree(checkpoint, tmp_path / "my [model]")
    return source, build(source, max_context=8)


def test_list_shows_the_source_the_size_and_the_last_use(built):
    source, folder = built
    os.utime(folder, (1e9, 1e9))
    _, row = engines("list").stdout.splitlines()
    assert row.startswith(folder.name) and row.rstrip().endswith(str(source))
    assert " kB " in row and "2001-09-0" in row
    Generator(source, "cpu").close()
    assert "2001-09-0" not in engines("list").stdout
    shutil.rmtree(source)
    assert f"{source} (gone)" in engines("list").stdout


def test_clean_removes_only_default_folders_whose_checkpoint_is_gone(built, checkpoint):
    source, folder = built
    current = build(checkpoint, max_context=8)
    named = [shutil.copytree(folder, default_root() / name) for name in ("mine", "my--own")]
    notes = default_root() / "some--notes"
    notes.mkdir()
    shutil.rmtree(source)
    assert f"Would remove {folder}" in engines("clean", "--dry-run").stdout and folder.exists()
    done = engines("clean")
    assert done.exit_code == 0 and done.stdout.startswith(f"Removed {folder} (")
    assert set(default_root().iterdir()) == {current, notes, *named}


@pytest.mark.parametrize("name", ["{folder.name}", "{folder}", "{source}"])
def test_clean_removes_what_is_named(name, built):
    source, folder = built
    name = name.format(source=source, folder=folder)
    assert "names no default folder" in str(engines("clean", name, "..").exception)
    assert folder.exists()
    assert engines("clean", name).exit_code == 0
    assert source.exists() and not folder.exists()


def test_a_folder_with_a_users_file_is_kept_whole(built, caplog):
    _, folder = built
    (folder / "plans").mkdir(exist_ok=True)
    for place in folder, folder / "plans", next(folder.glob("data-*")):
        (place / "notes.txt").write_text("mine")
        before = set(folder.rglob("*"))
        assert engines("clean", folder.name).exit_code == 1
        assert f"did not write {place / 'notes.txt'}" in caplog.text
        assert set(folder.rglob("*")) == before
        (place / "notes.txt").unlink()


def test_a_folder_that_is_being_built_is_kept(built):
    _, folder = built
    with writing(folder), ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(engines, "clean", folder.name).result().exit_code == 1
    assert (folder / "trtgen.json").exists()


def test_an_exports_plans_are_listed_and_removed_only_by_name():
    folder = default_folder("/gone/model.onnx")
    (folder / "plans" / "GPU").mkdir(parents=True)
    (folder / "plans" / "GPU" / "export.plan").write_bytes(b"12345")
    assert engines("clean").exit_code == 0
    assert [(found.path, found.num_bytes()) for found in default_folders()] == [(folder, 5)]
    assert engines("clean", folder.name).exit_code == 0 and not folder.exists()


def test_a_hub_checkpoint_is_gone_when_the_cache_lacks_it(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--owner--model"
    commit = "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    sources = "owner/model", f"owner/model@{commit}", "owner/model@v2", "owner/other"
    gone = [DefaultFolder(tmp_path, source).source_is_gone() for source in sources]
    assert gone == [False, False, True, True]
