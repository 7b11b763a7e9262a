"""Reading a whole tool call. Each function raises ValueError for a text that is not one."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from trtgen.parsing.tools import Tool, function_of

Types = Mapping[str, list[str]]  # for each parameter, the JSON types that its schema names

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
DEFINITIONS = "$defs", "definitions"
JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
GEMMA_CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*)", re.S)
XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.S)
XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<param|\Z)", re.S)


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


def checked_call(value: Any, names: Collection[str]) -> Call:
    function = function_of(value)
    name, arguments = function.get("name"), function.get("arguments", function.get("parameters"))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if arguments is None and function.keys() <= {"type", "name", "arguments", "id"}:
        arguments = {}
    if not (isinstance(name, str) and name in names and isinstance(arguments, dict)):
        raise ValueError("It is no call of an offered tool.")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    text.encode()  # an escape may have been half of a character
    return Call(name, text)


def json_calls(text: str, names: Collection[str]) -> list[Call]:
    value = json.loads(text, strict=False)
    return [
        checked_call(v, names) for v in (value if value and isinstance(value, list) else [value])
    ]


def xml_call(text: str, tools: Mapping[str, Types]) -> Call:
    if not (function := XML_FUNCTION.fullmatch(text)):
        raise ValueError("It has no function.")
    name, body, arguments, done = function[1], function[2].strip(), {}, 0
    while done < len(body):
        if not (parameter := XML_PARAMETER.match(body, done)):
            raise ValueError("It has more than parameters.")
        key, done = parameter[1], parameter.end()
        arguments[key] = _xml_value(parameter[2], tools.get(name, {}).get(key, []))
    return checked_call({"name": name, "arguments": arguments}, tools)


def gemma_call(text: str, names: Collection[str]) -> Call:
    """Its arguments must have been respelled as JSON."""
    if not (call := GEMMA_CALL.fullmatch(text)):
        raise ValueError("It has no name.")
    return checked_call({"name": call[1], "arguments": call[2]}, names)


def _xml_value(text: str, types: list[str]) -> Any:
    """A string stands bare, so only the schema tells the string 12 from the number."""
    try:
        value = json.loads(PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    is_other = not JSON_TYPES.get(type(value), set()).isdisjoint(types)
    return text if "string" in types and not is_other else value


def is_bare(schema: Any) -> bool:
    """Whether this allows any string or some listed ones, which a call can write without JSON."""
    return (
        isinstance(schema, dict)
        and schema.get("type") == "string"
        and schema.keys() - ANNOTATIONS <= {"type", "enum"}
        and isinstance(choices := schema.get("enum", [""]), list)
        and bool(choices)
        and all(isinstance(choice, str) for choice in choices)
    )


def parameter_types(tool: Tool, exact: bool) -> Types:
    schemas = tool.parameters.get("properties", {})
    if exact:
        return {key: ["string"] for key, schema in schemas.items() if is_bare(schema)}
    return {key: _types(schema, tool.parameters, set()) for key, schema in schemas.items()}


def _types(schema: Any, root: Any, seen: set[str]) -> list[str]:
    if isinstance(schema, list):
        return [name for item in schema for name in _types(item, root, seen)]
    if not isinstance(schema, dict):
        return [schema] if isinstance(schema, str) else []
    inner = [schema.get(key) for key in ("type", "anyOf", "oneOf", "allOf")]
    if isinstance(path := schema.get("$ref"), str) and path not in seen:
        seen.add(path)
        target = root
        for key in path.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        inner.append(target)
    values = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    strings = ["string"] * any(isinstance(value, str) for value in values)
    return _types(inner, root, seen) + strings + ["null"] * bool(schema.get("nullable"))
