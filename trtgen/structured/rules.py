"""Building a Lark grammar in which some markers are special tokens."""

import json
import re
from collections.abc import Mapping

TEXT_TERMINAL = "TEXT: /(?s:.+)/\n"


def literal(text: str) -> str:
    """Return a Lark expression that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Rules:
    """A growing set of rules. Each method returns an expression, and adds the rules that it uses.

    `tokens` has the name of each special token, by its id.
    """

    def __init__(self, tokens: Mapping[int, str]) -> None:
        self._bodies: dict[str, str] = {}
        self._tokens = {name: f"<[{token}]>" for token, name in tokens.items()}
        # A brace is a piece of its own. Within a longer literal, it would keep the lexer from
        # seeing the brace that opens a JSON answer.
        separators = [*map(re.escape, self._tokens), "[{]"]
        self._separator = re.compile(f"({'|'.join(separators)})")

    def __str__(self) -> str:
        return "".join(f"{name}: {body}\n" for name, body in self._bodies.items()) + TEXT_TERMINAL

    def text(self, text: str) -> str:
        """Match exactly this text, in which the name of a special token stands for that token."""
        pieces = filter(None, self._separator.split(text))
        return " ".join(self._tokens.get(piece) or literal(piece) for piece in pieces)

    def through(self, marker: str) -> str:
        """Match any text up to and including the first occurrence of a marker."""
        if marker.startswith(tuple(self._tokens)):
            return f"TEXT? {self.text(marker)}"
        return self.add(f"/(?s:.*)/ {literal(marker)}", "[lazy]")

    def add(self, body: str, flags: str = "") -> str:
        """Add a rule, and return its name."""
        name = f"rule_{len(self._bodies)}"
        self._bodies[name + flags] = body
        return name

    def replace(self, name: str, body: str) -> None:
        """Set the body of a rule that was added earlier, so that the rule can refer to itself."""
        self._bodies[name] = body
