"""What the handler needs of any API's response, and the tools for building one.

Each token is encoded as it arrives, whether the response is streamed or not. Encoding a long
response at its end would stall all other streams.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from typing import Literal, NamedTuple

from msgspec import Raw
from msgspec.json import decode, encode
from pydantic_core import from_json

from trtgen.inputs.tokenizer import Tokenizer
from trtgen.outputs import Chunk, ToolCallDelta
from trtgen.parsing.output_processor import OutputProcessor
from trtgen.serve.errors import ApiError
from trtgen.serve.protocol.body import Json
from trtgen.serve.protocol.request import PreparedRequest
from trtgen.serve.responses_api.store import StoredResponse

Pieces = list[bytes | bytearray]
BlockKind = Literal["reasoning", "text", "tool_call"]

# The only chunk of a choice that may have no tokens, such as one with max_tokens=0.
EMPTY_CHUNK = Chunk(text="", token_id=0, device_time=0.0, finish_reason="length")


class TokenSpellings:
    """Caches each token's text, and its bytes as a JSON list."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.text = cache(lambda token: tokenizer.token_bytes(token).decode(errors="replace"))
        self.bytes = cache(lambda token: Raw(encode(list(tokenizer.token_bytes(token)))))


class Usage(NamedTuple):
    num_prompt_tokens: int
    num_cached_tokens: int
    num_completion_tokens: int
    num_reasoning_tokens: int


@dataclass
class Generation:
    """An HTTP request while its choices are generated."""

    model_name: str
    prepared: PreparedRequest
    tokenizer: Tokenizer
    spellings: TokenSpellings
    outputs: list[OutputProcessor] = field(default_factory=list)  # There is one for each choice.
    num_completion_tokens: int = 0

    def usage(self) -> Usage:
        """Count the request's tokens. A prompt counts once, however many choices it has."""
        first_choices = self.outputs[:: self.prepared.n]
        return Usage(
            num_prompt_tokens=self.prepared.num_prompt_tokens,
            num_cached_tokens=sum(output.stats.num_cached_tokens for output in first_choices),
            num_completion_tokens=self.num_completion_tokens,
            num_reasoning_tokens=sum(output.reasoning_tokens for output in self.outputs),
        )


class ResponseBuilder(ABC):
    """Turns chunks into one API's response.

    A stream calls `event` for each chunk, and then `last_events` or `error_events`. Any other
    response calls `keep` for each chunk, and then `whole`. An `index` is that of a choice.
    """

    stored: StoredResponse | None = None  # What later requests may refer to, once it is finished.

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    @abstractmethod
    def event(self, index: int, chunk: Chunk) -> bytes: ...

    @abstractmethod
    def last_events(self) -> bytes: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> bytes: ...

    @abstractmethod
    def keep(self, index: int, chunk: Chunk) -> int:
        """Add a chunk to the response. Return the bytes of memory that this takes."""

    @abstractmethod
    def whole(self) -> Iterator[Pieces]:
        """Yield the body in parts. Other tasks get a turn after each."""


class BlockResponseBuilder(ResponseBuilder):
    """The base for APIs whose one answer is a list of reasoning, text and tool call blocks."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._streamed = generation.prepared.streamed
        self._events: list[bytes] = []
        self._open_kind: BlockKind | None = None

    def event(self, index: int, chunk: Chunk) -> bytes:
        self._add(chunk)
        return self._take_events()

    def keep(self, index: int, chunk: Chunk) -> int:
        self._add(chunk)
        return 2 * size_of(chunk)  # The output processor has the text too.

    @property
    def _is_cut_off(self) -> bool:
        return self._generation.outputs[0].finish_reason == "length"

    @abstractmethod
    def _open_block(self, kind: BlockKind, call: ToolCallDelta | None) -> None:
        """Close the open block, if any, and begin another."""

    @abstractmethod
    def _write(self, text: str) -> None:
        """Add to the text or the arguments of the open block."""

    def _add(self, chunk: Chunk) -> None:
        calls = chunk.tool_calls
        if calls:  # The rest of the open call comes before the text that follows that call.
            rest = list(takewhile(lambda delta: delta.id is None, calls))
            for delta in rest:
                self._write(delta.arguments)
            calls = calls[len(rest) :]
        if chunk.reasoning:
            if self._open_kind != "reasoning":
                self._begin("reasoning")
            self._write(chunk.reasoning)
        if chunk.text:
            if self._open_kind != "text":
                self._begin("text")
            self._write(chunk.text)
        for delta in calls:
            if delta.id:
                self._begin("tool_call", delta)
            if delta.arguments:
                self._write(delta.arguments)

    def _begin(self, kind: BlockKind, call: ToolCallDelta | None = None) -> None:
        self._open_block(kind, call)
        self._open_kind = kind

    def _emit(self, name: str, fields: Json) -> None:
        if self._streamed:
            data = encode({"type": name, **fields})
            self._events.append(b"event: %b\ndata: %b\n\n" % (name.encode(), data))

    def _take_events(self) -> bytes:
        events = b"".join(self._events)
        self._events.clear()
        return events


class JsonString(bytearray):
    """A JSON string that is escaped piece by piece."""

    def add(self, text: str) -> None:
        self.extend(encode(text)[1:-1])

    def json(self) -> Raw:
        return Raw(b'"' + self + b'"')

    def text(self) -> str:
        return decode(self.json(), type=str)


def parse_arguments(arguments: str) -> Json:
    """Return a call's arguments as an object. A call that was cut off gives what it has so far."""
    try:
        values = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return values if isinstance(values, dict) else {}


def size_of(chunk: Chunk) -> int:
    size = len(chunk.text) + len(chunk.reasoning)
    for delta in chunk.tool_calls:
        size += len(delta.arguments)
    return size
