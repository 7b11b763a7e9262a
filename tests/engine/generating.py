"""Checking that an engine folder loads and generates."""

from tests.checkpoints import assert_greedy
from trtgen import Generator


def assert_generates(location, model):
    with Generator(location, "cpu") as generator:
        assert_greedy(model, [3, 4], generator.generate([3, 4], max_new_tokens=5).token_ids)
