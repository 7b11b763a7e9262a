"""Comparing an engine's logits with those of a transformers model."""

from array import array

import numpy as np

from tests.checkpoints import (
    logits_of,
    random_tokens,
    save,
)
from tests.loaders import FEW_SIZES, opened
from trtgen import Generator, build
from trtgen.engine.folder import Engine
from trtgen.executor.checks import relative_error, replay, run
from trtgen.kernels.span import Span, blocks_for

CONTEXT = 200  # four blocks
TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
TRAINED = {"original_max_position_embeddings": 32}


def side_by_side(executor, texts):
    """Two texts share each step, in blocks that are out of order. One decodes, then the other."""
    blocks, done = blocks_for(len(texts[0])), [0, 0]
    tables = [array("i", range(2 * blocks - 1 - n, -1, -2)) for n in range(2)]
    for counts in [(40, 24), (23, 40), (1, 1), (1, 62), (1, 1), (62, 1), (1, 1), (1, 1)]:
        spans = [
            Span(text[start : start + count], start, table, count)
            for text, start, table, count in zip(texts, done, tables, counts, strict=True)
        ]
        owners = [0] * counts[0] + [1] * counts[1]
        yield from zip(owners, run(executor, spans), strict=True)
        done = np.add(done, counts).tolist()


def assert_matches(model, folder, loader, dtype, sizes=FEW_SIZES, max_context=CONTEXT, max_batch=2):
    limits = {"max_context": max_context, "max_batch": max_batch}
    engine = Engine(build(save(model, folder / "model"), folder / "engine", dtype=dtype, **limits))
    texts = [random_tokens(max_context, seed) for seed in range(2)]
    expected, tolerance = [logits_of(model, t) for t in texts], TOLERANCE[engine.manifest.dtype]

    def check(step, text, position, logits):
        assert relative_error(logits, expected[text][position]) < tolerance, (step, position)
        assert abs(logits.mean() - expected[text][position].mean()) < tolerance

    with opened(loader, engine, sizes) as executor:
        for step, replayed in replay(executor, texts[0]):
            if engine.config.delta and step != "text":  # a state cannot go back to any position
                break
            for position, logits in replayed:
                check(step, 0, position, logits)
        for text, (position, logits) in side_by_side(executor, texts):
            check("side by side", text, position, logits)


def assert_same_logits(folder, model):
    tokens = random_tokens(70)
    with Generator(build(folder, dtype="float32", max_context=70, max_batch=1), "cpu") as generator:
        assert relative_error(generator.logits(tokens), logits_of(model, tokens)) < 1e-4
