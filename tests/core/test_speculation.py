"""Steps verify drafts only while that pays, and never keep a prompt waiting."""

import pytest

from tests.core.simulation import Simulation, text
from trtgen.core.speculation import HOST_SECONDS
from trtgen.kernels.attention.tiles import MAX_CHUNKS

REPEATING = {"logit_bias": {3: 99}}


def simulate(speculate, step=1e-3, **settings):
    simulation = Simulation(speculate=speculate, max_batch=256, **settings)
    simulation.executor.step = step
    return simulation


def verifications(simulation):
    return sum(any(span.samples > 1 for span in batch.spans) for batch in simulation.batches)


@pytest.mark.parametrize(("requests", "steps"), [(1, 20), (4, 20), (MAX_CHUNKS, 35)])
def test_a_text_that_repeats_takes_few_steps(requests, steps):
    simulation = simulate("ngram", blocks=256)
    simulation.finish(*[simulation.submit([1], 200, **REPEATING) for _ in range(requests)])
    assert len(simulation.batches) <= steps


def test_with_more_requests_steps_are_plain():
    simulation = simulate("ngram", blocks=256)
    simulation.finish(*[simulation.submit([1, 2], 40, **REPEATING) for _ in range(64)])
    assert not any(span.samples > 1 for batch in simulation.batches[:40] for span in batch.spans)


def test_ngrams_wait_for_a_match():
    simulation = simulate("ngram")
    simulation.run([0, 1, 2, 4], 5, **REPEATING)  # 3 3 3 has not come before until the end
    assert simulation.sizes() == [[4], [1], [1], [1], [1]]


def test_a_draft_that_takes_as_long_as_the_model_never_runs():
    simulation = simulate("twin")
    simulation.draft.step = simulation.executor.step
    simulation.run([1], 50)
    assert not simulation.draft.batches


@pytest.mark.parametrize("requests", [1, 8])
def test_drafts_that_are_always_wrong_cost_at_most_three_percent(requests):
    simulation, count = simulate("ngram"), 1000
    simulation.proposer.propose = lambda counts: {s: [0] * n for s, n in counts.items()}
    simulation.finish(*[simulation.submit([1], count, **REPEATING) for _ in range(requests)])
    seconds, tries = simulation.executor.seconds, verifications(simulation)
    taken = sum(seconds(sum(sizes)) for sizes in simulation.sizes()) + tries * HOST_SECONDS
    assert tries > 5 and taken <= 1.03 * count * seconds(requests)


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
    simulation = simulate("twin", sizes=(1, 8, 64), stable_length=320)
    sequences = [simulation.submit(text(300, seed), 60, temperature=1) for seed in range(3)]
    simulation.finish(*sequences)
    assert all(sequence.accepted == sequence.proposed > 30 for sequence in sequences)
