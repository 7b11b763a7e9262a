"""Turning a subgraph's kernel calls into launches of the MoE routing and matmul kernels."""

import math
from collections.abc import Iterable

from trtgen.graph.builder import DType
from trtgen.graph.calls import Call, Matmul, Route
from trtgen.graph.subgraphs import MAX_TOKENS
from trtgen.kernels.compile import POINTERS, Arguments, Launch, Target, TritonKernel, power_of_two
from trtgen.kernels.matmul.tiling import (
    Tiling,
    choose_tiling,
    max_m_tiles,
    moe_block_m,
    word_layout,
)
from trtgen.models.config import Experts

INT32_POINTERS = dict.fromkeys(
    ("num_tokens_ptr", "counters", "expert_rows", "tiles", "num_finished"), "*i32"
)
# The step's input "count" has its number of tokens. Rows past that number are padding, which the
# kernels neither use nor write.
STEP_INPUTS = {"num_tokens_ptr": "count"}


def launch_for(call: Call, num_tokens: int, dtype: DType, target: Target) -> Launch:
    """Plan the launch that serves a call in every step of up to `num_tokens` tokens."""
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
        **_scratch_buffers(scratch_words),
        "max_m_tiles": num_m_tiles,
    }
    if matmul.experts:
        arguments |= _scratch_buffers(["expert_rows", "tiles"])  # the routing kernel fills these
    return Launch(
        kernel=_matmul_kernel(matmul, dtype, tiling),
        grid=num_tiles * tiling.split_k,
        arguments=arguments,
        scratch=_scratch_bytes(scratch_words),
    )


def _matmul_kernel(matmul: Matmul, dtype: DType, tiling: Tiling) -> TritonKernel:
    types = {
        **dict.fromkeys(("x", "out", "weight", "bias"), POINTERS[dtype.name]),
        **dict.fromkeys(("scales", "routing_weights", "partial_sums"), "*fp32"),
        **INT32_POINTERS,
        "zeros": "*u8",
        "max_m_tiles": "i32",
    }
    if matmul.packing:
        stored = matmul.packing.tensors(matmul.out_features, matmul.in_features)
        types |= {part: POINTERS[stored[part].dtype.name] for part in ("weight", "scales")}
        if "tensor_scales" in stored:
            types["tensor_scales"] = "*fp32"
    outputs_per_input = 1
    if matmul.experts and not matmul.applies_routing_weights:
        outputs_per_input = matmul.experts.chosen
    constants = {
        **_format_constants(matmul),
        "tensor_scales": None,  # unless it has a type, the kernel has no such parameter
        "N": matmul.out_features,
        "K": matmul.in_features,
        "BIAS_SCALE": matmul.bias_scale,
        "IS_MOE": matmul.experts is not None,
        "OUTPUTS_PER_INPUT": outputs_per_input,
        "APPLY_ROUTING_WEIGHTS": matmul.applies_routing_weights,
        "BLOCK_N": tiling.block_n,
        "BLOCK_M": tiling.block_m,
        "BLOCK_WORDS": tiling.block_words,
        "SPLIT_K": tiling.split_k,
        "SCALE_AFTER_DOT": tiling.scale_after_dot,
        "PREFETCH_LINES": tiling.prefetch_lines,
    }
    return TritonKernel(
        module=f"{__package__}.quantized_moe_matmul",
        function="quantized_moe_matmul",
        types=types,
        constants=constants,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        max_registers=tiling.max_registers,
        allow_wgmma=tiling.allow_wgmma,
    )


def _format_constants(matmul: Matmul) -> dict[str, float | str]:
    codes_per_word, words_per_row = word_layout(matmul)
    words: dict[str, float | str] = {
        "CODES_PER_WORD": codes_per_word,
        "WORDS_PER_ROW": words_per_row,
    }
    packing = matmul.packing
    if packing is None:
        return words | {"KIND": "plain", "GROUP_SIZE": 0, "GROUPS_PER_ROW": 0, "ZERO_POINT": 0}
    return words | {
        "KIND": packing.kind,
        "GROUP_SIZE": packing.group,
        "GROUPS_PER_ROW": packing.groups_per_row(matmul.in_features),
        "ZERO_POINT": -1 if packing.zero is None else packing.zero,
    }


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
        **_scratch_buffers(scratch_words),
        "block_m": block_m,
    }
    return Launch(kernel, num_tokens, arguments, _scratch_bytes(scratch_words))


def _scratch_buffers(parameters: Iterable[str]) -> dict[str, str]:
    """Name the scratch buffer for each kernel parameter. All launches share these buffers."""
    return {parameter: f"matmul.{parameter}" for parameter in parameters}


def _scratch_bytes(words: dict[str, int]) -> dict[str, int]:
    return {buffer: 4 * words[parameter] for parameter, buffer in _scratch_buffers(words).items()}
