"""The tools that a request offers, and which of them the model may or must call."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from trtgen.errors import ArgumentError

NAME = re.compile(r"[\w.:/-]{1,128}")
MAX_TOOLS = 512


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool
    definition: dict[str, Any]  # as templates expect it


class Tools(NamedTuple):
    offered: list[Tool]  # the prompt describes these
    allowed: list[Tool]
    required: bool
    parallel: bool

    @property
    def enforced(self) -> bool:
        return self.required or any(tool.strict for tool in self.allowed)


def checked_tools(tools: Any, choice: Any, parallel: bool | None) -> Tools | None:
    """None if the model is to call none."""
    tools = [] if tools is None else tools
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise ArgumentError(f"tools must be a list of up to {MAX_TOOLS}, not {tools!r:.80}.")
    if not isinstance(choice, str | Mapping | None):
        raise ArgumentError(f"tool_choice must be a string or a dict, not {choice!r:.80}.")
    offered = list(map(_tool, tools))
    names = [tool.name for tool in offered]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ArgumentError(f"Two tools have the name {twice[0]}.")
    if choice == "none" or (not offered and choice in (None, "auto")):
        return None
    if not offered:
        raise ArgumentError(f"tool_choice is {choice!r:.80}, but there are no tools.")
    if choice in (None, "auto", "required"):
        return Tools(offered, offered, choice == "required", parallel is not False)
    name = function_of(choice).get("name") if isinstance(choice, Mapping) else choice
    if name not in names:
        raise ArgumentError(
            f'tool_choice must be "auto", "none", "required" or one of the tools '
            f"({', '.join(names):.200}), not {choice!r:.80}."
        )
    return Tools(offered, [offered[names.index(name)]], required=True, parallel=False)


def function_of(item: Any) -> Mapping[str, Any]:
    """The fields of a tool, a choice or a call. Only one of OpenAI's two APIs nests them."""
    if not isinstance(item, Mapping) or item.get("type", "function") != "function":
        return {}
    function = item.get("function", item)
    return function if isinstance(function, Mapping) else {}


def _tool(given: Any) -> Tool:
    if callable(given):
        from transformers.utils import get_json_schema

        try:
            given = get_json_schema(given)
        except Exception as error:  # it has errors of several kinds, with no common base
            raise ArgumentError(f"The function {given!r:.80} cannot be a tool: {error}") from error
    function = {k: v for k, v in function_of(given).items() if k != "type" and v is not None}
    if not (isinstance(name := function.get("name"), str) and NAME.fullmatch(name)):
        raise ArgumentError(
            "A tool must be a function with a name of up to 128 letters, digits and _ - . : /, "
            f"not {given!r:.80}."
        )
    strict = bool(function.pop("strict", False))
    try:
        function = json.loads(json.dumps(function, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"The tool {name} is not JSON: {error}.") from error
    schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    if not (
        isinstance(schema, dict)
        and schema.get("type", "object") == "object"
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(schema.get("required", []), list)
    ):
        raise ArgumentError(f"The parameters of {name} must be the JSON schema of an object.")
    definition = {"type": "function", "function": function}
    return Tool(name, schema | {"type": "object"}, strict, definition)
