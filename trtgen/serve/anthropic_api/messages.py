"""Anthropic's messages and tools, and the chat messages and functions that they become."""

import re
from collections.abc import Iterator
from typing import Literal

from trtgen.serve.errors import ApiError
from trtgen.serve.protocol.body import Fields, Items, Json
from trtgen.serve.protocol.chat import joined_unless_images, only_text, tool_call, tool_result

# Claude Code starts its system prompt with this line, which is meant for Anthropic's billing.
# It changes between requests, so no turn would find the one before in the prefix cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")

REQUIRED_FIELDS = {
    "text": ("text",),
    "image": ("source",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
    "tool_reference": ("tool_name",),
    "tool_addition": ("tool",),
    "tool_removal": ("tool",),
}


class Tool(Fields):
    """A tool. One with a `type` of its own is built into Claude, and has no schema."""

    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_built_in(self) -> bool:
        return self.type not in (None, "custom")

    def function(self) -> Json:
        return {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }


class ToolChange(Fields):
    """The tool that a block adds or removes, given by its name or by its definition."""

    name: str | None = None
    definition: Tool | None = None


class ImageSource(Fields):
    """An image's source. Any but base64 or a data URL is refused later, with the reason."""

    type: str
    data: str = ""
    url: str = ""


class Block(Fields):
    type: Literal[tuple(REQUIRED_FIELDS)]  # type: ignore[valid-type]
    text: str | None = None
    source: ImageSource | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: "str | Items[Block] | None" = None
    is_error: bool | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None


Content = str | Items[Block]


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Content


def check_blocks(content: Content | None, path: str) -> None:
    if isinstance(content, list):
        for index, block in enumerate(content):
            block.require(f"{path}.{index}", *REQUIRED_FIELDS[block.type])
            check_blocks(block.content, f"{path}.{index}.content")


def to_chat_messages(system: Content | None, messages: list[Message]) -> list[Json]:
    system_text = BILLING_LINE.sub("", _text(_blocks(system)))
    chat: list[Json] = [{"role": "system", "content": system_text}] if system_text else []
    for role, blocks in _turns(messages):
        if role == "assistant":
            chat.append(_assistant_message(blocks))
            continue
        results = [_result_message(block) for block in blocks if block.type == "tool_result"]
        chat += results
        content = _content(blocks)
        if content or (role == "user" and not results):
            chat.append({"role": role, "content": content})
    return chat


def offered_tools(tools: list[Tool], messages: list[Message]) -> list[Tool]:
    """Return the tools that the model is to see.

    Built-in tools are left out. A deferred tool is left out until the conversation refers to it,
    unless the only way to find it is Anthropic's own tool search, which does not run here.
    """
    for index, tool in enumerate(tools):
        if not tool.is_built_in:
            tool.require(f"tools.{index}", "name", "input_schema")
    can_defer = not any((tool.type or "").startswith("tool_search") for tool in tools)
    hidden = {tool.name for tool in tools if tool.defer_loading and can_defer}
    added: dict[str | None, Tool] = {}
    for message in messages:
        for block in _all_blocks(message.content):
            if block.type == "tool_reference":
                hidden.discard(block.tool_name)
            elif block.type == "tool_removal" and block.tool:
                hidden.add(block.tool.name)
            elif block.type == "tool_addition" and block.tool:
                definition = block.tool.definition
                hidden.discard(definition.name if definition else block.tool.name)
                if definition:
                    added[definition.name] = definition
    known = [tool for tool in tools if tool.name not in added] + list(added.values())
    return [tool for tool in known if not tool.is_built_in and tool.name not in hidden]


def _turns(messages: list[Message]) -> list[tuple[str, list[Block]]]:
    """Group consecutive messages of one role into turns."""
    turns: list[tuple[str, list[Block]]] = []
    for index, message in enumerate(messages):
        blocks = _blocks(message.content)
        misplaced = "tool_result" if message.role == "assistant" else "tool_use"
        if any(block.type == misplaced for block in blocks):
            problem = f"messages.{index} has the role {message.role}, and a {misplaced} block."
            raise ApiError(400, problem, "messages")
        if turns and turns[-1][0] == message.role:
            turns[-1][1].extend(blocks)
        else:
            turns.append((message.role, list(blocks)))
    return turns


def _assistant_message(blocks: list[Block]) -> Json:
    calls = [tool_call(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"]
    thoughts = [block.thinking or "" for block in blocks if block.type == "thinking"]
    return {
        "role": "assistant",
        "content": _text(blocks),
        "reasoning_content": "\n".join(thoughts) or None,
        "tool_calls": calls or None,
    }


def _result_message(block: Block) -> Json:
    content = _content(_blocks(block.content))
    if block.is_error and isinstance(content, str):  # Chat templates have no field for a failure.
        content = f"Error: {content}"
    elif block.is_error:
        content = [{"type": "text", "text": "Error:"}, *content]
    return tool_result(block.tool_use_id, content)


def _content(blocks: list[Block]) -> str | list[Json]:
    parts: list[Json] = []
    for block in blocks:
        if block.type == "text":
            parts.append({"type": "text", "text": block.text or ""})
        elif block.type == "tool_reference":
            parts.append({"type": "text", "text": f"The tool {block.tool_name} is now available."})
        elif block.type == "image" and block.source:
            parts.append({"type": "image", "source": block.source.model_dump()})
    return joined_unless_images(parts)


def _text(blocks: list[Block]) -> str:
    return only_text(_content(blocks))


def _blocks(content: Content | None) -> list[Block]:
    return [Block(type="text", text=content)] if isinstance(content, str) else content or []


def _all_blocks(content: Content | None) -> Iterator[Block]:
    if isinstance(content, list):
        for block in content:
            yield block
            yield from _all_blocks(block.content)
