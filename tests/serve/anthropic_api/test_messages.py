"""The Messages API, as Anthropic's client reads it and as Claude Code uses it."""

import json

import anthropic
import pytest

from tests.checkpoints import HI
from tests.serve.servers import KEY, call
from tests.serve.ships import Ship
from trtgen.kernels.span import BLOCK_SIZE

REQUEST = {"model": "model", "max_tokens": 200, "messages": HI}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "Read", "description": "Reads a file.", "input_schema": SCHEMA}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def client_of(server, **credentials):
    client = anthropic.Anthropic(base_url=server.url, max_retries=0, timeout=120, **credentials)
    client._strict_response_validation = True
    return client


@pytest.fixture
def client(scripted_server):
    with client_of(scripted_server, api_key=KEY) as client:
        yield client


@pytest.fixture
def both_ways(client, script):
    """Return the whole message. The client's own sum of the events must be equal to it."""

    def summary(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    def ask(answer, **fields):
        script.say(answer, answer)
        whole = client.messages.create(**REQUEST | fields)
        with client.messages.stream(**REQUEST | fields) as stream:
            assert summary(stream.get_final_message()) == summary(whole)
        return whole

    return ask


def text(content, **others):
    return {"type": "text", "text": content, **others}


def test_text_and_its_endings(both_ways, script):
    def ending(**fields):
        message = both_ways('A "語" END B', **fields)
        return [block.text for block in message.content], message.stop_reason, message.stop_sequence

    assert ending(system="Be brief.") == (['A "語" END B'], "end_turn", None)
    assert script.prompt().startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert ending(stop_sequences=["B", "END"]) == (['A "語" '], "stop_sequence", "END")
    assert ending(max_tokens=1) == (["A"], "max_tokens", None)
    assert ending(max_tokens=0) == ([], "max_tokens", None)


def test_a_turn_with_thinking_a_call_and_its_result(both_ways, script):
    fields = {"tools": [READ, WEB_SEARCH], "thinking": {"type": "adaptive"}}
    message = both_ways("Hm.</think>I look." + call("Read", path="a"), **fields)
    thinking, said, use = message.content
    assert (thinking.thinking, said.text, message.stop_reason) == ("Hm.", "I look.", "tool_use")
    assert (use.name, use.input) == ("Read", {"path": "a"})
    assert "Reads a file." in script.prompt() and "web_search" not in script.prompt()

    result = {"type": "tool_result", "tool_use_id": use.id, "content": "No a.", "is_error": True}
    messages = [
        *HI,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result, text("Go on.")]},
    ]
    assert both_ways("</think>Gone.", messages=messages, **fields).content[0].text == "Gone."
    turns = f"I look.{call('Read', path='a')}<|im_end|><|im_start|>tool{use.id}\nError: No a."
    assert f"{turns}<|im_end|><|im_start|>user\nGo on." in script.prompt()


def test_thinking_is_off_unless_it_is_asked_for(both_ways, script):
    for fields, opening in [
        ({}, "<think></think>"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, "<think></think>"),
        ({"output_config": {"effort": "low"}}, "<think>\n"),
    ]:
        both_ways("", **fields)
        assert script.prompt().endswith(f"assistant\n{opening}")


def test_the_budget_closes_the_thinking(client, speller):
    q = speller.convert_tokens_to_ids("Q")
    fields = {"max_tokens": 12, "thinking": {"type": "enabled", "budget_tokens": 3}}
    message = client.messages.create(extra_body={"logit_bias": {q: 100}}, **REQUEST | fields)
    assert message.content[0].thinking == "QQQ" and set(message.content[1].text) == {"Q"}


def test_a_last_message_of_the_assistant_is_continued(both_ways, script):
    both_ways("oy", messages=[*HI, {"role": "assistant", "content": "Ah"}])
    assert script.prompt().endswith("assistant\nAh")


def test_a_schema_and_a_demanded_call_are_enforced(client):
    greedy = REQUEST | {"extra_body": {"temperature": 0}}
    assert isinstance(client.messages.parse(output_format=Ship, **greedy).parsed_output, Ship)
    schema = Ship.model_json_schema() | {"additionalProperties": False}
    greedy["tools"] = [READ, {"name": "launch", "input_schema": schema}]
    greedy["tool_choice"] = {"type": "tool", "name": "launch"}
    whole = client.messages.create(**greedy)
    assert Ship(**whole.content[0].input)
    cut = client.messages.create(**greedy | {"max_tokens": whole.usage.output_tokens - 8})
    assert cut.stop_reason == "max_tokens" and isinstance(cut.content[0].input, dict)


def test_claude_code_s_second_turn_finds_the_first_in_the_cache(client, script):
    def turn(version, messages):
        """This has the shape of Claude Code's requests."""
        cached = {"cache_control": {"type": "ephemeral"}}
        return {
            "model": "model",
            "system": [
                text(f"x-anthropic-billing-header: cc_version={version}; cc_entrypoint=cli;"),
                text("You help with code. " * 20, **cached),
            ],
            "messages": messages,
            "tools": [READ, READ | {"name": "Fetch", "defer_loading": True}],
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        }

    def ask(request):
        others = {"max_tokens": 32000, "metadata": {"user_id": "{}"}}
        with client.beta.messages.stream(**request, **others) as stream:
            return stream.get_final_message()

    script.say("</think>" + call("Read", path="a"), "</think>Done.")
    messages = [*HI, {"role": "system", "content": [text("It is Linux.")]}]
    first = ask(turn("1.a", messages))
    assert "It is Linux." in script.prompt() and "Fetch" not in script.prompt()
    count = client.beta.messages.count_tokens(**turn("1.b", messages)).input_tokens
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == count

    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": [text("A")]}
    messages += (
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    )
    usage = ask(turn("1.c", messages)).usage
    assert usage.cache_read_input_tokens > count - 2 * BLOCK_SIZE > BLOCK_SIZE
    total = client.beta.messages.count_tokens(**turn("1.d", messages)).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == total


def test_the_conversation_changes_which_tools_are_offered(client, script):
    def offered(*blocks, others=()):
        script.say("")
        tools = [READ, READ | {"name": "Fetch", "defer_loading": True}, *others]
        messages = [{"role": "user", "content": [text("Hi"), *blocks]}]
        client.messages.create(**REQUEST | {"tools": tools, "messages": messages})
        return {name for name in ("Read", "Fetch", "New") if f'"{name}"' in script.prompt()}

    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": tool}

    found = [{"type": "tool_reference", "tool_name": "Fetch"}]
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    both = {"Read", "Fetch"}
    assert offered({"type": "tool_result", "tool_use_id": "a", "content": found}) == both
    assert offered(others=[search]) == both
    assert offered(change("addition", name="Fetch"), change("removal", name="Read")) == {"Fetch"}
    assert offered(change("addition", definition=READ | {"name": "New"})) == {"Read", "New"}


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (saying(IMAGE), "no vision encoder"),
        (saying({"type": "document", "source": {"type": "text"}}), "content.0.type .*document"),
        (saying({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), "image"),
        (saying({"type": "tool_result"}), "messages.0.content.0.tool_use_id is required"),
        (saying({"type": "tool_use", "id": "a", "name": "f", "input": {}}), "role user"),
        (saying(text("a" * 5000)), "prompt is too long"),
        ({"tools": [{"name": "f"}]}, "tools.0.input_schema is required"),
        ({"tools": [WEB_SEARCH], "tool_choice": {"type": "any"}}, "built-in tool .*web_search"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management"),
    ],
)
def test_what_cannot_be_done_is_a_400_that_names_it(client, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as raised:
        client.messages.create(extra_body=fields, **REQUEST)
    assert raised.value.body["type"] == "error"
    assert raised.value.body["error"]["type"] == "invalid_request_error"


def test_an_error_in_a_stream(client):
    dead_end = {"regex": "a{20}b", "bad_words": ["b"]}
    stream = client.messages.create(stream=True, extra_body=dead_end, **REQUEST)
    with pytest.raises(anthropic.APIStatusError, match="No token is allowed"):
        list(stream)


def test_the_key_is_taken_from_either_header(spelling_server):
    both = {"auth_token": KEY, "default_headers": {"x-api-key": "left over"}}
    for credentials in {"api_key": KEY}, {"auth_token": KEY}, both:
        with client_of(spelling_server, **credentials) as client:
            assert client.messages.count_tokens(model="model", messages=HI).input_tokens
    with (
        client_of(spelling_server, api_key="wrong") as client,
        pytest.raises(anthropic.AuthenticationError) as raised,
    ):
        client.messages.create(**REQUEST)
    assert raised.value.body["error"]["type"] == "authentication_error" and raised.value.request_id
    status, body = spelling_server.fetch(
        "/v1/messages", json.dumps(REQUEST | {"model": "a"}).encode()
    )
    assert (status, json.loads(body)["error"]["type"]) == (404, "not_found_error")
