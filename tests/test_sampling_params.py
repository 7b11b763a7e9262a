import pytest

from trtgen.sampling_params import SamplingParams


def resolve(generation=None, **given):
    return SamplingParams.resolve(given, generation or {}, vocabulary=100)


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
        ("logit_bias", {1: float("nan")}),
        ("seed", 2**64),
        ("stop", ""),
        ("stop", [5]),
        ("stop_token_ids", 5),
        ("ignore_eos", "no"),
        ("logprobs", 21),
        ("max_tokens", 5),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        resolve(**{name: value})
