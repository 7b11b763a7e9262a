"""The flag --adapter, in a command and in the server."""

import json

import openai
import pytest

from tests.adapters.trained import assert_greedy
from tests.cli.command import trtgen
from tests.serve.servers import serving
from trtgen import Generator

PROMPT = [5, 6, 7]


def test_generate_answers_with_its_only_adapter(engine, sources, references):
    command = "generate", engine, "--device", "cpu", "--input-format", "jsonl", "--jsonl", "-n", 6
    line = json.dumps({"prompt": PROMPT})
    done = trtgen(*command, "--adapter", f"sql={sources['all']}", stdin=line)
    assert done.returncode == 0, done.stderr
    assert_greedy(references["all"], PROMPT, json.loads(done.stdout)["token_ids"])

    assert "takes NAME=SOURCE" in trtgen(*command, "--adapter", sources["all"], stdin=line).stderr


def test_a_line_of_an_openai_batch_picks_an_adapter_by_model(engine, sources, references):
    command = "generate", engine, "--device", "cpu", "--input-format", "jsonl", "--jsonl", "-n", 6
    flags = "--adapter", f"all={sources['all']}", "--adapter", f"uneven={sources['uneven']}"
    models = "uneven", "base", "all"
    lines = [{"custom_id": name, "body": {"model": name, "prompt": PROMPT}} for name in models]
    done = trtgen(*command, *flags, stdin="\n".join(map(json.dumps, lines)))
    for name, line in zip(models, done.stdout.splitlines(), strict=True):
        assert_greedy(references.get(name, references[None]), PROMPT, json.loads(line)["token_ids"])


def test_a_request_picks_an_adapter_by_model(engine, sources, tmp_path):
    flags = "--adapter", f"sql={sources['all']}", "--adapter", f"org/b={sources['uneven']}"
    names = {"model": None, "sql": "all", "org/b": "uneven"}
    with Generator(engine, "cpu", adapters=sources) as generator:
        expected = {
            model: generator.generate(PROMPT, adapter=adapter, max_new_tokens=16, logprobs=0)
            for model, adapter in names.items()
        }

    with serving(engine, "cpu", tmp_path, *flags) as server, server.client() as client:
        assert [model.id for model in client.models.list()] == list(names)
        assert client.models.retrieve("org/b").parent == "model"
        for model, result in expected.items():
            answer = client.completions.create(
                model=model, prompt=PROMPT, max_tokens=16, temperature=0, logprobs=0
            )
            assert (answer.model, answer.choices[0].text) == (model, result.text)
        assert len({result.text for result in expected.values()}) == len(names)

        with pytest.raises(openai.NotFoundError, match="'sql'"):
            client.completions.create(model=str(sources["all"]), prompt=PROMPT)
        with pytest.raises(openai.BadRequestError, match="adapter"):
            client.completions.create(model="model", prompt=PROMPT, extra_body={"adapter": "sql"})
