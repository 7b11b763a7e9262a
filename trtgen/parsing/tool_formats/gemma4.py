"""The calls of Gemma 4: <|tool_call>call:f{city:<|"|>Paris<|"|>,days:3}<tool_call|>

The arguments are like JSON, but keys are bare, and strings stand raw between two quote markers.
"""

import json
import re
from collections.abc import Collection

from trtgen.parsing.argument_grammar import ArgumentGrammar, Punctuation
from trtgen.parsing.calls import PYTHON_CONSTANTS, Call, make_call
from trtgen.parsing.raw_strings import python_constants, raw_string_terminal
from trtgen.parsing.schemas import Case, split_cases
from trtgen.parsing.text_reader import Reading, TextReader
from trtgen.parsing.tool_formats.base import Message, ToolFormat, ToolTypes
from trtgen.structured.lark_builder import LarkBuilder, literal
from trtgen.structured.schema.keywords import Schema

QUOTE = '<|"|>'
CALL = "call:"
KEY_TEXT = r'[^{}\[\],:"<]+'
BARE_KEY = r'[^{}\[\],:"<\s]([^{}\[\],:"<]*[^{}\[\],:"<\s])?'  # No whitespace is at its ends.


class GemmaArgumentGrammar(ArgumentGrammar):
    def value_body(self, schema: Schema) -> str:
        return self.any_of([self.case(case) for case in split_cases(schema, self.root)])

    def scalar(self, case: Case) -> str:
        if case["type"] != "string":
            return " | ".join([super().scalar(case), *python_constants(case)])
        quoted = self._quoted(raw_string_terminal(self.builder, case))
        return f"{quoted} | {super().scalar(case)}"

    def punctuation(self, opening: str, closing: str) -> Punctuation:
        return Punctuation(literal(opening), '","', literal(closing))

    def key(self, name: str) -> str:
        quoted = self._quoted_key(self.builder.terminal(literal(name)))
        return f"({literal(f'{name}:')} | {quoted})" if re.fullmatch(BARE_KEY, name) else quoted

    def other_key(self, names: Collection[str]) -> str:
        bare = self.terminal_except(f"/{BARE_KEY}:/", [f"{name}:" for name in names])
        return f"({bare} | {self._quoted_key(self.terminal_except('/(?s:.*)/', names))})"

    def _quoted_key(self, terminal: str) -> str:
        return f'{self._quoted(terminal)} ":"'

    def _quoted(self, terminal: str | None) -> str:
        return f"{self.builder.text(QUOTE)} {self.builder.text_through(QUOTE, terminal)}"


class Gemma4(ToolFormat):
    name = "Gemma 4"
    signs: tuple[str, ...] = "<|tool_call>", CALL, QUOTE
    opening = "<|tool_call>"
    closing = "<tool_call|>"
    other_markers = (QUOTE,)
    unmarked_start = CALL
    argument_grammar = GemmaArgumentGrammar

    def read_calls(self, reader: TextReader, tools: ToolTypes) -> Reading[list[Call]]:
        quote = reader.marked(QUOTE)
        ends = reader.marked(self.closing), reader.marked(self.opening)
        yield from reader.expect(CALL)
        head: list[str] = []
        yield from reader.read_until(("{", *ends), head)
        name = "".join(head)
        if name not in tools:
            raise ValueError("The call names no offered tool.")

        pieces: list[str] = []
        while (yield from reader.read_until((quote, *ends), pieces)) == quote:
            yield from reader.skip_into(quote, pieces)
            pieces += (yield from reader.read_through(quote)), quote
        return [make_call(name, reader.spelled(_as_json("".join(pieces), quote)), tools)]

    def call_expression(self, builder: LarkBuilder, name: str, arguments: str) -> str:
        return f"{builder.text(CALL + name)} {arguments}"

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Give the text beside calls a message of its own.

        The template would put that text after the results of the calls, and end the turn there.
        """
        adapted = []
        for message in messages:
            if _has_open_calls(message) and message["content"]:
                rest = {key: value for key, value in message.items() if key != "tool_calls"}
                calls = {"content": "", "tool_calls": message["tool_calls"]}
                adapted += [rest, {"role": message["role"]} | calls]
            else:
                adapted.append(message)
        return adapted


class EarlyGemma4(Gemma4):
    """The format of Gemma 4's early chat templates.

    Between two messages of the model, these templates end its turn and open no new one.
    """

    @staticmethod
    def is_written_by(template: str) -> bool:
        return "continue_same_model_turn" in template and "continues_into_next" not in template

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Join the text beside calls to the reasoning, as nothing else can stand before them."""
        adapted = []
        for message in messages:
            if _has_open_calls(message):
                reasoning = message.get("reasoning") or message.get("reasoning_content")
                parts = [str(part) for part in (reasoning, message["content"]) if part]
                message = message | {"reasoning": "\n\n".join(parts), "content": ""}
            adapted.append(message)
        return adapted


def _has_open_calls(message: Message) -> bool:
    """Return whether a message has calls whose results are in later messages."""
    return "tool_calls" in message and "tool_responses" not in message


def _as_json(arguments: str, quote: str) -> str:
    """Rewrite arguments as JSON. `quote` is what stands for the quote marker in them."""

    def rewrite(found: re.Match[str]) -> str:
        if found["string"] is not None:
            return json.dumps(found["string"], ensure_ascii=False)
        if found["key"] is not None:
            return json.dumps(found["key"].strip(), ensure_ascii=False)
        return PYTHON_CONSTANTS.get(found[0], found[0])

    quote = re.escape(quote)
    raw_string = f"{quote}(?P<string>.*?){quote}"
    bare_key = rf"(?<=[{{,])(?!\s*{quote})(?P<key>{KEY_TEXT})(?=:)"
    json_string = r'"(?:\\.|[^"\\])*"?'
    pattern = "|".join([raw_string, bare_key, json_string, *PYTHON_CONSTANTS])
    return re.sub(pattern, rewrite, arguments, flags=re.S)
