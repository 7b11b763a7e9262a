"""A head that is read wrongly still gives the right text, so these tests compare its drafts."""

from dataclasses import replace

import numpy as np
import pytest

from tests.checkpoints import random_tokens
from tests.draft_heads.checkpoints import CASES, HEADS, NUM_DRAFTS, write_head, write_target
from tests.draft_heads.expected import (
    ANSWER_LENGTH,
    PROMPT_LENGTH,
    expected,
    kept_log_probs,
    prompt,
)
from tests.loaders import each_way, few_buckets, opened, running_ahead
from trtgen import Generator, build
from trtgen.config import LoadConfig
from trtgen.diagnostics.verify_head import draft_logits, proposals
from trtgen.engine import draft_head
from trtgen.engine.folder import Engine
from trtgen.kernels.sampling.sampler import REJECTED
from trtgen.step.drafters.catalog import open_draft_engine

ONE_OF_EACH = ["dflash", "dflash2", "eagle3", "mtp"]
FLOOR = -1000  # It stands for the log-probability of a token that the head cannot choose.
SMALL_CACHE = 1_100_000  # These bytes hold fewer blocks than three sequences need.


def compared(loader, folder, speculate, case):
    """Yield our drafts and log-probabilities with the expected ones, alone and in a batch."""
    engine, wanted = Engine(folder), expected(case)
    head = open_draft_engine(speculate, engine)
    loader = replace(loader, config=LoadConfig(speculate=speculate, num_draft_tokens=NUM_DRAFTS))
    text = prompt() + wanted.answer.tolist()
    with opened(loader, engine, sizes=(1, 64, 384), draft=head) as executor:
        for prompts in [prompt()], [text[: PROMPT_LENGTH + n] for n in (9, 2, 7)]:
            for tokens, drafts, logits in proposals(executor, prompts, NUM_DRAFTS, num_steps=6):
                if tokens == text[: len(tokens)]:
                    index = len(tokens) - PROMPT_LENGTH - 1
                    ours = kept_log_probs(logits).clip(FLOOR)
                    theirs = wanted.log_probs[index, -len(logits) :].clip(FLOOR)
                    yield drafts, wanted.drafts[index].tolist(), ours, theirs


@pytest.mark.parametrize(("loader", "case"), each_way(CASES, on_gpu=ONE_OF_EACH))
def test_draft_logits_are_those_of_the_makers(loader, case, built):
    results = list(compared(loader, *built(case), case))
    assert len(results) >= 18
    for drafts, expected_drafts, ours, theirs in results:
        np.testing.assert_allclose(ours, theirs, atol=5e-3)
        assert drafts == expected_drafts


@pytest.mark.parametrize(
    ("loader", "case"),
    each_way([*ONE_OF_EACH, "speculators-eagle3.1"], on_gpu=["dflash", "eagle3"]),
)
def test_a_head_in_8_bits_beside_a_quantized_target_stays_close(loader, case, built, monkeypatch):
    monkeypatch.setattr(draft_head, "MIN_ROUNDED_WEIGHTS", dict.fromkeys(ONE_OF_EACH, 0))
    folder, speculate = built(case, dtype="float16", quantize="int8")
    assert {"fc", "head"} <= open_draft_engine(speculate, Engine(folder)).precision.packings.keys()
    results = list(compared(loader, folder, speculate, case))
    errors = [np.abs(ours - theirs)[theirs > FLOOR] for *_, ours, theirs in results]
    assert len(results) >= 10 and np.median(np.concatenate(errors)) < 0.5
    assert np.mean([drafts == expected_drafts for drafts, expected_drafts, *_ in results]) > 0.7


@pytest.fixture(scope="module", params=ONE_OF_EACH)
def speculating(request, built, device):
    folder, speculate = built(request.param)
    with few_buckets():
        fast = running_ahead(folder, device, speculate=speculate, num_draft_tokens=NUM_DRAFTS)
    with fast:
        yield request.param, folder, fast


def record_steps(executor, monkeypatch):
    """Return two lists, which get each step's draft logits and its number of new tokens."""
    logits, counts = [], []
    submit, collect = executor.submit, executor.collect

    def recording_submit(batch):
        submit(batch)
        proposes = any(span.proposes for span in batch.spans)
        logits.append(draft_logits(executor, 1, NUM_DRAFTS)[0] if proposes else None)

    def recording_collect():
        output = collect()
        counts.append(sum(sample.token != REJECTED for sample in output.samples))
        return output

    monkeypatch.setattr(executor, "submit", recording_submit)
    monkeypatch.setattr(executor, "collect", recording_collect)
    return logits, counts


def test_a_prefix_hit_covers_the_cache_of_the_head(speculating, monkeypatch):
    """The second block is written by steps that verify, and is then read from the prefix cache."""
    case, _, generator = speculating
    wanted = expected(case)
    logits, counts = record_steps(generator._loop.executor, monkeypatch)
    # This request has the first block's tokens, and another token after them.
    generator.generate([*prompt()[:64], 1, 2, 3], max_new_tokens=1)
    for first in 0, 11:
        text = prompt() + wanted.answer[:first].tolist()
        first_step = len(logits)
        result = generator.generate(text, max_new_tokens=ANSWER_LENGTH - first)
        assert result.token_ids == wanted.answer[first:].tolist()
        indices = first - 1 + np.cumsum(counts[first_step:])
        steps = zip(indices, logits[first_step:], strict=False)
        steps = [
            (index, rows) for index, rows in steps if rows is not None and index < ANSWER_LENGTH
        ]
        assert len(steps) >= 2
        for index, rows in steps:
            theirs = wanted.log_probs[index, -len(rows) :].clip(FLOOR)
            np.testing.assert_allclose(kept_log_probs(rows).clip(FLOOR), theirs, atol=5e-3)
    # With a drafter, only prompts leave snapshots of a recurrent state.
    assert result.cached_tokens == (64 if case == "mtp" else 128)


@few_buckets()
def test_sampled_text_is_that_of_plain_decoding(speculating, device):
    _, folder, generator = speculating
    prompts = [random_tokens(length, length) for length in (1, 63, 200)]
    options = {"max_new_tokens": 50, "temperature": 3, "seed": 1, "repetition_penalty": 1.1}
    with Generator(folder, device) as plain:
        results = generator.generate(prompts, **options)
        assert results == plain.generate(prompts, **options)
    assert any(result.timings.acceptance_rate for result in results)


@pytest.mark.parametrize("case", ["dflash-sliding", "eagle3"])
def test_a_head_drafts_alike_after_preemption_beside_sliding_windows(case, tmp_path):
    layers = {"num_hidden_layers": 8, "layer_types": ["sliding_attention", "full_attention"] * 4}
    checkpoint = write_target(tmp_path / "target", "qwen2", **layers)
    folder = build(checkpoint, tmp_path / "engine", dtype="float32", max_context=192, max_batch=3)
    head = write_head(tmp_path / "head", HEADS[case])
    prompts = [random_tokens(length, length) for length in (50, 55, 60)]
    with Generator(folder, "cpu") as plain:
        wanted = plain.generate(prompts, max_new_tokens=100)
    settings = {"speculate": head, "num_draft_tokens": NUM_DRAFTS}
    with running_ahead(folder, "cpu", **settings) as roomy:
        rates = [r.timings.acceptance_rate for r in roomy.generate(prompts, max_new_tokens=100)]
    with running_ahead(folder, "cpu", kv_cache_memory=SMALL_CACHE, **settings) as tight:
        results = tight.generate(prompts, max_new_tokens=100)
        assert tight._loop.stats().num_preemptions
    assert results == wanted and min(rates) > 0
    np.testing.assert_allclose([r.timings.acceptance_rate for r in results], rates, atol=0.05)
