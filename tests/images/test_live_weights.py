"""New weights for a model with a vision encoder."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from tests.checkpoints import with_permuted_axes
from tests.images.checkpoints import CASES
from tests.images.pictures import noise, user
from trtgen import Generator

PROMPT = list(range(20, 40))
PICTURES = [noise(40, 30)]
MESSAGES = [user("Look:", *PICTURES, "What is it?")]


def trained_further(made):
    model = deepcopy(made.model)
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data *= 1 + 0.3 * torch.randn_like(parameter)
    return made._replace(model=model)


def check_update(made, device):
    later = trained_further(made)
    with Generator(made.engine, device, max_context=512, max_batch=2) as generator:
        tokens = generator.encode(MESSAGES)
        generator.chat(MESSAGES, max_new_tokens=1)  # The image's features are now cached.
        generator.sleep()
        generator.update_weights(later.model.state_dict())
        generator.wake()
        expected = later.logits(tokens, PICTURES)
        np.testing.assert_allclose(generator.logits(MESSAGES), expected, atol=2e-3)


@pytest.mark.parametrize("case", CASES)
def test_an_update_reaches_the_encoder(tiny, case):
    check_update(tiny(case), "cpu")


@pytest.mark.gpu
def test_an_update_reaches_the_encoder_on_a_gpu(tiny):
    check_update(tiny("qwen3_vl"), "cuda")


def test_a_bad_tensor_of_the_encoder_changes_nothing(tiny):
    made = tiny("qwen3_vl")
    tensors = trained_further(made).model.state_dict()
    name = "model.visual.blocks.1.attn.qkv.weight"
    with Generator(made.engine, "cpu") as generator:
        before = generator.logits(MESSAGES)
        for change, message in [
            ({name: tensors[name][1:]}, "qkv.weight does not fit"),
            ({name: tensors[name].T}, r"must be \[48, 48\]"),
            ({name: tensors[name] * np.nan}, "qkv.weight does not fit.*NaN"),
            ({name + "s": tensors[name]}, "no tensor 'model.visual.blocks.1.attn.qkv.weights'"),
        ]:
            with pytest.raises(ValueError, match=message):
                generator.update_weights(tensors | change)
        np.testing.assert_array_equal(generator.logits(MESSAGES), before)

        text_before = generator.logits(PROMPT)
        generator.update_weights({name: tensors[name]})
        np.testing.assert_array_equal(generator.logits(PROMPT), text_before)
        assert np.abs(generator.logits(MESSAGES) - before).max() > 0.01


@pytest.mark.parametrize("case", CASES)
def test_an_encoder_refuses_a_tensor_with_its_axes_in_another_order(tiny, case):
    made = tiny(case)
    arrays = {name: tensor.numpy() for name, tensor in made.model.state_dict().items()}
    with Generator(made.engine, "cpu", max_context=512, max_batch=2) as generator:
        for name, wrong in with_permuted_axes(arrays):
            if "language_model" not in name and "text_model" not in name:
                with pytest.raises(ValueError, match=r"not fit|differs"):
                    generator.update_weights(arrays | {name: wrong})
                    pytest.fail(f"{name} was taken as {wrong.shape}.")


def test_an_absent_encoder_ignores_its_tensors(tiny):
    made = tiny("gemma3")
    later = trained_further(made)
    with Generator(made.engine, "cpu", images=False) as generator:
        generator.update_weights(later.model.state_dict())
        np.testing.assert_allclose(generator.logits(PROMPT), later.logits(PROMPT, []), atol=2e-3)
