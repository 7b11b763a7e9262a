"""The items of a response's output. Each knows its JSON, and the events that build it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from msgspec import Raw
from msgspec.json import encode

from trtgen.serve.protocol.body import Json
from trtgen.serve.protocol.response import JsonString, parse_arguments
from trtgen.serve.responses_api.store import item_id
from trtgen.serve.responses_api.tools import CUSTOM_ARGUMENT, Origin

Emit = Callable[[str, Json], None]  # Sends an event with this name and these fields.


class OutputItem(ABC):
    """An item while it is written. `fields` are its constant fields, such as a call's name."""

    type: ClassVar[str]
    id_prefix: ClassVar[str]

    def __init__(self, response_id: str, index: int, emit: Emit, fields: Json) -> None:
        self.id = item_id(self.id_prefix, response_id, index)
        self._index = index
        self._emit = emit
        self._fields = fields
        self._location: Json = {"item_id": self.id, "output_index": index}
        self._text = JsonString()

    def open(self) -> None:
        added = {"output_index": self._index, "item": self._json("in_progress")}
        self._emit("response.output_item.added", added)

    def write(self, text: str) -> None:
        self._text.add(text)

    def close(self, status: str) -> bytes:
        """Send the item's last events, and return its JSON."""
        item = encode(self._json(status))
        self._emit("response.output_item.done", {"output_index": self._index, "item": Raw(item)})
        return item

    @abstractmethod
    def _content(self, is_finished: bool) -> Json: ...

    def _json(self, status: str) -> Json:
        content = self._content(is_finished=status != "in_progress")
        return {"id": self.id, "type": self.type, "status": status, **self._fields, **content}


class TextItem(OutputItem):
    """An item whose text is in its one content part."""

    part_type: ClassVar[str]
    part_fields: ClassVar[Json] = {}
    event_fields: ClassVar[Json] = {}

    def open(self) -> None:
        super().open()
        self._location["content_index"] = 0
        self._emit("response.content_part.added", self._location | {"part": self._part()})

    def write(self, text: str) -> None:
        self._text.add(text)
        delta = {**self._location, **self.event_fields, "delta": text}
        self._emit(f"response.{self.part_type}.delta", delta)

    def close(self, status: str) -> bytes:
        done = {**self._location, **self.event_fields, "text": self._text.json()}
        self._emit(f"response.{self.part_type}.done", done)
        self._emit("response.content_part.done", self._location | {"part": self._part()})
        return super().close(status)

    def _content(self, is_finished: bool) -> Json:
        return {"content": [self._part()] if is_finished else []}

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._text.json(), **self.part_fields}


class MessageItem(TextItem):
    type = "message"
    id_prefix = "msg"
    part_type = "output_text"
    part_fields: ClassVar[Json] = {"annotations": [], "logprobs": []}
    event_fields: ClassVar[Json] = {"logprobs": []}


class ReasoningItem(TextItem):
    type = "reasoning"
    id_prefix = "rs"
    part_type = "reasoning_text"


class FunctionCallItem(OutputItem):
    type = "function_call"
    id_prefix = "fc"

    def write(self, text: str) -> None:
        self._text.add(text)
        self._emit("response.function_call_arguments.delta", {**self._location, "delta": text})

    def close(self, status: str) -> bytes:
        done = self._location | self._fields | self._content(is_finished=True)
        self._emit("response.function_call_arguments.done", done)
        return super().close(status)

    def _content(self, is_finished: bool) -> Json:
        return {"arguments": self._text.json()}


class CustomToolCallItem(OutputItem):
    """A call of a custom tool, whose input is one text.

    The model writes the input inside JSON, so the input is sent whole when the call ends.
    """

    type = "custom_tool_call"
    id_prefix = "ctc"
    _input = ""

    def close(self, status: str) -> bytes:
        self._input = _custom_input(self._text.text())
        self._emit("response.custom_tool_call_input.delta", self._location | {"delta": self._input})
        self._emit("response.custom_tool_call_input.done", self._location | {"input": self._input})
        return super().close(status)

    def _content(self, is_finished: bool) -> Json:
        return {"input": self._input}


class ToolSearchCallItem(OutputItem):
    type = "tool_search_call"
    id_prefix = "tsc"

    def _content(self, is_finished: bool) -> Json:
        return {"arguments": parse_arguments(self._text.text())}


def call_item_for(origin: Origin, call_id: str | None) -> tuple[type[OutputItem], Json]:
    """Return the class of the item for a call of this tool, and the item's constant fields."""
    if origin.type == "tool_search":
        return ToolSearchCallItem, {"call_id": call_id, "execution": "client"}
    fields = {"call_id": call_id, "name": origin.name}
    if origin.namespace:
        fields["namespace"] = origin.namespace
    return CustomToolCallItem if origin.type == "custom" else FunctionCallItem, fields


def _custom_input(arguments: str) -> str:
    """Return a custom tool's input from the JSON arguments of its call.

    A model may misname the one argument. If it writes several, the tool gets all of them.
    """
    values = parse_arguments(arguments)
    text = values.get(CUSTOM_ARGUMENT)
    if len(values) == 1:
        (text,) = values.values()
    return text if isinstance(text, str) else arguments
