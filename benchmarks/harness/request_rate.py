"""The HTTP cases: a server's throughput, and the highest rate at which its streams stay steady."""

import math
from collections.abc import Callable
from functools import partial

from harness import Row
from harness.cases import Plan
from harness.http_clients import ClientPool
from harness.models import Model
from harness.scenarios import LONE_ANSWER_LENGTH, LONE_PROMPT_LENGTH
from harness.traffic import Outcome, Traffic, summarize

PROMPT_LENGTHS = (16, 16, 64, 64, 128, 256, 512, 896)
ANSWER_LENGTHS = range(32, 129)
MAX_ITL_P99 = 3  # This counts multiples of a lone stream's gap.
MAX_TTFT_P99 = 500  # This is in ms.
MAX_STREAMED_LENGTH = 512
NUM_BISECTIONS = 5  # They narrow a range of 128 times down to a sixth.


def http_rows(pool: ClientPool, plan: Plan, seed: int) -> dict[str, Row]:
    """Run the plan's HTTP cases."""
    rows = {}
    if "http" in plan.cases:
        rows |= _steady_rate(pool, plan.model, seed, plan.seconds)
    if "http-streams" in plan.cases:
        longest = min(MAX_STREAMED_LENGTH, plan.max_context - LONE_PROMPT_LENGTH)
        traffic = Traffic(f"streams {seed}", [LONE_PROMPT_LENGTH], range(longest // 4, longest + 1))
        outcomes = pool.closed_loop(traffic, max(1, plan.num_requests // 2), 2 * plan.seconds)
        rows["http-streams"] = summarize(outcomes)
    return rows


def _steady_rate(pool: ClientPool, model: Model, seed: int, seconds: float) -> dict[str, Row]:
    traffic = Traffic(f"lone {seed}", [LONE_PROMPT_LENGTH], [LONE_ANSWER_LENGTH])
    lone = summarize(pool.closed_loop(traffic, num_clients=1, seconds=seconds / 2))
    if "ITL p50" not in lone:
        return {"http-lone": lone}
    send_at = partial(pool.poisson, seconds=seconds)
    highest = highest_rate(f"rate {seed}", model.max_positions, lone["ITL p50"], send_at)
    return {"http-lone": lone, "http": highest}


def highest_rate(
    name: str,
    max_positions: int,
    lone_gap: float,
    send_at: Callable[[Traffic, float], list[Outcome]],
) -> Row:
    """Search for the most requests a second that keep within the limits. `lone_gap` is in ms."""
    prompt_lengths = [n for n in PROMPT_LENGTHS if n + max(ANSWER_LENGTHS) <= max_positions]
    low = 5 / lone_gap
    high = 128 * low
    best = {"rate": 0.0}
    probes = []
    for index in range(NUM_BISECTIONS):
        rate = math.sqrt(low * high)
        traffic = Traffic(f"{name} {index}", prompt_lengths, ANSWER_LENGTHS)
        row = {"rate": rate} | summarize(send_at(traffic, rate))
        probes.append(row)
        is_steady = row.get("ITL p99", math.inf) < MAX_ITL_P99 * lone_gap
        if is_steady and row["TTFT p99"] < MAX_TTFT_P99 and not row["failed"]:
            low = rate
            best = row
        else:
            high = rate
    return best | {"probes": probes}
