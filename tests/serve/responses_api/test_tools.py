"""Codex's kinds of tools, and its conversations."""

import json

import pytest

from tests.serve.servers import call

PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'}


def function(name):
    return {"type": "function", "name": name, "strict": False, "parameters": PARAMETERS}


TOOLS = [
    function("run"),
    {"type": "custom", "name": "patch", "description": "Edits files.", "format": GRAMMAR},
    {"type": "namespace", "name": "goals", "description": "On goals.", "tools": [function("get")]},
    {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": {}},
    {"type": "web_search", "external_web_access": False},
]


def message(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


@pytest.fixture
def ask(scripted_server):
    """Send a request of the shape of Codex's, and return the items from its events."""

    def items(conversation, **fields):
        request = {
            "model": "model",
            "input": conversation,
            "tools": TOOLS,
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "reasoning": {"summary": "auto"},
            "text": {"verbosity": "low"},
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "a thread",
            "extra_body": {"client_metadata": {"turn_id": "1"}, "temperature": 0},
        }
        with scripted_server.client() as client:
            client._strict_response_validation = True
            events = list(client.responses.create(stream=True, store=False, **request | fields))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == events[-1].response.output
        return [item.model_dump(exclude_none=True) for item in done]

    return items


def test_each_kind_of_call_comes_back_in_its_own_form_and_is_valid_as_history(ask, script):
    conversation = [message("developer", "Code."), message("developer", "Safely.")]
    conversation += message("user", "Hi"), message("developer", "Be quick."), message("user", "Go")
    patch = '*** Begin\n+"語"\\'
    calls = [call("patch", input=patch), call("goals__get"), call("tool_search", query="mail")]
    script.say("\n".join(calls), call("mail__send"))
    custom, namespaced, search = ask(conversation)
    prompt = script.prompt()
    assert all(words in prompt for words in ("Be quick.", "*** Begin", "On goals.", '"run"'))
    assert "web_search" not in prompt
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", patch)
    assert (namespaced["type"], namespaced["namespace"]) == ("function_call", "goals")
    assert (namespaced["name"], json.loads(namespaced["arguments"])) == ("get", {})
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "mail"})

    found = {"type": "namespace", "name": "mail", "description": "", "tools": [function("send")]}
    conversation += [
        *(custom, namespaced, search),
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Patched."},
        {"type": "function_call_output", "call_id": namespaced["call_id"], "output": "No goal."},
        {"type": "tool_search_output", "call_id": search["call_id"], "tools": [found]},
    ]
    (sent,) = ask(conversation)
    assert (sent["namespace"], sent["name"]) == ("mail", "send")
    prompt = script.prompt()
    assert "\n".join(calls).replace("\\u8a9e", "語") in prompt
    assert all(words in prompt for words in ("Patched.", "No goal.", "Tools found: mail__send"))


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "custom", "name": "patch"}, "patch"),
        ({"type": "function", "name": "get", "namespace": "goals"}, "get"),
        ({"type": "allowed_tools", "mode": "required", "tools": [TOOLS[4], TOOLS[0]]}, "run"),
    ],
)
def test_tool_choice_is_enforced(ask, choice, name):
    fields = {"reasoning": {"effort": "none"}, "max_output_tokens": 60}
    assert ask("Hi", tool_choice=choice, **fields)[0]["name"] == name


def test_built_in_tools_alone_are_no_tools(ask, script):
    script.say("Hello")
    assert ask("Hi", tools=TOOLS[4:])[0]["content"][0]["text"] == "Hello"
    assert script.prompt().startswith("<|im_start|>user")
