"""Models with sliding windows or recurrent states, in a KV cache that is too small."""

from functools import cache

import numpy as np
import pytest

from tests.checkpoints import assert_greedy, logits_of, random_tokens, save, tiny_model
from tests.loaders import running_ahead
from trtgen import Generator, build
from trtgen.engine.folder import Engine
from trtgen.errors import ArgumentError
from trtgen.executor.checks import check_engine

LIMITS = {"dtype": "float32", "max_context": 600, "max_batch": 8}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    def model_and_engine(family, seed=0):
        model, folder = tiny_model(family, seed), tmp_path_factory.mktemp(family)
        return model, build(save(model, folder / "model"), folder / "engine", **LIMITS)

    return cache(model_and_engine)


def memory_for(engine, num_blocks, num_hybrid_blocks, **settings):
    with Generator(engine, "cpu", **settings) as generator:
        sizes = generator._loop.executor.model.block_bytes
    return num_blocks * sizes.full + num_hybrid_blocks * sizes.hybrid


@pytest.mark.parametrize("family", ["gemma3_text", "mistral", "qwen3_5_text"])
def test_requests_and_their_next_turns_are_right(family, built, device):
    model, engine = built(family)
    with running_ahead(engine, device, kv_cache_memory=memory_for(engine, 10, 7)) as generator:
        executor = generator._loop.executor
        assert generator.max_context == 600 and executor.limits.num_hybrid_blocks <= 7
        prompts = [random_tokens(length, length) for length in (500, 60, 60, 1, 120, 63, 64, 190)]
        for prompt, result in zip(
            prompts, generator.generate(prompts, max_new_tokens=70), strict=True
        ):
            assert_greedy(model, prompt, result.token_ids)

        chat = random_tokens(120, 1)
        for cached in (0, 128, 192):
            result = generator.generate(chat, max_new_tokens=20)
            assert_greedy(model, chat, result.token_ids)
            assert result.cached_tokens == cached
            chat += result.token_ids + random_tokens(50, cached)
        np.testing.assert_allclose(generator.logits(chat), logits_of(model, chat), atol=2e-3)
        check_engine(executor, Engine(engine), new_plans=True)


@pytest.mark.parametrize("families", [("gemma3_text", "mistral"), ("llama", "gemma3_text")])
def test_a_draft_and_its_target_may_each_have_sliding_layers(families, built, device):
    (model, engine), (_, draft) = map(built, families)
    settings = {"speculate": draft, "num_draft_tokens": 3}
    memory = memory_for(engine, 10, 6, **settings)
    prompt = random_tokens(500)
    with running_ahead(engine, device, kv_cache_memory=memory, **settings) as generator:
        assert generator.max_context == 600
        result = generator.generate(prompt, max_new_tokens=30)
    assert_greedy(model, prompt, result.token_ids)
    assert result.timings.acceptance_rate is not None


def test_a_sliding_twin_drafts_only_right_tokens(built, device):
    model, engine = built("gemma3_text")
    settings = {"speculate": engine, "num_draft_tokens": 4}
    memory = memory_for(engine, 10, 6, **settings)
    prompt = random_tokens(500)
    with running_ahead(engine, device, kv_cache_memory=memory, **settings) as generator:
        results = [generator.generate(prompt, max_new_tokens=41) for _ in "12"]
        stats = generator._loop.stats()
    assert results[0] == results[1] and results[1].cached_tokens == 448
    assert_greedy(model, prompt, results[0].token_ids)
    assert stats.num_draft_tokens == stats.num_accepted_tokens == 2 * 8 * 4


def test_a_recurrent_model_undoes_rejected_drafts_across_blocks_and_turns(built, device):
    model, engine = built("qwen3_5_text")
    settings = {"speculate": "ngram", "num_draft_tokens": 3}
    memory = memory_for(engine, 10, 7, **settings)
    # The text is a nearly even choice between two tokens, so only some of its drafts are right.
    options = {"max_new_tokens": 70, "logit_bias": {1: 100, 2: 100}, "logprobs": 0}
    options |= {"temperature": 2, "seed": 0}
    prompts = [random_tokens(length, length) for length in (120, 64, 1)]
    with running_ahead(engine, device, kv_cache_memory=memory, **settings) as generator:
        for cached in (0, 64):
            results = generator.generate(prompts, **options)
            assert results[0].cached_tokens == cached
            for prompt, result in zip(prompts, results, strict=True):
                logits = logits_of(model, prompt + result.token_ids)[len(prompt) - 1 : -1]
                chosen = logits[np.arange(len(logits)), result.token_ids]
                expected = chosen - np.logaddexp.reduce(logits, axis=1)
                np.testing.assert_allclose(result.logprobs, expected, atol=1e-3)
            prompts = [prompts[0] + results[0].token_ids]
        stats = generator._loop.stats()
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens


def test_a_recurrent_model_is_refused_as_a_draft_model(built):
    (_, hybrid), (_, llama) = map(built, ("qwen3_5_text", "llama"))
    with pytest.raises(ArgumentError, match=f"{hybrid} has recurrent layers"):
        Generator(llama, "cpu", speculate=hybrid)
