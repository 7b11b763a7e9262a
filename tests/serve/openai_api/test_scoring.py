"""`echo`, `suffix` and `text_offset`."""

import pytest
import torch

from tests.serve.servers import INFILL

TEXT = "<|im_start|>A text, é and 語, that takes more than one step to score. " * 2
ECHO = {"model": "model", "temperature": 0, "echo": True}
LISTS = "tokens", "token_logprobs", "top_logprobs", "text_offset"


@pytest.fixture
def complete(spelling_server):
    """The choices, to which a stream must add up."""

    def choices(**request):
        with spelling_server.client() as client:
            whole = client.completions.create(**request)
            chunks = [c.choices[0] for c in client.completions.create(stream=True, **request)]
        for choice in whole.choices:
            own = [chunk for chunk in chunks if chunk.index == choice.index]
            assert "".join(chunk.text for chunk in own) == choice.text
            assert [c.finish_reason for c in own if c.finish_reason] == [choice.finish_reason]
            for name in ("tokens", "text_offset") if choice.logprobs else ():
                items = [item for chunk in own for item in getattr(chunk.logprobs, name)]
                assert items == getattr(choice.logprobs, name)
        return whole

    return choices


@pytest.mark.parametrize("new", [0, 1])
def test_echo_gives_the_log_likelihoods_of_transformers(complete, spelling_model, speller, new):
    ids = speller.encode(TEXT)
    with torch.no_grad():
        expected = spelling_model(torch.tensor([ids])).logits[0].log_softmax(-1)
    scores = [None, *expected[range(len(ids) - 1), ids[1:]].tolist(), expected[-1].max().item()]
    response = complete(prompt=[ids, ids[:1]], n=2, logprobs=1, max_tokens=new, **ECHO)
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (
        len(ids) + 1,
        4 * new,
    )
    for choice in response.choices[:2]:
        lists, count = choice.logprobs, len(ids) + new
        assert choice.text.startswith(TEXT) and lists.top_logprobs[0] is None
        assert [len(getattr(lists, name)) for name in LISTS] == [count] * 4
        assert lists.token_logprobs == pytest.approx(scores[:count], abs=2e-3)
        best = [max(top.values()) for top in lists.top_logprobs[1:]]
        assert best == pytest.approx(expected.max(-1).values[: count - 1].tolist(), abs=2e-3)
    for choice in response.choices[2:]:
        assert (
            choice.logprobs.tokens[0] == "<|im_start|>" and len(choice.logprobs.tokens) == 1 + new
        )


def test_offsets_point_into_the_echoed_text(complete, speller):
    for prompt in TEXT, speller.encode(TEXT):
        (choice,) = complete(prompt=prompt, logprobs=0, max_tokens=0, **ECHO).choices
        assert (choice.text, choice.finish_reason) == (TEXT, "length")
        for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
            assert token == "\ufffd" or TEXT.startswith(token, offset)


def test_echo_without_scores(complete, spelling_server):
    assert complete(prompt=TEXT, max_tokens=0, **ECHO).choices[0].text == TEXT
    (choice,) = complete(prompt="Q.", stop=".", extra_body={"ignore_eos": True}, **ECHO).choices
    assert choice.text.startswith("Q.") and choice.logprobs is None
    assert complete(prompt="Q", extra_body={"choices": ["Z"]}, **ECHO).choices[0].text == "QZ"
    assert spelling_server.metric("open_choices") == 0


def test_a_suffix(complete):
    request = {"model": "model", "temperature": 0, "max_tokens": 3, "logprobs": 0}
    ours = complete(prompt="a", suffix="b", **request)
    expected = complete(prompt="{}a{}b{}".format(*INFILL), **request)
    assert ours.usage.prompt_tokens == 5
    scores = [response.choices[0].logprobs.token_logprobs for response in (ours, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize("stop", [None, " xyz"])
def test_offsets_count_characters_of_the_answer(stop, script, scripted_server):
    script.say("😀語 x!")
    with scripted_server.client() as client:
        (choice,) = client.completions.create(
            model="model", prompt="a", logprobs=0, stop=stop
        ).choices
    assert choice.text == "😀語 x!"
    assert choice.logprobs.text_offset == [0, 0, 0, 0, 1, 1, 1, 2, 3, 4, 5]
