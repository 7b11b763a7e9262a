"""Speculation must give the tokens of plain decoding, and stop when it does not pay."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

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
from tests.models.test_families import LONGROPE
from tests.runtime.test_sampling import sampler
from trtgen import Generator, build
from trtgen.runtime import sampling, speculation
from trtgen.runtime.cpu.proposer import look_up

SAMPLED = {"temperature": 0.7, "top_p": 0.9, "seed": 1}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": -0.5}


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(speculation, "_may_pay", lambda *_: True)


def running_ahead(engine, device, speculate):
    generator = Generator(engine, device, speculate=speculate)
    generator._scheduler.executor.depth = 4
    return generator


@pytest.fixture(scope="module")
def close_draft(model, tmp_path_factory):
    """It often agrees with the model."""
    draft = copy.deepcopy(model)
    draft.lm_head.weight.data += 0.02 * torch.randn_like(draft.lm_head.weight)
    folder = tmp_path_factory.mktemp("draft")
    return build(save(draft, folder / "model"), folder / "engine", max_context=64, max_batch=1)


@pytest.fixture(scope="module", params=["ngram", "draft"])
def speculating(request, tiny_engine, close_draft, device):
    speculate = "ngram" if request.param == "ngram" else close_draft
    with running_ahead(tiny_engine, device, speculate) as generator:
        yield generator


def assert_same(results, expected):
    for result, plain in zip(results, expected, strict=True):
        assert (result.token_ids, result.finish_reason) == (plain.token_ids, plain.finish_reason)
        np.testing.assert_allclose(result.logprobs or 0, plain.logprobs or 0, atol=1e-3)
        assert [list(top) for top in result.top_logprobs or []] == [
            list(top) for top in plain.top_logprobs or []
        ]


@pytest.mark.parametrize("threads", [1, 4])
def test_mixed_requests_get_the_plain_tokens(speculating, tiny, always, threads):
    chance, few = random.Random(threads), dict.fromkeys(range(20, 24), 12)
    requests = [
        {
            "prompt": random_tokens(chance.choice([1, 20, 240, 500, 560]), seed % 5),
            "max_new_tokens": chance.randint(1, 60),
            "logit_bias": chance.choice([{}, few, few]),  # so that the text repeats
            "stop_token_ids": chance.choice([[], [], [23]]),
            "logprobs": chance.choice([None, 2]),
            **chance.choice([{}, SAMPLED | {"seed": seed}]),
            **chance.choice([{}, PENALTIES]),
        }
        for seed in range(30)
    ]
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda request: speculating.generate(**request), requests))
    assert_same(results, [tiny.generate(**request) for request in requests])
    assert sum(0 < (r.timings.acceptance_rate or 0) < 1 for r in results) > 10


def test_a_cache_that_waits_in_an_idle_row_stays_right(checkpoint, tiny, device, always):
    engine = build(checkpoint, dtype="float32", max_context=192, max_batch=4)
    with running_ahead(engine, device, "ngram") as generator:
        for length in (100, 180):
            prompt = random_tokens(length, length)
            prompt += generator.generate(prompt, max_new_tokens=8).token_ids
            generator.generate([[3], [4]], max_new_tokens=20)
            result = generator.generate(prompt, max_new_tokens=4, logprobs=0)
            assert result.cached_tokens == len(prompt) - 1
            assert_same([result], [tiny.generate(prompt, max_new_tokens=4, logprobs=0)])


def test_ngrams_propose_what_followed_the_longest_match():
    assert look_up(np.array([1, 2, 3, 9, 2, 4, 1, 2]), 3) == [3, 9, 2]
    assert look_up(np.array([2, 3, 2, 4, 2]), 5) == [4, 2, 4, 2, 4]
    assert look_up(np.array([7]), 2) == [7, 7]


def test_the_device_accepts_all_that_it_can(tiny_engine, device, always):
    prompt = [token % 3 for token in random_tokens(60)]
    with running_ahead(tiny_engine, device, "ngram") as generator:
        bias = dict.fromkeys(range(3), 50)
        result = generator.generate(prompt, max_new_tokens=200, logit_bias=bias, **SAMPLED)
        tokens = generator.generate(prompt, max_new_tokens=216, logit_bias=bias, **SAMPLED)
    text, known, accepted = np.array(prompt + tokens.token_ids), 61, []
    while known < 260:
        agree = look_up(text[:known], 15) == text[known : known + 15]
        accepted.append(int(agree.cumprod().sum()))
        known += 1 + accepted[-1]
    assert result.timings.acceptance_rate == pytest.approx(np.mean(accepted) / 15)


def test_a_model_that_drafts_for_itself_is_always_right(tiny_engine, device, always):
    prompts = [random_tokens(length) for length in (5, 240, 100)]
    with running_ahead(tiny_engine, device, tiny_engine) as generator:
        results = generator.generate(prompts, max_new_tokens=40, **SAMPLED | PENALTIES)
    assert [result.timings.acceptance_rate for result in results] == [1, 1, 1]


def test_a_draft_catches_up_on_what_it_missed(tiny_engine, device, monkeypatch):
    def late(_, running, cost):
        return all(len(slot.request.draws) > slot.request.limit - 30 for slot in running)

    monkeypatch.setattr(speculation, "_may_pay", late)
    with running_ahead(tiny_engine, device, tiny_engine) as generator:
        prompts = [random_tokens(3), random_tokens(100)]
        results = generator.generate(prompts, max_new_tokens=200, **SAMPLED)
        monkeypatch.setattr(speculation, "_may_pay", lambda *_: False)
        chat = [9, *generator.generate([9], max_new_tokens=100, **SAMPLED).token_ids]
        monkeypatch.setattr(speculation, "_may_pay", late)
        results.append(generator.generate(chat + random_tokens(90), max_new_tokens=20, **SAMPLED))
    assert results[-1].cached_tokens == 100
    assert [result.timings.acceptance_rate for result in results] == [1, 1, 1]


def test_a_proposal_that_overflows_harms_nothing(device, tmp_path, always):
    model = tiny_model("gpt2", tie_word_embeddings=False, n_positions=64)
    draft = save(model, tmp_path / "draft")
    bad = min({*range(2, VOCABULARY)} - {*random_tokens(64)})  # the build does not try it
    model.transformer.wte.weight.data[bad] = 3e38
    model.transformer.ln_f.bias.data[:] = 1
    model.lm_head.weight.data[bad] = -2  # so that only the draft draws it
    engine = build(save(model, tmp_path / "model"), dtype="float32", max_batch=1)
    with running_ahead(engine, device, draft) as fast, Generator(engine, device) as plain:
        options = {"max_new_tokens": 20, "logit_bias": {bad: 20}}
        assert fast.generate([1], **options) == plain.generate([1], **options)


def test_it_runs_only_while_it_pays(checkpoint, device, tmp_path, monkeypatch):
    engine = build(checkpoint, tmp_path / "engine", max_context=256, max_batch=5)
    monkeypatch.setattr(speculation, "_cost", lambda *_: 2)

    def kinds(generator, prompts, **options):
        executor, seen = generator._scheduler.executor, []
        with monkeypatch.context() as patch:
            decode = executor.decode
            patch.setattr(executor, "decode", lambda s, n: (seen.append(s.kind), decode(s, n)))
            generator.generate(prompts, max_new_tokens=200, **options)
        return seen.count("trial"), seen.count("decode")

    with running_ahead(engine, device, "ngram") as generator:
        repeating = {"logit_bias": {7: 99}}
        assert sum(kinds(generator, [[1]], **repeating)) < 35
        assert sum(kinds(generator, [[1]] * 4, **repeating)) < 35
        assert kinds(generator, [[1]] * 5, **repeating) == (0, 199)
        assert kinds(generator, [[1]], temperature=100, seed=0) == (0, 199)
    stranger = save(tiny_model("gpt2"), tmp_path / "stranger")
    with running_ahead(engine, device, stranger) as generator:
        assert 0 < kinds(generator, [[1]])[0] < 12


def test_it_stops_at_the_threshold_of_longrope(device, tmp_path, always):
    trained = {"original_max_position_embeddings": 40}
    rope = LONGROPE | trained | {"rope_theta": 500.0}
    model = tiny_model("phi3", partial_rotary_factor=1.0, rope_parameters=rope, **trained)
    engine = build(save(model, tmp_path / "model"), dtype="float32", max_context=64, max_batch=2)
    prompts, options = (
        [random_tokens(n) for n in (3, 20, 42)],
        {"max_new_tokens": 50, "logprobs": 0},
    )
    with running_ahead(engine, device, engine) as fast, Generator(engine, device) as plain:
        assert_same(
            results := fast.generate(prompts, **options), plain.generate(prompts, **options)
        )
    assert results[0].timings.acceptance_rate > 0


@pytest.mark.parametrize("size", [VOCABULARY - 50, VOCABULARY + 50])
def test_a_draft_may_pad_its_vocabulary_differently(size, device, tmp_path, always):
    model = tiny_model("gpt2", n_positions=50)
    source = with_tokenizer(save(model, tmp_path / "model"))
    model.resize_token_embeddings(size)
    draft = with_tokenizer(save(model, tmp_path / "draft"))
    engine = build(source, dtype="float32", max_batch=3)
    with running_ahead(engine, device, draft) as fast, Generator(engine, device) as plain:
        for prompts in ([[1], [2], [3] * 45], [[200], [4]]):  # the last row ends up idle and full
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
        (tmp_path, '"ngram" or a draft'),
        (True, '"ngram" or a draft'),
    ]:
        with pytest.raises(ValueError, match=cause):
            Generator(engine, "cpu", speculate=draft)


REAL_CASES = [
    ("A B C D", {"max_new_tokens": 11}),
    ("1, 2, 3, 4,", {"max_new_tokens": 30, "stop": "9, 1"}),
    ("The harbour was", {"max_new_tokens": 13, **SAMPLED}),
    ("Monday, Tuesday,", {"max_new_tokens": 13, **SAMPLED, **PENALTIES}),
]


def test_distilgpt2_drafts_the_tokens_of_gpt2(real_engine, always, tmp_path):
    engine = build(real("openai-community/gpt2"), tmp_path, dtype="float32", max_context=64)
    with (
        Generator(engine, "cpu", speculate=real_engine(DISTILGPT2)) as fast,
        Generator(engine, "cpu") as plain,
    ):
        for prompt, options in REAL_CASES:
            result = fast.generate(prompt, **options)
            assert result == plain.generate(prompt, **options)
            assert result.timings.acceptance_rate > 0


@pytest.mark.gpu
@pytest.mark.parametrize("draft", [None, DISTILGPT2])
def test_in_float16_only_near_ties_fall_differently(real_engine, always, draft):
    engine, rates = real_engine("openai-community/gpt2"), []
    with Generator(engine, "cuda", speculate=real_engine(draft) if draft else "ngram") as generator:
        prompts = [generator.encode(prompt) for prompt, _ in REAL_CASES]
        for options in ({}, SAMPLED, SAMPLED | PENALTIES):
            results = generator.generate(prompts, max_new_tokens=300, ignore_eos=True, **options)
            for prompt, result in zip(prompts, results, strict=True):
                logits = generator.logits(prompt + result.token_ids)
                record = sampler(logits.shape[1], prompt, **options)
                for position, token in enumerate(result.token_ids, len(prompt)):
                    logits[position - 1, token] += 0.1  # with this, it must win
                    assert sampling.sample(record, logits[position - 1], position, 0).token == token
                rates.append(result.timings.acceptance_rate)
    assert np.mean(rates) > 0.1
