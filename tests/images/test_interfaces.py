"""Images through streams, the commands and the three HTTP APIs."""

import asyncio
import json

import anthropic
import openai
import pytest
from typer.testing import CliRunner

from tests.images.pictures import as_base64, data_url, noise, saved, user
from tests.serve.servers import KEY, serving
from trtgen import Generator
from trtgen.cli import app
from trtgen.cli.batch.entry import Entry
from trtgen.cli.batch.runner import run_entries

PICTURE = noise(40, 30)
LIMIT = {"model": "model", "temperature": 0}
FLAGS = "--device", "cpu", "-n", "8", "--temperature", "0"


@pytest.fixture(scope="module")
def engine(tiny):
    return tiny("qwen3_vl").engine


@pytest.fixture(scope="module")
def answer(engine):
    with Generator(engine, "cpu") as generator:
        yield lambda *messages: generator.chat(messages, max_new_tokens=8, temperature=0).text


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    with serving(engine, "cpu", tmp_path_factory.mktemp("server")) as started:
        yield started


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a picture.png").write_bytes(saved(PICTURE))
    return tmp_path / "a picture.png"


def test_streams_and_asyncio_take_a_path(engine, answer, path):
    messages = [user({"type": "image", "image": path}, "Well?")]
    options = {"max_new_tokens": 8, "temperature": 0}

    async def async_texts(generator):
        result = await generator.agenerate(messages, **options)
        chunks = [chunk.text async for chunk in generator.astream(messages, **options)]
        return result.text, "".join(chunks)

    with Generator(engine, "cpu") as generator:
        streamed = "".join(chunk.text for chunk in generator.stream(messages, **options))
        texts = {streamed, *asyncio.run(async_texts(generator))}
    assert texts == {answer(user(PICTURE, "Well?"))}


def complete(server, url):
    messages = [user({"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, "Well?")]
    completion = server.client().chat.completions.create(messages=messages, max_tokens=8, **LIMIT)
    return completion.choices[0].message.content


def test_chat_completions(server, answer):
    assert complete(server, data_url(PICTURE)) == answer(user(PICTURE, "Well?"))
    assert answer(user(PICTURE, "Well?")) != answer(user(noise(40, 30, seed=1), "Well?"))
    large = noise(1200, 1000)  # Its body is over the limit of a server for text.
    assert complete(server, data_url(large)) == answer(user(large, "Well?"))


def test_responses_keep_an_image_for_the_next_turn(server, answer):
    create = server.client().responses.create
    content = [{"type": "input_image", "image_url": data_url(PICTURE)}]
    first = create(input=[{"role": "user", "content": content}], max_output_tokens=8, **LIMIT)
    assert first.output_text == answer(user(PICTURE))
    second = create(input="More?", previous_response_id=first.id, max_output_tokens=8, **LIMIT)
    said = {"role": "assistant", "content": first.output_text}
    assert second.output_text == answer(user(PICTURE), said, user("More?"))


def test_anthropics_messages_with_an_image_in_a_tools_result(server, answer):
    source = {"type": "base64", "media_type": "image/png", "data": as_base64(PICTURE)}
    image = {"type": "image", "source": source}
    messages = [
        user(image),
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}],
        },
        user({"type": "tool_result", "tool_use_id": "a", "content": [image]}),
    ]
    client = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)
    reply = client.messages.create(messages=messages, max_tokens=8, model="model", extra_body=LIMIT)
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}]}
    assert reply.content[0].text == answer(user(PICTURE), call, user(PICTURE) | {"role": "tool"})


def test_openais_apis_take_an_image_in_a_tools_result(server, answer):
    function = {"name": "f", "arguments": "{}"}
    calls = [{"id": "a", "type": "function", "function": function}]
    before = [user("Look."), {"role": "assistant", "tool_calls": calls}]
    expected = answer(*before, user(PICTURE) | {"role": "tool"})
    client = server.client()

    part = {"type": "image_url", "image_url": {"url": data_url(PICTURE)}}
    messages = [*before, {"role": "tool", "tool_call_id": "a", "content": [part]}]
    completion = client.chat.completions.create(messages=messages, max_tokens=8, **LIMIT)
    assert completion.choices[0].message.content == expected

    part = {"type": "input_image", "image_url": data_url(PICTURE)}
    items = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "a", **function},
        {"type": "function_call_output", "call_id": "a", "output": [part]},
    ]
    response = client.responses.create(input=items, max_output_tokens=8, **LIMIT)
    assert response.output_text == expected


def test_the_server_opens_no_path_and_fetches_no_url(server, path):
    for url in str(path), path.as_uri(), f"{server.url}/health":
        with pytest.raises(openai.BadRequestError, match="opens no path and fetches no URL"):
            complete(server, url)
    with pytest.raises(openai.BadRequestError, match="Image 1 cannot be read"):
        complete(server, data_url(PICTURE)[:-400])
    assert complete(server, data_url(PICTURE))


def run(*arguments, stdin=""):
    result = CliRunner().invoke(app, [*map(str, arguments), *FLAGS], input=stdin)
    assert result.exit_code == 0, result.exception
    return result.stdout


def test_the_commands_take_files(engine, answer, path, caplog):
    expected = answer(user(PICTURE, "Well?"))
    assert expected in run("generate", engine, "Well?", "--chat", "--image", path)
    assert expected in run("chat", engine, stdin=f"/image missing.png\n/image '{path}'\nWell?\n")
    assert "no such file" in caplog.text

    line = json.dumps({"messages": [user({"type": "image", "image": str(path)}, "Well?")]})
    output = run("generate", engine, "--input-format", "jsonl", "--jsonl", stdin=line)
    assert json.loads(output)["text"] == expected


def test_chat_takes_a_file_as_typed_and_as_terminals_drop_it(engine, answer, path):
    names = path, str(path).replace(" ", "\\ "), f'"{path}"'
    lines = "".join(f"/image {name}\n" for name in names)
    assert answer(user(*[PICTURE] * 3, "Well?")) in run("chat", engine, stdin=f"{lines}Well?\n")


@pytest.mark.parametrize(
    ("name", "words"), [("missing.png", "no such file"), ("https://a.example/a.png", "no URL")]
)
def test_a_bad_image_is_refused_before_the_model_loads(name, words, tmp_path):
    result = CliRunner().invoke(app, ["generate", str(tmp_path), "a", "--chat", "--image", name])
    assert words in str(result.exception)


def test_a_file_that_goes_during_a_run_fails_only_its_own_lines(engine, answer, path, capsys):
    sources = [saved(PICTURE)] * 3 + [path, saved(PICTURE), path]
    options = {"max_new_tokens": 8, "temperature": 0, "n": 2}
    entries = [Entry("Line", None, [user(source)], options) for source in sources]
    texts = []

    def write(entry, outcomes):
        path.unlink(missing_ok=True)
        texts.append([getattr(outcome, "text", None) for outcome in outcomes])

    with Generator(engine, "cpu", max_batch=1) as generator:
        assert run_entries(generator, entries, write, keep_going=False, show_progress=True) == 2
    good, failed = [answer(user(PICTURE))] * 2, [None] * 2
    assert texts == [good, good, good, failed, good, failed]
    assert "Checking: 6/6" in capsys.readouterr().err
