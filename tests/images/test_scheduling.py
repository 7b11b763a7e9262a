"""Images beside other requests: the gap budget, the caches, preemption and speculation."""

from contextlib import closing
from dataclasses import replace

import pytest

from tests.images.checkpoints import GREEDY
from tests.images.pictures import noise, user
from tests.loaders import running_ahead
from trtgen import Generator
from trtgen.core.images import FeatureCache
from trtgen.errors import ArgumentError

LONG_QUESTION = "What does this picture show? " * 4  # It fills the block in which the image ends.


def record_batches(generator):
    batches = []
    executor = generator._loop.executor
    submit = executor.submit

    def recording(batch):
        batches.append(batch)
        submit(batch)

    executor.submit = recording
    return batches


def num_encoded(batches):
    return sum(work.feature_row is not None for batch in batches for work in batch.encodes)


def assert_right(model, generator, requests, results):
    for (pictures, messages), result in zip(requests, results, strict=True):
        model.assert_greedy(generator.encode(messages), pictures, result.token_ids)


def mixed_requests():
    pictures = [[noise(90, 70, 1)], [], [noise(30, 30, 2), noise(64, 20, 3)], [noise(90, 70, 4)]]
    return [(each, [user("abc " * 9, *each, "abc abc")]) for each in pictures]


@pytest.mark.parametrize("case", ["qwen3_vl", "gemma3"])
def test_a_stream_goes_on_while_an_image_is_encoded(case, tiny):
    model = tiny(case)
    requests = mixed_requests()
    with running_ahead(model.engine, "cpu", gap_budget=0) as generator:
        batches = record_batches(generator)
        with closing(generator.stream("a", max_new_tokens=900, **GREEDY)) as stream:
            next(stream)
            results = generator.generate([each for _, each in requests], max_new_tokens=4, **GREEDY)
        assert_right(model, generator, requests, results)
    encoding = [batch for batch in batches if batch.encodes]
    vision = model.model.config.vision_config
    assert len(encoding) == 4 * (vision.depth if case == "qwen3_vl" else vision.num_hidden_layers)
    for batch in encoding:  # With no budget, a step has one layer and no chunk beside the stream.
        assert [len(work.layers) for work in batch.encodes] == [1]
        assert batch.spans[0].num_samples == 1
        assert sum(len(span.tokens) for span in batch.spans) <= 8


@pytest.mark.parametrize(
    ("case", "speculate"),
    [("qwen3_5", "ngram"), ("qwen3_vl", "itself"), ("gemma4-large", "itself")],
)
def test_speculation_gives_the_same_answers(case, speculate, tiny):
    model = tiny(case)
    requests = mixed_requests()
    drafter = model.engine if speculate == "itself" else speculate
    with running_ahead(model.engine, "cpu", speculate=drafter, num_draft_tokens=3) as generator:
        batches = record_batches(generator)
        results = generator.generate([each for _, each in requests], max_new_tokens=12, **GREEDY)
        assert_right(model, generator, requests, results)
    assert speculate == "ngram" or any(batch.verifies for batch in batches)


@pytest.mark.parametrize("case", ["qwen3_vl", "gemma4-large"])
def test_a_preempted_request_keeps_its_images(case, tiny):
    model = tiny(case)
    pictures = [noise(40, 40, seed) for seed in range(3)]
    requests = [([picture], [user(picture, "Well?")]) for picture in pictures]
    with Generator(model.engine, "cpu", max_context=320) as generator:
        executor = generator._loop.executor
        executor.limits = replace(executor.limits, num_blocks=6)
        generator._loop._restart()
        results = generator.generate([each for _, each in requests], max_new_tokens=110, **GREEDY)
        assert generator._loop.stats().num_preemptions
        assert_right(model, generator, requests, results)


@pytest.mark.parametrize("case", ["qwen3_5", "gemma3"])
def test_the_prefix_cache_tells_images_apart(case, tiny):
    model = tiny(case)
    pictures = noise(90, 90, 1), noise(90, 90, 2)
    requests = [([picture], [user(picture, LONG_QUESTION)]) for picture in pictures]
    options = GREEDY | {"max_new_tokens": 3}
    with Generator(model.engine, "cpu") as generator:
        batches = record_batches(generator)
        results = [generator.chat(messages, **options) for _, messages in requests]
        assert [result.cached_tokens for result in results] == [0, 0]

        next_turn = [*requests[0][1], {"role": "assistant", "content": "Noise."}, user("Sure?")]
        requests.append((requests[0][0], next_turn))
        results.append(generator.chat(next_turn, **options))
        assert results[-1].cached_tokens >= generator.encode(next_turn).crops[0].end

        requests.append((requests[1][0], [user("Elsewhere:", pictures[1])]))
        results.append(generator.chat(requests[-1][1], **options))
        assert_right(model, generator, requests, results)
        assert num_encoded(batches) == 2

        generator.chat(next_turn, cache_salt="another user", **options)
        assert num_encoded(batches) == 3


def test_more_images_than_the_feature_cache_holds(tiny, monkeypatch):
    monkeypatch.setattr("trtgen.step.encoder.MAX_TOKENS", 0)
    model = tiny("qwen3_vl")
    pictures = [noise(88, 88, seed) for seed in (1, 2, 3, 1, 4)]
    messages = [user(*pictures)]
    with Generator(model.engine, "cpu") as generator:
        result = generator.chat(messages, max_new_tokens=3, **GREEDY)
        assert_right(model, generator, [(pictures, messages)], [result])


def test_a_request_that_ends_while_its_image_is_encoded(tiny):
    model = tiny("qwen3_vl")
    picture = noise(40, 40, 2)
    with Generator(model.engine, "cpu", gap_budget=0) as generator:
        batches = record_batches(generator)
        stream = generator.stream("a", max_new_tokens=900, **GREEDY)
        next(stream)
        (job,) = generator._make_jobs([user(noise(40, 40, 1))], {})
        generator._loop.add_request(job.reader.request, lambda output: None)
        while not any(batch.encodes for batch in batches):
            next(stream)
        generator._loop.abort_request(job.reader.request.id)
        assert not num_encoded(batches)
        result = generator.chat([user(picture)], max_new_tokens=3, **GREEDY)
        stream.close()
        assert_right(model, generator, [([picture], [user(picture)])], [result])


def test_an_image_that_runs_in_one_step_needs_rows_for_its_logits(tiny):
    generator = Generator(tiny("gemma4-large").engine, "cpu", max_batch=2)
    with generator, pytest.raises(ArgumentError, match="need max_batch=70"):
        generator.logits([user(noise(100, 70))])


def test_the_feature_cache_keeps_what_a_step_reads():
    cache = FeatureCache(num_rows=10)
    assert [cache.allocate(key, 4) for key in "ab"] == [0, 4]
    cache.in_use.add("a")
    assert cache.allocate("c", 5) is None
    cache.in_use.clear()
    assert cache.allocate("c", 5) == 0
    assert list(cache.rows) == ["c"]
