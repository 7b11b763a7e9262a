"""MoE routing, the MoE matmul and the quantized matmul in NumPy.

The CPU executor runs these functions, and the tests compare the Triton kernels with them.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from trtgen import host
from trtgen.graph.calls import Matmul
from trtgen.graph.packing import Packing
from trtgen.models.config import Experts
from trtgen.models.quantized.arrays import blocks, cast

Floats = NDArray[np.float32]
Tensors = Mapping[str, NDArray[Any]]


@np.errstate(all="ignore")  # The sampler reports values that are not finite.
def route(
    experts: Experts, logits: Floats, scales: NDArray[Any] | None
) -> tuple[NDArray[Any], Floats]:
    """Return the ids of each token's top-k experts, the best first, and their routing weights."""
    expert_ids = np.argsort(-logits, axis=1, kind="stable")[:, : experts.chosen]
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    weights = np.take_along_axis(probabilities, expert_ids, axis=1)
    if experts.renormalized:
        weights /= weights.sum(axis=1, keepdims=True)
    if scales is not None:
        weights *= scales[expert_ids].astype(np.float32)
    return expert_ids, weights


def multiply(
    matmul: Matmul, x: Floats, tensors: Tensors, expert_ids: NDArray[Any] | None
) -> Floats:
    """Compute a quantized or MoE matmul. `x` and the result have one row for each token.

    The weight is dequantized a block of rows at a time, so it never takes its full size in FP32.
    """
    num_tokens = len(x)
    x = x.reshape(-1, matmul.in_features)
    if matmul.quantizes_input and matmul.packing:
        x = round_activations(x, matmul.packing)
    if matmul.experts and expert_ids is not None:
        expert_of_row = expert_ids.ravel()
    else:
        expert_of_row = np.zeros(num_tokens, int)
    outputs_per_input = len(expert_of_row) // len(x)
    out = np.empty((len(expert_of_row), matmul.out_features), np.float32)

    @np.errstate(all="ignore")
    def compute_block(job: tuple[int, slice]) -> None:
        expert, features = job
        rows = np.flatnonzero(expert_of_row == expert)
        offset = expert * matmul.out_features
        weight_rows = slice(offset + features.start, offset + features.stop)
        inputs = x[rows // outputs_per_input] if matmul.experts else x
        result = inputs @ _weight_in_fp32(matmul, tensors, weight_rows).T
        if matmul.bias_scale:
            result += cast(tensors["bias"][weight_rows]) * matmul.bias_scale
        out[rows, features] = result

    feature_blocks = list(blocks(matmul.out_features, matmul.in_features, times=4))
    active_experts = np.unique(expert_of_row).tolist()
    jobs = [(expert, features) for expert in active_experts for features in feature_blocks]
    if len(feature_blocks) == 1:
        for job in jobs:
            compute_block(job)
    else:  # BLAS has threads of its own, which would spin while they wait for a core.
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(host.threads()) as pool:
            list(pool.map(compute_block, jobs))
    if matmul.applies_routing_weights:
        out *= tensors["routing_weights"].reshape(-1, 1)
    return out.reshape(num_tokens, -1)


@np.errstate(all="ignore")
def round_activations(x: Floats, packing: Packing) -> Floats:
    """Return the values that `x` has after a W8A8 matmul with this packing has quantized it.

    Each row has one scale, or one for each of the weight's groups. Its largest value becomes the
    largest FP8 or int8 code.
    """
    num_rows, num_columns = x.shape
    group_size = packing.group or num_columns
    groups = np.pad(x, [(0, 0), (0, -num_columns % group_size)]).reshape(num_rows, -1, group_size)
    max_code = np.float32(448 if packing.kind == "e4m3" else 127)
    largest = np.abs(groups).max(axis=2, keepdims=True).clip(min=1e-30)
    scaled = groups * (max_code / largest)
    if packing.kind == "e4m3":
        codes = cast(scaled.astype(ml_dtypes.float8_e4m3fn))
    else:
        codes = np.rint(scaled)
    return np.asarray(codes * (largest / max_code)).reshape(num_rows, -1)[:, :num_columns]


def _weight_in_fp32(matmul: Matmul, tensors: Tensors, rows: slice) -> Floats:
    if matmul.packing:
        return matmul.packing.dequantize_as_stored(tensors, rows)[:, : matmul.in_features]
    return cast(tensors["weight"][rows])
