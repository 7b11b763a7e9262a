"""The bodies of the two requests. A field that is not listed here must be null."""

from abc import abstractmethod
from functools import cached_property
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from trtgen.sampling_params import MAX_LOGPROBS, OPTIONS, GivenParams
from trtgen.serve.errors import invalid_body
from trtgen.text.tokenizer import Prompt

MAX_CHOICES, MAX_MESSAGES, MAX_PROMPT_TOKENS = 128, 4096, 2**21
MAX_STOPS, MAX_STOP_LENGTH, MAX_LISTED_TOKENS = 64, 256, 1024

Count = Annotated[int, Field(ge=0)]
Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Nothing = Annotated[list[Any], Field(max_length=0)] | None
TokenIds = Annotated[list[int], Field(fail_fast=True)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    __pydantic_extra__: dict[str, None]


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


# Every option is a field under its own name, but `max_new_tokens` is OpenAI's `max_tokens`.
OPTION_FIELDS: dict[str, Any] = {
    name: (GivenParams.__annotations__[name], Field(None, ge=option.low, le=option.high))
    for name, option in OPTIONS.items()
    if name != "max_new_tokens"
}
Options = create_model("Options", __base__=Strict, **OPTION_FIELDS)


class RequestBody(Options):  # type: ignore[misc, valid-type]
    model: str
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    user: str | None = None
    prompt_cache_key: str | None = None

    # These options have narrower limits here: OpenAI's, or ones that keep a request small.
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[int, Bias], Field(max_length=MAX_LISTED_TOKENS)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_LISTED_TOKENS)] | None = None
    prompt_logprobs: None = None  # responses have no place for them

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cast(Self, cls.model_validate_json(body))
        except ValidationError as invalid:
            raise invalid_body(invalid) from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream to be true")
        if len(self.prompts) * (self.n or 1) > MAX_CHOICES:
            raise ValueError(f"The prompts times n may be at most {MAX_CHOICES}")
        return self

    @cached_property
    @abstractmethod
    def prompts(self) -> list[Prompt]: ...

    def options(self, max_context: int) -> GivenParams:
        given = {name: getattr(self, name) for name in OPTION_FIELDS}
        given["temperature"] = 1 if self.temperature is None else self.temperature
        return cast(GivenParams, given)


class CompletionRequest(RequestBody):
    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True)]
    logprobs: Logprobs | None = None
    # Only the values that change nothing.
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    suffix: Literal[""] | None = None

    @cached_property
    def prompts(self) -> list[Prompt]:
        several = (
            isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        )
        return list(self.prompt) if several else [self.prompt]

    def options(self, max_context: int) -> GivenParams:
        limit = 16 if self.max_tokens is None else self.max_tokens
        return super().options(max_context) | {"max_new_tokens": limit}


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]
    # Clients send a message back as they got it.
    tool_calls: Nothing = None
    annotations: Nothing = None

    def for_template(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(parts)}


class TextFormat(Strict):
    type: Literal["text"]


class ChatRequest(RequestBody):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Logprobs | None = None
    # Only the values that change nothing.
    tools: Nothing = None
    tool_choice: Literal["none", "auto"] | None = None
    parallel_tool_calls: bool | None = None
    response_format: TextFormat | None = None
    modalities: tuple[Literal["text"]] | None = None
    store: Literal[False] | None = None
    metadata: dict[str, str] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [[message.for_template() for message in self.messages]]

    def options(self, max_context: int) -> GivenParams:
        limits = self.max_completion_tokens, self.max_tokens, max_context
        return super().options(max_context) | {
            "max_new_tokens": next(limit for limit in limits if limit is not None),
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }
