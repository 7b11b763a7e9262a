"""The Lark grammar of a whole answer: free reasoning, and then tool calls or a structured text."""

import re
from collections.abc import Iterator
from typing import Any

from trtgen.errors import ArgumentError
from trtgen.parsing import harmony
from trtgen.parsing.calls import ANNOTATIONS, DEFINITIONS, is_bare
from trtgen.parsing.formats import ID_LENGTH, AnswerFormat, CallFormat
from trtgen.parsing.gemma_arguments import ArgumentRules
from trtgen.parsing.tools import Tool, Tools
from trtgen.structured.grammar import json_expression, literal
from trtgen.structured.rules import Rules

STRUCTURE = "structure"  # the name of the rule that the caller's schema becomes
TERMINALS = f"""NO_OBJECT: /\\s*[^{{\\s](?s:.*)/
BREAKS: /\\n{{1,2}}/
NUMBER: /[a-zA-Z0-9]{{{ID_LENGTH}}}/
"""
XML_KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITIONS}


def answer_grammar(answer: AnswerFormat, tools: Tools | None, structure: str | None) -> str:
    """`structure` is the rule for what is not a call. Without one, that is any text."""
    rules = AnswerRules(answer)
    start = (rules.messages if answer.channels else rules.parts)(tools, bool(structure))
    return f"start: {start}\n{rules}{TERMINALS}{structure or ''}"


class AnswerRules(Rules):
    def __init__(self, answer: AnswerFormat) -> None:
        super().__init__(answer.tokens)
        self._answer = answer

    def parts(self, tools: Tools | None, structured: bool) -> str:
        """An answer whose reasoning and calls stand between markers."""
        answer, branches = self._answer, []
        if tools and answer.calls:
            calls = self._calls(answer.calls, tools)
            opening = answer.calls.opening
            if tools.required or structured:
                branches.append(f"{self.text(opening)} {calls}")
            elif opening:
                branches += f"{self.through(opening)} {calls}", "TEXT?"
            else:
                branches += calls, "NO_OBJECT?"
        if structured:
            branches.append(STRUCTURE)

        reasoning = ""
        if answer.reasoning:
            opening, closing = answer.reasoning
            reasoning = f"{self.through(closing)} BREAKS?"
            if not answer.thinking:
                reasoning = f"({self.text(opening)} {reasoning})?"
        return f"{reasoning} ({' | '.join(branches)})"

    def messages(self, tools: Tools | None, structured: bool) -> str:
        """An answer in Harmony's channels. An end token closes its last message."""
        text, begun = self.text, self._answer.prefix
        required, final = tools and tools.required, STRUCTURE if structured else "TEXT?"
        kind = f'(" "? {text(harmony.CONSTRAIN)} ("json" | "JSON") | " json")?'
        body = self.add(f"{kind} {text(harmony.MESSAGE)}")
        rest = f"{self.through(harmony.END)} {text(harmony.START)}"  # up to the next header

        branches = [] if required else [f"{text(harmony.FINAL)} {body} {final}"]
        if tools and (form := self._answer.calls):
            for tool in tools.allowed:
                recipient, channel = f" {form.opening}{tool.name}", harmony.COMMENTARY
                header = f"{text(recipient + channel)} | {text(channel + recipient)}"
                branches.append(f"({header}) {body} {self._arguments(form, tool, tools)}")
        last = f"({' | '.join(branches)})"
        if harmony.FINAL in begun:
            return f"{text(harmony.END + harmony.START)} {last}" if required else final
        if not (required or structured):  # a preamble is text
            last = f"({text(harmony.COMMENTARY + harmony.MESSAGE)} {rest})? {last}"
        if harmony.ANALYSIS in begun:
            return f"{rest} {last}"
        role = "" if begun else text(harmony.START)
        return f"{role} ({text(harmony.ANALYSIS + harmony.MESSAGE)} {rest})? {last}"

    def _calls(self, form: CallFormat, tools: Tools) -> str:
        """All that follows the first opening."""
        call = self.add(" | ".join(self._call(form, tool, tools) for tool in tools.allowed))
        between = self.text(form.between or "")
        if form.listed:
            more = f"({between} {call})*" * self._answer.parallel
            return f'" "? "[" {call} {more} "]"'
        call += f" {self.text(form.closing)}"
        return call + f" ({between} {self.text(form.opening)} {call})*" * self._answer.parallel

    def _call(self, form: CallFormat, tool: Tool, tools: Tools) -> str:
        head, tail = form.call.split("ARGUMENTS")
        parts = (self.text(part.replace("NAME", tool.name)) for part in head.split("NUMBER"))
        return f"{' NUMBER '.join(parts)} {self._arguments(form, tool, tools)} {self.text(tail)}"

    def _arguments(self, form: CallFormat, tool: Tool, tools: Tools) -> str:
        exact = tool.strict or tools.required
        if form.body == "xml":
            return " ".join(self._xml_parameters(tool, exact))
        schema = tool.parameters if exact else {"type": "object"}
        if form.body == "gemma":
            return ArgumentRules(schema, self).start
        return self.add(json_expression(schema))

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
        return f"{self.add(value)} " + self.text("\n</parameter>")
