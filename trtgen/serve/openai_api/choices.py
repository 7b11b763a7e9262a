"""What the responses of completions and of chat completions share: a list of choices."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec import Raw, Struct
from msgspec.json import encode

from trtgen.outputs import Chunk
from trtgen.serve.errors import ApiError, openai_error_body
from trtgen.serve.openai_api.request import ResponseSettings
from trtgen.serve.protocol.body import Json
from trtgen.serve.protocol.prompt_tokens import PromptChunk
from trtgen.serve.protocol.response import (
    EMPTY_CHUNK,
    Generation,
    Pieces,
    ResponseBuilder,
    size_of,
)

# This marks the place where encoded JSON is cut open. JSON itself never has this byte.
MARK = b"\0"


class JsonList:
    """A list whose items are encoded as they are added. It may grow to many megabytes."""

    def __init__(self) -> None:
        self.items = bytearray()

    def append(self, item: object) -> int:
        """Add an item, and return the number of bytes that it takes."""
        size_before = len(self.items)
        if size_before:
            self.items += b","
        self.items += encode(item)
        return len(self.items) - size_before


class ChoicesBuilder(ResponseBuilder):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]
    logprobs_type: ClassVar[type[Struct]]
    num_logprobs_lists: ClassVar[int]  # The first fields of that type have an item for each token.
    # vLLM puts a prompt's token ids and logprobs either into each choice or beside the choices.
    prompt_fields_in_choices: ClassVar[bool]

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        prepared = generation.prepared
        self._inputs = prepared.inputs
        self._settings: ResponseSettings = prepared.response_settings
        self._has_logprobs = self._inputs[0].params.logprobs is not None
        self._header: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.event_object if prepared.streamed else self.whole_object,
            "created": int(time.time()),
            "model": generation.model_name,
        }
        if prepared.streamed:
            self._event_start, self._event_end = self._event_frame({})
            self._needs_prompt_ids = set(range(len(self._inputs)))
        else:
            self._token_ids = [JsonList() for _ in self._inputs]
            self._prompt_logprobs = [JsonList() for _ in self._inputs]
            self._logprobs = [
                [JsonList() for _ in range(self.num_logprobs_lists)] for _ in self._inputs
            ]

    def event(self, index: int, chunk: Chunk) -> bytes:
        choice = self._delta(index, chunk)
        choice["logprobs"] = None
        choice["finish_reason"] = chunk.finish_reason
        if self._has_logprobs and chunk is not EMPTY_CHUNK:
            lists = [[item] for item in self._logprobs_items(index, chunk)]
            choice["logprobs"] = self.logprobs_type(*lists)
        if self._settings.return_token_ids:
            return self._event_with_token_ids(index, chunk, choice)
        return self._event_start + encode(choice) + self._event_end

    def last_events(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if self._settings.include_usage:
            return _event(self._header | {"choices": [], "usage": self._usage()}) + done
        return done

    def error_events(self, error: ApiError) -> bytes:
        return _event(openai_error_body(error))

    def keep(self, index: int, chunk: Chunk) -> int:
        size = size_of(chunk)
        if isinstance(chunk, PromptChunk):
            if self._settings.return_prompt_logprobs:
                size += self._prompt_logprobs[index].append(self._prompt_logprobs_item(chunk))
            if not self._generation.prepared.echoed_prompts:
                return size
        elif self._settings.return_token_ids:
            size += self._token_ids[index].append(chunk.token_id)
        if self._has_logprobs:
            items = self._logprobs_items(index, chunk)
            for kept, item in zip(self._logprobs[index], items, strict=True):
                size += kept.append(item)
        return size

    def whole(self) -> Iterator[Pieces]:
        header = self._header | {"usage": self._usage()}
        if not self.prompt_fields_in_choices:
            header |= self._prompt_fields(0)
        opening = _encode_in_pieces(header)
        opening[-1] = opening[-1].removesuffix(b"}") + b',"choices":['
        yield opening
        for index in range(len(self._inputs)):
            separator: Pieces = [b","] if index else []
            yield separator + _encode_in_pieces(self._whole_choice(index))
        yield [b"]}"]

    @abstractmethod
    def _delta(self, index: int, chunk: Chunk) -> Json:
        """Return the first fields of a choice in an event."""

    @abstractmethod
    def _content(self, index: int) -> Json:
        """Return the first fields of a finished choice."""

    @abstractmethod
    def _logprobs_items(self, index: int, chunk: Chunk) -> tuple[Any, ...]:
        """Return the token's item for each of the lists in `logprobs_type`."""

    def _event_frame(self, fields: Json) -> list[bytes]:
        """Return the bytes of an event before its choice, and those after it."""
        frame = self._header | {"choices": [Raw(MARK)]} | fields
        if self._settings.include_usage:
            frame["usage"] = None
        return _event(frame).split(MARK)

    def _event_with_token_ids(self, index: int, chunk: Chunk, choice: Json) -> bytes:
        is_generated = chunk is not EMPTY_CHUNK and not isinstance(chunk, PromptChunk)
        choice["token_ids"] = [chunk.token_id] if is_generated else []
        start = self._event_start
        end = self._event_end
        if index in self._needs_prompt_ids:
            self._needs_prompt_ids.remove(index)
            if self.prompt_fields_in_choices:
                choice |= self._prompt_fields(index)
            else:
                start, end = self._event_frame(self._prompt_fields(index))
        return start + encode(choice) + end

    def _whole_choice(self, index: int) -> Json:
        choice = self._content(index)
        choice["logprobs"] = None
        # A choice that only scores its prompt reads no token, and so has no reason of its own.
        choice["finish_reason"] = self._generation.outputs[index].finish_reason or "length"
        if self._has_logprobs:
            choice["logprobs"] = self.logprobs_type(*self._logprobs[index])
        if self._settings.return_token_ids:
            choice["token_ids"] = self._token_ids[index]
        if self.prompt_fields_in_choices:
            choice |= self._prompt_fields(index)
        return choice

    def _prompt_fields(self, index: int) -> Json:
        fields: Json = {}
        if self._settings.return_token_ids:
            fields["prompt_token_ids"] = self._inputs[index].prompt
        if self._settings.return_prompt_logprobs:
            fields["prompt_logprobs"] = self._prompt_logprobs[index]
        return fields

    def _prompt_logprobs_item(self, chunk: Chunk) -> dict[int, Json] | None:
        """Return a prompt token's logprobs in vLLM's form.

        The rank of a token that is not among the best is unknown.
        """
        if chunk.logprob is None:
            return None
        best = chunk.top_logprobs or {}
        ranks = {token: rank for rank, token in enumerate(best, start=1)}
        text_of = self._generation.spellings.text
        return {
            token: {"logprob": logprob, "rank": ranks.get(token), "decoded_token": text_of(token)}
            for token, logprob in ({chunk.token_id: chunk.logprob} | best).items()
        }

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "prompt_tokens": usage.num_prompt_tokens,
            "completion_tokens": usage.num_completion_tokens,
            "total_tokens": usage.num_prompt_tokens + usage.num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
        }


def _event(content: Json) -> bytes:
    return b"data: " + encode(content) + b"\n\n"


def _encode_in_pieces(content: Json) -> Pieces:
    """Encode an object without copying the JsonLists in it, which become pieces of their own."""
    lists: list[JsonList] = []

    def leave_out(json_list: JsonList) -> list[Raw]:
        lists.append(json_list)
        return [Raw(MARK)]

    first, *others = encode(content, enc_hook=leave_out).split(MARK)
    pieces: Pieces = [first]
    for json_list, following in zip(lists, others, strict=True):
        pieces += json_list.items, following
    return pieces
