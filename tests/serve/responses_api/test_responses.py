"""The Responses API, as OpenAI's client reads it."""

import json

import openai
import pytest

from tests.checkpoints import HI
from tests.serve.ships import LAUNCH, Ship
from trtgen.serve.responses_api.request import ResponsesBody

REQUEST = {"model": "model", "temperature": 0, "input": "Hi"}
THINK = {"reasoning": {"effort": "low", "summary": "auto"}}
TOOL = {"type": "function", **LAUNCH["function"]}


def both_ways(agent, **request):
    """The whole response and the kinds of events. The deltas must add up to each item."""

    def text_of(item):
        return item.arguments if item.type == "function_call" else item.content[0].text

    def summary(response):
        items = [(item.type, item.status, text_of(item)) for item in response.output]
        return response.status, items, response.usage.output_tokens

    whole = agent.responses.parse(**REQUEST | request)
    with agent.responses.stream(**REQUEST | request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    last = events[-1].response
    assert summary(last) == summary(whole)
    for index, item in enumerate(last.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert "".join(getattr(event, "delta", "") for event in own) == text_of(item)
        assert {getattr(event, "item_id", None) or event.item.id for event in own} == {item.id}
    return whole, [event.type.removeprefix("response.") for event in events]


def test_reasoning_and_text(agent, saying):
    steering = saying("Q", "</think>", "\\")
    response, events = both_ways(agent, instructions="Be brief.", extra_body=steering, **THINK)
    assert (response.output[0].content[0].text, response.output_text) == ("Q", "\\")
    assert (response.status, response.instructions) == ("completed", "Be brief.")
    assert (
        response.usage.output_tokens,
        response.usage.output_tokens_details.reasoning_tokens,
    ) == (4, 1)
    item = "output_item.added content_part.added X.delta X.done content_part.done output_item.done"
    items = [item.replace("X", text) for text in ("reasoning_text", "output_text")]
    assert " ".join(events) == "created in_progress {} {} completed".format(*items)


def test_a_limit_closes_the_reasoning(agent, speller):
    only_q = {"logit_bias": {speller.convert_tokens_to_ids("Q"): 100}}
    reasoning = {"effort": "low", "max_tokens": 2}
    response = agent.responses.create(
        reasoning=reasoning, max_output_tokens=9, extra_body=only_q, **REQUEST
    )
    assert response.output[0].content[0].text == "QQ"
    assert set(response.output_text) == {"Q"}


def test_a_typed_answer(agent):
    response, _ = both_ways(agent, text_format=Ship, reasoning={"effort": "none"})
    assert isinstance(response.output_parsed, Ship)
    assert (response.text.format.type, response.text.format.name) == ("json_schema", "Ship")


def test_a_call_and_its_result(agent, saying):
    named = {"tools": [TOOL], "tool_choice": {"type": "function", "name": "launch"}}
    response, events = both_ways(agent, extra_body=saying("Q", "</think>"), **named, **THINK)
    _, call = response.output
    assert call.name == response.tools[0].name == "launch" and Ship.model_validate_json(
        call.arguments
    )
    assert events.count("function_call_arguments.delta") > 5

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
    again = REQUEST | {"input": [*HI, *response.output, result], "extra_body": saying("^")}
    assert agent.responses.create(**again).output_text == "^"


@pytest.mark.parametrize("limit", [0, 1])
def test_an_answer_that_is_cut_off(agent, saying, limit):
    response, events = both_ways(agent, max_output_tokens=limit, extra_body=saying("Q", "Z"))
    assert (response.output_text, events[-1]) == ("Q" * limit, "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_an_empty_answer_is_still_a_message(agent, saying):
    (message,) = both_ways(agent, extra_body=saying())[0].output
    assert message.content[0].text == ""


def test_a_stream_that_fails(agent, spelling_server):
    dead_end = {"regex": "a{20}b", "bad_words": ["b"]}
    with pytest.raises(openai.APIError, match="No token is allowed"):
        list(agent.responses.create(stream=True, extra_body=dead_end, **REQUEST))
    body = json.dumps(REQUEST | dead_end | {"stream": True}).encode()
    last = json.loads(spelling_server.fetch("/v1/responses", body)[1].rpartition("data: ")[2])
    assert openai.types.responses.ResponseFailedEvent(**last).response.status == "failed"


def test_the_items_of_a_turn_are_one_message():
    calls = [{"type": "function_call", "call_id": c, "name": "f", "arguments": "{}"} for c in "ab"]
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Go."}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Yes", "logprobs": []}]},
        *calls,
        {"type": "function_call_output", "call_id": "a", "output": "1"},
        {"role": "assistant", "content": "One"},
        {"role": "assistant", "content": "Two"},
    ]
    (messages,) = ResponsesBody.parse(json.dumps(REQUEST | {"input": items}).encode()).prompts
    made = [{"id": c, "function": {"name": "f", "arguments": "{}"}} for c in "ab"]
    assert messages == [
        {"role": "system", "content": "Go."},
        {"role": "assistant", "content": "Yes", "reasoning_content": "Hm", "tool_calls": made},
        {"role": "tool", "tool_call_id": "a", "content": "1"},
        *items[-2:],
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous response .*resp_1.* was not found"),
        ({"previous_response_id": "msg_1"}, "previous response .*msg_1.* was not found"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"return_token_ids": True}, "return_token_ids is not supported"),
        ({"input": []}, "input is required"),
        ({"tools": [{"type": "custom"}]}, "tools.0.name is required"),
        *(
            (
                {"tools": [{"type": "web_search"}], "tool_choice": choice},
                "built-in tool .*web_search",
            )
            for choice in ("required", {"type": "web_search"})
        ),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input.0.type is not supported"),
        ({"input": [{"type": "function_call_output"}]}, "input.0.call_id is required"),
        ({"include": ["message.output_text.logprobs"]}, "include is not supported"),
        ({"text": {"verbosity": "terse"}}, "text.verbosity is not supported"),
        *(
            ({"input": [item | {field: [{"type": kind}]}]}, f"input.0.{field}.0.type .*{kind}")
            for kind in ("input_file", "input_audio", "input_video")
            for item, field in (
                ({"role": "user"}, "content"),
                ({"type": "function_call_output", "call_id": "a"}, "output"),
            )
        ),
    ],
)
def test_what_cannot_be_done_is_a_400_that_names_it(agent, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        agent.responses.create(extra_body=fields, **REQUEST)
