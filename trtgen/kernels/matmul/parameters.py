"""The parameter types, constants and scratch buffers that the matmul kernels have in common."""

from collections.abc import Iterable

from trtgen.graph.builder import DType
from trtgen.graph.calls import Matmul
from trtgen.kernels.compile import POINTERS
from trtgen.kernels.matmul.tiling import word_layout

INT32_POINTERS = dict.fromkeys(
    ("num_tokens_ptr", "counters", "expert_rows", "tiles", "num_finished"), "*i32"
)
# The step's input "count" has its number of tokens. Rows past that number are padding, which the
# kernels neither use nor write.
STEP_INPUTS = {"num_tokens_ptr": "count"}


def matmul_types(matmul: Matmul, dtype: DType) -> dict[str, str]:
    types = {
        **dict.fromkeys(("x", "out", "weight", "bias"), POINTERS[dtype.name]),
        **dict.fromkeys(("scales", "routing_weights", "partial_sums"), "*fp32"),
        **INT32_POINTERS,
        **dict.fromkeys(("zeros", "matrices_end"), "*u8"),
        **dict.fromkeys(("max_m_tiles", "prefetch_bytes"), "i32"),
    }
    if matmul.packing:
        stored = matmul.packing.tensors(matmul.out_features, matmul.in_features)
        types |= {part: POINTERS[stored[part].dtype.name] for part in ("weight", "scales")}
        if "tensor_scales" in stored:
            types["tensor_scales"] = "*fp32"
    return types


def matmul_constants(matmul: Matmul) -> dict[str, float | str | None]:
    """Return the constants that follow from the matmul alone, and not from its tiles."""
    outputs_per_input = 1
    if matmul.experts and not matmul.applies_routing_weights:
        outputs_per_input = matmul.experts.chosen
    return _format_constants(matmul) | {
        "tensor_scales": None,  # Unless it has a type, the kernel has no such parameter.
        "N": matmul.out_features,
        "K": matmul.in_features,
        "BIAS_SCALE": matmul.bias_scale,
        "IS_MOE": matmul.experts is not None,
        "OUTPUTS_PER_INPUT": outputs_per_input,
        "APPLY_ROUTING_WEIGHTS": matmul.applies_routing_weights,
    }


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


def scratch_buffers(parameters: Iterable[str]) -> dict[str, str]:
    """Name the scratch buffer for each kernel parameter. All launches share these buffers."""
    return {parameter: f"matmul.{parameter}" for parameter in parameters}


def scratch_bytes(words: dict[str, int]) -> dict[str, int]:
    return {buffer: 4 * words[parameter] for parameter, buffer in scratch_buffers(words).items()}
