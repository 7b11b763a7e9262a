"""What every format of tool calls has: its markers, its parser, its grammar and its history."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from trtgen.parsing.argument_grammar import ArgumentGrammar
from trtgen.parsing.calls import Call, CallStream
from trtgen.parsing.schemas import ParameterTypes
from trtgen.parsing.text_reader import Reading, TextReader
from trtgen.parsing.tools import Tool, Tools
from trtgen.structured.lark_builder import LarkBuilder
from trtgen.structured.schema import enforceable_schema

Message = dict[str, Any]
ToolTypes = Mapping[str, ParameterTypes]  # The keys are the names of the tools that may be called.


class ToolFormat(ABC):
    """One way of writing tool calls. An instance has no state."""

    name: str
    signs: tuple[str, ...]  # A chat template that contains all of these writes this format.
    opening = ""  # This marker starts a call. Without one, a call is the whole answer.
    closing = ""
    separator = ""  # This stands between one call's closing and the next one's opening.
    other_markers: tuple[str, ...] = ()
    allows_parallel_calls = True
    needs_parameter_types = False  # Only the schema tells the types of the values.
    # A call whose opening the model has left out starts with this text.
    unmarked_start = ""
    finds_unmarked_calls_in_text = False  # Otherwise such a call must start the answer.
    argument_grammar: type[ArgumentGrammar] = ArgumentGrammar

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, *self.other_markers

    @abstractmethod
    def read_calls(self, reader: TextReader, tools: ToolTypes) -> Reading[list[Call]]:
        """Read what stands between an opening and its closing, or raise ValueError."""

    def stream_calls(
        self, reader: TextReader, tools: ToolTypes, calls: CallStream
    ) -> Reading[None]:
        """Read calls that a grammar enforces, and so may be passed on before they are whole."""
        calls.add(*(yield from self.read_calls(reader, tools)))

    @abstractmethod
    def call_expression(self, builder: LarkBuilder, name: str, arguments: str) -> str:
        """Return the grammar of one call, given the expression for its arguments."""

    def calls_expression(self, builder: LarkBuilder, tools: Tools) -> str:
        """Return the grammar of all that follows the first opening."""
        call = f"{self.any_call(builder, tools)} {builder.text(self.closing)}"
        if not (tools.parallel and self.allows_parallel_calls):
            return call
        return f"{call} ({builder.text(self.separator)} {builder.text(self.opening)} {call})*"

    def any_call(self, builder: LarkBuilder, tools: Tools) -> str:
        calls = [
            self.call_expression(builder, tool.name, self.arguments(builder, tool, tools))
            for tool in tools.allowed
        ]
        return builder.rule(" | ".join(calls))

    def arguments(self, builder: LarkBuilder, tool: Tool, tools: Tools) -> str:
        """Return the grammar of a tool's arguments. Those of a tool that is not strict are free."""
        is_enforced = tools.enforces_schema(tool)
        schema = enforceable_schema(tool.parameters) if is_enforced else {"type": "object"}
        return self.argument_grammar(builder, schema).build()

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Rearrange earlier turns that this format's templates would refuse, lose or misplace."""
        return messages

    def adapt_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Change the tools and other variables where this format's templates need that."""
        return variables

    def template_prelude(self) -> str | None:
        """Return Jinja that moves earlier calls into the content of their messages, if possible."""
        return None
