import json
import math

import pytest

from trtgen import TrtgenError
from trtgen.cli.batch.entry import refuse_bad_entries
from trtgen.cli.batch.prompt_file import read_prompts


@pytest.fixture
def read(tmp_path):
    def read(name, content, form=None):
        (tmp_path / name).write_bytes(content)
        entries = read_prompts(tmp_path / name, form)
        refuse_bad_entries(entries)
        return [(entry.place, entry.prompt) for entry in entries]

    return read


def test_only_line_ends_separate_prompts(read):
    content = "a\u2028b \r\n\r\n\tc\x0cd\re".encode("utf-8-sig")
    assert read("a", content) == [("Line 1", "a\u2028b "), ("Line 3", "\tc\x0cd"), ("Line 4", "e")]


def test_what_cannot_be_seen_stays_and_is_named(read, caplog):
    prompts = ["é", "a ", "b\t", "c\xa0d", "e\u0301"]
    assert [prompt for _, prompt in read("a", "\n".join(prompts).encode())] == prompts
    assert [message.partition(",")[0] for message in caplog.messages] == [
        "Line 2 (and 1 more) ends in a space or tab",
        "Line 4 has a no-break space",
        "Line 5 has a decomposed character",
    ]


def test_a_json_array(read):
    content = json.dumps(["a\nb", [1, 2], {"id": 7, "prompt": "c"}], indent=2).replace("\n", "\r\n")
    expected = [("Item 1", "a\nb"), ("Item 2", [1, 2]), ("Item 3", "c")]
    assert read("A.JSON", content.encode("utf-8-sig")) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\r\n \n", "holds no prompts"),
        ("a.txt", "é".encode("latin-1"), "not UTF-8"),
        ("a.jsonl", '"a"'.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '"a"'.encode("utf-16-le"), "as UTF-16 does"),
        ("a.jsonl", b'"a"\n\n{"prompt": }', "Line 3: It is not JSON"),
        ("a.jsonl", b'{"text": "a"}', 'Line 1: It needs either "prompt" or "messages"'),
        ("a.jsonl", b'{"messages": "a"}', "Line 1: .messages. must be a list"),
        ("a.jsonl", b'{"messages": [1]}', "Line 1: .messages. must be a list"),
        ("a.ndjson", b'{"prompt": "a", "n": 0}', "Line 1: n must be a whole number"),
        ("a.jsonl", b'{"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}', "another value"),
        ("a.jsonl", b'{"prompt": "a", "response_format": "json"}', "Line 1: response_format"),
        ("a.jsonl", b'[\n"a"\n]', "Pass --input-format json"),
        ("a.jsonl", b'{"prompt": "a", "options": {"n": 2, "topk": 1}}', "'topk', which is no"),
        ("a.jsonl", b'{"custom_id": "a", "url": "/v1/embeddings", "body": {}}', "The url must be"),
        ("a.jsonl", b'{"custom_id": "a", "body": []}', "The body must be an object"),
        ("a.jsonl", b'{"custom_id": "a", "body": {"prompt": "a", "echo": true}}', "'echo', which"),
        ("a.json", b"[]", "holds no prompts"),
        ("a.json", b'["a", {}]', "Item 2: It needs either"),
        ("a.json", b'{"prompts": ["a"]}', "must hold an array"),
        ("a.json", b'"a"\n"b"\n', "line 2.*--input-format jsonl"),
        ("a.txt", b'[\n  "a",\n  "b"\n]', "looks like JSON"),
        ("a.txt", b'{"prompt": "a"}\n{"prompt": "b"}', "looks like JSON"),
        ("a.txt", b'id;"Prompt"\n1;a', "header of a table"),
        ("a.CSV", b"a\nb", r"is a CSV table.*\.txt.*\.json.*\.jsonl"),
        ("a.tsv", b"a\tb", "is a TSV table"),
        ("a.xlsx", b"PK\3\4\0", "is a spreadsheet"),
    ],
)
def test_a_bad_file_names_the_cause(name, content, message, read):
    with pytest.raises(TrtgenError, match=message):
        read(name, content)


def test_text_is_taken_as_it_stands_when_asked_for_or_when_it_only_resembles_json(read):
    assert read("a.csv", b'["a"]', "text") == [("Line 1", '["a"]')]
    for line in "[INST] Hi", '{"name":', '"Yes"', "Write a prompt, please":
        assert read("a.txt", line.encode()) == [("Line 1", line)]


def test_a_line_has_options_under_our_names_or_openais(tmp_path):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "null"}}}
    line = {"prompt": "a", "id": 7, "model": "m", "seed": 1, "stop": None, "max_tokens": 0}
    line |= {"logprobs": True, "top_logprobs": 2, "logit_bias": {"5": 1}, "response_format": schema}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(line))
    ours = {"seed": 1, "max_new_tokens": 0, "logprobs": 2, "logit_bias": {5: 1}}
    assert read_prompts(path)[0].options == ours | {"json_schema": {"type": "null"}}


def test_files_that_were_joined_have_a_bom_each(read):
    content = b"".join(line.encode("utf-8-sig") for line in ('"a"\r\n', "", '"b"'))
    assert read("a.jsonl", content) == [("Line 1", "a"), ("Line 2", "b")]
    assert read("a.txt", content) == [("Line 1", '"a"'), ("Line 2", '"b"')]


def test_an_infinite_bias_bans_and_is_repeated_as_null(tmp_path):
    line = {"prompt": "a", "logit_bias": {5: -math.inf}, "seed": math.nan}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(line))
    (entry,) = read_prompts(path)
    assert entry.options == {"logit_bias": {5: -math.inf}}
    assert entry.given == {"prompt": "a", "logit_bias": {"5": None}, "seed": None}


@pytest.mark.parametrize(
    ("fields", "options", "notice"),
    [
        ({"choices": ["x", "y"]}, {}, '"choices" is taken as your own data'),
        ({"image": "a.png"}, {}, '"image" is taken as your own data'),
        ({"options": ["x", "y"]}, {}, ""),
        ({"options": {"A": "x", "B": "y"}}, {}, "names no option is taken as your own data"),
        (
            {"options": {"choices": ["x"], "max_tokens": 1}},
            {"choices": ["x"], "max_new_tokens": 1},
            "",
        ),
        ({"max_tokens": 1, "options": {"max_new_tokens": 2}}, {"max_new_tokens": 2}, "max_tokens"),
        ({"regex": "x", "id": 1}, {"regex": "x"}, "set options: regex."),
    ],
)
def test_a_data_sets_fields_never_change_an_answer_in_silence(
    fields, options, notice, tmp_path, caplog
):
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps({"prompt": "a", **fields}))
    (entry,) = read_prompts(path)
    assert (entry.error, entry.options) == (None, options)
    assert notice in caplog.text and bool(notice) == bool(caplog.text)


def test_a_line_of_an_openai_batch_file(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    body = {"model": "m", "messages": messages, "max_completion_tokens": 5, "stream": False}
    line = {"custom_id": "r-1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps(line))
    (entry,) = read_prompts(path)
    assert (entry.given, entry.prompt, entry.options) == (line, messages, {"max_new_tokens": 5})
