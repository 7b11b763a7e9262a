"""`trtgen generate` with many prompts, in this process."""

import json

import pytest
from typer.testing import CliRunner

from tests.checkpoints import save, tiny_model
from trtgen import TrtgenError, build
from trtgen.cli import app

POISON = 9


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """A prompt that holds the token POISON gets logits that are not finite."""
    model, folder = tiny_model("gpt2", tie_word_embeddings=False), tmp_path_factory.mktemp("poison")
    model.transformer.wte.weight.data[POISON] = 3e38  # the build's short reference text lacks it
    checkpoint = save(model, folder / "model")
    return build(checkpoint, folder / "engine", dtype="float32", max_context=64, max_batch=1)


def generate(engine, lines, *flags):
    flags = "--input-format", "jsonl", "--device", "cpu", "-n", "1", *flags
    return CliRunner().invoke(app, ["generate", str(engine), *flags], input="\n".join(lines))


@pytest.mark.parametrize("bad", ["[999]", "5", "null", "[[1], [2]]"])
def test_a_bad_prompt_is_refused_before_any_runs(bad, tiny_engine):
    done = generate(tiny_engine, ["[1]"] * 50 + [bad])
    assert isinstance(done.exception, TrtgenError) and "Line 51" in str(done.exception)
    assert done.stdout == ""


def test_a_warning_about_the_options_is_not_repeated_for_each_line(tiny_engine, caplog):
    assert generate(tiny_engine, ["[1]"] * 20, "--top-p", "0.9").stdout.count("==> Line") == 20
    assert 1 <= caplog.text.count("greedy despite top_p") <= 2


def test_the_output_is_json_whatever_numbers_the_input_holds(tiny_engine):
    line = '{"prompt": [1], "scores": [NaN, -Infinity, 1e999, 0.5]}'
    written = json.loads(generate(tiny_engine, [line], "--jsonl").stdout)
    assert written["input"]["scores"] == [None, None, None, 0.5]


def test_a_failed_prompt_is_reported_and_the_others_are_kept(engine, caplog):
    good = json.loads(generate(engine, ["[1]"], "--jsonl").stdout)
    done = generate(engine, ["[1]", f"[{POISON}]", *["[1]"] * 10], "--jsonl")
    first, failed, *later = map(json.loads, done.stdout.splitlines())
    assert [first, *later] == [good] * 11
    assert failed["input"] == [POISON] and "not finite" in failed["error"]
    assert (done.exit_code, str(done.exception)) == (1, "1 of 12 prompts failed.")
    assert "Line 2: The model gave a logit that is not finite" in caplog.text
