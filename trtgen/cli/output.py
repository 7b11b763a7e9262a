"""How results look on standard output."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from trtgen.cli.prompt_file import Entry
from trtgen.errors import TrtgenError
from trtgen.outputs import Chunk, Result

JSON_FIELDS = "text", "finish_reason", "prompt_tokens", "token_ids"
WHEN_PRESENT = "reasoning", "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"
HEADING_WIDTH = 60  # of the prompt in it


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
        lines.append(json.dumps(head | _fields(outcome), allow_nan=False) + "\n")
    return "".join(lines)


def _fields(outcome: Result | TrtgenError) -> dict[str, Any]:
    if not isinstance(outcome, Result):
        return {"error": str(outcome)}
    others = {name: getattr(outcome, name) for name in WHEN_PRESENT}
    others["tool_calls"] = outcome.message.get("tool_calls")
    fields = {name: getattr(outcome, name) for name in JSON_FIELDS}
    return fields | {name: value for name, value in others.items() if value is not None}
