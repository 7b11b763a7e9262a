"""How the results of many prompts are written: as text for people, or as JSON Lines."""

import json
from typing import Any

import msgspec

from trtgen.cli.batch.entry import Entry
from trtgen.errors import TrtgenError
from trtgen.outputs import Result

Outcome = Result | TrtgenError

FIELDS = "text", "finish_reason", "prompt_tokens", "token_ids"
SCORES = "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"
LINE_START = '{"input": '
MAX_HEADING_PROMPT = 60  # This counts characters.

_strict_json = json.JSONEncoder(allow_nan=False).encode


def as_text(entry: Entry, outcomes: list[Outcome], with_headings: bool) -> str:
    """Return the answers' texts. A text may be empty or span lines, so several need headings."""
    lines = []
    for result in outcomes:
        if isinstance(result, Result):
            if with_headings:
                lines.append(_heading(entry))
            calls = [f"{call.name}({call.arguments})" for call in result.tool_calls]
            lines.append("\n".join(filter(None, [result.text, *calls])))
    return "".join(f"{line}\n" for line in lines)


def as_json_lines(entry: Entry, outcomes: list[Outcome]) -> str:
    """Return a line of JSON for each answer."""
    lines = []
    for index, outcome in enumerate(outcomes):
        fields = {"input": entry.given}
        if isinstance(entry.given, dict) and "custom_id" in entry.given:
            fields["custom_id"] = entry.given["custom_id"]
        if entry.answer_index(index) is not None:
            fields["index"] = index
        fields |= _outcome_fields(outcome)
        members = ", ".join(_member(name, value) for name, value in fields.items())
        lines.append(f"{{{members}}}\n")
    return "".join(lines)


def _heading(entry: Entry) -> str:
    prompt = repr(entry.given if isinstance(entry.given, str) else entry.prompt)
    if len(prompt) > MAX_HEADING_PROMPT:
        prompt = prompt[:MAX_HEADING_PROMPT] + "..."
    return f"==> {entry.place}: {prompt} <=="


def _outcome_fields(outcome: Outcome) -> dict[str, Any]:
    if not isinstance(outcome, Result):
        return {"error": str(outcome)}
    fields = {name: getattr(outcome, name) for name in FIELDS}
    optional = {name: getattr(outcome, name) for name in ("reasoning", *SCORES)}
    optional["tool_calls"] = outcome.message.get("tool_calls")
    return fields | {name: value for name, value in optional.items() if value is not None}


def _member(name: str, value: Any) -> str:
    # msgspec writes floats ten times as fast, but only the json module keeps texts to ASCII.
    text = msgspec.json.encode(value).decode() if name in SCORES else _strict_json(value)
    return f'"{name}": {text}'
