"""Random workloads. `Simulation` checks each batch, each block's owners, and each token."""

import random
from collections import Counter

import pytest

from tests.core.simulation import RECURRENT, Simulation, text
from tests.core.strict_executor import HEAD, LOOKUP, VOCABULARY
from trtgen.executor.protocol import DrafterInfo
from trtgen.kernels.span import blocks_for

LENGTHS = [0, 0, 1, 2, 30, 62, 63, 64, 65, 127, 128, 129, 200]
DRAFTERS = [None, None, HEAD, LOOKUP, DrafterInfo((15,), is_fixed=True)]
DRAFTERS += [DrafterInfo((2,), hash_lookahead=2, is_fixed=True)]


def hybrid_limits(kind, chance):
    """The smallest pools hold no more than one run's window, or two states."""
    spare = chance.choice([0, 1, 2, 5, 12, 60])
    if kind == "recurrent":
        return RECURRENT | {"num_hybrid_blocks": 3 + spare}
    window = chance.choice([1, 2, 20, 64, 65, 66, 130, 500])
    return {"window": window, "num_hybrid_blocks": blocks_for(window - 1) + 1 + spare}


def random_simulation(chance, kind):
    context = chance.choice([70, 256, 300, 450])
    simulation = Simulation(
        depth=chance.choice([1, 2, 4, 16]),
        drafter=chance.choice(DRAFTERS),
        gap_budget=chance.choice([None, 0, 1]),
        prefix_caching=chance.random() < 0.8,
        max_context=context,
        max_batch=chance.choice([1, 3, 8, 40, 64]),
        num_blocks=blocks_for(context) + chance.choice([0, 2, 5, 12, 80]),
        longrope_threshold=chance.choice([context, context, 64, 150]),
        sizes=chance.choice([(1, 8, 64), (1, 8, 64, 128, 256, 512)]),
        **{} if kind == "full" else hybrid_limits(kind, chance),
    )
    simulation.executor.step = 1e-6  # The queue then fills to its depth.
    return simulation


def submit_random(simulation, chance, earlier):
    start = chance.choice(earlier).tokens if earlier and chance.random() < 0.7 else []
    prompt = start[: chance.choice([64, 100, 128, 999])]
    prompt = prompt + text(chance.choice(LENGTHS), chance.random()) or [0]
    prompt = prompt[: simulation.limits.max_context]
    if chance.random() < 0.15:
        return simulation.submit_for_logits(prompt)
    return simulation.submit(
        prompt,
        limit=chance.choice([0, 1, 2, 10, 40, 80]),
        streamed=chance.random() < 0.5,
        repeatable=chance.random() < 0.4,
        client=chance.choice("aab"),
        grammar=chance.choice([None, None, None, "hash"]),
        **chance.choice([{}, {}, {"cache_salt": "a"}, {"prompt_logprobs": 0}]),
        stop_token_ids=frozenset(chance.sample(range(VOCABULARY), chance.random() < 0.2)),
        **chance.choice([{}, {}, {"temperature": 0.8, "seed": chance.getrandbits(9)}]),
        **chance.choice([{}, {"frequency_penalty": 0.1}, {"logit_bias": {1: 3}}]),
    )


def run_workload(seed, kind):
    chance, runs = random.Random(seed), []
    simulation = random_simulation(chance, kind)
    for _ in range(12):
        simulation.executor.acceptance = chance.choice([0, 0.5, 0.9, 1, 1])
        for _ in range(chance.choice([1, 1, 2, 3, 12])):
            runs.append(submit_random(simulation, chance, runs))
        simulation.step(chance.choice([0, 1, 3, 30]))
        if chance.random() < 0.4:
            simulation.abort(chance.choice(runs[-6:]))
    simulation.finish(*runs)
    simulation.step(simulation.executor.depth + 1)
    scheduler, limits = simulation.loop.scheduler, simulation.limits
    assert not (scheduler.running or scheduler.waiting or simulation.loop.num_requests)
    assert scheduler.cache.pool.num_free == limits.num_blocks
    assert kind == "full" or scheduler.cache.hybrid_pool.num_free == limits.num_hybrid_blocks
    assert sorted(scheduler._free_slots) == list(range(limits.max_batch))
    return runs, simulation


@pytest.mark.parametrize("first", [0, 15])
@pytest.mark.parametrize("kind", ["full", "sliding", "recurrent"])
def test_each_request_gets_what_it_gets_alone(kind, first):
    seen = Counter()
    for seed in range(first, first + 15):
        print("seed", seed)
        runs, simulation = run_workload(seed, kind)
        seen["preempted"] += simulation.loop.stats().num_preemptions
        seen["scored in passes"] += sum(
            batch.scores_in_passes and len(batch.spans) > 1 for batch in simulation.batches
        )
        for run in runs:
            num_accepted = run.stats.num_accepted_tokens
            seen["cached"] += run.cached_tokens > 0
            seen["masked drafts"] += num_accepted > 0 and run.request.params.masked
            seen["dead end"] += run.ending == "dead_end"
            seen["accepted"] += num_accepted > 0
            seen["rejected"] += num_accepted < run.stats.num_draft_tokens
    assert min(seen[event] for event in ("preempted", "cached", "accepted", "rejected")) >= 5, seen
    assert seen["scored in passes"] and seen["dead end"] and seen["masked drafts"], seen
