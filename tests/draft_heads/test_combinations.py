"""Draft heads beside grammars, images, adapters, a quantized KV cache and new weights."""

import json
import re
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pytest
from peft import PeftModel
from safetensors.numpy import load_file

from tests.adapters.trained import Tuned, dense_modules, tuned
from tests.draft_heads.checkpoints import HEADS, NUM_DRAFTS, with_mtp_layer, write_head
from tests.images import checkpoints as vision
from tests.images.pictures import noise, user
from tests.loaders import few_buckets, running_ahead
from trtgen import Generator, build

CASE = "qwen3_5"  # It has a vision encoder with M-RoPE, a recurrent layer and an MTP layer.
METHODS = ["dflash", "eagle3", "mtp"]
END_OF_TURN = 2
LETTERS = vision.tokenizer(CASE).convert_tokens_to_ids(["c", "f", "x"])
# With this bias a random head is often right. The grammars below forbid the "x" that it proposes.
OPTIONS = {"logit_bias": dict.fromkeys(LETTERS, 15) | {vision.IMAGE: -100}, "logprobs": 0}
OPTIONS |= {"temperature": 1.5, "seed": 1}
PICTURE = noise(70, 40)
QUESTION = [user("abc " * 5, PICTURE, "What does this picture show?")]


class Target(NamedTuple):
    model: Any
    checkpoint: Any
    engine: Any
    adapter: Tuned
    heads: dict

    def speculating(self, method, device="cpu", **settings):
        settings |= {"speculate": self.heads[method], "num_draft_tokens": NUM_DRAFTS}
        return running_ahead(self.engine, device, **settings)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("combinations")
    model = vision.tiny_model(CASE)
    checkpoint = with_mtp_layer(vision.save(CASE, model, folder / "checkpoint"))
    engine = build(checkpoint, folder / "engine", dtype="float32", max_context=192, max_batch=3)
    in_decoder = [name for name in dense_modules(model) if "language_model" in name]
    adapter = tuned(model, folder / "adapter", target_modules=in_decoder)

    vocabulary = {"vocab_size": vision.VOCABULARY}
    dflash = HEADS["dflash"] | vocabulary | {"num_target_layers": 2}
    dflash["dflash_config"] = {"mask_token_id": 200, "target_layer_ids": [0, 1]}
    eagle = deepcopy(HEADS["speculators-eagle3"]) | {"eagle_aux_hidden_state_layer_ids": [0, 1]}
    eagle["transformer_layer_config"] |= vocabulary
    heads = {
        "dflash": write_head(folder / "dflash", dflash),
        "eagle3": write_head(folder / "eagle3", eagle),
        "mtp": "mtp",
    }
    return Target(model, checkpoint, engine, adapter, heads)


def assert_same(results, expected):
    for result, plain in zip(results, expected, strict=True):
        assert (result.token_ids, result.finish_reason) == (plain.token_ids, plain.finish_reason)
        np.testing.assert_allclose(result.logprobs, plain.logprobs, atol=5e-3)


def assert_some_drafts_were_right(results):
    assert all(0 < result.timings.acceptance_rate < 1 for result in results)


def assert_logprobs_of(model, generator, result):
    """Compare an answer to `QUESTION`, and any scores of that prompt, with transformers."""
    prompt = generator.encode(QUESTION)
    tokens = [*prompt, *result.token_ids]
    logits = vision.logits_of(CASE, model, tokens, [PICTURE])[:-1]
    expected = logits[range(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=1)
    ours = (result.prompt_logprobs or [None])[1:] + result.logprobs
    np.testing.assert_allclose(ours, expected[-len(ours) :], atol=2e-3)


@pytest.mark.parametrize("method", METHODS)
@few_buckets()
def test_grammars_hold_for_drafts(method, target, device):
    words = {"type": "string", "pattern": "^[a-h]{12}$"}
    requests = [
        {"prompt": "One", "regex": "[a-h]{20}-[0-9]{2}"},
        {"prompt": "Two", "json_schema": {"type": "array", "prefixItems": [words], "items": False}},
        {"prompt": "Free", "max_new_tokens": 24},
    ]
    requests[1]["json_schema"]["minItems"] = 1
    options = OPTIONS | {"stop_token_ids": [END_OF_TURN], "max_new_tokens": 120}
    with Generator(target.engine, device, images=False) as plain:
        expected = plain.generate(requests, **options)
    with target.speculating(method, device, images=False) as generator:
        results = generator.generate(requests, **options)
    assert_same(results, expected)
    assert_some_drafts_were_right(results)
    assert re.fullmatch(requests[0]["regex"], results[0].text)
    assert re.fullmatch(words["pattern"], json.loads(results[1].text)[0])


@pytest.mark.parametrize("method", METHODS)
def test_an_image_with_an_adapter_scores_and_several_answers(method, target):
    options = OPTIONS | {"max_new_tokens": 16}
    with target.speculating(method, adapters={"it": target.adapter.folder}) as generator:
        scored = generator.chat(QUESTION, prompt_logprobs=0, **options)
        adapted = generator.chat(QUESTION, adapter="it", n=2, **options)
        assert_logprobs_of(target.model, generator, scored)
        for result in adapted:
            assert_logprobs_of(target.adapter.model, generator, result)
    assert len(scored.prompt_logprobs) == scored.prompt_tokens
    assert [result.cached_tokens for result in adapted] == [0, 64]
    assert_some_drafts_were_right([scored, *adapted])


@pytest.mark.parametrize("method", METHODS)
def test_a_quantized_kv_cache_through_preemption_and_sleep(method, target):
    requests = [{"prompt": [user(noise(20, 20, seed), "Well?")]} for seed in range(2)]
    options = OPTIONS | {"max_new_tokens": 70}
    with Generator(target.engine, "cpu", kv_cache_dtype="int8") as plain:
        expected = plain.generate(requests, **options)
    with target.speculating(method, kv_cache_dtype="int8") as generator:
        executor = generator._loop.executor
        executor.limits = replace(executor.limits, num_blocks=3)
        generator.sleep()  # The scheduler that starts after it has the smaller cache.
        generator.wake()
        results = generator.generate(requests, **options)
        assert generator._loop.stats().num_preemptions
    assert_same(results, expected)
    assert_some_drafts_were_right(results)


@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_and_a_head_go_on_with_new_weights(method, target):
    """The checkpoint's `mtp.*` tensors come along, and are not taken for the vision encoder's."""
    trained = deepcopy(target.model)
    for parameter in trained.model.language_model.parameters():
        parameter.data *= 0.9
    stored = load_file(target.checkpoint / "model.safetensors")
    tensors = {name: tensor for name, tensor in stored.items() if name.startswith("mtp.")}
    tensors |= {name: x for name, x in trained.state_dict().items() if "visual" not in name}

    options = OPTIONS | {"adapter": "it", "max_new_tokens": 16}
    with target.speculating(method, adapters={"it": target.adapter.folder}) as generator:
        generator.chat(QUESTION, **options)
        generator.update_weights(tensors)
        result = generator.chat(QUESTION, **options)
        assert_logprobs_of(
            PeftModel.from_pretrained(trained, target.adapter.folder), generator, result
        )
    assert result.cached_tokens == 0
    assert_some_drafts_were_right([result])


def test_a_head_with_one_block_size_does_not_fix_the_number_of_drafts(target):
    with Generator(target.engine, "cpu", speculate=target.heads["dflash"]) as generator:
        executor = generator._loop.executor
        assert executor.drafter.choices == (NUM_DRAFTS,)
        executor.speculative_seconds = lambda *sizes: 1e6  # No draft could pay for this.
        assert generator.generate("One", max_new_tokens=8).timings.acceptance_rate is None
