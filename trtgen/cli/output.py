"""How results look on standard output."""

import json
import sys
from collections.abc import Iterable
from itertools import starmap
from typing import Any

import msgspec

from trtgen.cli.prompt_file import Entry
from trtgen.errors import TrtgenError
from trtgen.outputs import Chunk, Result

JSON_FIELDS = "text", "finish_reason", "prompt_tokens", "token_ids"
SCORES = "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"
HEADING_WIDTH = 60  # of the prompt in it

_strict_json = json.JSONEncoder(allow_nan=False).encode


def print_stream(chunks: Iterable[Chunk]) -> str:
    """Returns the text. Reasoning goes to standard error."""
    texts, thinking = [], False
    for chunk in chunks:
        if chunk.reasoning or thinking:
            thinking = not (chunk.text or chunk.finish_reason)
            print(chunk.reasoning, end="" if thinking else "\n\n", file=sys.stderr, flush=True)
        print(chunk.text, end="", flush=True)
        texts.append(chunk.text)
    print()
    return "".join(texts)


def print_text(result: Result, under: Entry | None) -> None:
    """A text may be empty or span lines, so one of several needs a heading."""
    if under:
        prompt = repr(under.prompt)
        cut = "..." if len(prompt) > HEADING_WIDTH else ""
        print(f"==> {under.place}: {prompt[:HEADING_WIDTH]}{cut} <==")
    calls = [f"{call.name}({call.arguments})" for call in result.tool_calls]
    print(*filter(None, [result.text, *calls]), sep="\n", flush=True)


def json_lines(entry: Entry, outcomes: list[Result | TrtgenError]) -> str:
    lines = []
    for index, outcome in enumerate(outcomes):
        head = {"input": entry.given} | ({"index": index} if "n" in entry.options else {})
        members = ", ".join(starmap(_member, (head | _fields(outcome)).items()))
        lines.append(f"{{{members}}}\n")
    return "".join(lines)


def _member(name: str, value: Any) -> str:
    """msgspec writes floats ten times as fast, but only json keeps texts to ASCII."""
    text = msgspec.json.encode(value).decode() if name in SCORES else _strict_json(value)
    return f'"{name}": {text}'


def _fields(outcome: Result | TrtgenError) -> dict[str, Any]:
    if not isinstance(outcome, Result):
        return {"error": str(outcome)}
    others = {name: getattr(outcome, name) for name in ("reasoning", *SCORES)}
    others["tool_calls"] = outcome.message.get("tool_calls")
    fields = {name: getattr(outcome, name) for name in JSON_FIELDS}
    return fields | {name: value for name, value in others.items() if value is not None}
