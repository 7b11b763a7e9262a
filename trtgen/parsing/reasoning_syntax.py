"""Describing an answer's reasoning to the masks that enforce `max_reasoning_tokens`."""

import re
from collections.abc import Callable

from trtgen.parsing.answer_format import AnswerFormat
from trtgen.parsing.tool_formats import harmony
from trtgen.sampling_params import ReasoningSyntax

TOKEN_SIGN = b"\xff"  # UTF-8 never has this byte, so it tells a marker's token from its name.

Tokenize = Callable[[str], list[int]]


def reasoning_syntax(answer: AnswerFormat, tokenize: Tokenize) -> ReasoningSyntax | None:
    """Return how the reasoning of an answer is found and closed, or None if it can have none."""
    markers = {token: TOKEN_SIGN + name.encode() for token, name in answer.marker_tokens.items()}

    def spell(text: str) -> bytes:
        spelled = text.encode()
        for marker in markers.values():
            spelled = spelled.replace(marker.removeprefix(TOKEN_SIGN), marker)
        return spelled

    if answer.is_harmony:
        is_open, may_start = _harmony_patterns(spell)
        closing = _harmony_closing(tokenize, may_call=bool(answer.tools))
    elif answer.reasoning_markers:
        opening, end = answer.reasoning_markers
        is_open, may_start = _marker_patterns(
            spell(opening), spell(end), answer.starts_in_reasoning
        )
        own_token = [token for token, name in answer.marker_tokens.items() if name == end]
        closing = [frozenset([token]) for token in own_token or tokenize(end)]
    else:
        return None
    return ReasoningSyntax(
        markers=markers,
        prefix=spell(answer.prefix),
        is_open=b"(?s)" + is_open,
        may_start=b"(?s)" + may_start,
        closing=tuple(closing),
    )


def _marker_patterns(opening: bytes, closing: bytes, is_opened: bool) -> tuple[bytes, bytes]:
    not_closed = b"(?!.*%s)" % re.escape(closing)
    if is_opened:
        return rb"\A" + not_closed, b"(?!)"
    beginnings = b"|".join(re.escape(opening[:length]) for length in range(len(opening)))
    return rb"\A\s*" + re.escape(opening) + not_closed, rb"\A\s*(%s)\Z" % beginnings


def _harmony_patterns(spell: Callable[[str], bytes]) -> tuple[bytes, bytes]:
    """Return the regexes that find open reasoning in a Harmony answer.

    Only the last message counts. More analysis can follow an unfinished header or a preamble.
    """
    start, analysis, commentary, message, end = (
        re.escape(spell(marker))
        for marker in (
            harmony.START,
            harmony.ANALYSIS,
            harmony.COMMENTARY,
            harmony.MESSAGE,
            harmony.END,
        )
    )
    last_header = rb"(\A|%s)(?!.*%s)\s*(%s)?\s*" % (end, end, start)
    is_open = last_header + analysis + rb"\s*" + message
    may_start = rb"(\A|%s)(?!.*%s)|%s%s%s" % (end, message, last_header, commentary, message)
    return is_open, may_start


def _harmony_closing(tokenize: Tokenize, may_call: bool) -> list[frozenset[int]]:
    """End the analysis, and open the final channel, or let the model choose a call instead."""
    next_header = harmony.END + harmony.START
    final = tokenize(next_header + harmony.FINAL + harmony.MESSAGE)
    if not may_call:
        return [frozenset([token]) for token in final]
    closing = []
    for choices in zip(final, tokenize(next_header + harmony.COMMENTARY), strict=False):
        closing.append(frozenset(choices))
        if len(closing[-1]) > 1:
            break
    return closing
