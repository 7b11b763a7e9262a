"""New weights for the text model beside a vision encoder."""

import numpy as np
import pytest

from tests.images.checkpoints import CASES
from trtgen import Generator

PROMPT = list(range(20, 40))


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_encoder_refuses_new_tensors_and_an_absent_one_ignores_them(tiny, case):
    made = tiny(case)
    tensors = made.model.state_dict()
    refusal = pytest.raises(ValueError, match="cannot change the vision encoder")
    with Generator(made.engine, "cpu") as generator, refusal:
        generator.update_weights(tensors)
    with Generator(made.engine, "cpu", images=False) as generator:
        generator.update_weights({name: 0 * tensor for name, tensor in tensors.items()})
        assert not generator.logits(PROMPT).any()
        generator.update_weights(tensors)
        np.testing.assert_allclose(generator.logits(PROMPT), made.logits(PROMPT, []), atol=2e-3)
