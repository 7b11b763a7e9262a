"""Schemas, tools, reasoning and templates in chat completions."""

import json

import openai
import pytest

from tests.checkpoints import HI
from tests.serve.ships import LAUNCH, Ship

CHAT = {"model": "model", "temperature": 0, "messages": HI}
BRIEF = CHAT | {"reasoning_effort": "none"}  # or a random model may think without end


def both_ways(agent, **request):
    """The whole response, to which the client's own sum of the chunks must be equal."""

    def summary(response):
        (choice,) = response.choices
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        parts = choice.message.content or None, getattr(choice.message, "reasoning_content", None)
        return *parts, calls, choice.finish_reason, response.usage.completion_tokens_details

    whole = agent.chat.completions.parse(**CHAT | request)
    usage = {"include_usage": True}
    with agent.chat.completions.stream(stream_options=usage, **CHAT | request) as stream:
        assert summary(stream.get_final_completion()) == summary(whole)
    return whole


def test_reasoning_comes_apart_from_the_answer(agent, saying):
    opened_by_it = both_ways(agent, extra_body=saying("<think>", "Q", "</think>", "Z"))
    opened_for_it = both_ways(
        agent, reasoning_effort="low", extra_body=saying("Q", "</think>", "Z")
    )
    for response, tokens in (opened_by_it, 2), (opened_for_it, 1):
        message = response.choices[0].message
        assert (message.reasoning_content, message.content) == ("Q", "Z")
        assert response.usage.completion_tokens_details.reasoning_tokens == tokens


def test_a_typed_answer_follows_the_reasoning(agent, saying):
    steering = {"reasoning_effort": "low", "extra_body": saying("Q", "</think>")}
    message = both_ways(agent, response_format=Ship, **steering).choices[0].message
    assert isinstance(message.parsed, Ship) and message.reasoning_content == "Q"


def test_any_json_object(agent, saying):
    request = BRIEF | {"response_format": {"type": "json_object"}}
    response = agent.chat.completions.create(extra_body=saying("}"), **request)
    assert response.choices[0].message.content == "{}"
    with pytest.raises(openai.BadRequestError, match="only one of response_format and json_schema"):
        agent.chat.completions.create(extra_body={"json_schema": {}}, **request)


def test_a_call_and_its_result(agent, speller):
    named = {"type": "function", "function": {"name": "launch"}}
    (choice,) = both_ways(agent, tools=[LAUNCH], tool_choice=named, **BRIEF).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Ship)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Done."}
    request = CHAT | {"messages": [*HI, choice.message, result], "max_tokens": 0}
    function = {"name": "launch", "arguments": json.loads(call.function.arguments)}
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    expected = speller.apply_chat_template([*HI, turn, result], add_generation_prompt=True)
    assert agent.chat.completions.create(**request).usage.prompt_tokens == len(expected.input_ids)


def test_arguments_stream_after_the_name_and_each_call_has_its_index(agent, speller):
    again = {speller.convert_tokens_to_ids("<tool_call>"): 100, speller.eos_token_id: -100}
    again |= dict.fromkeys(speller.encode(" \t\n"), -50)
    request = BRIEF | {"tools": [LAUNCH], "logit_bias": again, "max_tokens": 250}
    chunks = list(agent.chat.completions.create(stream=True, **request))
    deltas = [delta for chunk in chunks for delta in chunk.choices[0].delta.tool_calls or ()]
    for index in 0, 1:
        first, *rest = (delta for delta in deltas if delta.index == index)
        assert (first.type, first.function.name, bool(first.id)) == ("function", "launch", True)
        assert len(rest) > 5 and {(d.id, d.function.name) for d in rest} == {(None, None)}
        Ship.model_validate_json("".join(delta.function.arguments for delta in rest))
    assert chunks[-1].choices[0].finish_reason == "length"
    one = agent.chat.completions.create(parallel_tool_calls=False, **request).choices[0]
    assert (len(one.message.tool_calls), one.finish_reason) == (1, "tool_calls")


BEGUN = [*HI, {"role": "assistant", "content": "Ahoy"}]
PLAIN = {"type": "function", "function": {"name": "f", "description": "Does it."}}
MARKED = {"type": "function", "function": PLAIN["function"] | {"id": 7}, "cache_control": {}}


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ({"reasoning_effort": "high"}, {"enable_thinking": True}),
        ({"add_generation_prompt": False}, {"add_generation_prompt": False}),
        (
            {"continue_final_message": True},
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
        ({"tools": [MARKED]}, {"tools": [PLAIN]}),
        ({"tools": [PLAIN], "tool_choice": "none"}, {}),
    ],
)
def test_the_prompt_is_the_one_that_transformers_renders(
    agent, spelling_server, speller, fields, arguments
):
    arguments = {"add_generation_prompt": True} | arguments
    ids = speller.apply_chat_template(BEGUN, **arguments).input_ids
    body = json.dumps({"messages": BEGUN} | fields).encode()
    assert json.loads(spelling_server.fetch("/tokenize", body)[1])["tokens"] == ids

    request = {"model": "model", "temperature": 0, "max_tokens": 1}
    chat = agent.chat.completions.create(
        messages=BEGUN, logprobs=True, extra_body=fields, **request
    )
    expected = agent.completions.create(prompt=ids, logprobs=0, **request).choices[0].logprobs
    assert chat.usage.prompt_tokens == len(ids)
    logprob = chat.choices[0].logprobs.content[0].logprob
    assert logprob == pytest.approx(expected.token_logprobs[0], abs=1e-3)
