"""When masks are computed, and how scoring fills its steps. test_properties checks the results."""

import itertools
from functools import partial

import numpy as np
import pytest

from tests.core import strict_executor as parts
from tests.core.simulation import Simulation, interrupted_at, text
from tests.core.strict_executor import LOOKUP, STEP


def test_only_the_sampler_waits_for_a_mask():
    simulation = Simulation(depth=4)
    run, ahead = simulation.submit(text(5), 6, grammar="hash"), []
    masks = run.sequence.guide.masks
    run.sequence.guide.masks = lambda drafts: ahead.append(len(simulation.batches)) or masks(drafts)
    simulation.finish(run)
    assert ahead == [1, 2, 3, 4, 5, 6]
    assert all(batch.spans[0].tokens == [~0] for batch in simulation.batches[1:])


def test_steps_are_plain_again_after_the_last_masked_sequence():
    simulation = Simulation()
    simulation.finish(simulation.submit(text(5), 3, grammar="hash"), simulation.submit([1], 9))
    assert [batch.masked for batch in simulation.batches] == [True] * 3 + [False] * 6


def test_scoring_fills_a_step_and_leaves_the_logits_on_the_device():
    simulation = Simulation(max_batch=256)
    lengths = 601, 101, 1001, 1001
    simulation.finish(*(simulation.submit(text(n), 0, prompt_logprobs=0) for n in lengths))
    assert not any(batch.returns_logits for batch in simulation.batches)
    assert simulation.sizes() == [[600, 100, 1000, 348], [652]]


def test_scoring_goes_on_in_narrow_steps_while_the_executor_has_no_spare_rows():
    simulation = Simulation(depth=16, sizes=(1, 8, 64, 128))
    simulation.run(text(385), 0, prompt_logprobs=0)
    assert simulation.sizes() == [[128], [128], [64], [64]]


@pytest.mark.parametrize(
    ("budget", "logprobs", "chunk"),
    [(0, 0, 63), (2 * STEP, 0, 127), (4 * STEP, 0, 255), (4 * STEP, 1, 127), (1, 5, 600)],
)
def test_scored_rows_count_against_the_gap_budget(budget, logprobs, chunk):
    simulation = Simulation(depth=1, gap_budget=budget)
    stream = simulation.submit([1], 30, streamed=True)
    simulation.step(2)
    simulation.sizes()
    simulation.finish(stream, simulation.submit(text(601), 0, prompt_logprobs=logprobs))
    assert simulation.sizes()[0] == [1, chunk]


def test_a_score_that_is_not_finite_ends_the_request(monkeypatch):
    def logits_after(history):
        return parts.LOGITS[0] * (np.nan if len(history) == 70 else 1)

    monkeypatch.setattr(parts, "logits_after", logits_after)
    simulation = Simulation()
    run = simulation.submit(text(200), 5, prompt_logprobs=0)
    simulation.step(9)
    assert (run.ending, len(run.scores), run.samples) == ("not_finite", 69, [])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_end_at_the_first_row_with_one_that_is_not_finite(monkeypatch, value):
    def logits_after(history):
        return parts.LOGITS[0] + [0, value if len(history) in (70, 72, 150) else 0, 0, 0, 0]

    monkeypatch.setattr(parts, "logits_after", logits_after)
    simulation = Simulation()
    run = simulation.submit_for_logits(text(200))
    simulation.step(9)
    assert (run.ending, len(run.logits)) == ("not_finite", 69)


def test_ctrl_c_amid_masks_and_scores_harms_no_request():
    for line in itertools.count():
        simulation = Simulation(2, LOOKUP, max_context=64, num_blocks=2)
        runs = [simulation.submit([1] * 9, 4, grammar="hash", prompt_logprobs=0)]
        runs.append(simulation.submit([2], 4, grammar="hash"))
        interrupted = interrupted_at(line, simulation.loop, partial(simulation.step, 3))
        simulation.finish(*runs)
        if not interrupted:
            break
    assert line > 100


def test_readers_get_their_tokens_before_the_next_masks_are_computed():
    simulation = Simulation()
    plain, guided = simulation.submit(text(5), 9), simulation.submit(text(6), 9, grammar="hash")
    simulation.step(3)
    assert (len(plain.samples), len(guided.samples), len(guided.sequence.guide.output)) == (3, 3, 2)
    simulation.finish(plain, guided)
