"""Responses in the two formats of OpenAI's API.

Each token is encoded as it arrives, streamed or not, so that no response takes long at its end.
"""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec import Raw
from msgspec.json import encode

from trtgen.outputs import Chunk, FinishReason
from trtgen.serve.intake import Accepted
from trtgen.text.tokenizer import Tokenizer

Json = dict[str, Any]

SLOT = Raw(b"\0")  # where a JSON text is cut open, as it cannot hold this byte


class Spellings(dict[int, tuple[str, Raw]]):
    """Each token's text, and its bytes as JSON."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> tuple[str, Raw]:
        data = self._tokenizer.token_bytes(token)
        self[token] = data.decode(errors="replace"), Raw(encode(list(data)))
        return self[token]


class ResponseBody(ABC):
    prefix: str
    objects: tuple[str, str]  # of a whole response, and of an event
    lists: ClassVar[tuple[str, ...]]  # in `logprobs`, each with an item for every token
    beside_lists: ClassVar[Json] = {}

    def __init__(self, model: str, request: Accepted, spellings: Spellings) -> None:
        self._request, self._spellings = request, spellings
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
        self._kept = [[bytearray() for _ in self.lists] for _ in request.inputs]

    def event(self, index: int, chunk: Chunk) -> bytes:
        lists = None if chunk.logprob is None else [[item] for item in self._items(index, chunk)]
        choice = self._choice(index, chunk.text, chunk.finish_reason, lists)
        return self._before + encode(choice) + self._after

    def last_events(self, usage: Json) -> bytes:
        counts = event(self._head | {"choices": [], "usage": usage})
        return counts * self._request.with_usage + b"data: [DONE]\n\n"

    def keep(self, index: int, chunk: Chunk) -> int:
        """For a response that is not streamed. Returns the bytes that this takes."""
        size = len(chunk.text)
        if chunk.logprob is not None:
            for kept, item in zip(self._kept[index], self._items(index, chunk), strict=True):
                kept += (encoded := b"," * bool(kept) + encode(item))
                size += len(encoded)
        return size

    def whole_choice(
        self, index: int, text: str, ending: FinishReason | None
    ) -> Iterator[bytes | bytearray]:
        lists = [[SLOT]] * len(self.lists) if self._scored else None
        first, *others = encode(self._choice(index, text, ending, lists)).split(bytes(SLOT))
        yield b"," * bool(index) + first
        for pair in zip(self._kept[index], others, strict=False):
            yield from pair

    def around_choices(self, usage: Json) -> list[bytes]:
        return encode(self._head | {"choices": [SLOT], "usage": usage}).split(bytes(SLOT))

    def _choice(
        self, index: int, text: str, ending: FinishReason | None, lists: list[Any] | None
    ) -> Json:
        logprobs = lists and dict(zip(self.lists, lists, strict=True)) | self.beside_lists
        content = self._content(index, text)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": ending}

    @abstractmethod
    def _content(self, index: int, text: str) -> Json: ...

    @abstractmethod
    def _items(self, index: int, chunk: Chunk) -> tuple[Any, ...]:
        """The chunk's item for each of `lists`."""


class CompletionResponse(ResponseBody):
    prefix, objects = "cmpl", ("text_completion", "text_completion")
    lists = "tokens", "token_logprobs", "top_logprobs", "text_offset"

    def _content(self, index: int, text: str) -> Json:
        return {"text": text}

    def _items(self, index: int, chunk: Chunk) -> tuple[Any, ...]:
        (text, _), offset, top = self._spellings[chunk.token_id], self._progress[index], Json()
        for token, logprob in (chunk.top_logprobs or {}).items():
            top.setdefault(self._spellings[token][0], logprob)  # the best of equal texts stays
        top.setdefault(text, chunk.logprob)
        self._progress[index] += len(text)
        return text, chunk.logprob, top, offset


class ChatResponse(ResponseBody):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    lists = ("content",)
    beside_lists: ClassVar[Json] = {"refusal": None}

    def _content(self, index: int, text: str) -> Json:
        role = {} if self._progress[index] else {"role": "assistant", "refusal": None}
        self._progress[index] += 1
        return {"delta" if self._request.streamed else "message": role | {"content": text}}

    def _items(self, index: int, chunk: Chunk) -> tuple[Any, ...]:
        best = [self._entry(*pair) for pair in (chunk.top_logprobs or {}).items()]
        return (self._entry(chunk.token_id, chunk.logprob) | {"top_logprobs": best},)

    def _entry(self, token: int, logprob: float | None) -> Json:
        text, data = self._spellings[token]
        return {"token": text, "logprob": logprob, "bytes": data}


def event(content: Json) -> bytes:
    return b"data: " + encode(content) + b"\n\n"


def usage(prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
