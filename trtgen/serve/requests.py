"""The bodies of the requests for completions and chat."""

from abc import abstractmethod
from functools import cached_property
from typing import Annotated, Any, Self

from msgspec import Raw
from pydantic import Field, create_model, model_validator

from trtgen.inputs.tokenizer import Prompt
from trtgen.sampling_params import MAX_LOGPROBS, OPTIONS, GivenParams
from trtgen.serve.chat_fields import Conversation, schema_of
from trtgen.serve.errors import ApiError
from trtgen.serve.fields import CheckedBody, Fields, Items, Json

MAX_CHOICES, MAX_PROMPT_TOKENS, MAX_SCORES = 128, 2**21, 2**20
MAX_STOPS, MAX_STOP_LENGTH, MAX_LISTED_TOKENS = 64, 256, 1024

Count = Annotated[int, Field(ge=0)]
Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class StreamOptions(Fields):
    include_usage: bool | None = None


# Every option is a field under its own name, but for those that are `max_tokens` and `echo` here.
OPTION_FIELDS: dict[str, Any] = {
    name: (GivenParams.__annotations__[name], Field(None, ge=option.low, le=option.high))
    for name, option in OPTIONS.items()
    if name not in ("max_new_tokens", "prompt_logprobs")
}
Options = create_model("Options", __base__=CheckedBody, **OPTION_FIELDS)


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
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_LISTED_TOKENS)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.prompts) * (self.n or 1) > MAX_CHOICES:
            raise ApiError(400, f"The prompts times n may be at most {MAX_CHOICES}.", "n")
        return self

    @cached_property
    @abstractmethod
    def prompts(self) -> list[Prompt]: ...

    @property
    def echoes(self) -> bool:
        return False

    def options(self, max_context: int) -> Json:
        """Those of a Generator."""
        given = {name: getattr(self, name) for name in (*OPTION_FIELDS, "n")}
        return given | {
            "temperature": 1 if self.temperature is None else self.temperature,
            "max_new_tokens": first_given(self.max_tokens, max_context),
        }

    def repeated(self) -> dict[str, Raw]:
        """The fields that the response gives back, as JSON."""
        return {}


class CompletionRequest(RequestBody):
    prompt: str | Items[int] | Items[str | Items[int]]
    logprobs: Logprobs | None = None
    echo: bool | None = None
    suffix: str | None = None

    @cached_property
    def prompts(self) -> list[Prompt]:
        several = (
            isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        )
        return list(self.prompt) if several else [self.prompt]

    @property
    def echoes(self) -> bool:
        return bool(self.echo)

    def options(self, max_context: int) -> Json:
        if self.echo and self.suffix:
            raise ApiError(400, "Send only one of echo and suffix.", "echo")
        return super().options(max_context) | {
            "max_new_tokens": first_given(self.max_tokens, 16),
            "suffix": self.suffix,
            "prompt_logprobs": self.logprobs if self.echo else None,
        }


class ChatRequest(RequestBody, Conversation):
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Logprobs | None = None
    response_format: Json | None = None

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [self.for_template()]

    def options(self, max_context: int) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        options = super().options(max_context) | self.chat_options()
        return options | {
            "max_new_tokens": first_given(self.max_completion_tokens, options["max_new_tokens"]),
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "json_schema": schema_of(self.response_format, "response_format", self.json_schema),
        }


def first_given(limit: int | None, default: int) -> int:
    return default if limit is None else limit
