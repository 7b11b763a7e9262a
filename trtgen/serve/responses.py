"""Responses to completions and chat, and what the handler needs of any response.

Each token is encoded as it arrives, streamed or not, so that no response takes long at its end.
"""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar, NamedTuple

from msgspec import Raw, Struct
from msgspec.json import encode

from trtgen.inputs.tokenizer import Tokenizer
from trtgen.outputs import Chunk, FinishReason, ToolCallDelta, assistant_message
from trtgen.parsing.output_processor import OutputQueue
from trtgen.serve.echo import Echo
from trtgen.serve.errors import ApiError
from trtgen.serve.fields import Json
from trtgen.serve.intake import Accepted

Pieces = list[bytes | bytearray]

SLOT = Raw(b"\0")  # where a JSON text is cut open, as it cannot hold this byte
NO_ROOM = Chunk("", 0, 0.0, "length")  # stands for the tokens of a choice that can have none


class Spellings:
    """Each token's text, and its bytes as JSON."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.text = cache(lambda token: tokenizer.token_bytes(token).decode(errors="replace"))
        self.data = cache(lambda token: Raw(encode(list(tokenizer.token_bytes(token)))))


class CompletionLogprobs(Struct, gc=False):
    tokens: Any
    token_logprobs: Any
    top_logprobs: Any
    text_offset: Any


class ChatLogprobs(Struct, gc=False):
    content: Any
    refusal: None = None


class ChatToken(Struct, gc=False, omit_defaults=True):
    token: str
    logprob: float | None
    bytes: Raw
    top_logprobs: "list[ChatToken] | None" = None


class Usage(NamedTuple):
    """Counts of tokens."""

    prompt: int
    cached: int
    completion: int
    reasoning: int


class ResponseBody(ABC):
    """A stream takes `event` and then `last_events`. Any other takes `keep` and then `whole`."""

    def __init__(self, model: str, request: Accepted, spellings: Spellings) -> None:
        self._model, self._request, self._spellings = model, request, spellings

    @abstractmethod
    def event(self, index: int, chunk: Chunk) -> bytes: ...

    @abstractmethod
    def last_events(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """What ends a stream in place of `last_events`."""

    @abstractmethod
    def keep(self, index: int, chunk: Chunk) -> int:
        """Returns the bytes that this takes."""

    @abstractmethod
    def whole(self, queues: list[OutputQueue], usage: Usage) -> Iterator[Pieces]:
        """Other tasks have a turn after each item."""


class ChoicesResponse(ResponseBody):
    prefix: str
    objects: tuple[str, str]  # of a whole response, and of an event
    logprobs: ClassVar[type[Struct]]  # its fields without a default list an item for every token

    def __init__(self, model: str, request: Accepted, spellings: Spellings) -> None:
        super().__init__(model, request, spellings)
        self._head: Json = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.objects[request.streamed],
            "created": int(time.time()),
            "model": model,
        }
        frame = self._head | {"choices": [SLOT]} | ({"usage": None} if request.with_usage else {})
        self._before, self._after = event(frame).split(bytes(SLOT))
        self._progress = [0] * len(request.inputs)  # by choice
        self._scored = request.inputs[0].params.logprobs is not None
        self._lists = len(self.logprobs.__struct_fields__) - len(self.logprobs.__struct_defaults__)
        self._kept = [[bytearray() for _ in range(self._lists)] for _ in request.inputs]

    def event(self, index: int, chunk: Chunk) -> bytes:
        scored = self._scored and chunk is not NO_ROOM
        logprobs = self.logprobs(*zip(self._items(index, chunk))) if scored else None
        choice = _choice(index, self._delta(index, chunk), chunk.finish_reason, logprobs)
        return self._before + encode(choice) + self._after

    def last_events(self, usage: Usage) -> bytes:
        counts = event(self._head | {"choices": [], "usage": _counts(usage)})
        return counts * self._request.with_usage + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return event(error.body())

    def keep(self, index: int, chunk: Chunk) -> int:
        size = size_of(chunk)
        if self._scored:
            for kept, item in zip(self._kept[index], self._items(index, chunk), strict=True):
                kept += (encoded := b"," * bool(kept) + encode(item))
                size += len(encoded)
        return size

    def whole(self, queues: list[OutputQueue], usage: Usage) -> Iterator[Pieces]:
        frame = self._head | {"choices": [SLOT], "usage": _counts(usage)}
        before, after = encode(frame).split(bytes(SLOT))
        logprobs = self.logprobs(*[[SLOT]] * self._lists) if self._scored else None
        for index, queue in enumerate(queues):
            choice = _choice(index, self._content(index, queue), queue.finish_reason, logprobs)
            first, *others = encode(choice).split(bytes(SLOT))
            pieces: Pieces = [b"," if index else before, first]
            for pair in zip(self._kept[index], others, strict=False):
                pieces += pair
            yield pieces
        yield [after]

    @abstractmethod
    def _delta(self, index: int, chunk: Chunk) -> Json: ...

    @abstractmethod
    def _content(self, index: int, queue: OutputQueue) -> Json: ...

    @abstractmethod
    def _items(self, index: int, chunk: Chunk) -> tuple[Any, ...]:
        """The chunk's item for each of the lists."""


class CompletionResponse(ChoicesResponse):
    prefix, objects = "cmpl", ("text_completion", "text_completion")
    logprobs = CompletionLogprobs

    def _delta(self, index: int, chunk: Chunk) -> Json:
        return {"text": chunk.text}

    def _content(self, index: int, queue: OutputQueue) -> Json:
        echoes = self._request.echoes
        return {"text": (echoes[index // self._request.n].text if echoes else "") + queue.text}

    def _items(self, index: int, chunk: Chunk) -> tuple[Any, ...]:
        text_of, offset = self._spellings.text, self._progress[index]
        top: Json = {}
        text = text_of(chunk.token_id)
        for token, logprob in (chunk.top_logprobs or {}).items():
            top.setdefault(text_of(token), logprob)  # the best of equal texts stays
        top.setdefault(text, chunk.logprob)
        self._progress[index] += len(chunk.text if isinstance(chunk, Echo) else text)
        return text, chunk.logprob, None if chunk.logprob is None else top, offset


class ChatResponse(ChoicesResponse):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    logprobs = ChatLogprobs

    def _delta(self, index: int, chunk: Chunk) -> Json:
        delta: Json = {"content": chunk.text}
        if not self._progress[index]:
            self._progress[index] = 1
            delta |= {"role": "assistant", "refusal": None}
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            delta["tool_calls"] = list(map(_call_delta, chunk.tool_calls))
        return {"delta": delta}

    def _content(self, index: int, queue: OutputQueue) -> Json:
        message = assistant_message(queue.text, queue.reasoning, queue.tool_calls)
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return {"message": message | {"refusal": None}}

    def _items(self, index: int, chunk: Chunk) -> tuple[Any, ...]:
        text, data, top = self._spellings.text, self._spellings.data, chunk.top_logprobs or {}
        best = list(map(ChatToken, map(text, top), top.values(), map(data, top)))
        return (ChatToken(text(chunk.token_id), chunk.logprob, data(chunk.token_id), best),)


def event(content: Json) -> bytes:
    return b"data: " + encode(content) + b"\n\n"


def size_of(chunk: Chunk) -> int:
    size = len(chunk.text) + len(chunk.reasoning)
    return size + sum(len(d.arguments) for d in chunk.tool_calls) if chunk.tool_calls else size


def _choice(index: int, content: Json, end: FinishReason | None, logprobs: Struct | None) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": end}


def _call_delta(delta: ToolCallDelta) -> Json:
    if delta.id is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"index": delta.index, "id": delta.id, "type": "function", "function": function}


def _counts(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
