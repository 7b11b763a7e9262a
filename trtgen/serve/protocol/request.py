"""The body of a request to generate, and the checked form in which the front end gets it."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from pydantic import Field, create_model

from trtgen.inputs.processor import Input
from trtgen.inputs.tokenizer import Prompt
from trtgen.option_names import translate_options
from trtgen.sampling_params import MAX_LOGPROBS, OPTIONS, GivenParams
from trtgen.serve import limits
from trtgen.serve.protocol.body import CheckedBody, Fields, Items, Json
from trtgen.serve.protocol.prompt_tokens import EchoedPrompt

Count = Annotated[int, Field(ge=0)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
StopString = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Field(max_length=limits.MAX_STOP_STRINGS)]

# Each option of a request is a field under its own name. The APIs have their own fields for these.
API_SPECIFIC_OPTIONS = "max_new_tokens", "logprobs", "prompt_logprobs", "adapter"
OPTION_FIELDS: dict[str, Any] = {
    name: (GivenParams.__annotations__[name], Field(None, ge=option.low, le=option.high))
    for name, option in OPTIONS.items()
    if name not in API_SPECIFIC_OPTIONS
}
OptionFields = create_model("OptionFields", __base__=CheckedBody, **OPTION_FIELDS)


class VllmFields(Fields):
    """vLLM's names for options, which `translate_options` knows."""

    min_tokens: Count | None = None
    thinking_token_budget: Count | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: Items[str] | None = None
    structured_outputs: Json | None = None


class GenerationBody(OptionFields, VllmFields):  # type: ignore[misc, valid-type]
    """The base of each API's body, which translates itself into prompts and options."""

    model: str
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)] | None = None
    stream: bool | None = None
    max_tokens: Count | None = None
    user: str | None = None
    prompt_cache_key: str | None = None

    # These options have other limits here: those of an API, or ones that keep a request small.
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[int, Bias], Field(max_length=limits.MAX_LISTED_TOKENS)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: StopString | StopStrings | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=limits.MAX_LISTED_TOKENS)] | None = None

    @cached_property
    @abstractmethod
    def prompts(self) -> list[Prompt]: ...

    @abstractmethod
    def api_options(self) -> Json:
        """Return the options that this API's own fields set, under trtgen's or OpenAI's names."""

    @abstractmethod
    def response_settings(self) -> Any:
        """Return what this API's response builder must know of the body."""

    @property
    def echoes_prompts(self) -> bool:
        return False

    def stored_ids(self) -> list[str]:
        """Return the ids of the stored responses and items that the body refers to."""
        return []

    def insert_stored(self, stored: Mapping[str, bytes]) -> None:
        """Take what `stored_ids` has asked for."""

    def options(self, max_context: int) -> Json:
        """Return the options as a Generator takes them."""
        names = *OPTION_FIELDS, *VllmFields.model_fields, "n", "max_tokens"
        fields = {name: getattr(self, name) for name in names}
        fields |= {name: value for name, value in self.api_options().items() if value is not None}
        return {"temperature": 1, "max_new_tokens": max_context} | translate_options(fields)


class PreparedRequest(NamedTuple):
    """An HTTP request that a worker process has checked and tokenized."""

    inputs: list[Input]  # There is one for each choice, and each prompt has `n` in a row.
    n: int
    streamed: bool
    echoed_prompts: list[EchoedPrompt]  # This is empty unless the response repeats the prompts.
    response_settings: Any

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(each.prompt) for each in self.inputs[:: self.n])
