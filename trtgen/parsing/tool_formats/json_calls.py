"""The base of the formats that write a call as a JSON object with a name and arguments."""

from trtgen.parsing.calls import Call, CallStream, call_from_object, load_json
from trtgen.parsing.text_reader import Reading, TextReader
from trtgen.parsing.tool_formats.base import ToolFormat, ToolTypes
from trtgen.parsing.tools import Tools
from trtgen.structured.lark_builder import LarkBuilder

# Some templates tell the model how to call, and expect its calls back as a message's content.
# This Jinja goes before such a template. So the markers that it writes count as the template's
# own, and become control tokens.
CALLS_AS_CONTENT = """
{%- set opening, head, middle, tail, between, closing = PIECES -%}
{%- set rewritten = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set content -%}
    {{- message.content -}}
    {%- for call in message.tool_calls -%}
      {{- ("\\n" if message.content else "") ~ opening if loop.first else between -}}
      {{- head ~ call.function.name ~ middle ~ (call.function.arguments | tojson) ~ tail -}}
      {{- closing if loop.last -}}
    {%- endfor -%}
  {%- endset -%}
  {%- set rewritten.messages = rewritten.messages + [dict(message, content=content)] -%}
{%- endfor -%}
{%- set messages = rewritten.messages %}
"""


class JsonCalls(ToolFormat):
    """A format in which each JSON call stands between markers of its own."""

    before_name = '{"name": "'
    before_arguments = '", "arguments": '
    after_arguments = "}"
    unmarked_start = '{"name"'

    def read_calls(self, reader: TextReader, tools: ToolTypes) -> Reading[list[Call]]:
        value = load_json((yield from reader.read_json()))
        objects = value if value and isinstance(value, list) else [value]
        return [call_from_object(item, tools) for item in objects]

    def stream_calls(
        self, reader: TextReader, tools: ToolTypes, calls: CallStream
    ) -> Reading[None]:
        yield from reader.expect(self.before_name.strip())
        name = yield from reader.read_through(self.before_arguments.strip())
        yield from stream_arguments(reader, name, tools, calls)
        yield from reader.skip(self.after_arguments.strip())

    def call_expression(self, builder: LarkBuilder, name: str, arguments: str) -> str:
        head = builder.text(self.before_name + name + self.before_arguments)
        return f"{head} {arguments} {builder.text(self.after_arguments)}"

    def template_prelude(self) -> str:
        between = self.closing + self.separator + self.opening
        return self._prelude(self.opening, between, self.closing)

    def _prelude(self, opening: str, between: str, closing: str) -> str:
        call = self.before_name, self.before_arguments, self.after_arguments
        return CALLS_AS_CONTENT.replace("PIECES", repr([opening, *call, between, closing]))


class JsonCallList(JsonCalls):
    """A format in which one opening marker is followed by a JSON array of all calls."""

    separator = ", "
    unmarked_start = '[{"name"'

    def stream_calls(
        self, reader: TextReader, tools: ToolTypes, calls: CallStream
    ) -> Reading[None]:
        yield from reader.expect("[")
        yield from super().stream_calls(reader, tools, calls)
        while not calls.is_full and (yield from reader.skip(",")):
            yield from super().stream_calls(reader, tools, calls)
        yield from reader.skip("]")

    def calls_expression(self, builder: LarkBuilder, tools: Tools) -> str:
        call = self.any_call(builder, tools)
        more = f"({builder.text(self.separator)} {call})*" if tools.parallel else ""
        return f'" "? "[" {call} {more} "]"'

    def template_prelude(self) -> str:
        return self._prelude(self.opening + "[", self.separator, "]")


def stream_arguments(
    reader: TextReader, name: str, tools: ToolTypes, calls: CallStream
) -> Reading[None]:
    """Start a call, and pass its JSON arguments on as they arrive."""
    if name not in tools or not (yield from reader.sees("{")):
        raise ValueError("The call names no offered tool, or has no arguments.")
    calls.add(Call(name, ""))
    yield from reader.read_json(on_piece=calls.extend_arguments)
    reader.start_recording()  # What has been passed on can no longer come back as text.
