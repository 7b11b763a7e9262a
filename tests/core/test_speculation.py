"""Steps verify drafts only while that pays, and never keep a prompt waiting."""

from functools import partial

import numpy as np
import pytest

from tests.core.simulation import Simulation, text
from trtgen.kernels.span import MAX_CHUNKS

REPEATING = {"logit_bias": {3: 99}}
H100 = (1, 8, 16, 64, 128, 256, 2048), (1, 1.32, 1.4, 1.58, 1.9, 2.6, 16)  # tokens, and ms at 1B


def simulate(speculate, step=1e-3, **settings):
    simulation = Simulation(speculate=speculate, max_batch=256, **settings)
    simulation.executor.step = step
    return simulation


def verifications(simulation):
    return sum(any(span.num_samples > 1 for span in batch.spans) for batch in simulation.batches)


@pytest.mark.parametrize(("requests", "steps"), [(1, 20), (4, 20), (MAX_CHUNKS, 35)])
def test_a_text_that_repeats_takes_few_steps(requests, steps):
    simulation = simulate("ngram", blocks=256)
    simulation.finish(*[simulation.submit([1], 200, **REPEATING) for _ in range(requests)])
    assert len(simulation.batches) <= steps


def test_with_more_requests_steps_are_plain():
    simulation = simulate("ngram", blocks=256)
    simulation.finish(*[simulation.submit([1, 2], 40, **REPEATING) for _ in range(64)])
    assert not any(
        span.num_samples > 1 for batch in simulation.batches[:40] for span in batch.spans
    )


def test_ngrams_wait_for_a_match():
    simulation = simulate("ngram")
    simulation.run([0, 1, 2, 4], 5, **REPEATING)  # 3 3 3 has not come before until the end
    assert simulation.sizes() == [[4], [1], [1], [1], [1]]


def test_a_draft_that_takes_as_long_as_the_model_never_runs():
    simulation = simulate("twin")
    simulation.draft.step = simulation.executor.step
    simulation.run([1], 50)
    assert not simulation.draft.batches


def time_taken(speculate, streams, rounds, prompt, limit, wrong=False, **options):
    """On a GPU's clock, which idles for the host whenever the queue has run empty."""
    simulation, idle = simulate(speculate, depth=2, blocks=512), []
    executor, submit = simulation.executor, simulation.executor.submit
    executor.seconds = lambda tokens, pairs=0: np.interp(tokens, *H100) / 1e3
    executor.submit = lambda batch: (idle.append(not executor._outputs), submit(batch))
    if speculate == "twin":
        simulation.draft.seconds = lambda tokens, pairs=0: executor.seconds(tokens) / 8
    if speculate and wrong:
        propose = simulation.proposer.propose
        simulation.proposer.propose = lambda n: {s: [0] * len(d) for s, d in propose(n).items()}
    for first in range(0, streams * rounds, streams):
        seeds = range(first, first + streams)
        sequences = [simulation.submit(prompt(n), limit, seed=n, **options) for n in seeds]
        simulation.loop.wait_until(lambda own=sequences: all(s.finished for s in own))
    taken = sum(idle) * (150e-6 + 10e-6 * streams)
    for each in [executor, simulation.draft] if speculate == "twin" else [executor]:
        for batch in each.batches:
            tokens = sum(len(span.tokens) for span in batch.spans)
            taken += each.seconds(tokens) * (1.1 if tokens > len(batch.spans) else 1)
    return taken


@pytest.mark.parametrize(("rounds", "limit"), [(1, 150), (12, 12)])
@pytest.mark.parametrize("streams", [1, 8, 32])
@pytest.mark.parametrize(
    ("speculate", "options"),
    [
        ("ngram", {"temperature": 100}),
        ("ngram", REPEATING | {"wrong": True}),
        ("twin", REPEATING | {"wrong": True}),
    ],
)
def test_useless_drafts_cost_at_most_three_percent(speculate, options, streams, rounds, limit):
    plain, taken = (
        time_taken(kind, streams, rounds, partial(text, 60), limit, **options)
        for kind in (None, speculate)
    )
    assert taken <= 1.03 * plain


@pytest.mark.parametrize(("streams", "gain"), [(1, 6), (8, 5), (32, 3)])
def test_the_first_answers_that_repeat_already_gain(streams, gain):
    plain, taken = (
        time_taken(kind, streams, 1, lambda _: [3] * 9, 150, **REPEATING)
        for kind in (None, "ngram")
    )
    assert plain >= gain * taken


def test_drafts_are_tried_again_after_many_have_failed():
    simulation = simulate("ngram")
    simulation.proposer.propose = lambda counts: {s: [0] * n for s, n in counts.items()}
    simulation.run([1], 300, **REPEATING)
    assert verifications(simulation) > 5
    del simulation.proposer.propose
    assert simulation.run([1], 200, **REPEATING).accepted > 150


def test_a_draft_reads_a_long_prompt_only_once_that_is_paid_for():
    simulation = simulate("twin")
    simulation.draft.step = simulation.executor.step / 4
    simulation.run(text(900), 20)
    assert not simulation.draft.batches
    simulation.draft.step /= 5
    simulation.run([1], 50)
    simulation.draft.step *= 2.5
    assert simulation.run(text(900), 20).accepted


@pytest.mark.parametrize("speculate", ["ngram", "twin"])
@pytest.mark.parametrize(("requests", "max_batch"), [(4, 8), (16, 64), (MAX_CHUNKS, 256)])
def test_drafts_leave_room_for_a_new_prompt(speculate, requests, max_batch):
    simulation = Simulation(1, speculate, max_batch=max_batch, blocks=512)
    simulation.executor.step = 1e-3
    running = [simulation.submit([3] * 9, 100, **REPEATING) for _ in range(requests)]
    simulation.step(3)
    assert all(sequence.accepted for sequence in running)
    late = simulation.submit(text(50))
    simulation.step()
    assert late.finished
    simulation.finish(late, *running)


def test_one_batch_mixes_drafts_plain_decoding_and_prompts():
    simulation = simulate("ngram", depth=1)
    sequences = [simulation.submit(prompt, 40, **REPEATING) for prompt in ([3] * 9, [0, 1])]
    simulation.step()
    sequences += [simulation.submit(text(n, n)) for n in (70, 20)]
    simulation.finish(*sequences)
    assert simulation.sizes()[1] == [1, 16, 70, 20]


def test_drafts_and_prompts_share_the_chunks_of_a_step():
    simulation = simulate("ngram", depth=1)
    sequences = [simulation.submit([3] * 9, 40, **REPEATING) for _ in range(2)]
    simulation.step()
    simulation.finish(*sequences, *[simulation.submit(text(3)) for _ in range(MAX_CHUNKS)])
    assert simulation.sizes()[1] == [16, 16] + [3] * (MAX_CHUNKS - 2)


def test_a_draft_reads_more_than_a_step_holds_and_follows_longrope():
    simulation = simulate("twin", sizes=(1, 8, 64), longrope_threshold=320)
    sequences = [simulation.submit(text(300, seed), 60, temperature=1) for seed in range(3)]
    simulation.finish(*sequences)
    assert all(sequence.accepted == sequence.proposed > 30 for sequence in sequences)
