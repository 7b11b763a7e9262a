"""New weights and adapters for a model with a vision encoder."""

import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch

from tests.adapters.trained import dense_modules, tuned
from tests.images.checkpoints import CASES, GREEDY
from tests.images.pictures import noise, user
from trtgen import Generator, build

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


def test_an_absent_encoder_ignores_its_tensors(tiny):
    made = tiny("gemma3")
    later = trained_further(made)
    with Generator(made.engine, "cpu", images=False) as generator:
        generator.update_weights(later.model.state_dict())
        np.testing.assert_allclose(generator.logits(PROMPT), later.logits(PROMPT, []), atol=2e-3)


@pytest.mark.parametrize("case", ["qwen3_vl", "qwen3_5", "gemma4-large"])
def test_an_adapter_of_the_text_model_sees_images(tiny, case, tmp_path):
    made = tiny(case)
    modules = [name for name in dense_modules(made.model) if "language_model.layers" in name]
    adapter = tuned(made.model, tmp_path, target_modules=modules)
    settings = {"adapters": {"it": adapter.folder}, "speculate": "ngram", "num_draft_tokens": 2}
    with Generator(made.engine, "cpu", **settings) as generator:
        tokens = generator.encode(MESSAGES)
        prompts = [MESSAGES, {"prompt": MESSAGES, "adapter": "it"}] * 2
        results = generator.generate(prompts, max_new_tokens=6, **GREEDY)
    references = [made, made._replace(model=adapter.model)] * 2
    for reference, result in zip(references, results, strict=True):
        reference.assert_greedy(tokens, PICTURES, result.token_ids)


@pytest.mark.parametrize(
    ("case", "saved"),
    [("qwen3_vl", "merger"), ("gemma3", "multi_modal_projector"), ("gemma4-small", "embed_vision")],
)
def test_a_merged_adapter_changes_the_encoder_too(tiny, case, saved, tmp_path):
    made = tiny(case)
    modules = [name for name in dense_modules(made.model) if saved not in name]
    folder = shutil.copytree(made.checkpoint, tmp_path / "tuned")
    adapter = tuned(made.model, folder, target_modules=modules, modules_to_save=[saved])
    with Generator(build(folder, tmp_path / "engine", dtype="float32"), "cpu") as generator:
        expected = made._replace(model=adapter.model).logits(generator.encode(MESSAGES), PICTURES)
        np.testing.assert_allclose(generator.logits(MESSAGES), expected, atol=2e-3)
