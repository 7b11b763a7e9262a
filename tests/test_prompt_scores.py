"""The log-probabilities of a prompt's own tokens, through a Generator with a random model."""

import asyncio

import pytest
import torch

from tests.checkpoints import assert_greedy, logits_of, random_tokens
from trtgen import TrtgenError


@pytest.mark.parametrize("new", [0, 3])
def test_prompt_scores_are_those_of_transformers(tiny, model, new):
    prompts = [random_tokens(length, length) for length in (1, 2, 65, 66, 300)]
    tiny.generate(prompts, max_new_tokens=1)  # the prefix cache must not hide any position
    results = tiny.generate(prompts, prompt_logprobs=2, max_new_tokens=new, logit_bias={5: 0.0})
    for prompt, result in zip(prompts, results, strict=True):
        expected = torch.tensor(logits_of(model, prompt)).log_softmax(-1)[:-1]
        (first, *scores), (nothing, *best) = result.prompt_logprobs, result.prompt_top_logprobs
        assert first is nothing is result.logprobs is None
        assert scores == pytest.approx(expected[range(len(expected)), prompt[1:]], abs=1e-3)
        for ours, row in zip(best, expected, strict=True):
            assert list(ours.values()) == pytest.approx(row.topk(2).values, abs=1e-3)
            assert list(ours.values()) == pytest.approx(row[list(ours)], abs=1e-3)
        assert (len(result.token_ids), result.finish_reason) == (new, "length")
        if new:
            assert_greedy(model, prompt, result.token_ids)


def test_a_long_prompt_is_scored_beside_sequences_that_decode(tiny, model):
    """On a GPU the head runs several times in a step, the last time for one row or for a few."""
    rows = tiny._loop.executor.limits.max_rows
    for length in (4 * rows, 4 * rows + 30):
        prompt, others = random_tokens(length, length), [[5], [6]]
        scored = {"prompt": prompt, "prompt_logprobs": 1, "max_new_tokens": 2}
        *decoded, result = tiny.generate([*others, scored], max_new_tokens=12)
        expected = torch.tensor(logits_of(model, prompt)).log_softmax(-1)[:-1]
        scores, best = expected[range(length - 1), prompt[1:]], expected.max(1).values
        assert result.prompt_logprobs[1:] == pytest.approx(scores, abs=1e-3)
        tops = [value for top in result.prompt_top_logprobs[1:] for value in top.values()]
        assert tops == pytest.approx(best, abs=1e-3)
        for given, answer in zip([*others, prompt], [*decoded, result], strict=True):
            assert_greedy(model, given, answer.token_ids)


def test_a_prompt_that_fills_the_context_is_scored(tiny):
    result = asyncio.run(tiny.agenerate(random_tokens(tiny.max_context), prompt_logprobs=0))
    assert len(result.prompt_logprobs) == tiny.max_context and not result.token_ids
    with pytest.raises(TrtgenError, match="Use generate"):
        tiny.stream([5], prompt_logprobs=0)
