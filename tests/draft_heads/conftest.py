from functools import cache

import pytest

from tests.draft_heads.checkpoints import write_case
from trtgen import build


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """For a case, the target's engine folder and the value of `speculate`."""

    @cache
    def build_case(case, dtype="float32", quantize=None):
        folder = tmp_path_factory.mktemp(case)
        checkpoint, speculate = write_case(case, folder)
        settings = {"dtype": dtype, "quantize": quantize, "max_context": 256, "max_batch": 3}
        return build(checkpoint, folder / "engine", **settings), speculate

    return build_case
