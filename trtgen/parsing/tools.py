"""The tools that a request offers, and which of them the model may or must call."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from trtgen.errors import ArgumentError

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
MAX_TOOLS = 512


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]  # This is the JSON schema of an object.
    strict: bool
    definition: dict[str, Any]  # This is the tool in the form that chat templates expect.


class Tools(NamedTuple):
    """A request's checked `tools`, `tool_choice` and `parallel_tool_calls`."""

    offered: list[Tool]  # The prompt describes these tools.
    allowed: list[Tool]  # The model may call these tools.
    required: bool
    parallel: bool

    @property
    def enforced(self) -> bool:
        """Whether the answer needs a grammar."""
        is_subset = len(self.allowed) < len(self.offered)
        return self.required or is_subset or any(tool.strict for tool in self.allowed)

    def enforces_schema(self, tool: Tool) -> bool:
        """Return whether the arguments of a call of this tool must fit its schema."""
        return self.required or tool.strict


def checked_tools(tools: Any, choice: Any, parallel: bool | None) -> Tools | None:
    """Check the options for tools. Return None if the model is not to call any."""
    offered = _checked_list([] if tools is None else tools)
    if not isinstance(choice, str | Mapping | None):
        raise ArgumentError(f"tool_choice must be a string or a dict, not {choice!r:.80}.")
    if choice == "none" or (not offered and choice in (None, "auto")):
        return None
    if not offered:
        raise ArgumentError(f"tool_choice is {choice!r:.80}, but there are no tools.")

    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed, mode = _allowed_tools(choice, offered)
    elif choice in (None, "auto", "required"):
        allowed = offered
        mode = str(choice)
    else:
        return Tools(offered, [_chosen_tool(choice, offered)], required=True, parallel=False)
    return Tools(offered, allowed, required=mode == "required", parallel=parallel is not False)


def function_of(item: Any) -> Mapping[str, Any]:
    """Return the fields of a tool, a tool choice or a call, or nothing if it is no function.

    OpenAI's chat API nests these fields under "function", and its Responses API does not.
    """
    if not isinstance(item, Mapping) or item.get("type", "function") != "function":
        return {}
    function = item.get("function", item)
    return function if isinstance(function, Mapping) else {}


def _allowed_tools(choice: Mapping[str, Any], offered: list[Tool]) -> tuple[list[Tool], str]:
    """Read a choice of the type allowed_tools. Return its tools and its mode."""
    match choice.get("allowed_tools", choice):
        case {"tools": [_, *_] as listed, "mode": "auto" | "required" as mode}:
            names = {_chosen_tool(item, offered).name for item in listed}
            return [tool for tool in offered if tool.name in names], mode
    raise ArgumentError(
        'A tool_choice of the type allowed_tools needs the mode "auto" or "required", and a list '
        f"of at least one tool, not {choice!r:.80}."
    )


def _chosen_tool(choice: Any, offered: list[Tool]) -> Tool:
    name = function_of(choice).get("name") if isinstance(choice, Mapping) else choice
    for tool in offered:
        if tool.name == name:
            return tool
    names = ", ".join(tool.name for tool in offered)
    raise ArgumentError(
        f'tool_choice must be "auto", "none", "required" or one of the tools ({names:.200}), '
        f"not {choice!r:.80}."
    )


def _checked_list(tools: Any) -> list[Tool]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise ArgumentError(f"tools must be a list of up to {MAX_TOOLS}, not {tools!r:.80}.")
    offered = [_checked_tool(tool) for tool in tools]
    for name, count in Counter(tool.name for tool in offered).items():
        if count > 1:
            raise ArgumentError(f"Two tools have the name {name}.")
    return offered


def _checked_tool(given: Any) -> Tool:
    if callable(given):
        given = _describe_function(given)
    function = {k: v for k, v in function_of(given).items() if k != "type" and v is not None}
    name = function.get("name")
    if not (isinstance(name, str) and TOOL_NAME.fullmatch(name)):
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


def _describe_function(function: Any) -> Any:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # Its errors are of several kinds, with no common base.
        raise ArgumentError(f"The function {function!r:.80} cannot be a tool: {error}") from error
