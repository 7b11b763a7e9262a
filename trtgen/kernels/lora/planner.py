"""Turning a subgraph's LoRA call into the launches of a shrink and an expand kernel."""

import math
from itertools import accumulate
from typing import NamedTuple

from trtgen.graph.adapter_pool import PAGE_RANK, AdapterPool
from trtgen.graph.calls import Call, Lora
from trtgen.kernels.compile import POINTERS, Launch, Target, TritonKernel, power_of_two
from trtgen.kernels.lora.tiles import TILE_ROWS, max_tiles

SHRUNK = "lora.shrunk"  # All calls share this scratch buffer.
MAX_SEGMENTS = 4
MIN_DOT_SIZE = 16
BLOCK_K = 256
MAX_SPLIT_K = 8  # Each program of the expand kernel reads all splits.
PROGRAMS_PER_SM = 4  # The shrink kernel splits K until a step has about this many.

Constants = dict[str, float | str]


class KernelPlan(NamedTuple):
    function: str  # The function's name, after that of its module.
    grid: int
    num_warps: int
    constants: Constants
    num_stages: int = 1


def lora_launches(call: Call, num_tokens: int, pool: AdapterPool, target: Target) -> list[Launch]:
    """Plan the launches that serve a call in every step of up to `num_tokens` tokens."""
    lora = call.operation
    assert isinstance(lora, Lora)
    if num_tokens == 1:
        shrink, expand = _plan_one_token(lora, pool, has_norm="gain" in call.tensors)
        num_sums = shrink.grid
    else:
        shrink, expand = _plan_batch(lora, pool, num_tokens, target)
        num_sums = shrink.grid * TILE_ROWS * PAGE_RANK

    types = {
        **dict.fromkeys(("x", "out"), POINTERS[lora.dtype.name]),
        **dict.fromkeys(("a", "b", "gain"), POINTERS[pool.dtype.name]),
        "tiles": "*i32",
        "shrunk": "*fp32",
    }
    shared: Constants = {
        "NUM_SEGMENTS": len(lora.segments),
        "PAGE_SIZE": pool.layout.page_size,
        "PAGE_RANK": PAGE_RANK,
        "MAX_PAGES": pool.pages_per_slot,
        "TILE_ROWS": TILE_ROWS,
    }
    launches = []
    for plan in shrink, expand:
        module, function = plan.function.split(".")
        kernel = TritonKernel(
            module=f"{__package__}.{module}",
            function=function,
            types=types,
            constants=shared | plan.constants,
            num_warps=plan.num_warps,
            num_stages=plan.num_stages,
        )
        arguments = {**call.tensors, "shrunk": SHRUNK}
        launches.append(Launch(kernel, plan.grid, dict(arguments), {SHRUNK: 4 * num_sums}))
    return launches


def _plan_one_token(lora: Lora, pool: AdapterPool, has_norm: bool) -> tuple[KernelPlan, KernelPlan]:
    block_k = power_of_two(lora.in_features)
    shrink = KernelPlan(
        function="one_token.lora_shrink_token",
        grid=pool.pages_per_slot * len(lora.segments) * PAGE_RANK,
        num_warps=min(max(block_k // 512, 1), 16),
        constants={
            "K": lora.in_features,
            "HAS_NORM": has_norm,
            "NORM_EPSILON": lora.norm_epsilon,
            "GAIN_OFFSET": lora.gain_offset,
            "BLOCK_K": block_k,
        },
    )
    num_blocks, columns = _column_blocks(lora, max_columns=64)
    expand = KernelPlan("one_token.lora_expand_token", num_blocks, num_warps=1, constants=columns)
    return shrink, expand


def _plan_batch(
    lora: Lora, pool: AdapterPool, num_tokens: int, target: Target
) -> tuple[KernelPlan, KernelPlan]:
    k = lora.in_features
    block_k = min(BLOCK_K, max(power_of_two(k), MIN_DOT_SIZE))
    num_steps = math.ceil(k / block_k)
    # With one adapter, a step has only this many blocks of results.
    min_blocks = math.ceil(num_tokens / TILE_ROWS) * len(lora.segments)
    wanted_splits = power_of_two(math.ceil(PROGRAMS_PER_SM * target.multiprocessors / min_blocks))
    steps_per_split = math.ceil(num_steps / min(wanted_splits, MAX_SPLIT_K))
    split_k = math.ceil(num_steps / steps_per_split)

    num_tiles = max_tiles(num_tokens, pool.num_slots)
    shrink = KernelPlan(
        function="grouped.lora_shrink",
        grid=num_tiles * pool.pages_per_slot * len(lora.segments) * split_k,
        num_warps=2,
        num_stages=3,
        constants={
            "K": k,
            "SPLIT_K": split_k,
            "K_PER_SPLIT": steps_per_split * block_k,
            "BLOCK_K": block_k,
        },
    )
    num_blocks, columns = _column_blocks(lora, max_columns=256)
    expand = KernelPlan(
        function="grouped.lora_expand",
        grid=num_tiles * num_blocks,
        num_warps=4,
        constants=columns | {"SPLIT_K": split_k},
    )
    return shrink, expand


def _column_blocks(lora: Lora, max_columns: int) -> tuple[int, Constants]:
    """Cut the outputs into blocks, each within one segment. Return their number and layout."""
    *starts, n = accumulate(lora.segments)
    num_columns = math.gcd(max_columns, *starts)
    constants: Constants = {
        "N": n,
        "NUM_COLUMNS": num_columns,
        "BLOCK_N": max(num_columns, MIN_DOT_SIZE),
    }
    starts += [n] * (MAX_SEGMENTS - len(lora.segments))
    constants |= {f"START_{index}": start for index, start in enumerate(starts, start=1)}
    return math.ceil(n / num_columns), constants
