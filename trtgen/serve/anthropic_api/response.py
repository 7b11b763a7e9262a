"""The response of /v1/messages: a list of content blocks, and the events that build that list."""

import uuid
from collections.abc import Iterator

from msgspec import Raw
from msgspec.json import encode

from trtgen.outputs import Chunk, ToolCallDelta
from trtgen.serve.anthropic_api.errors import anthropic_error_body
from trtgen.serve.errors import ApiError
from trtgen.serve.protocol.body import Json
from trtgen.serve.protocol.response import (
    BlockKind,
    BlockResponseBuilder,
    Generation,
    JsonString,
    Pieces,
    parse_arguments,
)

# For each kind of block: the type of its deltas, and their field that has the new text.
DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool_call": ("input_json_delta", "partial_json"),
}
# Anthropic signs thinking, and clients expect a signature. trtgen checks none.
SIGNATURE = "unsigned"


class MessagesBuilder(BlockResponseBuilder):
    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._id = f"msg_{uuid.uuid4().hex}"
        self._has_started = False
        self._blocks: list[Json] = []  # The last one is open, and its text is in `_text`.
        self._text = JsonString()

    def event(self, index: int, chunk: Chunk) -> bytes:
        if not self._has_started:  # The number of cached tokens comes with the first token.
            self._has_started = True
            usage = self._usage() | {"output_tokens": 0}
            self._emit("message_start", {"message": self._message() | {"usage": usage}})
        return super().event(index, chunk)

    def last_events(self) -> bytes:
        self._close_block()
        self._emit("message_delta", {"delta": self._stop_fields(), "usage": self._usage()})
        self._emit("message_stop", {})
        return self._take_events()

    def error_events(self, error: ApiError) -> bytes:
        self._emit("error", anthropic_error_body(error))
        return self._take_events()

    def whole(self) -> Iterator[Pieces]:
        self._close_block()
        yield [encode(self._message() | self._stop_fields() | {"usage": self._usage()})]

    def _open_block(self, kind: BlockKind, call: ToolCallDelta | None) -> None:
        self._close_block()
        block: Json
        if call:
            block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        elif kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            block = {"type": "text", "text": ""}
        self._emit("content_block_start", {"index": len(self._blocks), "content_block": block})
        self._blocks.append(block)

    def _write(self, text: str) -> None:
        assert self._open_kind
        if self._streamed:
            delta_type, field = DELTAS[self._open_kind]
            self._emit_delta({"type": delta_type, field: text})
        else:
            self._text.add(text)

    def _close_block(self) -> None:
        if not self._blocks:
            return
        if self._open_kind == "reasoning":
            self._emit_delta({"type": "signature_delta", "signature": SIGNATURE})
            self._blocks[-1] |= {"thinking": self._text.json(), "signature": SIGNATURE}
        elif self._open_kind == "text":
            self._blocks[-1]["text"] = self._text.json()
        elif self._text:
            arguments = self._text.text()
            # Unless they may be cut off, the arguments are JSON already and keep their digits.
            is_whole = not self._is_cut_off
            self._blocks[-1]["input"] = Raw(arguments) if is_whole else parse_arguments(arguments)
        self._text.clear()
        self._emit("content_block_stop", {"index": len(self._blocks) - 1})

    def _emit_delta(self, delta: Json) -> None:
        self._emit("content_block_delta", {"index": len(self._blocks) - 1, "delta": delta})

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._generation.model_name,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _stop_fields(self) -> Json:
        output = self._generation.outputs[0]
        if output.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if output.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if output.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_string}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        """Return the usage. In this API, `input_tokens` leaves out the prefix cache's hits."""
        usage = self._generation.usage()
        return {
            "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,
            "cache_read_input_tokens": usage.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.num_completion_tokens,
        }
