"""Turning a subgraph's kernel calls into launches of the MoE routing and matmul kernels."""

import math

from trtgen.graph.builder import DType
from trtgen.graph.calls import Call, Matmul, Route
from trtgen.graph.subgraphs import MAX_TOKENS
from trtgen.kernels.compile import POINTERS, Arguments, Launch, Target, TritonKernel, power_of_two
from trtgen.kernels.matmul.parameters import (
    INT32_POINTERS,
    STEP_INPUTS,
    matmul_constants,
    matmul_types,
    scratch_buffers,
    scratch_bytes,
)
from trtgen.kernels.matmul.tiling import (
    Tiling,
    choose_tiling,
    max_m_tiles,
    moe_block_m,
)
from trtgen.kernels.matmul.w8a8_planner import choose_w8a8_tiling, runs_as_w8a8, w8a8_launches
from trtgen.models.config import Experts


def launches_for(call: Call, num_tokens: int, dtype: DType, target: Target) -> list[Launch]:
    """Plan the launches that serve a call in every step of up to `num_tokens` tokens."""
    operation = call.operation
    if isinstance(operation, Matmul) and runs_as_w8a8(operation, target):
        tiling = choose_w8a8_tiling(operation, num_tokens, dtype, target)
        return w8a8_launches(call, num_tokens, dtype, tiling)
    return [launch_for(call, num_tokens, dtype, target)]


def launch_for(call: Call, num_tokens: int, dtype: DType, target: Target) -> Launch:
    """Plan the launch of a routing, or of a matmul whose activations keep the engine's dtype."""
    if isinstance(call.operation, Route):
        return _routing_launch(call, call.operation.experts, num_tokens, dtype, target)
    assert isinstance(call.operation, Matmul)
    tiling = choose_tiling(call.operation, num_tokens, dtype, target)
    return _matmul_launch(call, call.operation, num_tokens, dtype, tiling)


def _matmul_launch(
    call: Call, matmul: Matmul, num_tokens: int, dtype: DType, tiling: Tiling
) -> Launch:
    num_m_tiles = max_m_tiles(matmul.experts, num_tokens, tiling.block_m)
    num_tiles = num_m_tiles * math.ceil(matmul.out_features / tiling.block_n)
    num_split_tiles = num_tiles if tiling.split_k > 1 else 0
    scratch_words = {
        "num_finished": num_split_tiles,
        "partial_sums": num_split_tiles * tiling.split_k * tiling.block_n * tiling.block_m,
    }
    arguments: Arguments = {
        **call.tensors,
        **STEP_INPUTS,
        **scratch_buffers(scratch_words),
        "max_m_tiles": num_m_tiles,
    }
    if matmul.experts:
        arguments |= scratch_buffers(["expert_rows", "tiles"])  # The routing kernel fills these.
    return Launch(
        kernel=_matmul_kernel(matmul, dtype, tiling),
        grid=num_tiles * tiling.split_k,
        arguments=arguments,
        scratch=scratch_bytes(scratch_words),
    )


def _matmul_kernel(matmul: Matmul, dtype: DType, tiling: Tiling) -> TritonKernel:
    constants = matmul_constants(matmul) | {
        "BLOCK_N": tiling.block_n,
        "BLOCK_M": tiling.block_m,
        "BLOCK_WORDS": tiling.block_words,
        "SPLIT_K": tiling.split_k,
        "SCALE_AFTER_DOT": tiling.scale_after_dot,
    }
    return TritonKernel(
        module=f"{__package__}.quantized_moe_matmul",
        function="quantized_moe_matmul",
        types=matmul_types(matmul, dtype),
        constants=constants,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        max_registers=tiling.max_registers,
        allow_wgmma=tiling.allow_wgmma,
    )


def _routing_launch(
    call: Call, experts: Experts, num_tokens: int, dtype: DType, target: Target
) -> Launch:
    block_m = moe_block_m(experts, num_tokens, dtype, target)
    block_experts = max(32, power_of_two(experts.count))
    types = {"x": "*fp32", "out": "*fp32", "scales": POINTERS[dtype.name], "block_m": "i32"}
    kernel = TritonKernel(
        module=f"{__package__}.moe_routing",
        function="moe_route",
        types=types | INT32_POINTERS,
        constants={
            "NUM_EXPERTS": experts.count,
            "TOP_K": experts.chosen,
            "RENORMALIZE": experts.renormalized,
            "HAS_SCALES": experts.scaled,
            "BLOCK_EXPERTS": block_experts,
            "MAX_TOKENS": MAX_TOKENS,
        },
        num_warps=1,
        num_stages=1,
    )
    scratch_words = {
        "counters": block_experts + 1,
        "expert_rows": experts.count * MAX_TOKENS,
        "tiles": 1 + 3 * max_m_tiles(experts, num_tokens, block_m),
    }
    arguments: Arguments = {
        **call.tensors,
        **STEP_INPUTS,
        **scratch_buffers(scratch_words),
        "block_m": block_m,
    }
    return Launch(kernel, num_tokens, arguments, scratch_bytes(scratch_words))
