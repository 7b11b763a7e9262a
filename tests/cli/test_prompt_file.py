import pytest

from trtgen import Generator, TrtgenError
from trtgen.cli.prompt_file import complete, read_lines


def lines_of(content, tmp_path, as_json=True):
    (tmp_path / "prompts").write_bytes(content)
    return read_lines(tmp_path / "prompts", as_json)


def test_only_line_ends_separate_prompts(tmp_path):
    content = "a\u2028b \r\n\r\n\tc\x0cd\re".encode("utf-8-sig")
    lines = lines_of(content, tmp_path, as_json=False)
    assert [(x.number, x.prompt) for x in lines] == [(1, "a\u2028b "), (3, "\tc\x0cd"), (4, "e")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\r\n \n", "holds no prompts"),
        ("é".encode("latin-1"), "not UTF-8"),
        ('"a"'.encode("utf-16"), "not UTF-8"),
        ('"a"'.encode("utf-16-le"), "as UTF-16 does"),
        (b'"a"\n\n{"prompt": }', "Line 3 is not JSON"),
        (b'{"text": "a"}', 'Line 1 needs either "prompt" or "messages"'),
        (b'{"messages": "a"}', "Line 1 needs a list"),
        (b'{"prompt": "a", "seed": 1}', "Line 1 sets seed"),
    ],
)
def test_a_bad_file_names_the_cause(content, message, tmp_path):
    with pytest.raises(TrtgenError, match=message):
        lines_of(content, tmp_path)


@pytest.mark.parametrize("bad", [b"[999]", b"5", b"null", b"[[1], [2]]"])
def test_a_bad_prompt_is_refused_before_any_runs(bad, tiny_engine, tmp_path):
    lines = lines_of(b"[1]\n" * 50 + bad, tmp_path)
    with Generator(tiny_engine, "cpu") as generator, pytest.raises(TrtgenError, match="Line 51"):
        next(complete(generator, lines, {}))


def test_a_warning_about_the_options_is_not_repeated_for_each_line(tiny_engine, tmp_path, caplog):
    lines = lines_of(b"[1]\n" * 20, tmp_path)
    with Generator(tiny_engine, "cpu") as generator:
        assert len(list(complete(generator, lines, {"top_p": 0.9, "max_new_tokens": 1}))) == 20
    assert 1 <= caplog.text.count("greedy despite top_p") <= 2
