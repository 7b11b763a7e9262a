"""The `response_template` with which a checkpoint declares the format of its answers.

transformers parses an answer by that template. Its patterns release the GIL whenever they run, so
they must not run for each token. We read the markers that open reasoning and calls off the
template, stream by those, and let transformers parse the calls once the answer has ended.
"""

import re
from collections.abc import Mapping
from typing import Any

from trtgen.parsing.calls import Call, call_from_object
from trtgen.parsing.schemas import ParameterTypes

REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"
# This matches the plain characters at the start of a regex.
LITERAL_START = re.compile(r"(?:\\s\*)?((?:[^\\.^$*+?{\[(]|\\\W)*)(?![*?{])")

ResponseTemplate = Mapping[str, Any]


def reasoning_markers(template: ResponseTemplate) -> tuple[str, str] | None:
    """Return the texts that open and close the reasoning, if both are fixed."""
    for name in REASONING_FIELDS:
        match template["fields"].get(name):
            case {"open": str(opening), "close": str(closing)}:
                return opening.strip(), closing.strip()
            case {"open": str(opening), "close_pattern": str(pattern)}:
                closing = _literal_start(pattern)
                if closing and pattern.replace(r"\s*", "").replace("\\", "") == closing:
                    return opening.strip(), closing
    return None


def can_stream(template: ResponseTemplate) -> bool:
    """Return whether all is text, except for calls and for reasoning between fixed markers."""
    streamable = {"tool_calls"}
    if reasoning_markers(template):
        streamable.update(REASONING_FIELDS)
    return all(
        name in streamable
        for name, field in template["fields"].items()
        if "open" in field or "open_pattern" in field
    )


def call_opening(template: ResponseTemplate) -> str:
    """Return a text that every call starts with, which may be empty."""
    match template["fields"]["tool_calls"]:
        case {"open": str(opening)}:
            return opening.strip()
        case {"open_pattern": str(pattern)}:
            return _literal_start(pattern)
    return ""


def answer_prefix(template: ResponseTemplate, prompt: str) -> str:
    """Return the end of the prompt that already belongs to the answer."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    tail = str(load_response_template(dict(template)).truncate_past_last_anchor(prompt))
    return "" if tail == prompt else tail


def parse(
    template: ResponseTemplate, text: str, prefix: str, tools: Mapping[str, ParameterTypes]
) -> tuple[str, str, list[Call]]:
    """Return an answer's text, reasoning and calls. Raise ValueError if it does not parse."""
    from transformers.utils.chat_parsing import parse_response

    schemas = []
    for name, types in tools.items():
        properties = {key: {"type": sorted(kinds)} for key, kinds in types.by_name.items()}
        schemas.append({"name": name, "parameters": {"properties": properties}})
    try:
        message = parse_response(text, dict(template), prefix=prefix, tools=schemas)
    except (KeyError, TypeError) as error:
        raise ValueError(error) from error

    calls = [
        call_from_object(call, tools)
        for group in _as_list(message.get("tool_calls") or [])
        for call in _as_list(group)
    ]
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), "")
    return str(message.get("content") or ""), str(reasoning), calls


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _literal_start(pattern: str) -> str:
    has_alternatives = "|" in pattern.replace(r"\|", "")
    start = None if has_alternatives else LITERAL_START.match(pattern)
    return re.sub(r"\\(.)", r"\1", start[1]).strip() if start else ""
