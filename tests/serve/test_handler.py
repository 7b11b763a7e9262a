"""What every API does with an answer that masks could not hold to its schema."""

import json

import pytest

from tests.checkpoints import HI

# Masks cannot enforce uniqueItems, so they lead every answer to [1, 1].
PAIR = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
IMPOSSIBLE = PAIR | {"uniqueItems": True}
ROUTES = {
    "completions": {"prompt": "Hi", "max_tokens": 999},
    "chat/completions": {"messages": HI, "reasoning_effort": "none"},
    "responses": {"input": HI, "reasoning_effort": "none"},
    "messages": {"messages": HI},
}
SIGNS_OF_SUCCESS = '"finish_reason":"stop"', "response.completed", "end_turn"


def ask(server, route, **fields):
    body = {"model": "model", "temperature": 0} | ROUTES[route] | fields
    return server.fetch(f"/v1/{route}", json.dumps(body).encode())


@pytest.mark.parametrize("route", ROUTES)
def test_an_invalid_answer_is_an_error_that_names_the_keyword(scripted_server, route):
    status, text = ask(scripted_server, route, json_schema=IMPOSSIBLE)
    assert status == 400 and '"uniqueItems"' in json.loads(text)["error"]["message"], text
    for schema, is_valid in (IMPOSSIBLE, False), (PAIR, True):
        _, text = ask(scripted_server, route, json_schema=schema, stream=True)
        assert any(sign in text for sign in SIGNS_OF_SUCCESS) == is_valid
        assert ("breaks the keyword" in text) != is_valid


def test_the_arguments_of_an_enforced_call_are_validated(scripted_server):
    parameters = {"properties": {"a": IMPOSSIBLE}, "required": ["a"], "additionalProperties": False}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    error = json.loads(ask(scripted_server, "chat/completions", **fields)[1])["error"]
    assert error["code"] == "invalid_answer" and "The call of f breaks" in error["message"]


def test_an_answer_that_is_cut_off_is_not_validated(scripted_server):
    status, text = ask(scripted_server, "completions", json_schema=IMPOSSIBLE, max_tokens=2)
    assert (status, json.loads(text)["choices"][0]["finish_reason"]) == (200, "length")
