import json
import sys
from importlib import metadata
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from tests.checkpoints import ABC, HI_NEXT, NUM
from tests.cli.command import trtgen
from trtgen import TrtgenError
from trtgen.cli import app
from trtgen.config import SETTINGS
from trtgen.engine.manifest import Manifest


def test_generate_prints_only_the_text(gpt2_engine, device):
    done = trtgen("generate", gpt2_engine, ABC, "-n", 9, "--stop", " H", "--device", device)
    assert (done.returncode, done.stdout) == (0, " E F G\n")


@pytest.mark.parametrize("name", ["generate", "chat", "serve", "profile"])
def test_each_command_that_loads_takes_the_settings_of_a_generator(name):
    flags = {flag.name for flag in typer.main.get_command(app).commands[name].params}
    assert set(SETTINGS) <= flags


def test_escapes_in_a_stop_string():
    command = typer.main.get_command(app).commands["generate"]
    stops = {r"\n": "\n", r"é\r\t": "é\r\t", r"\\n": r"\n", r"\d": r"\d", "a\\": "a\\"}
    context = command.make_context("generate", ["engine", *(f"--stop={stop}" for stop in stops)])
    assert context.params["stop"] == list(stops.values())


def test_build(checkpoint, tmp_path):
    done = trtgen("build", checkpoint, tmp_path / "engine", "--max-batch", 1, "--max-context", 32)
    assert (done.returncode, done.stdout) == (0, "")
    assert "Writing weights" in done.stderr
    assert Manifest.read(tmp_path / "engine").max_context == 32


def test_chat_survives_a_message_that_is_too_long(smollm_engine, device):
    lines = "Hi\r\n\n" + "word " * 2000 + "\n\ufeff/clear\nHi\n"
    done = trtgen("chat", smollm_engine, "--device", device, stdin=lines)
    assert (done.returncode, done.stdout) == (0, f"{HI_NEXT}\n" * 2)
    assert "max_context is 1024" in done.stderr


def test_errors_are_one_message(tiny_engine):
    done = trtgen("generate", tiny_engine, "Hi", "--top-p", 2, "--device", "cpu")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "Error: top_p must be a number from 0 to 1, not 2.0.\n"


def test_speculate_reaches_the_generator(tiny_engine, tmp_path):
    done = trtgen("generate", tiny_engine, "Hi", "--speculate", tmp_path, "--device", "cpu")
    assert done.returncode == 1 and 'speculate takes "ngram", "mtp", a draft' in done.stderr


def test_prompts_from_a_file_as_windows_saves_it(gpt2_engine, device, tmp_path):
    path = tmp_path / "mes données.txt"
    path.write_text(f"{ABC}\n\n  \n{NUM}\n", encoding="utf-8-sig", newline="\r\n")
    done = trtgen("generate", gpt2_engine, "--file", path, "-n", 2, "--device", device)
    assert (done.returncode, done.stdout) == (
        0,
        f"==> Line 1: '{ABC}' <==\n E F\n==> Line 4: '{NUM}' <==\n 5,\n",
    )
    assert "Generating" in done.stderr


def test_json_lines_in_and_out_with_an_export(optimum_export):
    given = [{"id": 7, "prompt": NUM}, ABC, [32, 347, 327, 360]]
    options = "--input-format jsonl --jsonl -n 2 --device cpu --max-batch 1 --max-context 16"
    stdin = "\r\n\r\n".join(map(json.dumps, given * 3))
    done = trtgen("generate", optimum_export, *options.split(), stdin=stdin)
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [result["input"] for result in results] == given * 3
    assert [result["text"] for result in results] == [" 5,", " E F", " E F"] * 3


def test_the_version_and_short_help():
    runner = CliRunner()
    assert runner.invoke(app, ["--version"]).stdout == f"trtgen {metadata.version('trtgen')}\n"
    for command in [], ["generate"], ["engines", "clean"]:
        done = runner.invoke(app, [*command, "-h"])
        assert done.exit_code == 0 and "Usage" in done.stdout
    assert "--kv-cache-memory-bytes" in runner.invoke(app, ["generate", "-h"]).stdout


def test_flags_answer_to_vllms_names():
    command = typer.main.get_command(app).commands["generate"]
    flags = "--max-model-len 9 --max-num-seqs 2 --no-enable-prefix-caching --min-tokens 3"
    given = command.make_context("generate", ["engine", *flags.split()]).params
    expected = {"max_context": 9, "max_batch": 2, "reuse_cache": False, "min_new_tokens": 3}
    assert given.items() >= expected.items()
    assert command.make_context("generate", ["engine"]).params["reuse_cache"] is None


@pytest.mark.parametrize("name", ["./gone", "../gone", "a/b/gone", "{}/gone", "~/gone-model/x"])
def test_a_missing_path_is_reported_as_a_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(app, ["generate", name.format(tmp_path), "Hi", "--device", "cpu"])
    path = Path(name.format(tmp_path)).expanduser().absolute()
    assert isinstance(done.exception, TrtgenError)
    assert str(done.exception) == f"The path {path} does not exist."


def test_chat_has_help_and_exit(spelling_engine, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}.")
    flags = "--chat-template", str(template), "--device", "cpu", "--regex", "ok"
    typed = "/help\n/no_think\n/exit\nHi\n"
    done = CliRunner().invoke(app, ["chat", str(spelling_engine), *flags], input=typed)
    assert (done.exit_code, done.stdout) == (0, "ok\n")
    assert "/clear" in done.stderr


def test_output_is_utf8_whatever_the_locale(spelling_engine, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    done = trtgen("generate", spelling_engine, "a", "--choices", "é😀", "--device", "cpu")
    assert (done.returncode, done.stdout) == (0, "é😀\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_one_line(spelling_engine):
    arguments = "generate", str(spelling_engine), "a", "-n", "1", "--device", "cpu"
    with Path("/dev/full").open("w") as full:
        for command in [*arguments, "--jsonl"], ["--version"]:
            done = trtgen(*command, stdout=full)
            (line,) = done.stderr.splitlines()
            assert done.returncode == 1 and "No space left on device" in line
    done = CliRunner().invoke(app, [*arguments, "--output", "/dev/full"])
    assert "Cannot write /dev/full" in str(done.exception)
