"""The input items of the Responses API, and the chat messages that they become."""

from typing import Literal

from trtgen.serve.protocol.body import Fields, Items, Json
from trtgen.serve.protocol.chat import (
    Content,
    Role,
    content_of,
    template_role,
    text_of,
    tool_call,
    tool_result,
)
from trtgen.serve.responses_api.tools import (
    CUSTOM_ARGUMENT,
    TOOL_SEARCH,
    Tool,
    Toolbox,
    function_name,
)

REQUIRED_FIELDS = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "tool_search_call": ("arguments",),
    "tool_search_output": ("tools",),
    "additional_tools": ("tools",),
    "item_reference": ("id",),
}


class Item(Fields):
    type: Literal[tuple(REQUIRED_FIELDS)] | None = None  # type: ignore[valid-type]
    id: str | None = None
    role: Role | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: Content | None = None
    tools: Items[Tool] | None = None

    @property
    def kind(self) -> str:
        """Return the item's type, which messages and references may leave out."""
        if self.type:
            return str(self.type)
        return "item_reference" if self.id and not (self.role or self.content) else "message"

    def check(self, path: str) -> None:
        self.require(path, *REQUIRED_FIELDS[self.kind])

    def message(self) -> Json | None:
        match self.kind:
            case "message" if self.role == "assistant":
                return _assistant(content=text_of(self.content))
            case "message":
                return {
                    "role": template_role(self.role or "user"),
                    "content": content_of(self.content),
                }
            case "reasoning" if self.content:
                return _assistant(reasoning_content=text_of(self.content))
            case "function_call":
                return self._call(self.name, self.arguments)
            case "custom_tool_call":
                return self._call(self.name, {CUSTOM_ARGUMENT: self.input})
            case "tool_search_call":
                return self._call(TOOL_SEARCH, self.arguments)
            case "function_call_output" | "custom_tool_call_output":
                return tool_result(self.call_id, content_of(self.output))
            case "tool_search_output":
                names = ", ".join(Toolbox(self.tools or ()).origins) or "none"
                return tool_result(self.call_id, f"Tools found: {names}")
        return None

    def _call(self, name: str | None, arguments: object) -> Json:
        name = function_name(name or "", self.namespace)
        return _assistant(tool_calls=[tool_call(self.call_id, name, arguments)])


def to_messages(items: list[Item]) -> list[Json]:
    """Convert input items to chat messages.

    The reasoning, the text and the calls of one turn are several items, but one message.
    """
    messages: list[Json] = []
    for message in filter(None, map(Item.message, items)):
        if not (messages and _continues_turn(messages[-1], message)):
            messages.append(message)
            continue
        messages[-1]["content"] += message["content"]
        if "tool_calls" in message:
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
    return messages


def _continues_turn(last: Json, new: Json) -> bool:
    if not last["role"] == new["role"] == "assistant" or "reasoning_content" in new:
        return False
    is_second_text = new["content"] and last["content"] and "tool_calls" not in last
    return not is_second_text


def _assistant(**fields: object) -> Json:
    return {"role": "assistant", "content": "", **fields}
