"""`trtgen generate` with many prompts, in this process."""

import json
import subprocess
import sys
import time
from contextlib import closing

import pytest
from typer.testing import CliRunner

from tests.checkpoints import save, tiny_model
from tests.inputs.kinds import make
from trtgen import Generator, TrtgenError, build
from trtgen.cli import app
from trtgen.cli.batch.formatting import SCORES
from trtgen.cli.batch.results_file import ResultsFile
from trtgen.inputs.tokenizer import Tokenizer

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


def test_each_prompt_is_tokenized_once(tmp_path, monkeypatch):
    checkpoint, texts, split = save(tiny_model("gpt2"), tmp_path / "model"), [], Tokenizer.split
    make("metaspace").save_pretrained(checkpoint)
    engine = build(checkpoint, tmp_path / "engine", dtype="float32", max_context=64)
    monkeypatch.setattr(Tokenizer, "split", lambda s, text: texts.append(text) or split(s, text))
    assert generate(engine, ['"a b"', '"c"']).exit_code == 0
    assert texts == ["a b", "c"]


def test_a_warning_about_the_options_is_not_repeated_for_each_line(tiny_engine, caplog):
    assert generate(tiny_engine, ["[1]"] * 20, "--top-p", "0.9").stdout.count("==> Line") == 20
    assert 1 <= caplog.text.count("greedy despite top_p") <= 2


def test_the_output_is_json_whatever_numbers_the_input_holds(tiny_engine):
    line = '{"prompt": [1], "scores": [NaN, -Infinity, 1e999, 0.5]}'
    written = json.loads(generate(tiny_engine, [line], "--jsonl").stdout)
    assert written["input"]["scores"] == [None, None, None, 0.5]


def test_scores_keep_their_values_and_lines_are_ascii(tiny_engine):
    options = {"logprobs": 3, "prompt_logprobs": 2, "max_new_tokens": 4}
    line = {"prompt": [1, 2], "note": "é\u2028\ud800", **options}
    output = generate(tiny_engine, [json.dumps(line)], "--jsonl").stdout
    with Generator(tiny_engine, "cpu") as generator:
        result = generator.generate([1, 2], **options)
    expected = json.loads(json.dumps({name: getattr(result, name) for name in SCORES}))
    assert output.isascii() and json.loads(output).items() >= (expected | {"input": line}).items()


def test_a_failed_prompt_is_reported_and_the_others_are_kept(engine, caplog):
    good = json.loads(generate(engine, ["[1]"], "--jsonl").stdout)
    done = generate(engine, ["[1]", f"[{POISON}]", *["[1]"] * 10], "--jsonl")
    first, failed, *later = map(json.loads, done.stdout.splitlines())
    assert [first, *later] == [good] * 11
    assert failed["input"] == [POISON] and "not finite" in failed["error"]
    assert (done.exit_code, str(done.exception)) == (1, "1 of 12 prompts failed.")
    assert "Line 2: The model gave a logit that is not finite" in caplog.text


def test_a_lines_options_win_over_the_flags(tiny_engine):
    lines = "[1]", '{"prompt": [1], "max_tokens": 3}', '{"prompt": [1], "n": 2, "logprobs": 0}'
    written = list(map(json.loads, generate(tiny_engine, lines, "--jsonl").stdout.splitlines()))
    assert [len(line["token_ids"]) for line in written] == [1, 3, 1, 1]
    assert [line.get("index") for line in written] == [None, None, 0, 1]
    assert ["logprobs" in line for line in written] == [False, False, True, True]
    refused = generate(tiny_engine, ["[1]", '{"prompt": [1], "top_p": 7}'])
    assert "Line 2: top_p must be" in str(refused.exception) and not refused.stdout


LINES = [json.dumps({"prompt": [k + 1], "seed": k, "temperature": 1, "n": 2}) for k in range(4)]


def test_a_run_that_was_cut_anywhere_resumes_to_the_same_file(tiny_engine, tmp_path):
    flags = "--output", str(path := tmp_path / "results.jsonl"), "--resume"
    assert generate(tiny_engine, LINES, *flags).stdout == ""
    # A mark shows which lines are kept.
    whole = path.read_bytes()
    marked, lines = whole.replace(b'"length"', b'"LENGTH"'), whole.splitlines(keepends=True)
    ends = [len(b"".join(lines[:count])) for count in range(9)]
    for cut, kept in (3, 0), (ends[2] - 1, 0), (ends[3], 2), (ends[4] + 20, 4), (ends[8], 8):
        path.write_bytes(marked[:cut])
        assert generate(tiny_engine, LINES, *flags).exit_code == 0
        assert path.read_bytes() == marked[: ends[kept]] + whole[ends[kept] :]


def test_results_are_never_overwritten_or_mixed(tiny_engine, tmp_path):
    flags = "--output", str(path := tmp_path / "results.jsonl")
    generate(tiny_engine, LINES, *flags)
    whole = path.read_bytes()
    assert "Pass --resume" in str(generate(tiny_engine, LINES, *flags).exception)
    for others, line in (LINES[:1] + LINES[2:], "Line 3"), (LINES[:3], "Line 7"):
        assert f"{line} of" in str(generate(tiny_engine, others, *flags, "--resume").exception)
    assert path.read_bytes() == whole
    path.write_text("my notes")
    assert "Line 1 of" in str(generate(tiny_engine, LINES, *flags, "--resume").exception)
    assert path.read_text() == "my notes"


def test_a_result_is_written_while_later_prompts_still_run(tiny_engine, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text(
        "[1]\n" + '{"prompt": [2], "max_tokens": 500}\n' * 200
    )
    path = tmp_path / "results.jsonl"
    flags = "--file", prompts, "--output", path, "--device", "cpu", "-n", "1"
    with subprocess.Popen([sys.executable, "-m", "trtgen", "generate", tiny_engine, *flags]) as run:
        while run.poll() is None and not (path.exists() and path.stat().st_size):
            time.sleep(0.01)
        run.kill()
    assert 1 <= path.read_text().count("\n") < 10


def test_chat_and_a_template_from_a_file(tmp_path):
    tokenizer = make("byte level")
    tokenizer.save_pretrained(save(tiny_model("llama", vocab_size=300), tmp_path / "model"))
    template = (
        "{% for m in messages %}{{ m.content }}\r\n{% endfor %}{{ word }}{{ enable_thinking }}"
    )
    (path := tmp_path / "template.jinja").write_bytes(template.encode("utf-8-sig"))
    flags = "--chat", "--system", "Hm", "--chat-template", str(path), "--reasoning-effort", "none"
    flags += "--chat-template-kwargs", '{"word": "So"}', "--jsonl"
    answered = json.loads(generate(tmp_path / "model", ['"Hi"'], *flags).stdout)
    assert (answered["input"], answered["prompt_tokens"]) == ("Hi", len("Hm\nHi\nSoFalse"))
    own = [{"role": "system", "content": "Mine"}, {"role": "user", "content": "Hi"}]
    lines = [json.dumps({"messages": messages}) for messages in (own, own[1:])]
    answers = map(json.loads, generate(tmp_path / "model", lines, *flags).stdout.splitlines())
    prompts = "Mine\nHi\nSoFalse", "Hm\nHi\nSoFalse"
    assert [answer["prompt_tokens"] for answer in answers] == [*map(len, prompts)]
    path.write_text(json.dumps({"chat_template": template}))
    assert "no chat template" in str(generate(tmp_path / "model", ['"Hi"'], *flags).exception)


MIXED = ["[1]", "{oops", "[999]", '{"custom_id": "a", "body": {"prompt": [2], "n": 0}}', "[3]"]


def test_all_bad_lines_are_reported_at_once(tiny_engine):
    done = generate(tiny_engine, MIXED)
    summary, *problems = str(done.exception).splitlines()
    assert "3 prompts cannot run" in summary and "--keep-going" in summary
    assert [problem.partition(":")[0] for problem in problems] == ["Line 2", "Line 3", "Line 4"]
    assert done.stdout == ""


@pytest.mark.parametrize("n", [1, 2])
def test_bad_lines_can_be_recorded_as_errors_and_resumed_past(n, tiny_engine, tmp_path):
    path = tmp_path / "results.jsonl"
    flags = "--keep-going", "--output", str(path), "--resume", "--n", str(n)
    assert str(generate(tiny_engine, MIXED, *flags).exception) == "3 of 5 prompts failed."
    whole = path.read_bytes()
    written = [json.loads(line) for line in whole.splitlines()][::n]
    assert ["error" in line for line in written] == [False, True, True, True, False]
    assert (written[1]["input"], written[3]["custom_id"]) == ("{oops", "a")
    assert (
        written[4]["text"] == json.loads(generate(tiny_engine, ["[3]"], "--jsonl").stdout)["text"]
    )

    path.write_bytes(b"".join(whole.splitlines(keepends=True)[: 3 * n]))
    assert str(generate(tiny_engine, MIXED, *flags).exception) == "3 of 5 prompts failed."
    assert path.read_bytes() == whole


def test_an_openai_batch_file_keeps_each_custom_id(tiny_engine):
    bodies = {"first": {"prompt": [1], "max_tokens": 3}, "second": {"prompt": [2], "n": 2}}
    lines = [
        json.dumps({"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body})
        for name, body in bodies.items()
    ]
    written = map(json.loads, generate(tiny_engine, lines, "--jsonl").stdout.splitlines())
    found = [(line["custom_id"], len(line["token_ids"])) for line in written]
    assert found == [("first", 3), ("second", 1), ("second", 1)]


@pytest.mark.parametrize("resume", [["--resume"], []])
def test_a_second_run_on_the_same_output_is_refused(resume, tiny_engine, tmp_path):
    path = tmp_path / "results.jsonl"
    link = tmp_path / "link.jsonl"
    link.symlink_to(path)
    with closing(ResultsFile(path, [], resume=True)):
        done = generate(tiny_engine, LINES, "--output", str(link), *resume)
    assert "Another run is writing" in str(done.exception) and path.read_bytes() == b""
    assert generate(tiny_engine, LINES, "--output", str(link), *resume).exit_code == 0


def test_progress_in_a_file_has_a_rate(tiny_engine, monkeypatch):
    monkeypatch.setattr("trtgen.reporting.PROGRESS_LINE_SECONDS", 0)
    lines = generate(tiny_engine, ["[1]"] * 3).stderr.splitlines()
    assert [line.partition(" in ")[0] for line in lines] == [
        f"Generating: {k}/3" for k in (1, 2, 3)
    ]
    assert all(line.endswith(" per second") for line in lines)
