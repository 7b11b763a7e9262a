import shutil

import numpy as np

from tests.checkpoints import with_tokenizer
from trtgen import Generator

import speculation
import speed


def test_speed_runs_small_and_agrees_with_transformers(run, llama):
    rows = run("speed", llama, "--cases 1@60 3@550 1@9000 --seconds 0")
    assert {(row["batch"], row["position"]) for row in rows} == {(1, 60), (3, 550)}
    assert sum(row["step"] > 0 for row in rows) == 2 * 3
    assert all(row["logit error"] < 1e-3 for row in rows if row["peer"] == "trtgen")


def test_speed_does_not_count_the_time_of_wrong_logits():
    right, wrong = np.random.default_rng(0).normal(size=(2, 500))
    assert speed.verdict(dict(enumerate(right[:20])), right) == {"logit error": 0}
    assert "does not count" in speed.verdict(dict(enumerate(wrong[:20])), right)["error"]


def test_the_prompts_of_a_batch_share_no_block(llama):
    with Generator(llama, "cpu") as generator:
        results = generator.generate(speed.Case(4, 200).prompts, max_new_tokens=1)
    assert [result.cached_tokens for result in results] == [0] * 4


def test_start_times_a_first_and_a_later_load(run, llama):
    first, later = run("start", llama, "--dtype float32")
    assert (first["start"], later["start"]) == ("first", "later")
    assert first["seconds"] > 0 and later["host MiB"] > 20


def test_live_weights_are_timed_for_each_round(run, llama):
    rows = run("live_weights", llama, "--dtype float32")
    assert [row["case"] for row in rows] == ["round 1", "round 2", "round 3"]
    assert all(row[name] > 0 for row in rows for name in ("update", "sleep", "wake"))


def test_features_run_through_every_interface(run, llama):
    rows = run("features", llama, "--batches 2 --new-tokens 3 --repeats 1 --loads ngram")
    assert not [row for row in rows if "error" in row] and len(rows) == 4 * 17 + 16 + 4 + 2
    assert all(row["over plain"] == 1 for row in rows if row["feature"] == "plain")


def test_speculation_counts_only_answers_that_do_not_loop(run, bigcode, tmp_path):
    poem = list(range(30))
    assert speculation.loops([], poem * 2) and speculation.loops(poem, poem * 2)
    assert not speculation.loops(poem, poem) and not speculation.loops(poem * 2, poem * 2)

    model = with_tokenizer(shutil.copytree(bigcode, tmp_path / "model"))
    (row,) = run("speculation", f"{model}={model}", "--new-tokens 8 --cases quoting")
    assert (row["counted"], row["same tokens"]) == ("8 of 8", 8)
