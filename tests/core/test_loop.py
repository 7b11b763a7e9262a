"""The loop around a real engine, on each device."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tests.checkpoints import assert_greedy, logits_of, random_tokens
from tests.core.simulation import Simulation, assert_blocks_are_accounted_for, interrupted_at
from tests.core.strict_executor import HEAD, LOOKUP, assert_within
from trtgen import Generator, TrtgenError


@pytest.fixture
def batches(tiny, monkeypatch):
    """Gets the tokens of each span of each batch."""
    executor, seen = tiny._loop.executor, []
    submit = executor.submit

    def record(batch):
        assert_within(executor.limits, batch)
        seen.append([len(span.tokens) for span in batch.spans])
        submit(batch)

    monkeypatch.setattr(executor, "submit", record)
    return seen


@pytest.mark.parametrize("length", [1, 8, 9, 58, 63, 64, 65, 128, 129, 250, 505, 512, 513, 590])
def test_cached_steps_equal_a_fresh_pass_across_boundaries(tiny, model, length):
    prompt = random_tokens(length)
    result = tiny.generate(prompt, max_new_tokens=12, logprobs=0, cache_salt=str(length))
    assert len(result.token_ids) == min(12, 600 - length)
    assert_greedy(model, prompt, result.token_ids)
    logits = logits_of(model, prompt + result.token_ids)[length - 1 : -1]
    best = logits.max(axis=1) - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose(result.logprobs, best, atol=1e-3)


def test_a_list_runs_as_a_batch(tiny, model, batches):
    prompts = [random_tokens(length, length) for length in (3, 300, 40, 550, 1, 9)]
    results = tiny.generate(prompts, max_new_tokens=10, cache_salt="list")
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, result.token_ids)
    assert batches[:10] == [[3, 300, 40], *[[1, 1, 1]] * 9]
    assert sum(map(sum, batches)) == sum(map(len, prompts)) + 6 * 9
    assert len(batches) <= 22  # a slot is free once the last token of its run has arrived


def test_streams_decode_in_the_steps_that_take_prompts(tiny, model, batches):
    prompts = [random_tokens(length, 1000 + length) for length in (570, 30)]
    stream = tiny.stream([5], max_new_tokens=60)
    first = next(stream)
    for prompt, result in zip(prompts, tiny.generate(prompts, max_new_tokens=4), strict=True):
        assert_greedy(model, prompt, result.token_ids)
    assert_greedy(model, [5], [chunk.token_id for chunk in (first, *stream)])
    mixed = [sizes for sizes in batches if max(sizes) > 1]
    assert all(sizes[0] == 1 for sizes in mixed)
    assert sum(sum(sizes[1:]) for sizes in mixed) >= 599


def test_requests_that_come_and_go_do_not_affect_each_other(tiny):
    chance = random.Random(0)
    requests = [
        {
            "prompt": random_tokens(chance.choice([1, 20, 250, 530]), seed),
            "max_new_tokens": chance.randint(1, 25),
            "temperature": chance.choice([0, 1]),
            "top_p": chance.choice([1, 0.8]),
            "frequency_penalty": chance.choice([0, 1]),
            "stop_token_ids": range(10),
            "seed": seed,
        }
        for seed in range(40)
    ]

    def run(request):
        if request["seed"] % 7 == 0:
            return tiny.logits(request["prompt"]).argmax(axis=1).tolist()
        chunks = itertools.islice(tiny.stream(**request), 3 + request["seed"] % 20)
        return [chunk.token_id for chunk in chunks]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, requests)) == list(map(run, requests))


def test_a_kv_cache_that_is_too_small_changes_no_result(tiny, tiny_engine, device, monkeypatch):
    chance, opening = random.Random(0), random_tokens(130, 7)
    prompts = [opening[: chance.choice([0, 70, 130])] + random_tokens(55, n) for n in range(9)]
    options = {"max_new_tokens": 90, "temperature": 1, "frequency_penalty": 0.3, "seed": 1}
    memory, preempted = 10 * tiny._loop.executor.model.block_bytes.full, []
    with Generator(tiny_engine, device, kv_cache_memory=memory) as small:
        scheduler = small._loop.scheduler
        preempt = scheduler._preempt
        monkeypatch.setattr(scheduler, "_preempt", lambda s: (preempted.append(s), preempt(s)))
        results = small.generate(prompts, **options, logprobs=0)
        assert_blocks_are_accounted_for(scheduler)
    assert preempted
    for prompt, result in zip(prompts, results, strict=True):
        alone = tiny.generate(prompt, **options, logprobs=0)
        assert result.token_ids == alone.token_ids
        np.testing.assert_allclose(result.logprobs, alone.logprobs, atol=1e-3)


def test_an_abandoned_stream_frees_its_slot_and_blocks(tiny):
    for _ in range(5):
        next(tiny.stream([5], max_new_tokens=500))
    tiny.generate([6], max_new_tokens=2)
    loop = tiny._loop
    loop.poll()
    assert not (loop.num_requests or loop.scheduler.running or loop.scheduler.waiting)
    assert loop.scheduler.cache.pool.num_free == loop.executor.limits.num_blocks


def test_streams_that_nobody_reads_hold_nobody_up(tiny):
    expected = tiny.generate([5], max_new_tokens=30).token_ids
    streams = [tiny.stream([5], max_new_tokens=30) for _ in range(tiny.max_batch + 2)]
    firsts = [next(stream) for stream in streams]
    assert tiny.generate([5], max_new_tokens=30).token_ids == expected
    for first, stream in zip(firsts, streams, strict=True):
        assert [chunk.token_id for chunk in (first, *stream)] == expected


@pytest.fixture
def spoil(tiny):
    """Fills the KV cache with NaN."""
    executor = tiny._loop.executor

    def fill():
        if tiny.device == "cpu":
            for name, array in executor.model.memory.arrays.items():
                if name.endswith(".cache"):
                    array[:] = np.nan
        else:
            with executor.gpu:
                executor.gpu.fill((cache := executor.model.memory.kv_cache).start, 0xFF, len(cache))

    yield fill
    tiny._loop._restart()  # no later test may find its prefix there


def test_a_cache_full_of_nan_does_not_reach_the_next_request(tiny, spoil):
    prompts = [[5], [6, 7], [8], *(random_tokens(length, length) for length in (62, 65, 300))]
    expected = tiny.generate(prompts, max_new_tokens=5, cache_salt="before")
    spoil()
    assert tiny.generate(prompts, max_new_tokens=5, cache_salt="after") == expected


def test_a_prefix_that_gave_nan_is_not_used_again(tiny, spoil):
    prompt = random_tokens(200, 6000)
    expected = tiny.generate(prompt, max_new_tokens=5)
    spoil()
    with pytest.raises(TrtgenError, match="not finite"):
        tiny.generate(prompt, max_new_tokens=5)
    assert tiny.generate(prompt, max_new_tokens=5) == expected


def test_ctrl_c_at_any_line_of_a_step_harms_no_other_request(tiny):
    options = {"max_new_tokens": 9, "temperature": 1, "frequency_penalty": 1, "seed": 3}
    expected = tiny.generate([5, 6], **options).token_ids
    work = partial(tiny.generate, [[7], [8, 9]], max_new_tokens=2)
    for line in itertools.count():
        bystander = tiny.stream([5, 6], **options)
        first = next(bystander)
        interrupted = interrupted_at(line, tiny._loop, work, max_visits=2)
        assert [chunk.token_id for chunk in (first, *bystander)] == expected, line
        if not interrupted:
            break
    assert line > 100


@pytest.mark.parametrize("drafter", [LOOKUP, HEAD])
def test_ctrl_c_amid_shared_blocks_preemption_and_drafts_harms_no_request(drafter):
    for line in itertools.count():
        simulation = Simulation(2, drafter, max_context=256, num_blocks=5)
        simulation.executor.hit_rate = 1
        options = {"frequency_penalty": 0.1, "logit_bias": {1: 3}}
        runs = [simulation.submit([1] * 126, 5, **options) for _ in range(3)]
        interrupted = interrupted_at(line, simulation.loop, partial(simulation.step, 3))
        simulation.finish(*runs)
        if not interrupted:
            break
    assert line > 100 and runs[0].stats.num_accepted_tokens
