"""Building a Lark grammar in which some markers are tokens."""

import re
from collections.abc import Mapping

from trtgen.structured.grammar import literal

TEXT = "TEXT: /(?s:.+)/\n"


class Rules:
    """Each method gives an expression, and adds the rules that it refers to."""

    def __init__(self, tokens: Mapping[int, str]) -> None:
        self._bodies: dict[str, str] = {}
        self._tokens = {name: f"<[{token}]>" for token, name in tokens.items()}
        # A brace stands alone, or it would hide that of a structured text from the lexer.
        self._pieces = re.compile(f"({'|'.join([*map(re.escape, self._tokens), '[{]'])})")

    def __str__(self) -> str:
        return "".join(f"{name}: {body}\n" for name, body in self._bodies.items()) + TEXT

    def text(self, text: str) -> str:
        pieces = filter(None, self._pieces.split(text))
        return " ".join(self._tokens.get(piece) or literal(piece) for piece in pieces)

    def through(self, marker: str) -> str:
        """Any text up to the first such marker, and that marker."""
        if marker.startswith(tuple(self._tokens)):
            return f"TEXT? {self.text(marker)}"
        return self.add(f"/(?s:.*)/ {literal(marker)}", "[lazy]")

    def add(self, body: str, flags: str = "") -> str:
        name = f"rule_{len(self._bodies)}"
        self._bodies[name + flags] = body
        return name

    def replace(self, name: str, body: str) -> None:
        """For a rule that refers to itself, and so needs its name first."""
        self._bodies[name] = body
