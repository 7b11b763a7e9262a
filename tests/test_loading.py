"""The settings of a load."""

import numpy as np
import pytest

from tests.checkpoints import assert_greedy, random_tokens
from trtgen import Generator, TrtgenError, build, host
from trtgen.engine.folder import Engine

BLOCK = 2 * 2 * 2 * 16 * 64 * 4  # the bytes of the tiny model's keys and values on the CPU


def loaded(engine, **settings):
    """The context, the batch, and the blocks of the KV cache."""
    with Generator(engine, "cpu", **settings) as generator:
        return (
            generator.max_context,
            generator.max_batch,
            generator._loop.executor.limits.num_blocks,
        )


def test_the_defaults_are_the_whole_context_256_requests_and_65536_tokens(checkpoint):
    assert loaded(checkpoint) == (600, 256, 1024)


def test_a_load_wins_over_the_build_in_both_directions(checkpoint, tmp_path):
    engine = build(checkpoint, tmp_path / "engine", max_context=100, max_batch=2)
    assert loaded(engine) == (100, 2, 4)
    assert loaded(engine, max_context=600) == (600, 2, 20)
    assert loaded(engine, max_context=np.int64(2), max_batch=1024) == (2, 1024, 1024)
    assert loaded(engine, max_batch=1) == (100, 1, 2)


def test_the_settings_of_one_load_do_not_stay(checkpoint):
    assert loaded(checkpoint, max_context=64, max_batch=2) == (64, 2, 2)
    assert loaded(checkpoint)[:2] == (600, 256)


def test_more_than_was_built_for_runs_right(checkpoint, model, device, tmp_path):
    engine = build(checkpoint, tmp_path / "engine", dtype="float32", max_context=8, max_batch=1)
    prompts = [random_tokens(length, length) for length in (1, 97, 64)]
    with Generator(engine, device, max_context=100, max_batch=3) as generator:
        results = generator.generate(prompts, max_new_tokens=10)
        with pytest.raises(ValueError, match=r"101.*100"):
            generator.generate(random_tokens(101))
    assert [len(result.token_ids) for result in results] == [10, 3, 10]
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, result.token_ids)


def test_kv_cache_memory_is_bytes_or_a_share(tiny_engine, monkeypatch, caplog):
    monkeypatch.setattr(host, "free_memory", lambda: 100 * BLOCK)
    assert loaded(tiny_engine, kv_cache_memory=70 * BLOCK + 1) == (600, 3, 70)
    assert loaded(tiny_engine, kv_cache_memory=0.25) == (600, 3, 25)
    assert loaded(tiny_engine, max_batch=256) == (600, 256, 50)
    assert "max_context" not in caplog.text


def test_a_draft_takes_its_share_of_the_memory(tiny_engine):
    assert loaded(tiny_engine, kv_cache_memory=40 * BLOCK, speculate=tiny_engine)[2] == 20


def test_a_default_context_that_does_not_fit_is_lowered_with_a_notice(tiny_engine, model, caplog):
    with Generator(tiny_engine, "cpu", kv_cache_memory=2 * BLOCK) as generator:
        assert generator.max_context == 128 and "max_context is 128 and not 600" in caplog.text
        prompts = [random_tokens(length) for length in (120, 60, 127)]
        for prompt, result in zip(prompts, generator.generate(prompts), strict=True):
            assert len(prompt + result.token_ids) == 128 and result.finish_reason == "length"
            assert_greedy(model, prompt, result.token_ids)


def test_a_chosen_context_that_does_not_fit_is_refused(checkpoint, tiny_engine, tmp_path):
    built = build(checkpoint, tmp_path / "engine", max_context=200)
    for engine, context in ((tiny_engine, 200), (built, None)):
        with pytest.raises(TrtgenError, match=r"max_context of 200 needs .* holds 128 tokens"):
            loaded(engine, max_context=context, kv_cache_memory=2 * BLOCK)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_context", [0, 1, -5, 601, 64.5, "64", True]),
        ("max_batch", [0, -1, 1025, 2.5, "2", True]),
        ("kv_cache_memory", [0, 1, 1.5, "1GB", 2**62]),
        ("dtype", ["float64", "", 16]),
        ("quantize", ["int3", "", True]),
        ("wait", ["block", None]),
    ],
)
def test_a_bad_setting_is_refused_by_name(tiny_engine, name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            loaded(tiny_engine, **{name: value})


def test_dtype_and_quantize_choose_the_engine_of_a_checkpoint(checkpoint, monkeypatch):
    manifests, read = [], Engine.__init__

    def record(engine, *arguments, **options):
        read(engine, *arguments, **options)
        manifests.append(engine.manifest)

    def precision(**settings):
        loaded(checkpoint, **settings)
        return manifests[-1].dtype, manifests[-1].quantize, manifests[-1].data

    monkeypatch.setattr(Engine, "__init__", record)
    default = precision()
    assert precision(dtype="float32")[:2] == ("float32", None)
    assert precision(dtype="bfloat16")[:2] == ("bfloat16", None)
    assert precision(dtype="float16", quantize="int8")[:2] == ("float16", "int8")
    assert precision() == default  # and it was not built again


def test_an_engine_folder_keeps_its_precision(tiny_engine):
    assert loaded(tiny_engine, dtype="float32")[0] == 600
    for settings in ({"dtype": "float16"}, {"quantize": "int8"}):
        with pytest.raises(ValueError, match="which a load cannot change"):
            loaded(tiny_engine, **settings)
