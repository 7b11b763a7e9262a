"""The Lark grammar of a whole answer: free reasoning, and then tool calls or a structured text."""

import re
from collections.abc import Iterator
from typing import Any

from trtgen.errors import ArgumentError
from trtgen.text.calls import ANNOTATIONS, is_bare
from trtgen.text.formats import ID_LENGTH, AnswerFormat, CallFormat
from trtgen.text.grammar import json_expression, literal
from trtgen.text.tools import Tool, Tools

STRUCTURE = "structure"  # the name of the rule that the caller's schema becomes
TERMINALS = f"""TEXT: /(?s:.+)/
NO_OBJECT: /\\s*[^{{\\s](?s:.*)/
BREAKS: /\\n{{1,2}}/
NUMBER: /[a-zA-Z0-9]{{{ID_LENGTH}}}/
"""
DEFINITIONS = "$defs", "definitions"
XML_KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITIONS}


def answer_grammar(answer: AnswerFormat, tools: Tools | None, structure: str | None) -> str:
    """`structure` is the rule for what is not a call. Without one, that is any text."""
    rules, branches = Rules(answer), []
    if tools and answer.calls:
        calls = rules.calls(answer.calls, tools)
        opening = answer.calls.opening
        if tools.required or structure:
            branches.append(f"{rules.text(opening)} {calls}")
        elif opening:
            branches += f"{rules.through(opening)} {calls}", "TEXT?"
        else:
            branches += calls, "NO_OBJECT?"
    if structure:
        branches.append(STRUCTURE)

    reasoning = ""
    if answer.reasoning:
        opening, closing = answer.reasoning
        reasoning = f"{rules.through(closing)} BREAKS?"
        if not answer.thinking:
            reasoning = f"({rules.text(opening)} {reasoning})?"
    start = f"start: {reasoning} ({' | '.join(branches)})\n"
    return "".join([start, *rules.lines, TERMINALS, structure or ""])


class Rules:
    """Each method gives an expression, and adds the rules that it refers to."""

    def __init__(self, answer: AnswerFormat) -> None:
        self.lines: list[str] = []
        self._answer = answer
        self._tokens = {name: f"<[{token}]>" for token, name in answer.tokens.items()}
        # A brace stands alone, or it would hide that of a structured text from the lexer.
        self._pieces = re.compile(f"({'|'.join([*map(re.escape, self._tokens), '[{]'])})")

    def calls(self, form: CallFormat, tools: Tools) -> str:
        """All that follows the first opening."""
        call = self._rule(" | ".join(self._call(form, tool, tools) for tool in tools.allowed))
        between = self.text(form.between or "")
        if form.listed:
            more = f"({between} {call})*" * self._answer.parallel
            return f'" "? "[" {call} {more} "]"'
        call += f" {self.text(form.closing)}"
        return call + f" ({between} {self.text(form.opening)} {call})*" * self._answer.parallel

    def text(self, text: str) -> str:
        pieces = filter(None, self._pieces.split(text))
        return " ".join(self._tokens.get(piece) or literal(piece) for piece in pieces)

    def through(self, marker: str) -> str:
        """Any text up to the first such marker, and that marker."""
        if marker.startswith(tuple(self._tokens)):
            return f"TEXT? {self.text(marker)}"
        return self._rule(f"/(?s:.*)/ {literal(marker)}", "[lazy]")

    def _call(self, form: CallFormat, tool: Tool, tools: Tools) -> str:
        if form.body == "xml":
            arguments = " ".join(self._xml_parameters(tool, tool.strict or tools.required))
        else:
            schema = tool.parameters if tool.strict or tools.required else {"type": "object"}
            arguments = self._rule(json_expression(schema))
        head, tail = form.call.split("ARGUMENTS")
        parts = (self.text(part.replace("NAME", tool.name)) for part in head.split("NUMBER"))
        return f"{' NUMBER '.join(parts)} {arguments} {self.text(tail)}"

    def _xml_parameters(self, tool: Tool, exact: bool) -> Iterator[str]:
        schema = tool.parameters
        properties, required = schema.get("properties", {}), schema.get("required", [])
        unknown = {*schema} - XML_KEYWORDS - ANNOTATIONS
        if any(name not in [*properties] for name in required):
            unknown.add("required")
        if any(not re.fullmatch(r"[^>\n]+", name) for name in properties):
            unknown.add("properties")
        if unknown and exact:
            raise ArgumentError(
                f"The keyword {min(unknown)} of the tool {tool.name} cannot be enforced, as this "
                "model writes each parameter in an XML tag of its own."
            )
        shared = {key: schema[key] for key in DEFINITIONS if key in schema}
        for name, own in properties.items():
            value = self._xml_value(own, shared) if exact else self.through("</parameter>")
            opening, end = self.text(f"<parameter={name}>\n"), literal("\n")
            yield f"({opening} {value} {end})" + "?" * (name not in required)

    def _xml_value(self, schema: Any, shared: dict[str, Any]) -> str:
        if not is_bare(schema):
            value = json_expression(shared | (schema if isinstance(schema, dict) else {}))
        elif "enum" in schema:
            value = " | ".join(map(literal, schema["enum"]))
        else:
            return self.through("</parameter>")
        return f"{self._rule(value)} " + self.text("\n</parameter>")

    def _rule(self, body: str, flags: str = "") -> str:
        name = f"rule_{len(self.lines)}"
        self.lines.append(f"{name}{flags}: {body}\n")
        return name
