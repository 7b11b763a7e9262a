"""The response of /v1/responses: a list of output items, and the events that build that list."""

import time
from collections.abc import Iterator
from itertools import count

from msgspec import Raw
from msgspec.json import encode

from trtgen.outputs import ToolCallDelta
from trtgen.serve.errors import ApiError, openai_error_body
from trtgen.serve.protocol.body import Json
from trtgen.serve.protocol.response import BlockKind, BlockResponseBuilder, Generation, Pieces
from trtgen.serve.responses_api.output_items import (
    MessageItem,
    OutputItem,
    ReasoningItem,
    call_item_for,
)
from trtgen.serve.responses_api.request import ResponseSettings
from trtgen.serve.responses_api.store import StoredResponse, new_response_id
from trtgen.serve.responses_api.tools import Origin


class ResponsesBuilder(BlockResponseBuilder):
    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._settings: ResponseSettings = generation.prepared.response_settings
        self._id = new_response_id()
        self._created_at = int(time.time())
        self._sequence_numbers = count()
        self._open_item: OutputItem | None = None
        self._closed_items: dict[str, bytes] = {}
        for name in "response.created", "response.in_progress":
            self._emit(name, {"response": self._response("in_progress")})

    def last_events(self) -> bytes:
        name = "response.incomplete" if self._is_cut_off else "response.completed"
        self._emit(name, {"response": Raw(self._finish())})
        return self._take_events()

    def error_events(self, error: ApiError) -> bytes:
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        cause = {"code": code, "message": str(error)}
        # OpenAI's client raises only for an event that has the field `error`.
        self._emit("error", cause | {"param": error.param} | openai_error_body(error))
        self._emit("response.failed", {"response": self._response("failed") | {"error": cause}})
        return self._take_events()

    def whole(self) -> Iterator[Pieces]:
        yield [self._finish()]

    def _open_block(self, kind: BlockKind, call: ToolCallDelta | None) -> None:
        self._close_item("completed")
        item_type: type[OutputItem]
        fields: Json
        if call:
            name = call.name or ""
            origin = self._settings.tool_origins.get(name, Origin("function", name))
            item_type, fields = call_item_for(origin, call.id)
        elif kind == "reasoning":
            item_type = ReasoningItem
            fields = {"summary": []}
        else:
            item_type = MessageItem
            fields = {"role": "assistant"}
        self._open_item = item_type(self._id, len(self._closed_items), self._emit, fields)
        self._open_item.open()

    def _write(self, text: str) -> None:
        assert self._open_item
        self._open_item.write(text)

    def _emit(self, name: str, fields: Json) -> None:
        fields["sequence_number"] = next(self._sequence_numbers)
        super()._emit(name, fields)

    def _close_item(self, status: str) -> None:
        if self._open_item:
            self._closed_items[self._open_item.id] = self._open_item.close(status)
            self._open_item = None  # The item refers back to this object.

    def _finish(self) -> bytes:
        """Close the last item, and return the finished response."""
        if not self._is_cut_off and self._open_kind in (None, "reasoning"):
            self._begin("text")  # An agent asks again until it has a message, even an empty one.
        status = "incomplete" if self._is_cut_off else "completed"
        self._close_item(status)
        body = encode(self._response(status) | {"usage": self._usage()})
        input_items = self._settings.items_to_store
        if input_items is not None:
            self.stored = StoredResponse(self._id, body, input_items, self._closed_items)
        return body

    def _response(self, status: str) -> Json:
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._generation.model_name,
            "status": status,
            "error": None,
            "incomplete_details": details,
            "output": [Raw(item) for item in self._closed_items.values()],
            "usage": None,
            **self._settings.repeated_fields,
        }

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "input_tokens": usage.num_prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.num_cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": usage.num_completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
            "total_tokens": usage.num_prompt_tokens + usage.num_completion_tokens,
        }
