import inspect
import math
import re
from pathlib import Path

import numpy as np
import pytest
from transformers import GenerationConfig, GenerationMixin

from trtgen import TrtgenError
from trtgen.sampling_params import OPTIONS, OVERRIDES, GivenParams, SamplingParams


def resolve(generation=None, **given):
    return SamplingParams.resolve(given, generation or {}, vocab_size=100)


def test_the_checkpoint_gives_defaults_and_explicit_values_win():
    generation = {"do_sample": True, "temperature": 0.6, "top_k": 1, "eos_token_id": [7, 8]}
    options = resolve(generation, top_p=None)
    assert (options.temperature, options.top_k, options.stop_token_ids) == (0.6, 1, {7, 8})
    options = resolve(generation, top_k=50, temperature=0, ignore_eos=True, stop_token_ids=[9])
    assert (options.temperature, options.top_k, options.stop_token_ids) == (0, 50, {9})


def test_a_bad_default_names_its_source_and_can_be_overridden():
    with pytest.raises(ValueError, match=r"top_k.*comes from the checkpoint"):
        resolve({"top_k": -1})
    assert resolve({"top_k": -1}, top_k=5).top_k == 5


def test_only_do_sample_or_a_temperature_samples(caplog):
    assert resolve({"temperature": 0.6}).temperature == 0
    assert resolve({"do_sample": True}).temperature == 1
    assert resolve(temperature=0.5).top_k == 0
    assert not caplog.text
    assert resolve(top_p=0.9).temperature == 0
    assert "greedy despite top_p" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", -1),
        ("max_new_tokens", 2.5),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_k", "5"),
        ("top_p", 1.5),
        ("repetition_penalty", 0),
        ("logit_bias", {100: 1}),
        *(("logit_bias", bias) for bias in ({-1: 1}, {True: 1}, {"1": 1}, {1.0: 1}, {1: "1"})),
        ("logit_bias", {1: float("nan")}),
        ("seed", 2**64),
        ("stop", ""),
        ("stop", [5]),
        ("stop_token_ids", 5),
        ("ignore_eos", "no"),
        ("logprobs", 21),
        ("max_tokens", 5),
        ("min_new_tokens", -1),
        ("cache_salt", 5),
        ("do_sample", "no"),
        ("eos_token_id", "</s>"),
        ("stop_token_ids", np.array(5)),
        pytest.param("temperature", 10**400, id="too large for a float"),
        pytest.param("logit_bias", {1: -(10**400)}, id="a bias too large for a float"),
        pytest.param("seed", 10**5000, id="too long to print"),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=name) as raised:
        resolve(**{name: value})
    assert isinstance(raised.value, TrtgenError)


def test_the_types_for_callers_and_the_docs_follow_the_declaration():
    assert list(GivenParams.__annotations__) == [*OPTIONS, *OVERRIDES, "pad_token_id", "use_cache"]
    for name, option in (OPTIONS | OVERRIDES).items():
        if option.type in (int, float, bool, int | None, str | None) and name != "json_schema":
            assert GivenParams.__annotations__[name] == option.type | None
    page = (Path(__file__).parents[1] / "docs/python-api.md").read_text()
    table = page.partition("## Options")[2].partition("\n#")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == list(OPTIONS)


def test_arguments_of_transformers_with_an_exact_meaning():
    stored = {"temperature": 0.6, "eos_token_id": 7, "suppress_tokens": [3]}
    assert resolve(stored, do_sample=True).temperature == 0.6
    assert resolve({"temperature": 0}, do_sample=True).temperature == 1
    assert resolve(stored | {"do_sample": True}, do_sample=False, temperature=2).temperature == 0
    assert resolve(stored, eos_token_id=8).stop_token_ids == {8}
    assert resolve(stored, eos_token_id=[8, 9], stop_token_ids=[1]).stop_token_ids == {1, 8, 9}
    assert resolve(stored, suppress_tokens=[4]).logit_bias == {4: -math.inf}
    assert resolve(stored, pad_token_id=7, use_cache=False, num_beams=1) == resolve(stored)
    with pytest.raises(TrtgenError, match="needs a temperature above 0"):
        resolve(do_sample=True, temperature=0)


def test_no_argument_of_transformers_is_taken_for_a_typo():
    names = {*vars(GenerationConfig()), *inspect.signature(GenerationMixin.generate).parameters}
    names = {name for name in names - {"self", "kwargs"} if not name.startswith("_")}
    assert resolve(**dict.fromkeys(names)) == resolve()


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("max_length", "Use max_new_tokens"),
        ("min_length", "Use min_new_tokens"),
        ("num_beams", "decodes greedily"),
        ("attention_mask", "whole output as the prompt"),
        ("temprature", "Did you mean temperature"),
        ("sep_token_id", "The options are max_new_tokens"),
    ],
)
def test_hints(name, hint):
    with pytest.raises(TrtgenError, match=hint):
        resolve(**{name: np.full(2, 4)})


def test_banning_every_token_is_refused():
    others = dict.fromkeys(range(1, 100), -math.inf)
    assert len(resolve(logit_bias=others).logit_bias) == 99
    for generation, given in [
        ({}, {"logit_bias": others | {0: -math.inf}}),
        ({"eos_token_id": 0}, {"min_new_tokens": 1}),
        ({"eos_token_id": 0, "min_length": 5}, {}),
        ({"suppress_tokens": [0]}, {}),
        ({"begin_suppress_tokens": [0]}, {}),
    ]:
        with pytest.raises(TrtgenError, match="Every token is banned"):
            resolve(generation, **{"logit_bias": others} | given)
