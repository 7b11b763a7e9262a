"""Requests with different adapters, and with none, share steps and still get PEFT's tokens."""

from concurrent.futures import Future

import numpy as np
import pytest

from tests.adapters.trained import assert_greedy
from tests.checkpoints import logits_of, random_tokens
from tests.loaders import few_buckets, running_ahead
from trtgen import Generator, TrtgenError
from trtgen.generator import core_of

NAMES = ["all", None, "attention", "uneven", "all", "attention", None]
PROMPT = random_tokens(70)


def run_mixed(generator, references, length=40):
    prompts = [PROMPT[index : index + 40 + index] for index in range(len(NAMES))]
    items = [{"prompt": p, "adapter": name} for p, name in zip(prompts, NAMES, strict=True)]
    results = generator.generate(items, max_new_tokens=length)
    for prompt, name, result in zip(prompts, NAMES, results, strict=True):
        assert len(result.token_ids) == length
        assert_greedy(references[name], prompt, result.token_ids)
    return core_of(generator)[0].stats()


def record_uploads(generator, monkeypatch):
    """Return a list that gets the first page of each upload."""
    memory = core_of(generator)[0].executor.adapters
    upload = memory.upload
    first_pages = []

    def recorded(first_page, pages):
        first_pages.append(first_page)
        return upload(first_page, pages)

    monkeypatch.setattr(memory, "upload", recorded)
    return first_pages


@pytest.mark.parametrize("max_adapters", [None, 1])
@few_buckets()
def test_mixed_batches(engine, device, sources, references, max_adapters):
    with running_ahead(engine, device, adapters=sources, max_adapters=max_adapters) as generator:
        run_mixed(generator, references)


def test_preemption(engine, sources, references):
    block_bytes = 2 * 2 * 64 * 32 * 4
    with running_ahead(
        engine, "cpu", adapters=sources, max_adapters=2, kv_cache_memory=5 * block_bytes
    ) as generator:
        assert run_mixed(generator, references).num_preemptions > 0


@pytest.mark.parametrize("drafter", ["ngram", "base"])
def test_speculation(engine, sources, references, drafter):
    speculate = engine if drafter == "base" else drafter
    settings = {"adapters": sources, "speculate": speculate, "num_draft_tokens": 3}
    with running_ahead(engine, "cpu", **settings) as generator:
        stats = run_mixed(generator, references, length=60 if drafter == "ngram" else 16)
    assert stats.num_draft_tokens > stats.num_accepted_tokens > 0


def test_prefixes_are_shared_by_content_and_not_by_name(engine, sources, references):
    with Generator(engine, "cpu", adapters={"a": sources["all"]}, max_adapter_rank=32) as generator:

        def num_cached(name, reference):
            result = generator.generate(PROMPT, adapter=name, max_new_tokens=4)
            assert_greedy(references[reference], PROMPT, result.token_ids)
            return result.cached_tokens

        assert num_cached(None, None) == 0
        assert num_cached("a", "all") == 0
        generator.load_adapter("b", sources["all"])
        assert num_cached("b", "all") == 64
        generator.load_adapter("a", sources["uneven"])
        assert num_cached("a", "uneven") == 0
        assert num_cached(None, None) == 64


def test_the_least_recently_used_adapter_gives_way(engine, sources, references, monkeypatch):
    with Generator(engine, "cpu", adapters=sources, max_adapters=2) as generator:
        first_pages = record_uploads(generator, monkeypatch)
        for name in "attention", "uneven", "attention", "all", "attention", "uneven":
            logits = generator.logits(PROMPT[:5], adapter=name)
            np.testing.assert_allclose(logits, logits_of(references[name], PROMPT[:5]), atol=5e-4)
    assert first_pages == [0, 0, 0]  # The load put "attention" into the slot at page 2.


def test_a_stream_goes_on_during_an_upload(engine, sources, references, monkeypatch):
    with Generator(engine, "cpu", adapters=sources, max_adapters=2) as generator:
        loop, _ = core_of(generator)
        running = generator.stream(PROMPT[:5], adapter="all", max_new_tokens=30)
        tokens = [next(running).token_id]

        memory = loop.executor.adapters
        copy = memory.upload
        slow_upload = Future()
        slow_upload.add_done_callback(lambda done: copy(*done.result()))
        uploads = []
        monkeypatch.setattr(memory, "upload", lambda *given: uploads.append(given) or slow_upload)
        (job,) = generator._make_jobs(PROMPT[:5], {"adapter": "uneven", "max_new_tokens": 4})
        loop.add_request(job.reader.request, job.reader.add, adapter=job.adapter)
        tokens += [next(running).token_id for _ in range(10)]
        assert (len(uploads), loop.stats().num_waiting) == (1, 1)

        slow_upload.set_result(uploads[0])
        tokens += [chunk.token_id for chunk in running]
        job.reader.catch_up()
    assert_greedy(references["all"], PROMPT[:5], tokens)
    assert_greedy(references["uneven"], PROMPT[:5], job.reader.result().token_ids)


def test_a_request_keeps_an_adapter_that_is_replaced_or_unloaded(engine, sources, references):
    with Generator(engine, "cpu", max_adapters=1, max_adapter_rank=32) as generator:
        generator.load_adapter("it", sources["all"])
        stream = generator.stream(PROMPT[:5], adapter="it", max_new_tokens=12)
        tokens = [next(stream).token_id]
        generator.load_adapter("it", sources["uneven"])
        later = generator.stream(PROMPT[:5], adapter="it", max_new_tokens=12)
        assert generator.adapters == ["it"]
        generator.unload_adapter("it")
        assert_greedy(references["uneven"], PROMPT[:5], [chunk.token_id for chunk in later])
        assert_greedy(references["all"], PROMPT[:5], tokens + [chunk.token_id for chunk in stream])

        assert generator.adapters == []
        with pytest.raises(TrtgenError, match="no adapter 'it'"):
            generator.generate(PROMPT, adapter="it")
        with pytest.raises(TrtgenError, match="no adapter 'it'"):
            generator.unload_adapter("it")


def test_adapters_outlast_a_sleep(engine, sources, references):
    with Generator(engine, "cpu", adapters=sources) as generator:
        generator.sleep()
        generator.load_adapter("late", sources["uneven"])
        generator.wake()
        result = generator.generate(PROMPT[:5], adapter="late", max_new_tokens=8)
    assert_greedy(references["uneven"], PROMPT[:5], result.token_ids)
