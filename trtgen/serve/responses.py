"""Responses in the two formats of OpenAI's API."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from trtgen.outputs import Chunk, FinishReason, Result

Json = dict[str, Any]


class Part(NamedTuple):
    """A whole choice, or what one event of a stream adds to it."""

    text: str
    finish_reason: FinishReason | None
    scored: list[tuple[int, float, dict[int, float]]] | None  # token, logprob, the best tokens'

    @classmethod
    def of_chunk(cls, chunk: Chunk) -> Self:
        scored = (
            None
            if chunk.logprob is None
            else [(chunk.token_id, chunk.logprob, chunk.top_logprobs or {})]
        )
        return cls(chunk.text, chunk.finish_reason, scored)

    @classmethod
    def of_result(cls, result: Result) -> Self:
        if result.logprobs is None or result.top_logprobs is None:
            return cls(result.text, result.finish_reason, None)
        scored = zip(result.token_ids, result.logprobs, result.top_logprobs, strict=True)
        return cls(result.text, result.finish_reason, list(scored))


class ResponseBody(ABC):
    prefix: str
    objects: tuple[str, str]  # of a whole response, and of an event

    def __init__(self, model: str, streamed: bool, token_bytes: Callable[[int], bytes]) -> None:
        self.streamed, self.token_bytes = streamed, token_bytes
        self.head: Json = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.objects[streamed],
            "created": int(time.time()),
            "model": model,
        }
        self.progress = Counter[int]()  # by choice

    def choice(self, index: int, part: Part) -> Json:
        return {"index": index, **self.content(index, part), "finish_reason": part.finish_reason}

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    @abstractmethod
    def content(self, index: int, part: Part) -> Json: ...


class CompletionResponse(ResponseBody):
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def content(self, index: int, part: Part) -> Json:
        if part.scored is None:
            return {"text": part.text, "logprobs": None}
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, best in part.scored:
            text, top = self.token_text(token), dict[str, float]()
            for other, value in (best | {token: logprob}).items():  # the best of equal texts stays
                top.setdefault(self.token_text(other), value)
            lists["tokens"].append(text)
            lists["token_logprobs"].append(logprob)
            lists["top_logprobs"].append(top)
            lists["text_offset"].append(self.progress[index])
            self.progress[index] += len(text)
        return {"text": part.text, "logprobs": lists}


class ChatResponse(ResponseBody):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def content(self, index: int, part: Part) -> Json:
        role = {} if self.progress[index] else {"role": "assistant", "refusal": None}
        self.progress[index] += 1
        content: Json = {"delta" if self.streamed else "message": role | {"content": part.text}}
        if part.scored is None:
            return content | {"logprobs": None}
        entries = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*e) for e in best.items()]}
            for token, logprob, best in part.scored
        ]
        return content | {"logprobs": {"content": entries, "refusal": None}}

    def _entry(self, token: int, logprob: float) -> Json:
        encoded = list(self.token_bytes(token))
        return {"token": self.token_text(token), "logprob": logprob, "bytes": encoded}


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return {"usage": counts | {"total_tokens": prompt_tokens + completion_tokens}}
