"""A builder of Lark grammars, in llguidance's dialect, in which some markers are single tokens."""

import json
import re
from collections.abc import Mapping

ANY_TEXT = "TEXT?"


def literal(text: str) -> str:
    """Return a Lark expression that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class LarkBuilder:
    """Collects definitions. Each method returns an expression for use in another rule.

    A grammar's length is limited, so equal rules are written once, and names are short.
    """

    def __init__(self, marker_tokens: Mapping[int, str]) -> None:
        self._bodies = {"TEXT": "/(?s:.+)/"}
        self._names_by_body: dict[tuple[str, str], str] = {}
        self.value_rules: dict[tuple[type, str], str] = {}  # The grammars of all tools share these.
        self._tokens = {name: f"<[{token}]>" for token, name in marker_tokens.items()}
        # An opening brace is a lexeme of its own. As a part of a longer literal, it would hide
        # the first brace of a structured answer from the greedy lexer.
        separators = [*map(re.escape, self._tokens), "[{]"]
        self._separators = re.compile(f"({'|'.join(separators)})")

    def __str__(self) -> str:
        return "".join(f"{head}: {body}\n" for head, body in self._bodies.items())

    def is_token(self, marker: str) -> bool:
        """Return whether a marker starts with a token of its own, which no regex can match."""
        return marker.startswith(tuple(self._tokens))

    def text(self, text: str) -> str:
        """Match exactly this text, with its markers as tokens."""
        pieces = filter(None, self._separators.split(text))
        return " ".join(self._tokens.get(piece) or literal(piece) for piece in pieces)

    def text_through(self, marker: str, terminal: str | None = None) -> str:
        """Match text up to and including the first `marker`. A `terminal` restricts that text."""
        if self.is_token(marker):
            return f"{terminal or ANY_TEXT} {self.text(marker)}"
        return self.lazy_rule(f"{terminal or '/(?s:.*)/'} {literal(marker)}")

    def rule(self, body: str) -> str:
        return self._add("r", body)

    def lazy_rule(self, body: str) -> str:
        """Add a rule that is one lexeme, and ends at its first match."""
        return self._add("lazy", body, attributes="[lazy]")

    def terminal(self, body: str) -> str:
        return self._add("T", body)

    def declare(self, parametric: bool = False) -> str:
        """Reserve the name of a rule that `define` completes later, as recursive rules need."""
        name = f"r{len(self._bodies)}"
        self._bodies[f"{name}::_" if parametric else name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name if name in self._bodies else f"{name}::_"] = body

    def _add(self, kind: str, body: str, attributes: str = "") -> str:
        if (kind, body) not in self._names_by_body:
            name = f"{kind}{len(self._bodies)}"
            self._names_by_body[kind, body] = name
            self._bodies[name + attributes] = body
        return self._names_by_body[kind, body]
