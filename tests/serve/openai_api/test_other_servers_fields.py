"""The fields that clients of vLLM and of other servers send."""

import pytest

from tests.checkpoints import HI
from tests.serve.ships import LAUNCH

GREEDY = {"model": "model", "temperature": 0}


def chat(agent, messages=HI, **fields):
    return agent.chat.completions.create(messages=messages, extra_body=fields, **GREEDY)


def test_names_of_options(agent, speller):
    def text(**fields):
        return chat(agent, enable_thinking=False, **fields).choices[0].message.content

    assert text(guided_choice=["Ahoy"], top_k=-1) == "Ahoy"
    assert text(guided_regex="ab") == text(structured_outputs={"regex": "ab"}) == "ab"
    assert text(guided_json={"const": 7}).strip() == "7"
    ending_at_once = {speller.eos_token_id: 100}
    assert chat(agent, min_tokens=3, logit_bias=ending_at_once).usage.completion_tokens == 4


@pytest.mark.parametrize("name", ["max_reasoning_tokens", "thinking_token_budget"])
def test_a_limit_closes_the_thinking(agent, speller, name):
    fields = {name: 2, "logit_bias": {speller.convert_tokens_to_ids("Q"): 100}, "max_tokens": 9}
    message = chat(agent, enable_thinking=True, **fields).choices[0].message
    assert message.reasoning_content == "QQ" and set(message.content) == {"Q"}


def test_token_ids(agent, speller):
    answer = [*speller.encode("ab"), speller.eos_token_id]
    fields = {"return_token_ids": True, "regex": "ab"}
    prompt = speller.apply_chat_template(HI, add_generation_prompt=True, enable_thinking=False)
    whole = chat(agent, enable_thinking=False, **fields)
    assert (whole.prompt_token_ids, whole.choices[0].token_ids) == (prompt.input_ids, answer)
    request = GREEDY | {"messages": HI, "reasoning_effort": "none", "extra_body": fields}
    first, *rest = agent.chat.completions.create(stream=True, **request)
    assert first.prompt_token_ids == prompt.input_ids and not hasattr(rest[0], "prompt_token_ids")
    assert [token for chunk in (first, *rest) for token in chunk.choices[0].token_ids] == answer

    request = GREEDY | {"prompt": [[5], [6, 7]], "echo": True, "extra_body": fields}
    choices = agent.completions.create(**request).choices
    assert [(c.prompt_token_ids, c.token_ids) for c in choices] == [([5], answer), ([6, 7], answer)]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompt_logprobs_are_the_scores_of_echo(agent, spelling_server, max_tokens):
    fields = {"prompt_logprobs": 2, "max_tokens": max_tokens, "ignore_eos": True}
    response = chat(agent, return_token_ids=True, **fields)
    ids = response.prompt_token_ids
    with spelling_server.client() as client:
        echoed = client.completions.create(
            prompt=ids, echo=True, logprobs=0, max_tokens=0, **GREEDY
        )
        (choice,) = client.completions.create(
            prompt=ids, logprobs=0, extra_body=fields, **GREEDY
        ).choices
    expected = echoed.choices[0].logprobs.token_logprobs
    assert len(choice.logprobs.tokens) == response.usage.completion_tokens == max_tokens
    for first, *entries in response.prompt_logprobs, choice.prompt_logprobs:
        own = [entry[str(token)]["logprob"] for token, entry in zip(ids[1:], entries, strict=True)]
        assert [first, *own] == pytest.approx(expected, abs=1e-3)
        for entry in entries:
            best = sorted(entry.values(), key=lambda item: -item["logprob"])
            assert [item["rank"] for item in best[:2]] == [1, 2]


def test_a_refusal_in_the_history_is_text(agent):
    def tokens(**answer):
        messages = [*HI, {"role": "assistant", **answer}, *HI]
        return chat(agent, messages, max_tokens=0, return_token_ids=True).prompt_token_ids

    part = {"type": "refusal", "refusal": "No."}
    assert tokens(content=[part]) == tokens(content=None, refusal="No.") == tokens(content="No.")


def test_allowed_tools(agent):
    other = {"type": "function", "function": {"name": "other"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    fields = {"tools": [LAUNCH, other], "tool_choice": choice, "enable_thinking": False}
    calls = chat(agent, max_tokens=60, **fields).choices[0].message.tool_calls
    assert {call.function.name for call in calls} == {"other"}
