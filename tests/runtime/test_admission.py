"""How prompts get in: in chunks between a stream's steps, and after a prefix that is cached."""

import math
import random
from itertools import groupby

import numpy as np
import pytest

from tests.checkpoints import assert_greedy, random_tokens
from trtgen import Generator

EXACT = {"max_new_tokens": 6, "logprobs": 0}


def launches(generator, monkeypatch):
    """A list that gets 0 for each decode step, and its tokens for each chunk of a prompt."""
    executor, seen = generator._scheduler.executor, []
    decode, prefill = executor.decode, executor.prefill
    monkeypatch.setattr(executor, "decode", lambda *a: (seen.append(0), decode(*a)))
    monkeypatch.setattr(executor, "prefill", lambda *a: (seen.append(len(a[1])), prefill(*a)))
    return seen


def in_each_gap(seen):
    return [list(chunks) for is_prompt, chunks in groupby(seen, bool) if is_prompt]


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(0, [[128]] * 4 + [[58]]), (math.inf, [[512, 58]]), (2.5, [[128, 128]] * 2 + [[58]])],
)
def test_prompts_get_their_budget_in_each_gap_of_a_stream(
    tiny, model, monkeypatch, budget, expected
):
    class Seconds(dict):
        """Each 128 tokens take a second."""

        def get(self, shape, default=None):
            return shape.tokens / 128

        __getitem__ = get

    monkeypatch.setattr(tiny._scheduler, "_gap_budget", budget)
    monkeypatch.setattr(tiny._scheduler.executor, "seconds", Seconds())
    prompt = random_tokens(570, seed=1000 + len(expected))
    streams = [tiny.stream([token], max_new_tokens=40) for token in (5, 6)]
    firsts = [[next(stream).token_id for _ in range(3)] for stream in streams]
    seen = launches(tiny, monkeypatch)
    assert_greedy(model, prompt, tiny.generate(prompt, max_new_tokens=4).token_ids)
    assert in_each_gap(seen) == expected
    for token, first, stream in zip((5, 6), firsts, streams, strict=True):
        assert_greedy(model, [token], first + [chunk.token_id for chunk in stream])


def test_without_a_stream_prompts_take_the_longest_chunks(tiny, monkeypatch):
    seen = launches(tiny, monkeypatch)
    tiny.generate([random_tokens(570, seed) for seed in (2000, 2001)], max_new_tokens=2)
    assert in_each_gap(seen) == [[512, 58, 512, 58]]


def test_the_next_turn_processes_only_its_new_tokens(tiny, model, monkeypatch):
    chats, seen = [random_tokens(100, seed) for seed in (3000, 3001)], launches(tiny, monkeypatch)
    for turn in range(3):
        for chat in chats:
            seen.clear()
            result = tiny.generate(chat, **EXACT)
            assert_greedy(model, chat, result.token_ids)
            assert sum(seen) == len(chat) - result.cached_tokens == (11 if turn else 100)
            chat += result.token_ids + random_tokens(10, turn)


def test_a_prompt_that_comes_again_repeats_to_the_bit(tiny):
    opening = random_tokens(200, 4000)
    tiny.generate(opening, **EXACT)
    first, second = (tiny.generate([*opening, 1, 2], **EXACT) for _ in "12")
    assert first == second and first.cached_tokens == second.cached_tokens == 200


def test_with_a_seed_only_an_answer_is_continued(tiny):
    opening, seeded = random_tokens(100, 4500), EXACT | {"temperature": 1, "seed": 0}
    answer = tiny.generate(opening, **seeded).token_ids
    assert tiny.generate([*opening[:80], 1], **seeded).cached_tokens == 0
    assert tiny.generate([*opening, *answer, 1], **seeded).cached_tokens == 105


def test_results_are_those_without_reuse(tiny, tiny_engine, device):
    chance, history, batches = random.Random(0), [random_tokens(300, 5000)], []
    for seed in range(25):
        starts = [chance.choice(history[-4:]) for _ in range(chance.randint(1, 4))]
        prompts = [
            s[: chance.choice([40, 250, 999])] + random_tokens(chance.choice([0, 1, 90]), seed)
            for s in starts
        ]
        prompts = [prompt[:590] for prompt in prompts]
        options = EXACT | {"frequency_penalty": 1, "stop_token_ids": range(30)}
        results = tiny.generate(prompts, **options)
        history += [p + r.token_ids for p, r in zip(prompts, results, strict=True)]
        batches.append((prompts, options, results))
        if seed % 6 == 0:
            tiny.logits([5, 6])

    assert np.mean([r.cached_tokens > 0 for *_, results in batches for r in results]) > 0.7
    with Generator(tiny_engine, device, reuse_cache=False) as plain:
        for prompts, options, results in batches:
            for result, expected in zip(results, plain.generate(prompts, **options), strict=True):
                assert result.token_ids == expected.token_ids and not expected.cached_tokens
                np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-3)


def test_a_bad_gap_budget_is_refused(tiny_engine):
    for budget in (-1, math.nan, "1"):
        with pytest.raises(ValueError, match="gap_budget"):
            Generator(tiny_engine, "cpu", gap_budget=budget)
