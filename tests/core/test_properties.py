"""Random workloads. `Simulation` checks each batch, each block's owners, and each token."""

import random
from collections import Counter

import pytest

from tests.core.simulation import RECURRENT, VOCABULARY, Simulation, text
from trtgen.core.scheduler import Scheduler
from trtgen.kernels.span import blocks_for

LENGTHS = [0, 0, 1, 2, 30, 62, 63, 64, 65, 127, 128, 129, 200]


def recent_limits(kind, chance):
    """The smallest pools hold no more than one sequence's window, or two states."""
    spare = chance.choice([0, 1, 2, 5, 12, 60])
    if kind == "recurrent":
        return RECURRENT | {"num_hybrid_blocks": 3 + spare}
    window = chance.choice([1, 2, 20, 64, 65, 66, 130, 500])
    return {"window": window, "num_hybrid_blocks": blocks_for(window - 1) + 1 + spare}


def random_simulation(chance, kind):
    context = chance.choice([70, 256, 300, 450])
    return Simulation(
        depth=chance.choice([1, 2, 4, 16]),
        speculate=None if kind == "recurrent" else chance.choice([None, "ngram", "draft"]),
        gap_budget=chance.choice([None, 0, 1]),
        prefix_caching=chance.random() < 0.8,
        max_context=context,
        max_batch=chance.choice([1, 3, 8, 40, 64]),
        blocks=blocks_for(context) + chance.choice([0, 2, 5, 12, 80]),
        longrope_threshold=chance.choice([context, context, 64, 150]),
        sizes=chance.choice([(1, 8, 64), (1, 8, 64, 128, 256, 512)]),
        **{} if kind == "full" else recent_limits(kind, chance),
    )


def submit_random(simulation, chance, earlier):
    start = chance.choice(earlier).tokens if earlier and chance.random() < 0.7 else []
    prompt = [token for token in start[: chance.choice([64, 100, 128, 999])] if token >= 0]
    prompt = prompt + text(chance.choice(LENGTHS), chance.random()) or [0]
    prompt = prompt[: simulation.limits.max_context]
    if chance.random() < 0.15:
        return simulation.submit_for_logits(prompt)
    return simulation.submit(
        prompt,
        limit=chance.choice([0, 1, 2, 10, 40, 80]),
        streamed=chance.random() < 0.5,
        repeatable=chance.random() < 0.2,
        grammar=chance.choice([None, None, None, "hash"]),
        **chance.choice([{}, {}, {"cache_salt": "a"}, {"prompt_logprobs": 0}]),
        stop_token_ids=frozenset(chance.sample(range(VOCABULARY), chance.random() < 0.2)),
        **chance.choice([{}, {}, {"temperature": 0.8, "seed": chance.getrandbits(9)}]),
        **chance.choice([{}, {"frequency_penalty": 0.1}, {"logit_bias": {1: 3}}]),
    )


def run_workload(seed, kind):
    chance, sequences = random.Random(seed), []
    simulation = random_simulation(chance, kind)
    for _ in range(12):
        for _ in range(chance.choice([1, 1, 2, 3, 12])):
            sequences.append(submit_random(simulation, chance, sequences))
        simulation.step(chance.choice([0, 1, 3, 30]))
        if chance.random() < 0.4:
            simulation.loop.cancel(chance.choice(sequences[-6:]))
    simulation.finish(*sequences)
    simulation.step(simulation.executor.depth + 1)
    scheduler, limits = simulation.loop.scheduler, simulation.limits
    assert not scheduler.running and not scheduler.waiting
    assert scheduler.cache.pool.free == limits.blocks
    assert kind == "full" or scheduler.cache.recent.free == limits.num_hybrid_blocks
    assert sorted(scheduler._slots) == list(range(limits.max_batch))
    return sequences, simulation.batches


@pytest.mark.parametrize("first", [0, 15])
@pytest.mark.parametrize("kind", ["full", "sliding", "recurrent"])
@pytest.mark.usefixtures("eager_drafts")
def test_each_request_gets_what_it_gets_alone(kind, first, monkeypatch):
    seen, preempt = Counter(), Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *a: (seen.update(["preempt"]), preempt(*a)))
    for seed in range(first, first + 15):
        print("seed", seed)
        sequences, batches = run_workload(seed, kind)
        seen["wide"] += sum(batch.scores_in_passes and len(batch.spans) > 1 for batch in batches)
        for sequence in sequences:
            seen["cached"] += sequence.cached_tokens > 0
            seen["masked drafts"] += sequence.accepted > 0 and sequence.params.masked
            seen["dead end"] += sequence.tokens[-1] < 0
            seen["accepted"] += sequence.accepted > 0
            seen["rejected"] += sequence.accepted < sequence.proposed
    assert min(seen[event] for event in ("preempt", "cached")) >= 5, seen
    assert seen["wide"] and seen["dead end"], seen
    if kind != "recurrent":
        assert min(seen["accepted"], seen["rejected"]) >= 5 and seen["masked drafts"], seen
