"""A checkpoint's generation config, against what transformers generates with it."""

import json
import math

import pytest
import torch
from transformers import GenerationConfig

from trtgen import Generator
from trtgen.models.generation import read_generation
from trtgen.sampling_params import SamplingParams

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def greedy(tiny):
    return tiny.generate(PROMPT, max_new_tokens=8).token_ids


@pytest.mark.parametrize(
    "fields",
    [
        lambda t: {"begin_suppress_tokens": [t[0], t[2], 9999]},
        lambda t: {"suppress_tokens": [t[1], t[3], -1, 9999]},
        lambda t: {"bad_words_ids": [[t[1]], [100]], "eos_token_id": 100},
        lambda t: {"bad_words_ids": [[t[2]]], "eos_token_id": t[2]},
        lambda t: {"sequence_bias": [[[t[0]], -math.inf], [[9], 2.5]], "repetition_penalty": 1.3},
        lambda t: {"eos_token_id": [t[2], 9999], "min_new_tokens": 2},
        lambda t: {"eos_token_id": t[2], "min_new_tokens": 3},
        lambda t: {"eos_token_id": t[2], "min_length": 5},
        lambda t: {"eos_token_id": t[2], "min_length": 6},
        lambda t: {"eos_token_id": t[2], "min_length": 9, "min_new_tokens": 1},
        lambda t: {"top_k": -1, "temperature": 0, "top_p": 7, "min_p": "x", "num_beams": None},
        lambda t: {"max_new_tokens": 4.0, "top_k": 5.0, "temperature": -1, "suppress_tokens": []},
    ],
)
def test_the_tokens_of_transformers(fields, greedy, tiny, model, monkeypatch, caplog):
    stored = {"max_new_tokens": 8, "pad_token_id": 0} | fields(greedy)
    expected = model.generate(torch.tensor([PROMPT]), GenerationConfig(**stored))[0, 3:].tolist()
    generation = json.loads(json.dumps(read_generation([{}, stored]), allow_nan=False))
    monkeypatch.setattr(tiny._tokenizer, "generation", generation)
    assert tiny.generate(PROMPT).token_ids == expected
    assert "does not apply" not in caplog.text


@pytest.mark.parametrize("temperature", [0, 1])
def test_min_new_tokens_holds_the_end_back(tiny, temperature):
    options = {"logit_bias": {9: math.inf}, "stop_token_ids": [9], "temperature": temperature}
    for count in (0, 1, 5):
        assert tiny.generate(PROMPT, min_new_tokens=count, **options).token_ids.index(9) == count
    result = tiny.generate(PROMPT, min_new_tokens=10**30, max_new_tokens=3, **options)
    assert result.finish_reason == "length"


def test_a_ban_ends_at_the_same_token_with_speculation(tiny_engine, device):
    options = {"logit_bias": {8: 50, 9: 99}, "eos_token_id": 9}
    with Generator(tiny_engine, device, speculate="ngram") as generator:
        for count in range(20, 25):
            result = generator.generate([8] * 9, min_new_tokens=count, **options)
            assert result.token_ids == [8] * count + [9]
            assert result.timings.acceptance_rate


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("forced_bos_token_id", 0),
        ("forced_eos_token_id", 2),
        ("epsilon_cutoff", 3e-4),
        ("eta_cutoff", 3e-4),
        ("num_beams", 4),
        ("max_length", 50),
        ("bad_words_ids", [[1, 2]]),
        ("sequence_bias", [[[1, 2], 1.0]]),
        ("temperature", 1000),
        ("repetition_penalty", 0.001),
        ("max_new_tokens", math.inf),
    ],
)
def test_what_is_not_applied_is_named(name, value, caplog):
    generation = read_generation([{}, {"do_sample": True, name: value}])
    assert generation == {"do_sample": True}
    assert f"does not apply this checkpoint's {name}={value}" in caplog.text


def test_the_stock_values_of_transformers_give_no_notice(caplog):
    stock = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    params = SamplingParams.resolve({}, read_generation([stock]), 100)
    assert params == SamplingParams(top_k=50)
    assert not caplog.text


def test_the_model_config_gives_tokens_and_stands_in_for_a_missing_file():
    model = {"text_config": {"eos_token_id": 2, "bos_token_id": 1}, "eos_token_id": None}
    model |= {"top_k": 3}
    tokens = {"eos_token_id": [2], "bos_token_id": 1}
    assert read_generation([model]) == tokens | {"top_k": 3}
    assert read_generation([model, {"eos_token_id": None}]) == tokens
