"""The grammar of values that are not written as JSON, in the formats of Qwen's XML and Gemma 4."""

import re
from collections.abc import Iterator

from llguidance import regex_to_lark

from trtgen.parsing.calls import PYTHON_CONSTANTS
from trtgen.parsing.schemas import Case
from trtgen.structured.lark_builder import LarkBuilder, literal

ANY_CHARACTERS = "(?s:.*)"


def raw_string_terminal(builder: LarkBuilder, case: Case) -> str | None:
    """Return a terminal for a string without quotes or escapes, or None if any string fits."""
    if "enum" in case:
        return builder.terminal(" | ".join(map(literal, case["enum"])))
    regexes = [_whole_text_regex(part.get("pattern")) for part in (case, *case.get("allOf", ()))]
    if case.get("minLength") or "maxLength" in case:
        regexes.append(f"(?s:.{{{case.get('minLength', 0)},{case.get('maxLength', '')}}})")
    conditions = [f"/{regex_to_lark(regex, '')}/" for regex in regexes if regex]
    return builder.terminal(" & ".join(conditions)) if conditions else None


def python_constants(case: Case) -> list[str]:
    """Return the literals for those of True, False and None that fit a case."""
    fitting = {"boolean": case.get("enum", (True, False)), "null": (None,)}.get(case["type"], ())
    return [literal(word) for word in PYTHON_CONSTANTS if word in map(str, fitting)]


def _whole_text_regex(pattern: str | None) -> str | None:
    """Turn a pattern, which may match anywhere in a string, into a regex for the whole string.

    Return None for a pattern with an anchor inside a group, and leave that one to validation.
    """
    if not pattern:
        return None
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _tokens(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(token)

    regexes = []
    for tokens in branches:
        before = after = ANY_CHARACTERS
        if tokens and tokens[0] in ("^", r"\A"):
            before = ""
            del tokens[0]
        if tokens and tokens[-1] in ("$", r"\Z", r"\z"):
            after = ""
            del tokens[-1]
        if {"^", "$", r"\A", r"\Z", r"\z"}.intersection(tokens):
            return None
        regexes.append(f"{before}(?:{''.join(tokens)}){after}")
    return "|".join(regexes)


def _tokens(pattern: str) -> Iterator[str]:
    """Split a pattern in Rust's syntax into characters, escapes and classes, which may nest."""
    token = ""
    depth = 0
    for piece in re.findall(r"\\?.", pattern, re.DOTALL):
        token += piece
        depth = max(depth + (piece == "[") - (piece == "]"), 0)
        if depth == 0:
            yield token
            token = ""
