"""How results look on standard output."""

import json
from collections.abc import Iterable
from typing import Any

from trtgen.cli.prompt_file import Entry
from trtgen.errors import TrtgenError
from trtgen.outputs import Chunk, Result

JSON_FIELDS = "text", "finish_reason", "prompt_tokens", "token_ids"
HEADING_WIDTH = 60  # of the prompt in it


def print_stream(chunks: Iterable[Chunk]) -> str:
    texts = []
    for chunk in chunks:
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
    print(result.text, flush=True)


def print_json(given: Any, outcome: Result | TrtgenError) -> None:
    if isinstance(outcome, Result):
        fields = {name: getattr(outcome, name) for name in JSON_FIELDS}
    else:
        fields = {"error": str(outcome)}
    print(json.dumps({"input": given} | fields, allow_nan=False), flush=True)
