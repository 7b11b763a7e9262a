"""The response of /v1/chat/completions."""

from typing import Any

from msgspec import Raw, Struct

from trtgen.outputs import Chunk, ToolCallDelta, assistant_message
from trtgen.serve.openai_api.choices import ChoicesBuilder
from trtgen.serve.protocol.body import Json
from trtgen.serve.protocol.response import Generation


class ChatLogprobs(Struct, gc=False):
    content: Any
    refusal: None = None


class TokenLogprob(Struct, gc=False, omit_defaults=True):
    token: str
    logprob: float | None
    bytes: Raw
    top_logprobs: "list[TokenLogprob] | None" = None


class ChatBuilder(ChoicesBuilder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"
    logprobs_type = ChatLogprobs
    num_logprobs_lists = 1
    prompt_fields_in_choices = False

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._needs_role = set(range(len(self._inputs)))

    def _delta(self, index: int, chunk: Chunk) -> Json:
        delta: Json = {"content": chunk.text}
        if index in self._needs_role:
            self._needs_role.remove(index)
            delta |= {"role": "assistant", "refusal": None}
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            delta["tool_calls"] = [_call_delta(call) for call in chunk.tool_calls]
        return {"index": index, "delta": delta}

    def _content(self, index: int) -> Json:
        output = self._generation.outputs[index]
        message = assistant_message(output.text, output.reasoning, output.tool_calls)
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return {"index": index, "message": message | {"refusal": None}}

    def _logprobs_items(self, index: int, chunk: Chunk) -> tuple[Any, ...]:
        text_of = self._generation.spellings.text
        bytes_of = self._generation.spellings.bytes
        top = chunk.top_logprobs or {}
        # `map` keeps this loop over up to twenty tokens in C.
        best = list(map(TokenLogprob, map(text_of, top), top.values(), map(bytes_of, top)))
        token = chunk.token_id
        return (TokenLogprob(text_of(token), chunk.logprob, bytes_of(token), best),)


def _call_delta(delta: ToolCallDelta) -> Json:
    if delta.id is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"index": delta.index, "id": delta.id, "type": "function", "function": function}
