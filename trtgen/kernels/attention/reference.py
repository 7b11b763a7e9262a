"""Paged attention in NumPy. The CPU executor uses this, and paged.py must agree with it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trtgen.kernels.layers import Layer
from trtgen.kernels.span import BLOCK_SIZE, Span, blocks_for

Floats = NDArray[np.float32]

QUERIES = 64  # at a time, which bounds the memory and skips most of what the mask would hide


@np.errstate(all="ignore")  # the sampler reports what is not finite
def attend(
    layer: Layer,
    spans: Sequence[Span],
    qkv: Floats,  # [tokens, heads + 2 * kv_heads or more, dim]
    angles: Floats | None,  # [tokens, rotary]
    cache: Floats,  # [2, kv_heads, blocks, BLOCK_SIZE, dim]
    sinks: Floats | None = None,  # [heads]
) -> Floats:
    """Write the keys and values of all spans to the cache, and then let their queries attend."""
    config = layer.config
    heads, kv_heads = config.heads, 0 if config.shares_kv else config.kv_heads
    turned = _rotated(qkv[:, : heads + kv_heads], angles)
    if kv_heads:
        _store(layer, spans, turned[:, heads:], qkv[:, heads + kv_heads :][:, :kv_heads], cache)
    q = turned[:, :heads] * np.float32(layer.scale)
    out, token = np.empty_like(q), 0
    for span in spans:
        end = span.start + len(span.tokens)
        skipped = max(0, span.start - layer.window + 1) // BLOCK_SIZE
        known = _gathered(cache, layer.table(span)[skipped : blocks_for(end)])
        for start in range(span.start, end, QUERIES):
            own = slice(token, token := token + min(QUERIES, end - start))
            out[own] = _mixed(q[own], start - skipped * BLOCK_SIZE, known, layer, sinks)
    return out


def _store(layer: Layer, spans: Sequence[Span], k: Floats, v: Floats, cache: Floats) -> None:
    if not (finite := np.isfinite(v)).all():  # masks hide keys, but 0 * NaN is NaN
        k, v = np.where(finite, k, np.nan), np.where(finite, v, 0)
    places = [
        table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE
        for span, table in zip(spans, map(layer.table, spans), strict=True)
        for at in range(span.start, span.start + len(span.tokens))
    ]
    rows = cache.reshape(*cache.shape[:2], -1, cache.shape[4])
    rows[0][:, places], rows[1][:, places] = k.swapaxes(0, 1), v.swapaxes(0, 1)


def _rotated(x: Floats, angles: Floats | None) -> Floats:
    if angles is None:
        return x
    half = angles.shape[1] // 2
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=2)


def _gathered(cache: Floats, blocks: Sequence[int]) -> Floats:
    """[2, kv_heads, positions, dim]. Blocks that follow one another need no copy."""
    first, end = blocks[0], blocks[0] + len(blocks)
    in_order = list(blocks) == list(range(first, end))
    taken = cache[:, :, first:end] if in_order else cache.take(blocks, axis=2)
    return taken.reshape(*cache.shape[:2], -1, cache.shape[4])


def _mixed(q: Floats, start: int, known: Floats, layer: Layer, sinks: Floats | None) -> Floats:
    """The results of queries [tokens, heads, dim] at the positions from `start` on."""
    (count, heads, dim), kv_heads = q.shape, known.shape[1]
    window, cap = layer.window, layer.config.attention_cap
    first, end = max(0, start - window + 1), start + count
    keys, values = known[:, :, first:end]
    scores = q.swapaxes(0, 1).reshape(kv_heads, -1, dim) @ keys.swapaxes(1, 2)
    if cap:
        scores = np.tanh(scores / cap) * cap
    if count > 1:
        behind = np.arange(start, end)[:, None] - np.arange(first, end)
        hidden = (behind < 0) | (behind >= window)
        np.copyto(scores.reshape(heads, count, -1), -np.inf, where=hidden)
    scores -= (best := scores.max(axis=2, keepdims=True))
    weights = np.exp(scores, out=scores)
    totals = weights.sum(axis=2, keepdims=True)
    if sinks is not None:
        totals += np.exp(sinks.repeat(count).reshape(best.shape) - best)
    mixed: Floats = weights @ values / totals
    return mixed.reshape(heads, count, dim).swapaxes(0, 1)
