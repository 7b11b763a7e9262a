"""The calls of Qwen3-Coder and Qwen3.5, which put each argument in an XML tag.

    <tool_call>
    <function=f>
    <parameter=city>
    Paris
    </parameter>
    </function>
    </tool_call>

A string is written raw, without quotes or escapes, and any other value is written as JSON. So only
the tool's schema tells the string "12" from the number.
"""

import ast
import json
import re
from collections.abc import Collection
from typing import Any

import msgspec

from trtgen.parsing.argument_grammar import ArgumentGrammar, Punctuation
from trtgen.parsing.calls import PYTHON_CONSTANTS, Call, load_json, make_call, make_object
from trtgen.parsing.raw_strings import python_constants, raw_string_terminal
from trtgen.parsing.schemas import TYPE_NAMES, Case, ParameterTypes, split_cases
from trtgen.parsing.text_reader import Reading, TextReader
from trtgen.parsing.tool_formats.base import Message, ToolFormat, ToolTypes
from trtgen.parsing.tool_formats.history import join_leading_instructions
from trtgen.structured.lark_builder import ANY_TEXT, LarkBuilder, literal
from trtgen.structured.schema.keywords import Schema

FUNCTION_START = "<function="
FUNCTION_END = "</function>"
PARAMETER_END = "</parameter>"
KEY = r"[^>\n]+"
# A value ends at the first closing tag that another parameter follows, or else with the function.
PARAMETER = re.compile(
    rf"<parameter=({KEY})>(.*?)(?:{PARAMETER_END}\s*(?=<parameter=|\Z)|\Z)", re.S
)
TAG_ON_OWN_LINE = re.compile(rf"(?<=\n)<parameter=({KEY})>(?=\n)")


class XmlArgumentGrammar(ArgumentGrammar):
    """The grammar of a call's arguments as XML tags.

    Each parameter's expression starts after the "<" of its tag, and ends with that of the next.

    A raw string can thus hold the text </parameter>, unless a tag follows it.
    """

    def arguments(self) -> str:
        tags = Punctuation(opening='"<"', separator="", closing=literal(FUNCTION_END[1:]))
        parameters = _ParameterGrammar(self)
        cases = [case for case in split_cases(self.root, self.root) if case["type"] == "object"]
        objects = [parameters.members(self._widened(case, cases), tags) for case in cases]
        return self.builder.rule(self.any_of(objects))

    def _widened(self, case: Case, cases: list[Case]) -> Case:
        """Let a parameter that is a string in some cases, and not in others, be either in all.

        The lexer would read any value of it as the raw string, and so rule out the other cases.
        """
        properties = dict(case.get("properties", {}))
        for name in properties:
            schemas = [
                own["properties"][name] for own in cases if name in own.get("properties", ())
            ]
            union = {"anyOf": schemas}
            types = {own["type"] for own in split_cases(union, self.root)}
            if len(schemas) > 1 and "string" in types and len(types) > 1:
                properties[name] = union
        return case | {"properties": properties}


class _ParameterGrammar(ArgumentGrammar):
    """The members of the outermost object. The objects inside them are left to `json_grammar`."""

    def __init__(self, json_grammar: ArgumentGrammar) -> None:
        super().__init__(json_grammar.builder, json_grammar.root)
        self._json_grammar = json_grammar

    def key(self, name: str) -> str | None:
        if not re.fullmatch(KEY, name):
            return None
        return '"parameter=" ' + literal(f"{name}>\n")

    def other_key(self, names: Collection[str]) -> str:
        listed = [f"{name}>\n" for name in names]
        return '"parameter=" ' + self.terminal_except(rf"/{KEY}>\n/", listed)

    def member_value(self, schema: Schema) -> str:
        cases = split_cases(schema, self.root)
        string_cases = [case for case in cases if case["type"] == "string"]
        strings = [raw_string_terminal(self.builder, case) for case in string_cases]
        others = [case for case in cases if case["type"] != "string"]
        has_container = any(case["type"] in ("array", "object") for case in others)
        # The lexer cannot follow a raw string and the pieces of a container at the same time.
        if None in strings or (has_container and any(map(_may_start_as_container, string_cases))):
            return self._raw_string(None)

        end = self.builder.text(f"\n{PARAMETER_END}\n<")
        choices: list[str | None] = [self._raw_string(terminal) for terminal in strings]
        if others:
            value = self._json_grammar.value({"anyOf": others} if strings else schema)
            spellings = [value, *(word for case in others for word in python_constants(case))]
            choices.append(f"({' | '.join(spellings)}) {end}")
        return self.builder.rule(self.any_of(choices))

    def _raw_string(self, terminal: str | None) -> str:
        builder = self.builder
        if builder.is_token(PARAMETER_END):
            line = terminal and builder.terminal(f'{terminal} "\\n"')
            return f"{line or ANY_TEXT} " + builder.text(f"{PARAMETER_END}\n<")
        if terminal:
            return builder.text_through(f"\n{PARAMETER_END}\n<", terminal)
        return builder.lazy_rule(rf"/(?s:.*)/ {literal(PARAMETER_END)} /\s*</")


class QwenXml(ToolFormat):
    name = "Qwen XML"
    signs = "<tool_call>", FUNCTION_START, "<parameter="
    opening = "<tool_call>"
    closing = "</tool_call>"
    separator = "\n"
    other_markers = (PARAMETER_END,)
    needs_parameter_types = True
    unmarked_start = FUNCTION_START
    finds_unmarked_calls_in_text = True
    argument_grammar = XmlArgumentGrammar

    def read_calls(self, reader: TextReader, tools: ToolTypes) -> Reading[list[Call]]:
        calls = [(yield from self._read_function(reader, tools))]
        while (yield from reader.sees(FUNCTION_START)):
            calls.append((yield from self._read_function(reader, tools)))
        return calls

    def call_expression(self, builder: LarkBuilder, name: str, arguments: str) -> str:
        head = builder.text(f"\n{FUNCTION_START}{name}>\n")
        return f'{head} {arguments} "\\n"'

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        return join_leading_instructions(messages)

    def _read_function(self, reader: TextReader, tools: ToolTypes) -> Reading[Call]:
        yield from reader.expect(FUNCTION_START)
        name = yield from reader.read_through(">")
        if name not in tools:
            raise ValueError("The call names no offered tool.")
        types = tools[name]
        texts = _split_parameters((yield from self._read_parameters(reader)), types.by_name)
        arguments = make_object((key, _typed_value(key, text, types)) for key, text in texts)
        return make_call(name, arguments, tools)

    def _read_parameters(self, reader: TextReader) -> Reading[str]:
        """Read to the end of the function, of whose closing tags the model may leave some out.

        Inside a value, such a tag is text, unless the call plainly ends there.
        """
        closing = reader.marked(self.closing)
        text = ""
        while True:
            pieces: list[str] = []
            tag = yield from reader.read_until((FUNCTION_END, closing), pieces)
            text += reader.spelled("".join(pieces))
            if tag is None:
                if text.endswith(PARAMETER_END) and not reader.is_cut_off:
                    return text
                raise ValueError("The function does not end.")
            if not text or text.endswith(PARAMETER_END):
                yield from reader.skip(FUNCTION_END)
                return text

            pieces.clear()
            yield from reader.skip_into(tag, pieces)
            if tag == FUNCTION_END and (yield from reader.sees(closing)):
                return text
            if (yield from reader.sees_end()):
                return text
            text += reader.spelled("".join(pieces))


def _may_start_as_container(string_case: Case) -> bool:
    listed = string_case.get("enum")
    return listed is None or any(text.startswith(("[", "{")) for text in listed)


def _split_parameters(body: str, declared: Collection[str]) -> list[tuple[str, str]]:
    """Return the key and the text of each parameter."""
    body = body.lstrip()
    if body and not PARAMETER.match(body):
        raise ValueError("The function holds more than parameters.")
    parameters = PARAMETER.findall(body)
    given = {key for key, _ in parameters}

    # A value that holds the tag of a parameter which is otherwise missing has lost its end tag.
    texts = []
    for key, text in parameters:
        start = 0
        for tag in TAG_ON_OWN_LINE.finditer(text):
            if tag[1] in declared and tag[1] not in given:
                texts.append((key, text[start : tag.start()]))
                key = tag[1]
                start = tag.end()
        texts.append((key, text[start:]))
    return [(key, text.removeprefix("\n").removesuffix("\n")) for key, text in texts]


def _typed_value(key: str, text: str, parameters: ParameterTypes) -> Any:
    """Read a parameter as JSON, unless its schema says that it is meant as a string."""
    if (key, text) in parameters.enum_strings:
        return text
    types = parameters.of(key)
    try:
        value = load_json(PYTHON_CONSTANTS.get(text.strip(), text))
    except ValueError:
        return text if "string" in types else _python_container(text)
    if "string" not in types:
        return value
    if isinstance(value, msgspec.Raw):
        is_integer = text.strip().removeprefix("-").isdigit()
        fits = "number" in types or (is_integer and "integer" in types)
    else:
        fits = not isinstance(value, str) and TYPE_NAMES[type(value)] in types
    return value if fits else text


def _python_container(text: str) -> Any:
    """Read a list or a dict as Qwen3-Coder's first template prints it. Other text stays as is."""
    if not text.lstrip().startswith(("[", "{")):
        return text
    try:
        return load_json(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, ValueError, TypeError, MemoryError):
        return text
