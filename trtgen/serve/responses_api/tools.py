"""The tools of the Responses API, as the plain functions that chat templates know.

A custom tool becomes a function with one string argument. A tool in a namespace becomes a function
whose name starts with that of the namespace. The response turns each call back.
"""

from collections.abc import Iterable
from typing import NamedTuple

from pydantic import ConfigDict

from trtgen.serve.errors import ApiError
from trtgen.serve.protocol.body import Fields, Items, Json
from trtgen.serve.protocol.chat import cannot_run

CUSTOM_ARGUMENT = "input"
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": "The tool's whole input."}},
    "required": [CUSTOM_ARGUMENT],
}
TOOL_SEARCH = "tool_search"


class CustomFormat(Fields):
    type: str
    syntax: str | None = None
    definition: str | None = None


class Tool(Fields):
    """A tool of any type. Those that OpenAI runs itself, such as web_search, are built in."""

    model_config = ConfigDict(extra="allow")

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: "Items[Tool] | None" = None
    execution: str | None = None


class Origin(NamedTuple):
    """The tool that a function stands for."""

    type: str
    name: str
    namespace: str | None = None


class Toolbox:
    """Collects the functions that stand for a request's tools, and leaves built-in tools out."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.functions: list[Json] = []
        self.origins: dict[str, Origin] = {}  # The keys are the functions' names.
        self._built_in_types: list[str] = []
        for index, tool in enumerate(tools):
            self._add(tool, f"tools.{index}")

    def add_discovered(self, tools: Iterable[Tool]) -> None:
        """Add the tools that the conversation brings along. They may be known already."""
        discovered = Toolbox(tools)
        for function in discovered.functions:
            name = function["name"]
            if name not in self.origins:
                self.functions.append(function)
                self.origins[name] = discovered.origins[name]

    def translate_choice(self, choice: str | Json | None) -> str | Json | None:
        """Return `tool_choice` as chat completions have it."""
        match choice:
            case "required" if self._built_in_types and not self.functions:
                raise cannot_run(self._built_in_types[0])
            case {"type": "allowed_tools", "tools": list(listed), **others}:
                return self._allowed_tools(listed, others.get("mode", "auto"))
            case dict():
                names = self._names_chosen_by(choice)
                if not names:
                    raise cannot_run(choice.get("type"))
                return names[0] if len(names) == 1 else _allowing(names, "required")
        return choice

    def _allowed_tools(self, listed: list[object], mode: object) -> str | Json:
        names = [name for entry in listed for name in self._names_chosen_by(entry)]
        if names:
            return _allowing(names, mode)
        if mode == "required":
            raise ApiError(400, "tool_choice allows no tool that can run here.", "tool_choice")
        return "none"

    def _names_chosen_by(self, choice: object) -> list[str]:
        """Return the functions that a choice names. A built-in tool has none."""
        match choice:
            case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
                return [function_name(name, namespace)]
            case {"type": "namespace", "name": str(namespace)}:
                return [name for name, tool in self.origins.items() if tool.namespace == namespace]
            case {"type": "function" | "custom", "name": str(name)}:
                return [name]
            case {"function": {"name": str(name)}}:
                return [name]
            case {"type": "tool_search"} if TOOL_SEARCH in self.origins:
                return [TOOL_SEARCH]
            case {"type": str(kind)} if kind not in ("function", "custom", "allowed_tools"):
                return []
        raise ApiError(400, f"tool_choice names no tool in {choice!r:.80}.", "tool_choice")

    def _add(self, tool: Tool, path: str, namespace: str | None = None, preface: str = "") -> None:
        if tool.type == "namespace":
            tool.require(path, "name", "tools")
            for index, member in enumerate(tool.tools or ()):
                # A namespace's description may be long, so only its first tool repeats it.
                own_preface = "" if index else tool.description or ""
                self._add(member, f"{path}.tools.{index}", tool.name, own_preface)
        elif tool.type in ("function", "custom"):
            tool.require(path, "name")
            self._add_function(tool, Origin(tool.type, tool.name or "", namespace), preface)
        elif tool.type == TOOL_SEARCH and tool.execution == "client":
            self._add_function(tool, Origin(TOOL_SEARCH, TOOL_SEARCH), preface)
        else:
            self._built_in_types.append(tool.type)

    def _add_function(self, tool: Tool, origin: Origin, preface: str) -> None:
        paragraphs = [preface, tool.description]
        parameters = tool.parameters
        if origin.type == "custom":
            parameters = CUSTOM_PARAMETERS
            paragraphs.append(f"Pass its text as the argument `{CUSTOM_ARGUMENT}`.")
            if tool.format and tool.format.definition:
                grammar = f"{tool.format.syntax} grammar:\n{tool.format.definition}"
                paragraphs.append(f"The text must follow this {grammar}")
        name = function_name(origin.name, origin.namespace)
        self.origins[name] = origin
        self.functions.append(
            {
                "name": name,
                "description": "\n\n".join(filter(None, paragraphs)) or None,
                "parameters": parameters,
                "strict": tool.strict,
            }
        )


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _allowing(names: list[str], mode: object) -> Json:
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
