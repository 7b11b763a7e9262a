"""Paged attention in NumPy. The CPU executor runs this, and the kernels must agree with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.kernels.attention.cache_dtypes import CACHE_DTYPES
from trtgen.kernels.layers import Layer
from trtgen.kernels.span import BLOCK_SIZE, Span, blocks_for

Floats = NDArray[np.float32]
# [2, kv_heads, blocks, BLOCK_SIZE, row]. A row is a head in FP32, or the bytes of a quantized one.
Cache = NDArray[Any]

# Attending for this many tokens at a time bounds the memory, and skips most masked scores.
TILE_TOKENS = 64


@np.errstate(all="ignore")  # The sampler reports what is not finite.
def attend(
    layer: Layer,
    spans: Sequence[Span],
    qkv: Floats,  # [tokens, heads + 2 * kv_heads or more, head_dim]
    cos_sin: Floats | None,  # [tokens, rotary_dim]
    cache: Cache,
    sinks: Floats | None = None,  # [heads]
    causal: bool = True,
    last_keys: NDArray[np.int32] | None = None,  # [tokens or more]
) -> Floats:
    """Store the keys and values of all spans in the cache, and then attend for their queries.

    Without `causal`, all tokens of a span see each other. With `last_keys`, a token also sees the
    later keys up to that position.
    """
    config = layer.config
    if not config.shares_kv:
        store_kv(layer, spans, qkv[:, config.heads :], cos_sin, cache)
    queries = _apply_rope(qkv[:, : config.heads], cos_sin) * np.float32(layer.scale)
    out = np.empty_like(queries)
    token = 0
    for span in spans:
        end = span.start + len(span.tokens)
        first_block = max(0, span.start - layer.window + 1) // BLOCK_SIZE
        cached = _gather(cache, layer.table(span)[first_block : blocks_for(end)])
        if layer.kv_cache_dtype:
            cached = CACHE_DTYPES[layer.kv_cache_dtype].dequantize(cached)
        origin = first_block * BLOCK_SIZE
        for start in range(span.start, end, TILE_TOKENS):
            tile = slice(token, token + min(TILE_TOKENS, end - start))
            last = np.arange(start, start + tile.stop - token)
            if not causal:
                last[:] = end - 1
            if last_keys is not None:
                last = np.maximum(last, last_keys[tile])
            out[tile] = _attend_tile(
                layer, queries[tile], start - origin, last - origin, cached, sinks
            )
            token = tile.stop
    return out


@np.errstate(all="ignore")
def store_kv(
    layer: Layer,
    spans: Sequence[Span],
    kv: Floats,  # [tokens, 2 * kv_heads or more, head_dim]: the keys, and then the values
    cos_sin: Floats | None,
    cache: Cache,
) -> None:
    """Apply RoPE to the keys of all spans, and store them and their values in the cache."""
    kv_heads = layer.config.kv_heads
    keys = _apply_rope(kv[:, :kv_heads], cos_sin)
    values = kv[:, kv_heads : 2 * kv_heads]
    finite = np.isfinite(values)
    if not finite.all():
        # The causal mask can hide a key from earlier tokens, but not a value: 0 * NaN is NaN.
        keys = np.where(finite, keys, np.nan)
        values = np.where(finite, values, 0)
    rows: list[int] = []
    for span in spans:
        table = layer.table(span)
        positions = range(span.start, span.start + len(span.tokens))
        rows += (table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in positions)
    entries: Cache = np.stack([keys, values])[:, : len(rows)].swapaxes(1, 2)
    if layer.kv_cache_dtype:
        entries = CACHE_DTYPES[layer.kv_cache_dtype].quantize(np.ascontiguousarray(entries))
    cache.reshape(2, kv_heads, -1, cache.shape[4])[:, :, rows] = entries


def _apply_rope(heads: Floats, cos_sin: Floats | None) -> Floats:
    if cos_sin is None:
        return heads
    half = cos_sin.shape[1] // 2
    cos = cos_sin[:, None, :half]
    sin = cos_sin[:, None, half:]
    first = heads[..., :half]
    second = heads[..., half : 2 * half]
    unrotated = heads[..., 2 * half :]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, unrotated], 2)


def _gather(cache: Cache, blocks: Sequence[int]) -> Cache:
    """Return the blocks as [2, kv_heads, positions, row]. Consecutive ones need no copy."""
    consecutive = range(blocks[0], blocks[0] + len(blocks))
    if list(blocks) == list(consecutive):
        gathered = cache[:, :, consecutive.start : consecutive.stop]
    else:
        gathered = cache.take(blocks, axis=2)
    return gathered.reshape(*cache.shape[:2], -1, cache.shape[4])


def _attend_tile(
    layer: Layer,
    queries: Floats,
    start: int,
    last_visible: NDArray[np.int64],
    cached: Floats,
    sinks: Floats | None,
) -> Floats:
    """Attend for queries [tokens, heads, head_dim], whose own keys are from `start` in `cached`."""
    num_tokens, num_heads, head_dim = queries.shape
    first = max(0, start - layer.window + 1)
    end = last_visible.max() + 1
    keys, values = cached[:, :, first:end]
    scores = queries.swapaxes(0, 1).reshape(len(keys), -1, head_dim) @ keys.swapaxes(1, 2)
    if softcap := layer.config.attention_cap:
        scores = np.tanh(scores / softcap) * softcap
    if num_tokens > 1:
        key_positions = np.arange(first, end)
        hidden = np.arange(start, start + num_tokens)[:, None] - key_positions >= layer.window
        hidden |= key_positions > last_visible[:, None]
        np.copyto(scores.reshape(num_heads, num_tokens, -1), -np.inf, where=hidden)
    row_max = scores.max(axis=2, keepdims=True)
    scores -= row_max
    weights = np.exp(scores, out=scores)
    denominators = weights.sum(axis=2, keepdims=True)
    if sinks is not None:
        denominators += np.exp(sinks.repeat(num_tokens).reshape(row_max.shape) - row_max)
    out: Floats = weights @ values / denominators
    return out.reshape(num_heads, num_tokens, head_dim).swapaxes(0, 1)
