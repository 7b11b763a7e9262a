"""Served and merged adapters for a model with a vision encoder."""

import shutil

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from tests.adapters.trained import dense_modules, tuned
from tests.checkpoints import edit_json
from tests.images.checkpoints import GREEDY
from tests.images.pictures import noise, user
from trtgen import Generator, build
from trtgen.diagnostics.verify import verify
from trtgen.engine.folder import Engine
from trtgen.loading import Loader

PICTURES = [noise(40, 30)]
MESSAGES = [user("Look:", *PICTURES, "What is it?")]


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


def test_a_merged_adapter_in_its_own_folder_inherits_the_image_processor(tiny, tmp_path):
    made = tiny("idefics3")
    adapter = tuned(made.model, tmp_path / "tuned", target_modules=["q_proj"])
    edit_json(adapter.folder / "adapter_config.json", base_model_name_or_path=str(made.checkpoint))
    with Generator(build(adapter.folder, tmp_path / "engine", dtype="float32"), "cpu") as generator:
        expected = made._replace(model=adapter.model).logits(generator.encode(MESSAGES), PICTURES)
        np.testing.assert_allclose(generator.logits(MESSAGES), expected, atol=2e-3)


@pytest.mark.parametrize("text_only", [False, True])
def test_verify_runs_a_merged_adapter_in_the_class_that_it_was_trained_on(
    tiny, text_only, tmp_path
):
    made = tiny("qwen3_5")
    folder = shutil.copytree(made.checkpoint, tmp_path / "tuned")
    model = AutoModelForCausalLM.from_pretrained(folder) if text_only else made.model
    tuned(model, folder)
    engine = Engine(build(folder, tmp_path / "engine", dtype="float32", max_batch=1))
    report = verify(engine, Loader(), length=8)
    assert report.passed and report.comparisons[-1].step == "after an image"
