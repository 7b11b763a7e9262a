"""Speculative steps are queued ahead, and have as many drafts as pay."""

from collections import Counter
from itertools import groupby

import numpy as np
import pytest

from tests.core.simulation import RECURRENT, Simulation, text
from tests.core.strict_executor import HEAD, LOOKUP
from trtgen.core.speculation import SpeculationPolicy
from trtgen.executor.protocol import DrafterInfo

FIXED = DrafterInfo(choices=(3,), hash_lookahead=1, is_fixed=True)
# A step's milliseconds by its tokens, with a curve like that of a 1B model on an H100.
CURVE = (1, 8, 16, 64, 128, 256, 2048), (1, 1.32, 1.4, 1.58, 1.9, 2.6, 16)


def simulate(drafter, acceptance, depth=4, **settings):
    simulation = Simulation(depth, drafter, **{"max_batch": 256, "num_blocks": 1024} | settings)
    executor = simulation.executor
    executor.acceptance = acceptance
    executor.step = 1e-3
    executor.seconds = lambda tokens, pairs=0: np.interp(tokens, *CURVE) / 1e3
    simulation.loop._lateness.note(1)  # The queue is then as deep as `depth`.
    return simulation


def test_verifying_steps_are_queued_before_earlier_results_are_known():
    simulation = simulate(FIXED, acceptance=0)
    run = simulation.submit(text(10), 50)
    simulation.step()
    spans = [batch.spans[0] for batch in simulation.batches]
    assert len(run.samples) == 1
    assert [(span.start, len(span.tokens)) for span in spans] == [
        (0, 10),
        (10, 4),
        (14, 4),
        (18, 4),
    ]
    simulation.step(2)
    assert simulation.batches[-1].spans[0].start == 23  # Three rejected drafts have lowered it.
    simulation.finish(run)


def test_a_perfect_drafter_takes_few_steps_and_runs_hardly_past_the_end():
    simulation = simulate(FIXED, acceptance=1, depth=64)
    run = simulation.run(text(10), 41)
    assert (run.stats.num_draft_tokens, run.stats.num_accepted_tokens) == (30, 30)
    assert len(simulation.batches) <= 12
    assert simulation.loop.stats().num_accepted_tokens == 30


def test_the_queue_stays_deep_until_the_end_is_likely():
    simulation = simulate(FIXED, acceptance=0, depth=8)
    run = simulation.submit(text(10), 30)
    simulation.step(16)
    assert len(simulation.batches) - len(run.samples) == 7
    simulation.finish(run)


def test_a_fixed_number_is_used_whenever_the_rows_allow():
    for num_streams, verifies in (1, True), (64, True), (65, False):
        simulation = simulate(FIXED, acceptance=0, depth=1)
        runs = [simulation.submit([1, 2], 14) for _ in range(num_streams)]
        simulation.step(10)
        assert [batch.verifies for batch in simulation.batches[5:]] == [verifies] * 5
        simulation.finish(*runs)


def test_a_step_with_a_prompt_chunk_does_not_verify():
    simulation = simulate(FIXED, acceptance=1, depth=1)
    stream = simulation.submit([1], 30)
    simulation.step(2)
    simulation.finish(stream, simulation.submit(text(20), 9))
    assert simulation.sizes()[:5] == [[1], [4], [1, 20], [4, 4], [4, 4]]


def test_a_request_that_waits_for_blocks_does_not_stop_the_drafts():
    simulation = simulate(FIXED, acceptance=1, depth=1, max_context=256, num_blocks=4)
    simulation.finish(simulation.submit([1], 13), simulation.submit(text(250)))
    assert simulation.sizes() == [[1], [4], [4], [4], [250]]


@pytest.mark.parametrize("depth", [1, 8])
@pytest.mark.parametrize("acceptance", [0, 0.6, 1])
def test_drafts_stay_within_the_context_and_the_longrope_threshold(depth, acceptance):
    simulation = simulate(
        FIXED, acceptance, depth, max_context=64, num_blocks=1, longrope_threshold=30
    )
    run = simulation.run(text(5), 100)
    assert len(run.tokens) == 64 and run.stats.num_draft_tokens > 20


@pytest.mark.parametrize("kind", [{}, {"window": 20, "num_hybrid_blocks": 4}])
def test_drafts_preempt_nobody(kind):
    simulation = simulate(FIXED, 0.5, depth=16, max_context=128, num_blocks=3, **kind)
    simulation.finish(simulation.submit(text(9), 55), simulation.submit(text(9, 1), 110))
    assert simulation.loop.stats().num_preemptions == 0


def test_a_hit_needs_the_token_after_the_block_if_the_drafter_reads_it():
    simulation = simulate(HEAD, acceptance=1)
    simulation.run([*text(128), 0, 0], 5)
    assert simulation.run([*text(128), 0, 1], 5).cached_tokens == 128
    assert simulation.run([*text(128), 1, 1], 5).cached_tokens == 64


def test_with_a_drafter_only_prompts_leave_recurrent_snapshots():
    simulation = simulate(FIXED, acceptance=0.8, num_hybrid_blocks=6, **RECURRENT)
    first = simulation.run(text(150), 200)
    assert first.stats.num_accepted_tokens > 100
    assert simulation.run(first.tokens, 5).cached_tokens == 128


@pytest.mark.parametrize(("acceptance", "expected"), [(0.95, 7), (0.62, 3)])
def test_a_lone_stream_keeps_one_step_shape(acceptance, expected):
    simulation = simulate(HEAD, acceptance)
    simulation.run([1], 1000)
    assert {batch.num_drafts for batch in simulation.batches[60:-10]} == {expected}


def test_a_good_head_is_kept_up_to_date_while_the_batch_is_too_large():
    simulation = simulate(HEAD, acceptance=0.9, depth=2)
    stream = simulation.submit([1], 900)
    simulation.step(30)
    simulation.finish(*(simulation.submit([1, 2], 20) for _ in range(200)))
    large = [batch for batch in simulation.batches if len(batch.spans) > 128]
    assert large and all(batch.updates_drafter and not batch.num_drafts for batch in large)
    simulation.step(5)
    assert simulation.batches[-1].verifies and not stream.ending


def test_lookups_always_propose_and_are_verified_only_when_they_find_something():
    simulation = simulate(LOOKUP, acceptance=1, depth=2)
    simulation.executor.hit_rate = 0
    run = simulation.submit([1], 400)
    simulation.step(40)
    assert all(b.spans[0].proposes and not b.verifies for b in simulation.batches)
    simulation.executor.hit_rate = 1
    simulation.step(25)
    assert len(run.samples) > 150
    simulation.finish(run)


def test_a_useless_head_costs_little_on_short_requests():
    simulation = simulate(HEAD, acceptance=0)
    for seed in range(400):
        simulation.run(text(5, seed), 6)
    executor = simulation.executor
    plain = executor.seconds(1)
    batches = [batch for batch in simulation.batches if batch.spans[0].start or batch.num_drafts]
    updating = [batch.num_drafts for batch in batches if batch.updates_drafter]
    lost = sum(executor.speculative_seconds(1, num_drafts) - plain for num_drafts in updating)
    assert 0 < lost < 0.02 * plain * len(simulation.batches)


def drive(policy, executor, num_sequences, num_steps, is_right):
    """Run the policy alone. Return its choices, and their time in plain steps."""
    choices = []
    for _ in range(num_steps):
        count = policy.choose(num_sequences)
        if num_verified := min(count, choices[-1] if choices else 0):
            for _ in range(num_sequences):
                policy.observe(num_verified, num_verified if is_right else 0)
        choices.append(count)
    plain = executor.seconds(num_sequences)
    seconds = [executor.speculative_seconds(num_sequences, n) if n else plain for n in choices]
    return choices, sum(seconds) / plain


@pytest.mark.parametrize("num_sequences", [1, 8, 32, 128, 256])
def test_probes_of_a_useless_head_cost_under_two_percent(num_sequences):
    executor = simulate(HEAD, acceptance=0).executor
    policy = SpeculationPolicy(executor, HEAD)
    choices, time = drive(policy, executor, num_sequences, 3000, is_right=False)
    assert time < 1.02 * 3000 and not policy.keeps_drafter_updated()
    pauses = [len(list(run)) for count, run in groupby(choices) if not count][:-1]
    assert pauses == sorted(pauses)


def test_a_probe_finds_that_drafts_pay_again():
    executor = simulate(HEAD, acceptance=0).executor
    policy = SpeculationPolicy(executor, HEAD)
    for is_right, expected in (True, 7), (False, 0), (True, 7):
        choices, _ = drive(policy, executor, 1, 2000, is_right)
        assert Counter(choices[-400:]).most_common(1)[0][0] == expected
