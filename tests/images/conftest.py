from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytest

import trtgen
from tests.images import checkpoints


class Tiny(NamedTuple):
    case: str
    model: Any
    checkpoint: Any
    engine: Any

    def logits(self, tokens, pictures):
        return checkpoints.logits_of(self.case, self.model, tokens, pictures)

    def assert_greedy(self, prompt, pictures, new):
        """Each of `new` is the best token of a fresh pass in transformers, up to rounding."""
        logits = self.logits([*prompt, *new], pictures)[len(prompt) - 1 : -1]
        logits[:, checkpoints.IMAGE] = -np.inf  # `GREEDY` rules this token out.
        assert new
        np.testing.assert_allclose(logits[np.arange(len(new)), new], logits.max(axis=1), atol=2e-3)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function from a case to its model in transformers, its checkpoint and its engine."""

    @cache
    def make(case, dtype="float32"):
        folder = tmp_path_factory.mktemp(case)
        model = checkpoints.tiny_model(case)
        checkpoint = checkpoints.save(case, model, folder / "checkpoint")
        engine = trtgen.build(checkpoint, folder / "engine", dtype=dtype)
        return Tiny(case, model, checkpoint, engine)

    return make
