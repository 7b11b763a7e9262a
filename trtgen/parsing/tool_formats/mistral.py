"""The three generations of Mistral's calls.

[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
[TOOL_CALLS]f[CALL_ID]a23456789[ARGS]{"x": 1}
[TOOL_CALLS]f[ARGS]{"x": 1}
"""

import re
from hashlib import sha256
from typing import Any

from trtgen.parsing.calls import CALL_ID_LENGTH, Call, CallStream, make_call
from trtgen.parsing.text_reader import Reading, TextReader
from trtgen.parsing.tool_formats.base import Message, ToolFormat, ToolTypes
from trtgen.parsing.tool_formats.json_calls import JsonCallList, stream_arguments
from trtgen.parsing.tools import TOOL_NAME
from trtgen.structured.lark_builder import LarkBuilder

TOOL_CALLS = "[TOOL_CALLS]"
CALL_ID = "[CALL_ID]"
ARGS = "[ARGS]"
# This stands between a call's opening and its arguments.
HEAD = re.compile(
    rf"(?P<name>{TOOL_NAME.pattern})(\s*{re.escape(CALL_ID)}\s*[\w-]*)?(\s*{re.escape(ARGS)})?"
)


class MistralFormat(ToolFormat):
    opening = TOOL_CALLS

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Give calls and results the ids that the templates insist on."""
        adapted = []
        for message in messages:
            if "tool_calls" in message:
                calls = [call | {"id": _valid_id(call.get("id"))} for call in message["tool_calls"]]
                message = message | {"tool_calls": calls}
            if message["role"] == "tool":
                message = message | {"tool_call_id": _valid_id(message.get("tool_call_id"))}
            adapted.append(message)
        return adapted


class MistralList(MistralFormat, JsonCallList):
    name = "Mistral list"
    signs = (TOOL_CALLS,)


class Mistral(MistralFormat):
    name = "Mistral"
    signs = TOOL_CALLS, ARGS
    other_markers: tuple[str, ...] = (ARGS,)

    def read_calls(self, reader: TextReader, tools: ToolTypes) -> Reading[list[Call]]:
        name = yield from _read_name(reader, tools)
        return [make_call(name, (yield from reader.read_json()), tools)]

    def stream_calls(
        self, reader: TextReader, tools: ToolTypes, calls: CallStream
    ) -> Reading[None]:
        name = yield from _read_name(reader, tools)
        yield from stream_arguments(reader, name, tools, calls)

    def call_expression(self, builder: LarkBuilder, name: str, arguments: str) -> str:
        return f"{builder.text(name + ARGS)} {arguments}"


class MistralWithIds(Mistral):
    name = "Mistral with ids"
    signs = TOOL_CALLS, CALL_ID
    other_markers = CALL_ID, ARGS

    def call_expression(self, builder: LarkBuilder, name: str, arguments: str) -> str:
        call_id = builder.terminal(f"/[a-zA-Z0-9]{{{CALL_ID_LENGTH}}}/")
        return f"{builder.text(name + CALL_ID)} {call_id} {builder.text(ARGS)} {arguments}"


def _read_name(reader: TextReader, tools: ToolTypes) -> Reading[str]:
    """Read all up to the arguments, whichever markers the model has written before them."""
    pieces: list[str] = []
    yield from reader.skip_whitespace()
    if (yield from reader.read_until(("{", reader.marked(TOOL_CALLS)), pieces)) != "{":
        raise ValueError("The call has no arguments.")
    head = HEAD.fullmatch(reader.spelled("".join(pieces)))
    if not head or head["name"] not in tools:
        raise ValueError("The call names no offered tool.")
    return head["name"]


def _valid_id(given: Any) -> str:
    """Map an id that is missing, or comes from another model, to one of the right length."""
    if len(str(given)) == CALL_ID_LENGTH:
        return str(given)
    return sha256(ascii(given).encode()).hexdigest()[:CALL_ID_LENGTH]
