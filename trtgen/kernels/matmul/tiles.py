"""How a product is cut into programs, for a number of tokens and a GPU."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from trtgen.graph.builder import DType
from trtgen.graph.calls import Call, Matmul, Route
from trtgen.graph.packing import Packing
from trtgen.graph.subgraphs import MAX_TOKENS
from trtgen.kernels.compile import POINTERS, Arguments, Launch, Target, TritonKernel, power_of_two
from trtgen.models.config import Experts

MODULE = f"{__package__}.grouped"
LARGE = 2**25  # weights
INTEGERS = dict.fromkeys(("count", "counts", "members", "tiles", "arrivals"), "*i32")


class Tiling(NamedTuple):
    rows: int
    tokens: int
    step: int  # the words of a row in a turn of the loop
    parts: int  # of a row
    warps: int
    stages: int
    late: bool  # see the kernel for these
    ahead: int


def launch_for(call: Call, tokens: int, dtype: DType, target: Target) -> Launch:
    if isinstance(call.operation, Route):
        return _route(call.operation.experts, call, tokens, dtype)
    return product_launch(call, tokens, dtype, tiling_for(call.operation, tokens, dtype, target))


def tiling_for(product: Matmul, tokens: int, dtype: DType, target: Target) -> Tiling:
    """The numbers come from timing the shapes of Llama-3-8B, Qwen3-30B-A3B and gpt-oss-20b."""
    packing, processors = product.packing, target.multiprocessors
    per_word = packing.codes_per_word if packing else 1
    words = packing.words_per_row(product.in_features) if packing else product.in_features
    size = _tile_tokens(product.experts, tokens, dtype)
    fills = tokens // 256 * product.out_features // 128 > processors // 2 and tokens % 256 == 0
    if size == 128 and per_word == 2 and fills and not product.experts:
        size = 256 if target.shared_bytes > 200 * 2**10 else 128
    tiles = _most_tiles(product.experts, tokens, size)

    crowded = tiles * product.out_features > 512 * processors
    if size <= 16:  # the weights take the time, so many small programs load them at once
        rows, step, stages = 128 if crowded else 64, 128, 4 if per_word == 2 else 3
    elif size <= 64 and not (crowded or product.out_features * product.in_features > LARGE):
        rows, step, stages = 64, 64, 5 if per_word == 2 else 3
    else:
        rows, step, stages = 128, (256 if size <= 64 else 128) // max(per_word, 2), 3
    step = min(step, 32) if dtype.itemsize == 4 else step
    if packing and packing.group:  # a step has one scale for each row
        step = math.gcd(step, packing.group, words)
    short_steps = bool(product.experts and packing and 0 < packing.group <= 32)  # as in MXFP4
    if short_steps and size == 128:  # that leaves the scales more of the L1 cache
        stages = 2

    jobs = -(-product.out_features // rows) * tiles
    at_once = 2 if rows == 64 or (per_word == 4 and jobs > 0.9 * processors) else 1  # on each
    if rows == 64 and short_steps:
        at_once = 3
    parts = max(1, min(4, processors * at_once // jobs, words // step // 2))
    follows_route = product.experts and not product.applies_routing_weights
    ahead = 0 if size > 64 or follows_route else 4 if size <= 16 else 1
    return Tiling(rows, size, step, parts, rows // 16, stages, size <= 16, ahead)


def product_launch(call: Call, tokens: int, dtype: DType, tiling: Tiling) -> Launch:
    product = call.operation
    assert isinstance(product, Matmul)
    packing, experts, pointer = product.packing, product.experts, POINTERS[dtype.name]
    types = dict.fromkeys(("x", "out", "weight", "bias"), pointer) | INTEGERS
    types |= dict.fromkeys(("scales", "routing_weights", "partials"), "*fp32")
    types |= {"zeros": "*u8", "most_tiles": "i32"}
    if packing:
        parts = packing.tensors(product.out_features, product.in_features)
        types |= {name: POINTERS[parts[name].dtype.name] for name in ("weight", "scales")}
    constants = _format(packing, product.in_features) | {
        "N": product.out_features,
        "K": product.in_features,
        "BIAS": product.bias_scale,
        "ROUTED": bool(experts),
        "SHARES": product.applies_routing_weights,
        "FANNED": experts.chosen if experts and not product.applies_routing_weights else 1,
        **{name.upper(): value for name, value in tiling._asdict().items()},
    }
    kernel = TritonKernel(MODULE, "product", types, constants, tiling.warps, tiling.stages)
    tiles = _most_tiles(experts, tokens, tiling.tokens)
    jobs = tiles * -(-product.out_features // tiling.rows)
    split = jobs * (tiling.parts > 1)
    sizes = {"arrivals": split, "partials": split * tiling.parts * tiling.rows * tiling.tokens}
    scratch = ["partials", "arrivals", *(("members", "tiles") if experts else ())]
    arguments: Arguments = {
        **call.tensors,
        **_named(scratch),
        "count": "count",
        "most_tiles": tiles,
    }
    return Launch(kernel, jobs * tiling.parts, arguments, _scratch(sizes))


def _format(packing: Packing | None, columns: int) -> dict[str, float | str]:
    return {
        "KIND": packing.kind if packing else "plain",
        "PER_WORD": packing.codes_per_word if packing else 1,
        "WORDS": packing.words_per_row(columns) if packing else columns,
        "GROUP": packing.group if packing else 0,
        "GROUPS": packing.groups_per_row(columns) if packing else 0,
        "ZERO": 0 if not packing else -1 if packing.zero is None else packing.zero,
    }


def _route(experts: Experts, call: Call, tokens: int, dtype: DType) -> Launch:
    size, width = _tile_tokens(experts, tokens, dtype), max(32, power_of_two(experts.count))
    types = {"x": "*fp32", "out": "*fp32", "scales": POINTERS[dtype.name], "tile_tokens": "i32"}
    constants = {
        "EXPERTS": experts.count,
        "CHOSEN": experts.chosen,
        "RENORMALIZED": experts.renormalized,
        "SCALED": experts.scaled,
        "WIDTH": width,
        "MOST": MAX_TOKENS,
    }
    sizes = {"counts": width + 1, "members": experts.count * MAX_TOKENS}
    sizes["tiles"] = 1 + 3 * _most_tiles(experts, tokens, size)
    kernel = TritonKernel(MODULE, "route", types | INTEGERS, constants, 1, 1)
    arguments: Arguments = {**call.tensors, **_named(sizes), "count": "count", "tile_tokens": size}
    return Launch(kernel, tokens, arguments, _scratch(sizes))


def _tile_tokens(experts: Experts | None, tokens: int, dtype: DType) -> int:
    """An expert's tile holds somewhat more than its even share of the tokens."""
    if experts:
        tokens = min(tokens, max(16, math.ceil(1.5 * tokens * experts.chosen / experts.count)))
    return max(8, min(power_of_two(tokens), 32 if dtype.itemsize == 4 else 128))


def _most_tiles(experts: Experts | None, tokens: int, size: int) -> int:
    if not experts:
        return -(-tokens // size)
    rows = tokens * experts.chosen
    busy = min(rows, experts.count)
    return min(busy + (rows - busy) // size, busy * -(-tokens // size))


def _named(scratch: Iterable[str]) -> dict[str, str]:
    return {name: f"products.{name}" for name in scratch}


def _scratch(words: dict[str, int]) -> dict[str, int]:
    return {buffer: 4 * words[name] for name, buffer in _named(words).items()}
