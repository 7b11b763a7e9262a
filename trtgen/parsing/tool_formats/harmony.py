"""gpt-oss's Harmony format, in which an answer is several messages, each with a header.

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hello
    <|channel|>commentary to=functions.f<|message|>{"x": 1}<|call|>

A header names a channel. That of a call also names a recipient, before or after the channel.
"""

import json
import re
from typing import Any, NamedTuple, Self

from trtgen.parsing.calls import Call, CallStream, make_call
from trtgen.parsing.text_reader import Reading, TextReader
from trtgen.parsing.tool_formats.base import Message, ToolFormat, ToolTypes
from trtgen.parsing.tool_formats.history import join_leading_instructions, one_call_per_message
from trtgen.parsing.tool_formats.json_calls import stream_arguments
from trtgen.parsing.tools import Tools
from trtgen.structured.lark_builder import ANY_TEXT, LarkBuilder

START = "<|start|>assistant"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
RECIPIENT = "to="
ANALYSIS = CHANNEL + "analysis"
COMMENTARY = CHANNEL + "commentary"
FINAL = CHANNEL + "final"
# The template prints any effort, but the model knows only low, medium and high.
NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Header(NamedTuple):
    is_analysis: bool
    recipient: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        recipient = re.search(rf"\b{RECIPIENT}(?:functions\.)?([^\s<]*)", text)
        return cls(ANALYSIS in text, recipient[1] if recipient else None)


class Harmony(ToolFormat):
    """The tool calls of gpt-oss.

    A call starts with its header, so the parser and the grammar work on whole messages.
    """

    name = "Harmony"
    signs = "<|start|>", CHANNEL, MESSAGE
    closing = "<|call|>"
    other_markers = START, CHANNEL, CONSTRAIN, MESSAGE, END
    allows_parallel_calls = False

    def read_calls(self, reader: TextReader, tools: ToolTypes) -> Reading[list[Call]]:
        recipient = yield from _read_recipient(reader)
        return [make_call(recipient, (yield from reader.read_json()), tools)]

    def stream_calls(
        self, reader: TextReader, tools: ToolTypes, calls: CallStream
    ) -> Reading[None]:
        recipient = yield from _read_recipient(reader)
        yield from stream_arguments(reader, recipient, tools, calls)

    def call_expression(self, builder: LarkBuilder, name: str, arguments: str) -> str:
        recipient = f" {RECIPIENT}functions.{name}"
        orders = builder.text(recipient + COMMENTARY), builder.text(COMMENTARY + recipient)
        return f"({' | '.join(orders)}) {_header_end(builder)} {arguments}"

    def answer_expression(
        self, builder: LarkBuilder, prefix: str, tools: Tools | None, structure: str | None
    ) -> str:
        """Return the grammar of a whole answer, whose last message an end token closes.

        `prefix` is the part of the first header that the prompt holds, and `structure` is the rule
        for the text of the final channel.
        """
        must_call = bool(tools and tools.required)
        final_text = structure or ANY_TEXT
        if FINAL in prefix and not must_call:
            return final_text

        endings = [self.any_call(builder, tools)] if tools else []
        if not must_call:
            endings.append(f"{builder.text(FINAL)} {_header_end(builder)} {final_text}")
        last_message = f"({' | '.join(endings)})"
        if FINAL in prefix:
            return f"{builder.text(END + START)} {last_message}"

        to_next_header = f"{builder.text_through(END)} {builder.text(START)}"
        if not (must_call or structure):
            preamble = f"{builder.text(COMMENTARY + MESSAGE)} {to_next_header}"
            last_message = f"({preamble})? {last_message}"
        if ANALYSIS in prefix:
            return f"{to_next_header} {last_message}"
        role = "" if prefix else builder.text(START)
        return f"{role} ({builder.text(ANALYSIS + MESSAGE)} {to_next_header})? {last_message}"

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Rearrange earlier turns for gpt-oss's template.

        The template takes one call in a message, and credits a result to the call before it.
        """
        joined = join_leading_instructions(messages)
        return one_call_per_message([_with_thinking(message) for message in joined])

    def adapt_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        adapted = dict(variables)
        effort = str(variables.get("reasoning_effort"))
        if effort in NEAREST_EFFORTS:
            adapted["reasoning_effort"] = NEAREST_EFFORTS[effort]
        if tools := variables.get("tools"):
            adapted["tools"] = [
                tool | {"function": _adapt_tool(tool["function"])} for tool in tools
            ]
        return adapted


def is_only_markup(header: str) -> bool:
    """Return whether an unfinished header has no more than a role, a channel and a type."""
    return RECIPIENT not in header and len(header.replace(f" {CONSTRAIN}", "").split()) <= 1


def answer_prefix(prompt: str, continues_message: bool) -> str:
    """Return the part of the answer's first header that the prompt already holds."""
    if continues_message:
        return START + FINAL + MESSAGE
    headers = START, START + ANALYSIS + MESSAGE, START + FINAL + MESSAGE
    return next((header for header in headers if prompt.endswith(header)), "")


def _read_recipient(reader: TextReader) -> Reading[str]:
    header = yield from reader.read_through(reader.marked(MESSAGE))
    return Header.parse(reader.spelled(header)).recipient or ""


def _header_end(builder: LarkBuilder) -> str:
    content_type = f'(" "? {builder.text(CONSTRAIN)} ("json" | "JSON") | " json")?'
    return builder.rule(f"{content_type} {builder.text(MESSAGE)}")


def _with_thinking(message: Message) -> Message:
    """Move reasoning to the field `thinking`. Beside calls, there can only be that or content."""
    message = dict(message)
    if reasoning := message.pop("reasoning_content", None):
        message.setdefault("thinking", reasoning)
    if "tool_calls" in message and message.get("thinking") and message["content"]:
        message["thinking"] = f"{message['thinking']}\n\n{message['content']}"
        message["content"] = ""
    return message


def _adapt_tool(function: dict[str, Any]) -> dict[str, Any]:
    """Return a tool in the form that gpt-oss's template can render.

    The template joins the description and some defaults to a text, so they must be strings.
    """
    adapted = {"description": ""} | function
    parameters = function.get("parameters") or {}
    if properties := parameters.get("properties"):
        properties = {name: _with_text_default(schema) for name, schema in properties.items()}
        adapted["parameters"] = parameters | {"properties": properties}
    return adapted


def _with_text_default(schema: Any) -> Any:
    has_choices = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not has_choices or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
