"""Models with sliding windows or recurrent states, in a KV cache that is too small."""

from functools import cache

import numpy as np
import pytest

from tests.checkpoints import assert_greedy, logits_of, random_tokens, save, tiny_model
from tests.loaders import running_ahead
from trtgen import Generator, build
from trtgen.core.speculation import Speculation
from trtgen.engine.folder import Engine
from trtgen.errors import ArgumentError
from trtgen.executor.checks import check_engine
from trtgen.kernels.layers import block_bytes

LIMITS = {"dtype": "float32", "max_context": 600, "max_batch": 8}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    def model_and_engine(family, seed=0):
        model, folder = tiny_model(family, seed), tmp_path_factory.mktemp(family)
        return model, build(save(model, folder / "model"), folder / "engine", **LIMITS)

    return cache(model_and_engine)


def memory_for(engine, blocks, num_hybrid_blocks):
    sizes = block_bytes(Engine(engine).config, 4)
    return blocks * sizes.full + num_hybrid_blocks * sizes.recent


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
    prompt, memory = random_tokens(500), memory_for(engine, 10, 6) + memory_for(draft, 10, 10)
    with Generator(engine, device, speculate=draft, kv_cache_memory=memory) as generator:
        assert generator.max_context == 600
        assert_greedy(model, prompt, generator.generate(prompt, max_new_tokens=30).token_ids)


def test_a_sliding_twin_drafts_only_right_tokens(built, device, monkeypatch):
    settled = []
    monkeypatch.setattr(Speculation, "_price", lambda *_: 0)
    monkeypatch.setattr(Speculation, "settle", lambda _, __, *counts: settled.append(counts))
    monkeypatch.setattr("trtgen.core.speculation.OVERDRAFT", float("inf"))
    (model, engine), prompt = built("gemma3_text"), random_tokens(500)
    memory = memory_for(engine, 20, 16)
    with Generator(engine, device, speculate=engine, kv_cache_memory=memory) as generator:
        result = generator.generate(prompt, max_new_tokens=41)
    assert_greedy(model, prompt, result.token_ids)
    assert settled == [(4, 4)] * 8


def test_speculation_is_refused_with_recurrent_layers(built):
    (_, hybrid), (_, llama) = map(built, ("qwen3_5_text", "llama"))
    for engine, speculate in (hybrid, "ngram"), (hybrid, llama), (llama, hybrid):
        with pytest.raises(ArgumentError, match=f"speculate .*{hybrid}: it has recurrent layers"):
            Generator(engine, "cpu", speculate=speculate)
