import os
import shutil

import pytest

from tests.checkpoints import edit_json, rename_shards, save, tiny_model, with_tokenizer
from trtgen.models import digests
from trtgen.models.source import fingerprint


@pytest.fixture
def folder(tmp_path):
    folder = save(tiny_model("gpt2"), tmp_path / "model", max_shard_size="200KB")
    return rename_shards(with_tokenizer(folder), "part [{}].safetensors")


@pytest.fixture
def reads(monkeypatch):
    """The files that get read whole, with the tiny shards counting as large and as old."""
    names, whole = [], digests._hash
    monkeypatch.setattr(digests, "LARGE", 50_000)
    monkeypatch.setattr(digests, "CLOCK_TICK", -1)
    monkeypatch.setattr(digests, "SAMPLE_BYTES", 16)
    monkeypatch.setattr(digests, "_hash", lambda file: names.append(str(file.name)) or whole(file))
    return names


def change_quietly(path, position=-1):
    """Change one byte, and keep the inode, the size and the time."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
    while os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns)) or (
        path.stat().st_ctime_ns == before.st_ctime_ns
    ):
        pass


def test_a_change_that_keeps_sizes_and_times(folder, reads):
    seen = {fingerprint(folder)}
    shards = list(folder.glob("part*"))
    for shard in shards:
        change_quietly(shard)
        seen.add(fingerprint(folder))
    assert len(seen) == len(shards) + 1 > 2


def test_a_change_on_a_file_system_that_keeps_no_ctime(folder, reads, monkeypatch):
    shard = max(folder.glob("part*"), key=os.path.getsize)
    status = shard.stat()
    monkeypatch.setattr(digests.os, "fstat", lambda _: status)
    before = digests.digest(shard)
    change_quietly(shard, status.st_size // 2)
    assert digests.digest(shard) != before


def test_a_large_file_is_read_once(folder, reads):
    shard = max(folder.glob("part*"), key=os.path.getsize)
    assert fingerprint(folder) == fingerprint(folder)
    assert reads.count(str(shard)) == 1


def test_a_file_that_was_just_written_is_read_again(folder, reads, monkeypatch):
    monkeypatch.setattr(digests, "CLOCK_TICK", 600)
    assert fingerprint(folder) == fingerprint(folder)
    assert reads.count(str(max(folder.glob("part*"), key=os.path.getsize))) == 2


def test_records_that_are_cut_or_cannot_be_written(folder, reads, tmp_path, monkeypatch):
    before = fingerprint(folder)
    records = list(tmp_path.glob("default-engines/.digests/*"))
    for record in records:
        os.truncate(record, 50)
    assert records and fingerprint(folder) == before
    monkeypatch.setenv("TRTGEN_ENGINES", str(folder / "config.json"))
    assert fingerprint(folder) == before


def test_a_copy_a_touch_and_other_files_change_nothing(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    for name in "README.md", "optimizer.pt", "model-00009.safetensors", "pytorch_model.bin":
        (copy / name).write_text("not read")
    assert fingerprint(copy) == fingerprint(folder)


def test_every_file_that_is_read_counts(folder):
    seen = {fingerprint(folder)}
    for path in (configs := list(folder.glob("*.json"))):
        edit_json(path, note=1)
        seen.add(fingerprint(folder))
    added = "tokenizer.model", "tokenizer.model.v3", "tiktoken.model", "spiece.model", "tekken.json"
    added += "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "chat_template.jinja"
    for name in added:
        (folder / name).write_text("new")
        seen.add(fingerprint(folder))
    assert len(seen) == 1 + len(configs) + len(added)
