"""Stored responses."""

import time

import openai
import pytest

from tests.checkpoints import HI
from tests.serve.servers import call
from trtgen.serve import limits
from trtgen.serve.errors import ApiError
from trtgen.serve.responses_api.store import ResponseStore, StoredResponse, item_id

TOOL = {"type": "function", "name": "look", "parameters": {"type": "object"}}


@pytest.fixture
def responses(scripted_server):
    with scripted_server.client() as client:
        yield client.responses


@pytest.mark.parametrize("streamed", [False, True])
def test_references_give_the_prompt_that_the_whole_conversation_gives(responses, script, streamed):
    def ask(answer, **fields):
        script.say(answer)
        response = responses.create(model="model", tools=[TOOL], stream=streamed, **fields)
        return list(response)[-1].response if streamed else response

    first = ask("<think>Hm.</think>I look." + call("look"), input="Hi", instructions="Only once.")
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Sun."}
    ask("", input=[*HI, *first.output, result])
    expected = script.prompt()
    assert "I look." in expected and "Sun." in expected

    # The Vercel AI SDK sends its second turn like this.
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    ask("", input=[*HI, *references[:2], {"id": references[2]["id"]}, result])
    assert script.prompt() == expected
    second = ask("Fine.", previous_response_id=first.id, input=[result])
    assert script.prompt() == expected and second.previous_response_id == first.id

    assert responses.retrieve(first.id).output == first.output
    responses.delete(first.id)
    ask("", previous_response_id=second.id, input="Thanks")
    assert script.prompt().startswith(expected + "Fine.<|im_end|><|im_start|>user\nThanks")
    with pytest.raises(openai.NotFoundError, match="was not found"):
        ask("", input=references)


def test_nothing_is_found_without_store_or_with_another_key(responses, script, scripted_server):
    def assert_unknown(responses, response):
        with pytest.raises(openai.BadRequestError) as raised:
            responses.create(model="model", input="Hi", previous_response_id=response.id)
        assert raised.value.code == "previous_response_not_found"
        for attempt in (
            lambda: responses.create(model="model", input=[{"id": response.output[0].id}]),
            lambda: responses.retrieve(response.id),
            lambda: responses.delete(response.id),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt()

    script.say("A secret", "A secret")
    before = scripted_server.metric("stored_bytes")
    assert_unknown(responses, responses.create(model="model", input="Hi", store=False))
    assert scripted_server.metric("stored_bytes") == before
    stored = responses.create(model="model", input="Hi")
    with scripted_server.client("another key") as other:
        assert_unknown(other.responses, stored)
    assert responses.retrieve(stored.id).output_text == "A secret"


def entry(name, size):
    return StoredResponse(f"resp_{name}", b"{}", b"{}", {item_id("msg", name, 0): bytes(size)})


def test_the_store_is_bounded_in_size_and_in_age(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_BYTES", 25_000)
    store = ResponseStore()
    for name, size in {"a": 10_000, "b": 10_000, "c": 10_000, "huge": 30_000}.items():
        store.add("owner", entry(name, size))
    assert 20_000 < store.num_bytes <= 25_000
    assert store.look_up("owner", ["msg_b_0", "resp_c"]).keys() == {"msg_b_0", "resp_c"}
    for dropped in "resp_a", "resp_huge":
        with pytest.raises(ApiError, match="not found"):
            store.get("owner", dropped)
    with pytest.raises(ApiError, match="pass 8 MiB"):
        store.look_up("owner", ["msg_b_0"] * 1000)
    store._responses.expire(time.monotonic() + limits.STORE_SECONDS)
    assert store.num_bytes == 0
