"""A checkpoint's own `response_template`, which transformers parses.

Its patterns release the GIL whenever they run, so they do not run for each token. The markers
that start reasoning and calls are read off the template, and the calls are parsed at the end.
"""

import re
from collections.abc import Mapping
from typing import Any

from trtgen.parsing.calls import Call, Types, checked_call

REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"
LITERAL_START = re.compile(r"(?:\\s\*)?((?:[^\\.^$*+?{\[(]|\\\W)*)(?![*?{])")

Template = Mapping[str, Any]


def reasoning_markers(template: Template) -> tuple[str, str] | None:
    for name in REASONING_FIELDS:
        match template["fields"].get(name):
            case {"open": str(opening), "close": str(closing)}:
                return opening.strip(), closing.strip()
            case {"open": str(opening), "close_pattern": str(pattern)}:
                closing = _literal_start(pattern)
                if closing and pattern.replace(r"\s*", "").replace("\\", "") == closing:
                    return opening.strip(), closing
    return None


def is_plain(template: Template) -> bool:
    """Whether all is content, but for the calls and for reasoning between two fixed markers."""
    marked = {k for k, field in template["fields"].items() if {"open", "open_pattern"} & {*field}}
    return marked <= {"tool_calls", *(REASONING_FIELDS if reasoning_markers(template) else ())}


def call_opening(template: Template) -> str:
    """A text that every call starts with, which may be the empty one."""
    match template["fields"]["tool_calls"]:
        case {"open": str(opening)}:
            return opening.strip()
        case {"open_pattern": str(pattern)}:
            return _literal_start(pattern)
    return ""


def _literal_start(pattern: str) -> str:
    start = "|" not in pattern.replace(r"\|", "") and LITERAL_START.match(pattern)
    return re.sub(r"\\(.)", r"\1", start[1]).strip() if start else ""


def prefix(template: Template, prompt: str) -> str:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    tail = str(load_response_template(dict(template)).truncate_past_last_anchor(prompt))
    return "" if tail == prompt else tail


def parse(
    template: Template, text: str, prefix: str, tools: Mapping[str, Types]
) -> tuple[str, str, list[Call]]:
    """The content, the reasoning and the calls. Raises ValueError if they do not parse."""
    from transformers.utils.chat_parsing import parse_response

    schemas = [
        {"name": name, "parameters": {"properties": {k: {"type": v} for k, v in types.items()}}}
        for name, types in tools.items()
    ]
    try:
        message = parse_response(text, dict(template), prefix=prefix, tools=schemas)
    except (KeyError, TypeError) as error:
        raise ValueError(error) from error
    calls = message.get("tool_calls") or []
    listed = calls if isinstance(calls, list) else [calls]
    flat = [call for item in listed for call in (item if isinstance(item, list) else [item])]
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), "")
    return str(message.get("content") or ""), str(reasoning), [checked_call(c, tools) for c in flat]
