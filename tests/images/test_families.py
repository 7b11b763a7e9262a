"""Each family's vision encoder, and its way into the decoder, against transformers."""

import numpy as np
import pytest

from tests.images.checkpoints import CASES, GREEDY
from tests.images.pictures import noise, user
from trtgen import Generator

PICTURES = [noise(70, 40, seed=1), noise(25, 90, seed=2), noise(17, 17, seed=3)]
MESSAGES = [user("Look:", PICTURES[0], "and", PICTURES[1], PICTURES[2], "What differs?")]


@pytest.mark.parametrize("case", CASES)
def test_logits_and_an_answer_agree_with_transformers(case, tiny):
    model = tiny(case)
    with Generator(model.engine, "cpu") as generator:
        tokens = generator.encode(MESSAGES)
        np.testing.assert_allclose(
            generator.logits(MESSAGES), model.logits(tokens, PICTURES), atol=2e-3
        )
        answer = generator.chat(MESSAGES, max_new_tokens=6, **GREEDY)
    model.assert_greedy(tokens, PICTURES, answer.token_ids)
