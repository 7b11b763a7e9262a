"""With n-grams or a draft model, a real engine must give the tokens of plain decoding."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.checkpoints import (
    DISTILGPT2,
    VOCABULARY,
    random_tokens,
    real,
    save,
    tiny_model,
    with_tokenizer,
)
from tests.loaders import few_buckets, running_ahead
from trtgen import Generator, build
from trtgen.inputs.processor import mixed_seeds
from trtgen.kernels.sampling.reference import PenaltyState, sample
from trtgen.kernels.sampling.sampler import Sampler
from trtgen.kernels.slots.reference import match_ngrams
from trtgen.kernels.span import Span, own_blocks
from trtgen.sampling_params import SamplingParams
from trtgen.step.batch import Batch

SAMPLED = {"temperature": 0.7, "top_p": 0.9, "seed": 1}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": -0.5}
TRAINED = {"original_max_position_embeddings": 40}
FACTORS = {"short_factor": [1 + n / 4 for n in range(8)], "long_factor": [9.0] * 8}
ROPE = {"rope_type": "longrope", "rope_theta": 500.0, **FACTORS, **TRAINED}
LONGROPE = {"partial_rotary_factor": 1.0, "rope_parameters": ROPE, **TRAINED}


def always_speculating(engine, device, speculate):
    """A fixed number of drafts keeps the tests from depending on the device's timing."""
    return running_ahead(engine, device, speculate=speculate, num_draft_tokens=3)


@pytest.fixture(scope="module")
def close_draft(model, tmp_path_factory):
    """It often agrees with the model."""
    draft = copy.deepcopy(model)
    torch.manual_seed(5)  # some noise leaves every draft of a short answer right
    draft.lm_head.weight.data += 0.02 * torch.randn_like(draft.lm_head.weight)
    folder = tmp_path_factory.mktemp("draft")
    return build(save(draft, folder / "model"), folder / "engine", dtype="float32", max_context=64)


@pytest.fixture(scope="module", params=["ngram", "draft"])
def speculating(request, tiny_engine, close_draft, device):
    speculate = "ngram" if request.param == "ngram" else close_draft
    with always_speculating(tiny_engine, device, speculate) as generator:
        yield generator


@pytest.fixture(scope="module")
def twins(tiny_engine, device):
    with always_speculating(tiny_engine, device, tiny_engine) as generator:
        yield generator


def assert_same(results, expected):
    for result, plain in zip(results, expected, strict=True):
        assert (result.token_ids, result.finish_reason) == (plain.token_ids, plain.finish_reason)
        np.testing.assert_allclose(result.logprobs or 0, plain.logprobs or 0, atol=1e-3)
        assert [list(top) for top in result.top_logprobs or []] == [
            list(top) for top in plain.top_logprobs or []
        ]


@contextmanager
def in_lockstep(generator):
    """Finish each step as it is submitted, as the CPU does, so that the host sees every lookup."""
    executor = generator._loop.executor
    submit = executor.submit

    def submit_and_finish(batch):
        submit(batch)
        if generator.device != "cpu":
            with executor.gpu:
                executor.gpu.synchronize()

    with patch.object(executor, "submit", submit_and_finish):
        yield


@pytest.mark.parametrize("threads", [1, 4])
def test_mixed_requests_get_the_plain_tokens(speculating, tiny, threads):
    chance, few = random.Random(threads), dict.fromkeys(range(20, 22), 12)
    requests = [
        {
            "prompt": random_tokens(chance.choice([1, 20, 240, 500, 560]), seed % 5),
            "max_new_tokens": chance.randint(1, 60),
            "logit_bias": few if seed % 6 else {},  # so that the text repeats
            "stop_token_ids": [] if seed % 7 else [21],
            "logprobs": chance.choice([None, 2]),
            **chance.choice([{}, SAMPLED | {"seed": seed}]),
            **chance.choice([{}, PENALTIES]),
        }
        for seed in range(30)
    ]
    expected = [tiny.generate(**request) for request in requests]
    # Timing decides which steps verify drafts, so they are counted in a run that has none.
    with in_lockstep(speculating):
        results = speculating.generate(requests)
    assert_same(results, expected)
    assert sum(0 < (r.timings.acceptance_rate or 0) < 1 for r in results) > 10

    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda request: speculating.generate(**request), requests))
    assert_same(results, expected)
    assert any(result.timings.acceptance_rate for result in results)


def test_rejected_drafts_do_not_reach_the_prefix_cache(speculating, tiny):
    options = {"max_new_tokens": 80, "logit_bias": dict.fromkeys(range(20, 23), 12), **SAMPLED}
    for length in (49, 113):  # the answer's last computed token ends a block
        prompt = random_tokens(length, length)
        answer = speculating.generate(prompt, **options)
        assert 0 < answer.timings.acceptance_rate < 1
        prompt += answer.token_ids
        result = speculating.generate(prompt, max_new_tokens=4, logprobs=0)
        assert result.cached_tokens == len(prompt) - 1
        assert_same([result], [tiny.generate(prompt, max_new_tokens=4, logprobs=0)])


def after(tokens, count):
    return match_ngrams(np.array(tokens), count)[0]


def test_ngrams_propose_what_followed_the_longest_match():
    assert after([1, 2, 3, 9, 2, 4, 1, 2], 3) == [3, 9, 2]
    assert after([2, 3, 2, 4, 2], 5) == [4, 2, 4, 2, 4]
    assert after([7], 2) == [7, 7]
    assert after([0xD800, 0xDC00, 262_143, 0xD800], 2) == [0xDC00, 262_143]


def test_the_device_matches_ngrams_as_numpy_does(tiny_engine, device):
    with always_speculating(tiny_engine, device, "ngram") as generator:
        executor, matches = generator._loop.executor, []
        sampler = Sampler.of(SamplingParams(logit_bias={1: 50}))
        for length, kinds in [(1, 2), (2, 2), (9, 200), (70, 2), (70, 4), (300, 3), (590, 40)]:
            prompt = [token % kinds for token in random_tokens(length, length)]
            table = own_blocks(600)[::-1]
            span = Span(prompt, 0, table, 1, slot=2, sampler=sampler, proposes=True)
            penalties = {2: sampler.penalties(prompt, [])}
            executor.submit(Batch([span], penalties, updates_drafter=True, num_drafts=3))
            assert [sample.token for sample in executor.collect().samples] == [1]
            drafts, found = match_ngrams(np.array([*prompt, 1]), 3)
            assert executor.drafts(2) == (drafts if found else [])
            matches.append(found)
    assert any(matches) and not all(matches)


def test_a_model_that_drafts_for_itself_is_always_right(twins):
    prompts = [random_tokens(length) for length in (5, 240, 100)]
    results = twins.generate(prompts, max_new_tokens=40, **SAMPLED | PENALTIES)
    assert [result.timings.acceptance_rate for result in results] == [1, 1, 1]


def test_a_prefix_hit_covers_the_cache_of_the_draft_model(twins):
    chat = [9, *twins.generate([9], max_new_tokens=100, **SAMPLED).token_ids]
    result = twins.generate(chat + random_tokens(90), max_new_tokens=20, **SAMPLED)
    assert (result.cached_tokens, result.timings.acceptance_rate) == (64, 1)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
@few_buckets()
def test_windows_and_recurrent_states_undo_rejected_drafts(family, device, tmp_path):
    engine = build(
        save(tiny_model(family), tmp_path), dtype="float32", max_context=256, max_batch=3
    )
    prompts = [random_tokens(length, length) for length in (1, 62, 130)]
    options = {"max_new_tokens": 90, "logprobs": 0, "logit_bias": {20: 30, 21: 30}}
    options |= {"temperature": 3, "seed": 1}
    with always_speculating(engine, device, "ngram") as fast, Generator(engine, device) as plain:
        for _ in range(2):  # The second turn resumes from the prefix cache.
            results = fast.generate(prompts, **options)
            assert_same(results, plain.generate(prompts, **options))
            assert all(0 < result.timings.acceptance_rate < 1 for result in results)
    assert results[-1].cached_tokens


def test_a_proposal_that_overflows_harms_nothing(device, tmp_path):
    model = tiny_model("gpt2", tie_word_embeddings=False, n_positions=64)
    draft = save(model, tmp_path / "draft")
    bad = min({*range(2, VOCABULARY)} - {*random_tokens(64)})  # the build does not try it
    model.transformer.wte.weight.data[bad] = 3e38
    model.transformer.ln_f.bias.data[:] = 1
    model.lm_head.weight.data[bad] = -2  # so that only the draft samples it
    engine = build(save(model, tmp_path / "model"), dtype="float32", max_batch=1)
    with always_speculating(engine, device, draft) as fast, Generator(engine, device) as plain:
        options = {"max_new_tokens": 20, "logit_bias": {bad: 20}}
        result = fast.generate([1], **options)
        assert result == plain.generate([1], **options) and result.timings.acceptance_rate == 0


def test_drafts_are_right_on_both_sides_of_the_threshold_of_longrope(device, tmp_path):
    model = tiny_model("phi3", **LONGROPE)
    engine = build(save(model, tmp_path / "model"), dtype="float32", max_context=64, max_batch=2)
    prompts, options = (
        [random_tokens(n) for n in (3, 20, 42)],
        {"max_new_tokens": 50, "logprobs": 0},
    )
    with always_speculating(engine, device, engine) as fast, Generator(engine, device) as plain:
        assert_same(
            results := fast.generate(prompts, **options), plain.generate(prompts, **options)
        )
    assert [result.timings.acceptance_rate for result in results] == [1, 1, 1]


def test_a_draft_without_longrope_keeps_its_rope_table(tiny_engine, tmp_path):
    model = tiny_model("phi3", **LONGROPE)
    engine = build(save(model, tmp_path / "model"), dtype="float32", max_context=64)
    with always_speculating(engine, "cpu", tiny_engine) as fast, Generator(engine, "cpu") as plain:
        assert fast.generate(random_tokens(30)) == plain.generate(random_tokens(30))


@pytest.mark.parametrize("size", [VOCABULARY - 50, VOCABULARY + 50])
@few_buckets((1, 8, 64))
def test_a_draft_may_pad_its_vocabulary_differently(size, device, tmp_path):
    model = tiny_model("gpt2", n_positions=50)
    source = with_tokenizer(save(model, tmp_path / "model"))
    model.resize_token_embeddings(size)
    draft = with_tokenizer(save(model, tmp_path / "draft"))
    engine = build(source, dtype="float32", max_batch=3)
    with always_speculating(engine, device, draft) as fast, Generator(engine, device) as plain:
        for prompts in ([[1], [2], [3] * 45], [[200], [4]]):
            options = {"max_new_tokens": 30, **SAMPLED}
            results = fast.generate(prompts, **options)
            assert_same(results, plain.generate(prompts, **options))
    assert results[1].timings.acceptance_rate > 0


def test_a_draft_that_does_not_fit_is_refused(tmp_path):
    engine = with_tokenizer(save(tiny_model("gpt2"), tmp_path / "model"))
    for draft, cause in [
        (with_tokenizer(save(tiny_model("gpt2"), tmp_path / "a"), "b"), "tokenizers differ"),
        (save(tiny_model("gpt2"), tmp_path / "b"), "tokenizers differ"),
        (with_tokenizer(save(tiny_model("gpt2", n_positions=99), tmp_path / "c")), "99 positions"),
        (tmp_path, '"ngram", "mtp", a draft head or a draft model'),
        (True, '"ngram", "mtp", a draft head or a draft model'),
    ]:
        with pytest.raises(ValueError, match=cause):
            Generator(engine, "cpu", speculate=draft, max_context=100)


def test_a_short_draft_lowers_a_context_that_nobody_chose(tmp_path, caplog):
    engine = save(tiny_model("gpt2"), tmp_path / "model")
    draft = save(tiny_model("gpt2", n_positions=99), tmp_path / "draft")
    with Generator(engine, "cpu", speculate=draft) as generator:
        assert generator.max_context == 99 and "max_context is 99" in caplog.text


REAL_CASES = [
    ("A B C D", {"max_new_tokens": 11}),
    ("1, 2, 3, 4,", {"max_new_tokens": 30, "stop": "9, 1"}),
    ("The harbour was", {"max_new_tokens": 13, **SAMPLED}),
    ("Monday, Tuesday,", {"max_new_tokens": 13, **SAMPLED, **PENALTIES}),
]


def test_distilgpt2_drafts_the_tokens_of_gpt2(real_engine, tmp_path):
    engine = build(real("openai-community/gpt2"), tmp_path, dtype="float32", max_context=64)
    with (
        always_speculating(engine, "cpu", real_engine(DISTILGPT2)) as fast,
        Generator(engine, "cpu") as plain,
    ):
        for prompt, options in REAL_CASES:
            result = fast.generate(prompt, **options)
            assert result == plain.generate(prompt, **options)
            assert result.timings.acceptance_rate > 0


@pytest.mark.gpu
@pytest.mark.parametrize("draft", [None, DISTILGPT2])
def test_in_float16_only_near_ties_fall_differently(real_engine, draft):
    engine, rates = real_engine("openai-community/gpt2"), []
    with always_speculating(engine, "cuda", real_engine(draft) if draft else "ngram") as generator:
        prompts = [generator.encode(prompt) for prompt, _ in REAL_CASES]
        for options in ({}, SAMPLED, SAMPLED | PENALTIES):
            results = generator.generate(prompts, max_new_tokens=300, ignore_eos=True, **options)
            for prompt, result in zip(prompts, results, strict=True):
                logits = generator.logits(prompt + result.token_ids)
                (seed,) = mixed_seeds(SAMPLED["seed"], prompt, crops=(), n=1)
                params = SamplingParams(**options | {"seed": seed})
                penalties = PenaltyState(logits.shape[1], Sampler.of(params).penalties(prompt, []))
                for position, token in enumerate(result.token_ids, len(prompt)):
                    logits[position - 1, token] += 0.1  # with this, it must win
                    assert sample(params, logits[position - 1], position, penalties).token == token
                    penalties.count(token)
                # An answer that repeats no n-gram has no drafts, and so no rate.
                rates.append(result.timings.acceptance_rate or 0)
    assert np.mean(rates) > 0.1
