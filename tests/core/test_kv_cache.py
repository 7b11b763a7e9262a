"""Prefix caching: first its rules, in simulation, and then on a real engine."""

import random

import numpy as np
import pytest

from tests.checkpoints import assert_greedy, random_tokens
from tests.core.simulation import RECURRENT, Simulation, text
from trtgen import Generator
from trtgen.core.kv_cache import manager

EXACT = {"max_new_tokens": 6, "logprobs": 0}


@pytest.mark.parametrize(("length", "cached"), [(64, 0), (65, 64), (128, 64), (129, 128)])
def test_full_blocks_are_reused_but_for_the_last_token(length, cached):
    simulation = Simulation()
    assert simulation.run(text(length)).cached_tokens == 0
    assert simulation.run(text(length)).cached_tokens == cached
    assert simulation.sizes() == [[length], [length - cached]]


def test_a_block_counts_only_behind_the_same_tokens():
    simulation, (a, b, c) = Simulation(), (text(64, seed) for seed in range(3))
    simulation.run([*a, *b, 0])
    assert simulation.run([*c, *b, 0]).cached_tokens == 0
    assert simulation.run([*b, 0]).cached_tokens == 0
    assert simulation.run([*a, *c, 0]).cached_tokens == 64


def test_running_requests_hold_the_same_blocks():
    simulation, opening = Simulation(max_context=320, num_blocks=20), text(256)
    first = simulation.submit([*opening, 0], 30)
    simulation.step(2)
    later = [simulation.submit([*opening, *text(5, seed)], 30) for seed in range(7)]
    simulation.step(8)
    assert all(r.sequence.blocks.table[:4] == first.sequence.blocks.table[:4] for r in later)
    assert simulation.loop.scheduler.cache.pool.num_free == 20 - 4 - 8
    simulation.abort(first)
    simulation.finish(*later)


@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize("sizes", [(1, 8, 64), (1, 8, 64, 1024)])
def test_prompts_that_come_together_compute_a_common_prefix_once(sizes, repeatable):
    simulation = Simulation(sizes=sizes)
    prompts = [text(192) + text(10, seed) for seed in range(1, 6)]
    runs = [simulation.submit(prompt, repeatable=repeatable) for prompt in prompts]
    simulation.finish(*runs)
    assert [run.cached_tokens for run in runs] == [0, 192, 192, 192, 192]
    assert sum(map(sum, simulation.sizes())) == 192 + 5 * 10


def test_a_block_that_a_single_token_fills_is_not_shared_in_that_step():
    simulation = Simulation(depth=1)
    runs = [simulation.submit([0], 9)]
    simulation.step()
    runs += [simulation.submit_for_logits(text(64)), simulation.submit(text(70))]
    simulation.finish(*runs)
    assert simulation.sizes()[1:3] == [[1, 63], [1, 1, 70]]


def test_the_least_recently_used_go_first_and_from_their_end():
    simulation = Simulation(max_context=256, num_blocks=7)
    a, b, c = (text(129, seed) for seed in range(3))
    for prompt in (a, b, c, a):  # each leaves two blocks
        simulation.run(prompt)
    simulation.run(text(65, 3))  # this needs one more than is empty
    assert [simulation.run(prompt).cached_tokens for prompt in (a, c, b)] == [128, 128, 64]


def test_a_request_that_waits_for_blocks_is_hashed_once(monkeypatch):
    simulation, hashed, sha256 = Simulation(num_blocks=16), [], manager.sha256
    first = simulation.submit(text(650), 50)
    simulation.step()
    monkeypatch.setattr(manager, "sha256", lambda data: (hashed.append(data), sha256(data))[1])
    second = simulation.submit(text(640) + text(380, 1))
    simulation.finish(first, second)
    assert second.cached_tokens == 640 and len(hashed) == len(set(hashed))


def test_the_next_turn_processes_only_its_new_blocks(tiny, model):
    chats = [random_tokens(length, 3000 + length) for length in (122, 123)]
    for cached in ([0, 0], [64, 128], [192, 192]):  # the last token of an answer is never computed
        for chat, expected in zip(chats, cached, strict=True):
            result = tiny.generate(chat, **EXACT)
            assert_greedy(model, chat, result.token_ids)
            assert result.cached_tokens == expected
            chat += result.token_ids + random_tokens(70, expected)


def test_the_prompts_of_a_call_share_their_prefix(tiny, model):
    prompts = [random_tokens(200, 3500) + random_tokens(n, n) for n in (0, 1, 60, 3, 100)]
    results = tiny.generate(prompts, **EXACT)
    assert [result.cached_tokens for result in results] == [0, 192, 192, 192, 192]
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, result.token_ids)


def test_only_the_same_salt_shares(tiny):
    prompt, salts = random_tokens(70, 3700), [None, "", "None", "a", "b", "\ud800"]
    for expected in (0, 64):
        cached = [tiny.generate(prompt, **EXACT, cache_salt=s).cached_tokens for s in salts]
        assert cached == [expected] * len(salts)


def test_a_prompt_that_comes_again_repeats_to_the_bit(tiny):
    opening = random_tokens(200, 4000)
    tiny.generate(opening, **EXACT)
    first, second = (tiny.generate([*opening, 1, 2], **EXACT) for _ in "12")
    assert first == second and first.cached_tokens == second.cached_tokens == 192


def test_a_seed_leaves_it_on_for_a_greedy_request(tiny):
    prompt = random_tokens(100, 4200)
    assert [tiny.generate(prompt, **EXACT, seed=0).cached_tokens for _ in "12"] == [0, 64]


@pytest.mark.parametrize(
    "kind", [{}, {"window": 100, "num_hybrid_blocks": 40}, RECURRENT | {"num_hybrid_blocks": 40}]
)
@pytest.mark.parametrize("lengths", [[200], [193], [300, 300, 20, 129, 500]])
def test_seeded_prompts_run_in_the_same_batches_with_and_without_hits(kind, lengths):
    simulation = Simulation(sizes=(1, 8, 64, 256), **kind)
    sizes = []
    for _ in "12":
        runs = [simulation.submit(text(length, length), 4, repeatable=True) for length in lengths]
        simulation.finish(*runs)
        sizes.append(simulation.sizes())
    cold, warm = sizes
    assert [run.cached_tokens for run in runs] == [(n - 1) // 64 * 64 for n in lengths]
    assert len(cold) > len(warm) and cold[-len(warm) :] == warm


def test_sampling_with_a_seed_uses_the_cache_and_repeats_to_the_bit(tiny):
    prompt = random_tokens(200, 4500)
    first, second = (tiny.generate(prompt, **EXACT, temperature=1, seed=0) for _ in "12")
    assert first == second and (first.cached_tokens, second.cached_tokens) == (0, 192)


def test_a_seeded_chat_computes_no_more_than_an_unseeded_one():
    def prompt_tokens_computed(repeatable):
        simulation = Simulation(max_context=4096)
        chat, total = [], 0
        for turn in range(30):
            prompt = chat + text(90, turn)
            run = simulation.run(prompt, 10, repeatable=repeatable)
            total += len(prompt) - run.cached_tokens
            chat = prompt + text(20, -turn)  # The template renders the answer differently.
        return total

    assert prompt_tokens_computed(True) == prompt_tokens_computed(False) < 30 * (110 + 64)


def test_results_are_those_without_reuse(tiny, tiny_engine, device):
    chance, history, batches = random.Random(0), [random_tokens(300, 5000)], []
    for seed in range(25):
        starts = [chance.choice(history[-4:]) for _ in range(chance.randint(1, 4))]
        prompts = [
            s[: chance.choice([70, 250, 999])] + random_tokens(chance.choice([0, 1, 90]), seed)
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
