"""What goes into each step. `Simulation` also checks every batch, block and token on the way."""

import math
from collections import Counter

import pytest

from tests.core.simulation import Simulation, text
from tests.core.strict_executor import STEP
from trtgen import Generator
from trtgen.core.chunked_prefill import STREAMS_PER_EXTRA_STEP
from trtgen.kernels.span import MAX_CHUNKS
from trtgen.request import LoopStats


def with_streams(count=2, streamed=True, **settings):
    simulation = Simulation(depth=1, **settings)
    streams = [simulation.submit([n % 5], 60, streamed) for n in range(count)]
    simulation.step(2)
    simulation.sizes()
    return simulation, streams


@pytest.mark.parametrize(
    ("budget", "chunks"),
    [
        (0, [126] * 4 + [66]),
        (None, [126] * 4 + [66]),  # one more step of 8 tokens does not pay for 256
        (2.9 * STEP, [254, 254, 62]),
        (math.inf, [570]),
    ],
)
def test_prompts_get_their_budget_in_each_step_of_a_stream(budget, chunks):
    simulation, streams = with_streams(gap_budget=budget)
    simulation.run(text(570))
    assert simulation.sizes() == [[1, 1, chunk] for chunk in chunks]
    simulation.finish(*streams)


def test_by_default_prompts_may_double_a_step():
    simulation, _ = with_streams()
    simulation.executor.seconds = lambda tokens, pairs=0: 400 + tokens
    simulation.run(text(570))
    assert simulation.sizes() == [[1, 1, 382], [1, 1, 188]]


@pytest.mark.parametrize(
    ("count", "streamed", "budget", "size"),
    [
        (STREAMS_PER_EXTRA_STEP, True, None, 384),
        (2 * STREAMS_PER_EXTRA_STEP, True, None, 768),
        (4 * STREAMS_PER_EXTRA_STEP, True, None, 1536),
        (4 * STREAMS_PER_EXTRA_STEP, False, None, 384),
        (4 * STREAMS_PER_EXTRA_STEP, True, 402, 384),
    ],
)
def test_the_default_budget_grows_with_the_streams_that_wait(count, streamed, budget, size):
    simulation, _ = with_streams(gap_budget=budget, num_blocks=256)
    simulation.executor.seconds = lambda tokens, pairs=0: 400 + tokens
    for seed in range(count):
        simulation.submit(text(900, seed), 1, streamed)
    simulation.step()
    assert sum(simulation.sizes()[0]) == size


def test_chunks_get_shorter_as_their_attention_takes_longer():
    simulation, _ = with_streams(gap_budget=4.5 * STEP, max_context=8192, num_blocks=256)
    simulation.run(text(3000))
    chunks = [sizes[2] for sizes in simulation.sizes()]
    assert chunks == sorted(chunks, reverse=True) and (chunks[0], chunks[-2]) == (510, 126)


def test_the_budget_is_for_all_prompts_of_a_step_together():
    simulation, _ = with_streams(gap_budget=0)
    simulation.finish(*[simulation.submit(text(50, seed)) for seed in range(4)])
    assert simulation.sizes() == [[1, 1, 50, 50, 26], [1, 1, 24, 50]]


def test_without_a_stream_prompts_fill_the_largest_bucket():
    simulation, _ = with_streams(streamed=False, gap_budget=0)
    simulation.finish(*[simulation.submit(text(900, seed)) for seed in range(3)])
    assert simulation.sizes() == [[1, 1, 900, 900, 246], [1, 1, 654]]


def test_a_bad_gap_budget_is_refused(tiny_engine):
    for budget in (-1, math.nan, "1"):
        with pytest.raises(ValueError, match="gap_budget"):
            Generator(tiny_engine, "cpu", gap_budget=budget)


def test_a_step_takes_a_bounded_number_of_prompts():
    simulation = Simulation(max_batch=256, num_blocks=600)
    simulation.finish(*[simulation.submit(text(3, seed), 10) for seed in range(300)])
    sizes = simulation.sizes()
    assert sizes[:2] == [[3] * MAX_CHUNKS, [1] * MAX_CHUNKS + [3] * MAX_CHUNKS]
    assert max(map(len, sizes)) == 256


def test_logits_take_the_rows_that_decoding_leaves():
    simulation, streams = with_streams()
    simulation.finish(simulation.submit_for_logits(text(150)), *streams)
    assert simulation.sizes()[:4] == [[1, 1, 62], [1, 1, 62], [1, 1, 26], [1, 1]]


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_the_newest_is_preempted_and_the_oldest_never_waits(prefix_caching):
    simulation = Simulation(prefix_caching=prefix_caching, max_context=256, num_blocks=6)
    runs = [simulation.submit(text(60, seed), 190, frequency_penalty=1) for seed in range(3)]
    simulation.step(190)
    assert [len(run.samples) for run in runs] == [190, 133, 69]
    simulation.finish(*runs)
    assert [run.cached_tokens for run in runs] == [0, 0, 0]


def test_its_own_blocks_do_not_count_as_cached_for_a_prompt_that_was_preempted():
    simulation = Simulation(depth=1, max_context=512, num_blocks=9, sizes=(1, 8, 64))
    first = simulation.submit(text(60), 200)
    simulation.step()
    second = simulation.submit(text(448, 1))
    simulation.step(4)
    simulation.loop.scheduler._preempt(second.sequence)
    simulation.finish(first, second)
    assert second.cached_tokens == 0


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_logits_arrive_although_preempted_with_steps_in_flight(depth):
    simulation = Simulation(depth)
    simulation.executor.step = 1e-6  # so that the queue fills
    run, scheduler = simulation.submit_for_logits(text(100)), simulation.loop.scheduler
    simulation.loop._queue.fill(1)
    scheduler._preempt(run.sequence)
    simulation.step(6)
    simulation.finish(run)


def test_a_prompt_waits_rather_than_take_the_block_that_a_running_request_needs_next():
    simulation = Simulation(max_context=256, num_blocks=4)
    simulation.finish(simulation.submit(text(60), 10), simulation.submit(text(130, 1), 10))
    assert simulation.sizes() == [[60], *[[1]] * 9, [130], *[[1]] * 9]


def test_short_requests_do_not_pass_a_long_one_that_waits_for_blocks():
    simulation = Simulation(num_blocks=16)
    runs = [simulation.submit(text(n, n), 20) for n in (100, 1000, 5, 6)]
    simulation.finish(*runs)
    firsts = [run.arrivals[0] for run in runs]
    assert firsts == sorted(firsts)


def test_a_request_that_is_cancelled_in_line_costs_nothing():
    simulation = Simulation(max_batch=1)
    first, second, third = (simulation.submit(text(n), 2) for n in (10, 20, 30))
    simulation.step()
    simulation.abort(second)
    simulation.finish(first, third)
    assert simulation.sizes() == [[10], [1], [30], [1]]


@pytest.mark.parametrize("depth", [1, 16])
def test_past_the_threshold_of_longrope_all_is_computed_again_and_shared_apart(depth):
    simulation = Simulation(depth, longrope_threshold=100)
    simulation.run(text(98), 6)
    assert simulation.sizes() == [[98], [1], [1], [101], [1], [1]]
    for prompt in (text(100), text(101)):
        assert simulation.run(prompt, 3).cached_tokens == 64
    simulation.run(text(70, 1))
    assert simulation.run(text(101, 1)).cached_tokens == 0


def test_another_client_gets_the_next_free_slot():
    simulation = Simulation(depth=1)
    crowd = [simulation.submit([1], 5 + n % 8, client="a") for n in range(512)]
    simulation.step(2)
    newcomer = simulation.submit([2], 1, client="b")
    simulation.finish(newcomer)
    assert sum(bool(run.samples) for run in crowd) == 8


def test_clients_share_the_slots_evenly_and_each_keeps_its_order():
    simulation = Simulation(depth=1, max_batch=6)
    runs = {c: [simulation.submit([1], 3 + n, client=c) for n in range(8)] for c in "abc"}
    simulation.step()
    while all(not own[-1].samples for own in runs.values()):
        running = Counter(s.request.client for s in simulation.loop.scheduler.running)
        assert running == dict.fromkeys("abc", 2)
        simulation.step()
    for own in runs.values():
        simulation.finish(*own)
        firsts = [run.arrivals[0] for run in own]
        assert firsts == sorted(firsts)


def test_the_stats_count_requests_blocks_and_preemptions():
    simulation = Simulation(depth=1, max_batch=2, max_context=256, num_blocks=4)
    runs = [simulation.submit(text(60, seed), 100) for seed in range(3)]
    assert simulation.loop.stats() == LoopStats(num_waiting=3)
    simulation.step()
    assert simulation.loop.stats() == LoopStats(num_running=2, num_waiting=1, kv_cache_usage=0.5)
    simulation.finish(*runs)
    assert simulation.loop.stats() == LoopStats(num_preemptions=1)
    assert 0 < runs[0].stats.queue_seconds < runs[2].stats.queue_seconds
