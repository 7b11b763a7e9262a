"""Products and routing in NumPy. The CPU executor uses this, and grouped.py must agree with it."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from trtgen import host
from trtgen.graph.calls import Matmul
from trtgen.models.config import Experts
from trtgen.models.quantized.arrays import blocks, cast

Floats = NDArray[np.float32]


@np.errstate(all="ignore")  # the sampler reports what is not finite
def route(
    experts: Experts, logits: Floats, scales: NDArray[Any] | None
) -> tuple[NDArray[Any], Floats]:
    """Each token's experts, the best first, and their shares."""
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : experts.chosen]
    shares = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares = np.take_along_axis(shares / shares.sum(axis=1, keepdims=True), chosen, axis=1)
    if experts.renormalized:
        shares /= shares.sum(axis=1, keepdims=True)
    return chosen, shares if scales is None else shares * scales[chosen].astype(np.float32)


def multiply(
    product: Matmul, x: Floats, parts: Mapping[str, NDArray[Any]], chosen: NDArray[Any] | None
) -> Floats:
    """`x` has a row for each token, and so has the result."""
    tokens, x = len(x), x.reshape(-1, product.in_features)
    owners = chosen.ravel() if product.experts and chosen is not None else np.zeros(tokens, int)
    out = np.empty((len(owners), product.out_features), np.float32)

    @np.errstate(all="ignore")
    def block(job: tuple[int, slice]) -> None:
        expert, own = job
        start, targets = expert * product.out_features, np.flatnonzero(owners == expert)
        rows = slice(start + own.start, start + own.stop)
        if product.packing:
            weights = product.packing.dequantize_as_stored(parts, rows)[:, : product.in_features]
        else:
            weights = cast(parts["weight"][rows])
        inputs = x[targets // (len(owners) // len(x))] if product.experts else x
        bias = cast(parts["bias"][rows]) * product.bias_scale if product.bias_scale else 0
        out[targets, own] = inputs @ weights.T + bias

    runs = list(blocks(product.out_features, product.in_features, times=4))
    jobs = [(expert, own) for expert in np.unique(owners).tolist() for own in runs]
    if len(runs) == 1:
        list(map(block, jobs))
    else:  # BLAS has threads of its own, which would spin while they wait for a core
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(host.threads()) as pool:
            list(pool.map(block, jobs))
    if product.applies_routing_weights:
        out *= parts["routing_weights"].reshape(-1, 1)
    return out.reshape(tokens, -1)
