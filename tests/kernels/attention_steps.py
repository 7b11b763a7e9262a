"""Shapes and random inputs for the tests of the paged attention kernels."""

from array import array
from dataclasses import replace

import numpy as np

from tests.kernels.configs import config_of
from tests.kernels.runners import step_inputs
from trtgen.graph.builder import DTYPES
from trtgen.kernels.layers import layers_of, rope_tables
from trtgen.kernels.span import BLOCK_SIZE, Span, blocks_for

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}

TINY_CONFIGS = {
    "multi-head": config_of(2, 2, 16),
    "grouped": config_of(6, 2, 32, rotary_dim=32, threshold=100),
    "multi-query": config_of(20, 1, 8, rotary_dim=8),
    "odd-size": config_of(2, 1, 24, rotary_dim=18, softcap=2.0),
    "sliding": config_of(2, 1, 16, rotary_dim=16, window=70),
    "sinks-and-gate": config_of(6, 2, 16, rotary_dim=16, sinks=True, output_gate=True),
    "shared": replace(
        config_of(4, 2, 16, rotary_dim=16, window=70),
        layers=2,
        attention_scales=[0.3, 0.3],
        sliding_layers=[0, 1],
        by_layer={"shares_kv": [False, True]},
    ),
}
CONFIGS = TINY_CONFIGS | {
    "gpt2": config_of(12, 12, 64),
    "llama": config_of(32, 8, 128, rotary_dim=128),
    "qwen2": config_of(28, 4, 128, rotary_dim=128),
    "phi3": config_of(32, 32, 96, rotary_dim=96, window=2047),
    "gemma2": config_of(8, 4, 256, rotary_dim=256, window=1024, softcap=50.0),
    "gemma4": config_of(8, 1, 512, rotary_dim=512),
    "starcoder": config_of(48, 1, 128),
}
# Each span is given as its first position and its number of tokens.
EDGES = [(0, 1), (63, 1), (64, 1), (65, 1), (700, 1), (0, 2), (0, 65), (62, 3), (1100, 5)]
LONG = [(9000, 1), (127, 1), (128, 1), (0, 300), (5000, 16), (2990, 130)]
DRAFTS = [(0, 3), (60, 16), (64, 1), (330, 7)]
# With this many sequences, the planner splits the longer ones and leaves the shorter ones whole.
DECODING_BATCH = [(start, 1) for start in (0, 9, 63, 64, 70, 130, 200, 333, 512, 900)]


class Step:
    """Random inputs for a step. Blocks are in a random order, and unused cache entries are NaN."""

    def __init__(self, config, dtype, sizes):
        random = np.random.default_rng(0)
        self.dtype = DTYPES[dtype]
        self.layer = layers_of(config)[-1]
        config = self.layer.config
        num_blocks = sum(blocks_for(start + length) for start, length in sizes) + 2
        free_blocks = random.permutation(num_blocks).tolist()
        shape = 2, config.kv_heads, num_blocks, BLOCK_SIZE, config.head_dim
        self.cache = np.full(shape, np.nan, np.float32)
        self.spans = []
        for start, length in sizes:
            end = start + length
            table = array("i", [free_blocks.pop() for _ in range(blocks_for(end))])
            long_rope = end > config.longrope_threshold
            self.spans.append(Span([0] * length, start, table, long_rope=long_rope))
            num_cached = end if config.shares_kv else start
            blocks, offsets = np.divmod(np.arange(num_cached), BLOCK_SIZE)
            cached = random.standard_normal((*shape[:2], num_cached, config.head_dim), np.float32)
            self.cache[:, :, np.take(table, blocks), offsets] = cached.astype(self.dtype)

        self.num_tokens = sum(length for _, length in sizes)
        shape = self.num_tokens, config.qkv_width // config.head_dim, config.head_dim
        self.qkv = random.standard_normal(shape, np.float32).astype(self.dtype)
        self.sinks = np.arange(config.heads).astype(self.dtype)
        self.context = max(start + length for start, length in sizes)
        self.rope_table = rope_tables(config, self.context).get("rope")

    @property
    def cos_sin(self):
        if self.rope_table is None:
            return None
        rows = []
        for span in self.spans:
            first = span.start + (self.context if span.long_rope else 0)
            rows += range(first, first + len(span.tokens))
        return self.rope_table[rows]

    def cache_arrays(self):
        keys, values = np.ascontiguousarray(self.cache.swapaxes(1, 2), self.dtype)
        return {"layers.0.keys": keys, "layers.0.values": values}

    def run(self, runner, planner, launches, mode, span_tokens=16):
        bucket = self.num_tokens, len(self.spans)
        arrays = step_inputs(planner, self.spans, mode, *bucket, self.context, span_tokens)
        width = self.layer.config.attention_width
        arrays |= {
            "qkv": self.qkv,
            "attended": np.full((self.num_tokens, width), np.nan, self.dtype),
            "layer.sinks.weight": self.sinks,
            **self.cache_arrays(),
        }
        if self.rope_table is not None:
            arrays["rope"] = self.rope_table
        return runner(arrays, launches)

    def assert_close(self, actual, expected):
        tolerance = TOLERANCE[self.dtype.name]
        actual = actual.astype(np.float32).reshape(expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)

    def assert_same_cache(self, results):
        stored = np.stack([results["layers.0.keys"], results["layers.0.values"]])
        stored = stored.swapaxes(1, 2).astype(np.float32)
        # Most of a large cache is the same to the bit, which is much quicker to see.
        differs = stored.view(np.uint32) != self.cache.view(np.uint32)
        self.assert_close(stored[differs], self.cache[differs])
