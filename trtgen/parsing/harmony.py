"""gpt-oss's Harmony format, in which an answer is several messages, each with a header.

A header names a channel. That of a call also names a recipient, before or after the channel.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

START, CHANNEL, CONSTRAIN = "<|start|>assistant", "<|channel|>", "<|constrain|>"
MESSAGE, END, RECIPIENT = "<|message|>", "<|end|>", "to="
MARKERS = START, CHANNEL, CONSTRAIN, MESSAGE, END
ANALYSIS, COMMENTARY, FINAL = (CHANNEL + name for name in ("analysis", "commentary", "final"))
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # it knows only three


class Header(NamedTuple):
    reasoning: bool
    recipient: str | None

    @classmethod
    def of(cls, text: str) -> Self:
        recipient = re.search(rf"\b{RECIPIENT}(?:functions\.)?([^\s<]*)", text)
        return cls(ANALYSIS in text, recipient[1] if recipient else None)


def is_markup(text: str) -> bool:
    """Whether a header that never ends has no more than a role, a channel and a type."""
    return RECIPIENT not in text and len(text.replace(f" {CONSTRAIN}", "").split()) <= 1


def fitted(variables: Mapping[str, Any]) -> dict[str, Any]:
    """With an effort that the model knows, and the description that each tool must have."""
    own = dict(variables)
    if (effort := str(own.get("reasoning_effort"))) in EFFORTS:
        own["reasoning_effort"] = EFFORTS[effort]
    if tools := own.get("tools"):
        own["tools"] = [t | {"function": {"description": ""} | t["function"]} for t in tools]
    return own


def prefix(prompt: str, continued: bool) -> str:
    """What the prompt has of the answer's first header."""
    headers = START, START + ANALYSIS + MESSAGE, START + FINAL + MESSAGE
    return headers[-1] if continued else next(filter(prompt.endswith, headers), "")
