"""Sliding windows and recurrent states, in simulation."""

import random
from collections import deque
from statistics import mean

import pytest

from tests.core.simulation import RECURRENT, Simulation, text
from tests.core.strict_executor import HEAD, LOOKUP
from trtgen.core.scheduler import Scheduler
from trtgen.kernels.sampling.sampler import NOT_FINITE, Sample
from trtgen.step.batch import StepOutput

SLIDING = {"window": 100}
each_kind = pytest.mark.parametrize("kind", [SLIDING, RECURRENT], ids=["sliding", "recurrent"])


def held(simulation):
    return (
        simulation.limits.num_hybrid_blocks - simulation.loop.scheduler.cache.hybrid_pool.num_free
    )


@pytest.fixture
def no_preemption(monkeypatch):
    monkeypatch.delattr(Scheduler, "_preempt")


@pytest.mark.parametrize("drafter", [None, LOOKUP, HEAD])
def test_a_long_context_needs_only_its_window(drafter, no_preemption):
    simulation = Simulation(drafter=drafter, num_hybrid_blocks=3, **SLIDING)
    simulation.executor.step = 1e-3
    run = simulation.run(text(800), 200)
    assert bool(run.stats.num_accepted_tokens) == bool(drafter)


def test_a_prompt_gives_blocks_back_as_it_goes():
    simulation = Simulation(depth=1, num_hybrid_blocks=99, sizes=(1, 64), **SLIDING)
    run = simulation.submit(text(900), 100)
    while not run.ending:
        simulation.step()
        assert held(simulation) <= 3


@each_kind
@pytest.mark.parametrize("depth", [1, 16])
def test_the_next_turn_goes_on_from_the_answer(kind, depth):
    simulation, chat = Simulation(depth, num_hybrid_blocks=6, **kind), text(300)
    for cached in (0, 384, 512):
        run = simulation.run(chat, 90)
        assert run.cached_tokens == cached
        chat = run.tokens + text(50, cached)


@each_kind
def test_steps_past_a_stop_leave_the_snapshot_before_it(kind):
    simulation = Simulation(depth=16, num_hybrid_blocks=6, **kind)
    run = simulation.submit(text(120), 50, stop_token_ids=frozenset([1]), logit_bias={1: 99})
    simulation.finish(run)
    assert len(run.tokens) == 121 and run.sequence.num_computed > 128
    assert simulation.run(run.tokens + text(30)).cached_tokens == 64


@each_kind
@pytest.mark.parametrize(("length", "cached"), [(300, 256), (258, 192), (256, 192)])
def test_the_next_turn_may_rewrite_the_answer_and_the_end_of_the_prompt(kind, length, cached):
    simulation, prompt = Simulation(num_hybrid_blocks=8, **kind), text(length)
    simulation.run(prompt, 600)
    assert simulation.run([*prompt[:-4], *text(90, 1)]).cached_tokens == cached


@each_kind
def test_a_long_text_does_not_push_out_other_chats(kind):
    simulation = Simulation(num_hybrid_blocks=12, sizes=(1, 64), **kind)
    first = simulation.run(text(200), 10)
    simulation.run(text(600, 1), 400)
    assert simulation.run(first.tokens).cached_tokens == 192


@each_kind
def test_a_system_prompt_is_kept_once_it_has_come_twice(kind):
    simulation = Simulation(num_hybrid_blocks=10, sizes=(1, 64), **kind)
    cached = [simulation.run(text(330) + text(600, n), 5).cached_tokens for n in range(1, 6)]
    assert cached[2:] == [320] * 3


@each_kind
@pytest.mark.parametrize("repeatable", [False, True])
def test_the_choices_of_a_prompt_compute_it_once(kind, repeatable):
    simulation = Simulation(num_hybrid_blocks=20, **kind)
    choices = [simulation.submit(text(300), 9, repeatable=repeatable) for _ in range(4)]
    simulation.finish(*choices)
    assert [run.cached_tokens for run in choices] == [0, 256, 256, 256]


@each_kind
def test_what_is_not_finite_leaves_nothing_cached(kind):
    simulation = Simulation(num_hybrid_blocks=20, **kind)
    run = simulation.submit(text(300), 200)
    simulation.step(100)
    run.sequence.add_sample(Sample(NOT_FINITE, 0.0), 0.0)
    simulation.step()
    assert not simulation.loop.scheduler.cache.hybrid_pool.cached


def test_sequences_that_cross_a_boundary_together_need_no_second_state(no_preemption):
    simulation = Simulation(max_batch=16, num_hybrid_blocks=12, **RECURRENT)
    simulation.finish(*(simulation.submit(text(60, seed), 80) for seed in range(10)))
    assert max(map(len, sizes := simulation.sizes())) == 10 and len(sizes) == 80


def test_when_states_run_out_fewer_run_and_nothing_is_computed_twice(no_preemption):
    limits = {"max_context": 1536, "max_batch": 256, "num_blocks": 4096, "num_hybrid_blocks": 150}
    simulation, chance, running = Simulation(**limits, **RECURRENT), random.Random(0), []
    scheduler = simulation.loop.scheduler
    runs = [
        simulation.submit(text(chance.randint(50, 1000), seed), chance.randint(25, 500))
        for seed in range(256)
    ]
    steps = deque()
    while not all(run.ending for run in runs):  # without a model, for speed
        while len(steps) < 4 and (step := scheduler.schedule()):
            steps.append(step)
            running += [len(step.sequences)] * bool(scheduler.waiting)
        rows = sum(span.num_samples for span in steps[0].batch.spans)
        scheduler.update(steps.popleft(), StepOutput([Sample(0, 0)] * rows))
    assert 138 <= mean(running[60:]) <= 150
