"""An answer as a list of items, and as the events that build that list."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any, Literal

from msgspec import Raw
from msgspec.json import encode

from trtgen.outputs import Chunk
from trtgen.parsing.output_processor import OutputQueue
from trtgen.serve.errors import ApiError
from trtgen.serve.fields import Json
from trtgen.serve.intake import Accepted
from trtgen.serve.responses import Pieces, ResponseBody, Spellings, Usage, size_of

Kind = Literal["reasoning", "message", "function_call"]

# The start of each kind's ids, and the name of its text in events.
PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
TEXTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
}


@dataclass
class Item:
    """The one that is being written."""

    kind: Kind
    index: int
    fields: Json  # of a call
    escaped: bytearray = field(default_factory=bytearray)  # its text, encoded as it arrives

    def __post_init__(self) -> None:
        self.id = f"{PREFIXES[self.kind]}_{uuid.uuid4().hex}"
        self.place: Json = {"item_id": self.id, "output_index": self.index}  # in its events
        self.has_part = self.kind != "function_call"
        if self.has_part:
            self.place["content_index"] = 0
        self.beside_text: Json = self.place | ({"logprobs": []} if self.kind == "message" else {})

    def text(self) -> Raw:
        return Raw(b'"' + self.escaped + b'"')

    def part(self) -> Json:
        others: Json = {"annotations": [], "logprobs": []} if self.kind == "message" else {}
        return {"type": TEXTS[self.kind], "text": self.text(), **others}

    def json(self, status: str) -> Json:
        item = {"id": self.id, "type": self.kind, "status": status}
        if not self.has_part:
            return item | self.fields | {"arguments": self.text()}
        others: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return item | others | {"content": [] if status == "in_progress" else [self.part()]}


class ResponsesOutput(ResponseBody):
    def __init__(self, model: str, request: Accepted, spellings: Spellings) -> None:
        super().__init__(model, request, spellings)
        self._id, self._created = f"resp_{uuid.uuid4().hex}", int(time.time())
        self._events, self._numbers = list[bytes](), count()
        self._done: list[Raw] = []
        self._open: Item | None = None
        self._cut_off = False
        for name in "created", "in_progress":
            self._emit(f"response.{name}", {"response": self._response("in_progress")})

    def event(self, index: int, chunk: Chunk) -> bytes:
        self._add(chunk)
        return self._spent()

    def last_events(self, usage: Usage) -> bytes:
        response = self._finish(usage)
        self._emit(f"response.{response['status']}", {"response": response})
        return self._spent()

    def failure(self, error: ApiError) -> bytes:
        """OpenAI's client raises only for an event that has an `error`."""
        body = error.body()
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        cause = {"code": code, "message": str(error)}
        self._emit("error", cause | {"param": error.param} | body)
        self._emit("response.failed", {"response": self._response("failed") | {"error": cause}})
        return self._spent()

    def keep(self, index: int, chunk: Chunk) -> int:
        self._add(chunk)
        return 2 * size_of(chunk)  # the queue has it too

    def whole(self, queues: list[OutputQueue], usage: Usage) -> Iterator[Pieces]:
        self._cut_off = queues[0].finish_reason == "length"
        yield [encode(self._finish(usage))]

    def _add(self, chunk: Chunk) -> None:
        calls = chunk.tool_calls
        if calls:  # the rest of a call comes before the text that follows it
            for delta in (rest := list(takewhile(lambda delta: delta.id is None, calls))):
                self._write("function_call", delta.arguments)
            calls = calls[len(rest) :]
        if chunk.reasoning:
            self._write("reasoning", chunk.reasoning)
        if chunk.text:
            self._write("message", chunk.text)
        for delta in calls:
            if delta.id:
                self._begin("function_call", call_id=delta.id, name=delta.name)
            if delta.arguments:
                self._write("function_call", delta.arguments)
        self._cut_off = chunk.finish_reason == "length"

    def _write(self, kind: Kind, text: str) -> None:
        item = self._open if self._open and self._open.kind == kind else self._begin(kind)
        item.escaped += encode(text)[1:-1]
        self._emit(f"response.{TEXTS[kind]}.delta", {**item.beside_text, "delta": text})

    def _begin(self, kind: Kind, **fields: Any) -> Item:
        self._end("completed")
        item = self._open = Item(kind, len(self._done), fields)
        added = {"output_index": item.index, "item": item.json("in_progress")}
        self._emit("response.output_item.added", added)
        if item.has_part:
            self._emit("response.content_part.added", item.place | {"part": item.part()})
        return item

    def _end(self, status: str) -> None:
        if not (item := self._open):
            return
        text = {"text": item.text()} if item.has_part else item.fields | {"arguments": item.text()}
        self._emit(f"response.{TEXTS[item.kind]}.done", item.beside_text | text)
        if item.has_part:
            self._emit("response.content_part.done", item.place | {"part": item.part()})
        self._done.append(done := Raw(encode(item.json(status))))
        self._emit("response.output_item.done", {"output_index": item.index, "item": done})

    def _finish(self, usage: Usage) -> Json:
        status = "incomplete" if self._cut_off else "completed"
        if not self._cut_off and (not self._open or self._open.kind == "reasoning"):
            self._begin("message")  # an agent asks again until it has an answer, even an empty one
        self._end(status)
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        return self._response(status) | {"usage": counts}

    def _response(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut_off else None,
            "output": self._done,
            "usage": None,
            "store": False,
            **self._request.repeated,
        }

    def _emit(self, name: str, fields: Json) -> None:
        if self._request.streamed:
            data = encode({"type": name, "sequence_number": next(self._numbers), **fields})
            self._events.append(b"event: %b\ndata: %b\n\n" % (name.encode(), data))

    def _spent(self) -> bytes:
        events = b"".join(self._events)
        self._events.clear()
        return events
