"""The real server with a real model, driven by OpenAI's client."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import pytest

from tests.checkpoints import ABC, HI, HI_NEXT, NUM
from tests.inputs.templates import TOOLS
from tests.serve.servers import ORIGIN
from trtgen.serve.config import ServerConfig
from trtgen.serve.limits import MAX_BODY_BYTES

GREEDY = {"model": "model", "temperature": 0}


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


def test_chat(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    response = client.chat.completions.create(messages=parts, reasoning_effort=None, **GREEDY)
    (choice,) = response.choices
    assert (choice.message.role, choice.message.content) == ("assistant", HI_NEXT)
    assert (choice.finish_reason, response.object) == ("stop", "chat.completion")
    assert (response.usage.prompt_tokens, response.usage.total_tokens) == (31, 41)
    again = [*HI, choice.message.model_dump(), *HI]
    assert client.chat.completions.create(messages=again, max_completion_tokens=1, **GREEDY).choices


def test_what_cannot_change_the_answer_is_ignored(client):
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    messages = [{"role": "user", "content": [part], "id": 7, "trace": {"a": [1]}}]
    others = {"store": True, "best_of": 1, "functions": [], "use_cache": True, "session_id": "a"}
    others["stream_options"] = {"include_usage": True, "include_obfuscation": True}
    response = client.chat.completions.create(messages=messages, extra_body=others, **GREEDY)
    assert (response.choices[0].message.content, response.usage.prompt_tokens) == (HI_NEXT, 31)


def test_an_editor_s_eight_stop_strings(client):
    stop = ["\n\n", "```", "<|endoftext|>", "<fim_prefix>", "/src/", "#- coding", "\nclass", " G"]
    assert client.completions.create(prompt=ABC, stop=stop, **GREEDY).choices[0].text == " E F"


def test_a_stream_has_one_ending_then_usage_then_done(server):
    request = GREEDY | {"messages": HI, "stream": True, "stream_options": {"include_usage": True}}
    status, text = server.fetch("/v1/chat/completions", json.dumps(request).encode())
    *events, done, rest = (event.removeprefix("data: ") for event in text.split("\n\n"))
    *chunks, last = map(json.loads, events)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert (status, done, rest) == (200, "[DONE]", "")
    assert "".join(choice["delta"]["content"] for choice in choices) == HI_NEXT
    assert [choice["finish_reason"] for choice in choices] == [None] * 9 + ["stop"]
    assert [choice["delta"].get("role") for choice in choices] == ["assistant"] + [None] * 9
    assert [chunk["usage"] for chunk in chunks] == [None] * 10
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 10
    assert len({chunk["id"] for chunk in (*chunks, last)}) == 1


def test_prompts_times_n_with_a_seed_streamed_or_not(client):
    request = {"model": "model", "prompt": ["The", [504, 2606]], "n": 2, "seed": 1, "max_tokens": 4}
    response, texts = client.completions.create(**request), [""] * 4
    for chunk in client.completions.create(stream=True, **request):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert [(choice.index, choice.text) for choice in response.choices] == list(enumerate(texts))
    assert len(set(texts)) == 4
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (3, 16)


def test_stop_and_limits(client):
    def ending(**request):
        whole = client.completions.create(prompt=NUM, **GREEDY, **request).choices[0]
        parts = [
            c.choices[0]
            for c in client.completions.create(prompt=NUM, stream=True, **GREEDY, **request)
        ]
        assert "".join(part.text for part in parts) == whole.text
        assert [part.finish_reason for part in parts if part.finish_reason] == [whole.finish_reason]
        return whole.text, whole.finish_reason

    assert ending(stop=[", 6", "x"]) == (" 5", "stop")
    assert ending(max_tokens=3) == (" 5,", "length")
    assert ending(max_tokens=0) == ("", "length")


def test_logprobs(client):
    request = GREEDY | {"messages": HI, "logprobs": True, "top_logprobs": 2, "max_tokens": 3}
    entries = client.chat.completions.create(**request).choices[0].logprobs.content
    chunks = client.chat.completions.create(stream=True, **request)
    assert [chunk.choices[0].logprobs.content[0] for chunk in chunks] == entries
    assert [bytes(entry.bytes).decode() for entry in entries] == ["Hello", "!", " How"]
    for entry in entries:
        best, second = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob)
        assert second.logprob < best.logprob < 0

    response = client.completions.create(prompt=NUM, logprobs=2, max_tokens=3, **GREEDY)
    lists = response.choices[0].logprobs
    assert (lists.tokens, lists.text_offset) == ([" ", "5", ","], [0, 1, 2])
    assert lists.token_logprobs == [max(top.values()) for top in lists.top_logprobs]


def test_logit_bias_and_our_own_options(client):
    request = {"model": "model", "prompt": ABC, "max_tokens": 2}
    assert client.completions.create(logit_bias={"504": 100}, **request).choices[0].text == "TheThe"
    own = {"top_k": 1, "cache_salt": "a tenant"}
    assert client.completions.create(extra_body=own, **request).choices[0].text == " E F"
    ending = {"logit_bias": {"2": 100}, "extra_body": {"min_new_tokens": 1}}
    response = client.completions.create(**ending, **request)
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (2, "stop")


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("completions", {"echo": True, "suffix": "x"}, "only one of echo and suffix"),
        ("completions", {"best_of": 2}, "best_of is not supported"),
        ("completions", {"suffix": "x"}, "suffix needs a model that can fill in"),
        ("completions", {"temprature": 1}, "Did you mean temperature"),
        ("completions", {"num_beams": 2}, "num_beams is not supported"),
        ("completions", {"do_sample": False}, "do_sample is not supported"),
        ("completions", {"image_data": "a"}, "image_data is not supported"),
        ("chat/completions", {"mm_processor_kwargs": {"max_pixels": 9}}, "mm_processor_kwargs is"),
        ("completions", {"lora_path": "a"}, "lora_path is not supported"),
        ("completions", {"enable_thinking": False}, "enable_thinking is not supported"),
        ("completions", {"regex": "a", "guided_regex": "b"}, "only one of guided_regex and regex"),
        ("completions", {"top_k": -2}, "top_k must be at least -1"),
        ("completions", {"prompt_logprobs": 0, "stream": True}, "no place for prompt_logprobs"),
        ("completions", {"response_format": {"type": "json_object"}}, "on this route"),
        ("completions", {"echo": True, "logprobs": 20, "prompt": [5] * 999, "n": 60}, "1048576"),
        ("completions", {"n": 129}, "n must be at most 128"),
        ("completions", {"n": 65, "prompt": ["a", "b"]}, "at most 128"),
        (
            "completions",
            {"prompt": " a" * 1025},
            "prompt is too long.*1025 tokens.*1024",
        ),
        ("completions", {"prompt": [10**6]}, "token id"),
        ("completions", {"prompt": None}, "prompt must be a string or a list"),
        ("completions", {"temperature": 2.5}, "temperature"),
        ("completions", {"top_p": 2, "stream": True}, "top_p"),
        ("completions", {"min_new_tokens": -1}, "min_new_tokens must be at least 0"),
        ("completions", {"cache_salt": 5}, "cache_salt"),
        ("completions", {"max_new_tokens": 5}, "max_new_tokens is not supported"),
        ("completions", {"max_tokens": "5"}, "max_tokens must be a whole number"),
        ("completions", {"stop": ["a"] * 65}, "stop may have at most 64 items"),
        ("completions", {"logit_bias": {"5": 101}}, "logit_bias.5 must be at most 100"),
        ("chat/completions", {"tools": [{"type": "function"}]}, "tools.0.function is required"),
        ("chat/completions", {"tools": [{"type": "custom"}]}, "tools.0.type is not supported"),
        ("chat/completions", {"tools": TOOLS}, "trtgen cannot read a call|leave out the tools"),
        ("chat/completions", {"functions": [{"name": "f"}]}, "functions is not supported"),
        ("chat/completions", {"web_search_options": {}}, "web_search_options is not supported"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "needs a schema"),
        ("chat/completions", {"reasoning_effort": "some"}, "reasoning_effort must be one of"),
        ("chat/completions", {"top_logprobs": 1}, "needs logprobs"),
        ("chat/completions", {"messages": [HI[0] | {"audio": {}}]}, "0.audio is not supported"),
        ("chat/completions", {"messages": []}, "messages must not be empty"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "needs a content"),
        ("chat/completions", {"messages": [{"role": "function"}]}, "messages.0.role"),
        ("chat/completions", {"messages": [HI[0] | {"images": ["a"]}]}, "the field images"),
        *(
            (
                "chat/completions",
                {"messages": [{"role": "user", "content": [{"type": kind, kind: {}}]}]},
                f"messages.0.content.0.type is not supported with the value .*{kind}",
            )
            for kind in ("input_audio", "video_url")
        ),
    ],
)
def test_what_cannot_be_done_is_a_400_that_names_it(client, route, fields, words):
    request = GREEDY | ({"messages": HI} if "chat" in route else {"prompt": ABC}) | fields
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        client.post(f"/{route}", body=request, cast_to=object)
    assert raised.value.type == "invalid_request_error"
    assert (raised.value.code == "context_length_exceeded") == ("1025" in words)


def test_bodies_and_routes_that_are_wrong(server):
    def error(*arguments, **headers):
        status, text = server.fetch(*arguments, **headers)
        assert set(json.loads(text)["error"]) == {"message", "type", "param", "code"}
        return status

    assert error("/v1/completions", b"{") == error("/v1/completions", b'"\xff"') == 400
    assert error("/v1/completions", b"{}", **{"Content-Type": "text/plain"}) == 415
    assert error("/v1/completions", b"", **{"Content-Length": str(MAX_BODY_BYTES + 1)}) == 413
    assert error("/v1/completions", iter([b" " * MAX_BODY_BYTES, b"{}"])) == 413
    assert (error("/v1/completions"), error("/v1/nonesuch")) == (405, 404)
    status, text = server.fetch("/v1/embeddings", b"{}")
    assert status == 404 and "It has no embeddings" in text


def test_models(client):
    assert list(client.models.list()) == [client.models.retrieve("model")]
    assert client.models.retrieve("model").max_model_len == 1024
    with pytest.raises(openai.NotFoundError, match="only 'model'") as raised:
        client.completions.create(model="other", prompt=ABC)
    assert raised.value.code == "model_not_found"


def test_only_named_origins_may_call_it(server, spelling_server):
    def allowed(server, origin):
        asks = {"Access-Control-Request-Method": "POST", "Origin": origin}
        asks["Access-Control-Request-Headers"] = "authorization,content-type"
        with closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
            connection.request("OPTIONS", "/v1/chat/completions", headers=asks)
            return connection.getresponse().getheader("Access-Control-Allow-Origin")

    assert allowed(spelling_server, ORIGIN) == ORIGIN
    assert allowed(spelling_server, "https://other.example") is allowed(server, ORIGIN) is None
    with pytest.raises(ValueError, match="An origin is"):
        ServerConfig("model", allow_origin=["pages.example"])


def test_all_but_health_needs_the_key(server):
    with server.client("wrong") as client, pytest.raises(openai.AuthenticationError):
        client.completions.create(prompt=ABC, **GREEDY)
    paths = "/v1/models", "/metrics", "/tokenizer_info", "/health"
    assert [server.fetch(path, Authorization="é")[0] for path in paths] == [401, 401, 401, 200]


def test_metrics_count_and_the_log_holds_no_prompt(server, client):
    def counts():
        finished = server.metric("requests_total", ending="finished")
        return (
            finished,
            server.metric("gap_seconds_count"),
            server.metric("first_token_seconds_count"),
        )

    before = counts()
    client.completions.create(prompt="a secret", max_tokens=3, **GREEDY)
    list(client.completions.create(prompt="a secret", max_tokens=3, stream=True, **GREEDY))
    assert [a - b for a, b in zip(counts(), before, strict=True)] == [2, 4, 2]
    assert 'gap_seconds_bucket{le="0.0003"}' in server.fetch("/metrics")[1]
    assert "secret" not in (log := server.log.read_text()) and "Traceback" not in log


def test_structured_output_under_its_own_names(client):
    def answer(**options):
        return client.chat.completions.create(messages=HI, extra_body=options, **GREEDY).choices[0]

    assert answer(choices=["Ahoy"]).message.content == "Ahoy"
    assert json.loads(answer(json_schema={"const": [1]}).message.content) == [1]
