"""Parsing a request's body.

Clients send many fields that trtgen has no use for. An undeclared field is therefore ignored,
unless it would have changed the answer. Then the request is refused.
"""

from abc import abstractmethod
from codecs import BOM_UTF8
from difflib import get_close_matches
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from trtgen import transformers_arguments
from trtgen.inputs.processor import InputProcessor
from trtgen.option_names import FOREIGN_NAMES
from trtgen.sampling_params import OPTIONS, OVERRIDES
from trtgen.serve.errors import ApiError
from trtgen.serve.protocol.validation import explain

T = TypeVar("T")
Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]  # A long list costs one error, not one per item.

# The fields that change the answer on some route or on some other server. Each is listed with the
# value that changes nothing. None stands for false, "" and [] too.
NEUTRAL_VALUES: Json = {
    **dict.fromkeys(OPTIONS),
    **dict.fromkeys(FOREIGN_NAMES),
    # OpenAI's fields.
    **dict.fromkeys(("prompt", "messages", "input", "instructions", "previous_response_id")),
    **dict.fromkeys(("suffix", "echo", "reasoning", "reasoning_effort", "context_management")),
    **dict.fromkeys(("tools", "functions", "audio", "image", "moderation", "web_search_options")),
    **dict.fromkeys(("tool_choice", "function_call"), "none"),
    "response_format": {"type": "text"},
    "top_logprobs": 0,
    "best_of": 1,
    "modalities": ["text"],
    "verbosity": "medium",
    # Anthropic's fields.
    **dict.fromkeys(("system", "thinking", "stop_sequences", "output_config")),
    **dict.fromkeys(("mcp_servers", "container", "compaction", "prefill")),
    # The fields of vLLM, SGLang, llama.cpp and Qwen's own service.
    **dict.fromkeys(("chat_template", "continue_final_message", "documents", "prompt_embeds")),
    **dict.fromkeys(("use_beam_search", "allowed_token_ids", "lora", "lora_path", "lora_request")),
    "adapter": None,  # The field `model` picks one.
    **dict.fromkeys(("truncate_prompt_tokens", "include_stop_str_in_output")),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids")),
    **dict.fromkeys(("thinking_budget", "reasoning_budget")),
    **dict.fromkeys(("skip_special_tokens", "add_special_tokens", "enable_thinking"), True),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    **dict.fromkeys(("images", "image_data", "video_data", "audio_data")),
    **{name: {} for name in ("multi_modal_data", "mm_processor_kwargs", "media_io_kwargs")},
    "chat_template_kwargs": {},
    "n_predict": -1,
    "repeat_penalty": 1,
}


class Fields(BaseModel):
    """An object inside a body. No value is converted, so "5" is not a number."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    def require(self, path: str, *names: str) -> None:
        """Refuse this object, which is at `path` in the body, if it lacks one of these fields."""
        for name in names:
            if getattr(self, name) is None:
                raise ApiError(400, f"{path}.{name} is required.", f"{path}.{name}")


class Body(Fields):
    model_config = ConfigDict(extra="allow")

    model: str | None = None

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        try:
            return cls.model_validate_json(body.removeprefix(BOM_UTF8))
        except ValidationError as invalid:
            raise explain(invalid) from None


class TokenizerBody(Body):
    """A body that needs only the tokenizer, so a worker process answers it."""

    @abstractmethod
    def answer(self, processor: InputProcessor, cache_salt: str) -> Json: ...


class CheckedBody(Body):
    """A body that is refused if it has an undeclared field that would change the answer."""

    @model_validator(mode="after")
    def _check_undeclared_fields(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is None:
                continue
            if _changes_the_answer(name, value):
                raise unsupported(name)
            if name in NEUTRAL_VALUES or name in transformers_arguments.NAMES:
                continue
            if near := get_close_matches(name, type(self).model_fields, n=1, cutoff=0.92):
                raise unsupported(name, f"Did you mean {near[0]}?")
        return self


def unsupported(name: str, advice: str = "") -> ApiError:
    message = f"{name} is not supported on this route. {advice}".strip()
    return ApiError(400, message, name, "unsupported_parameter")


def _changes_the_answer(name: str, value: Any) -> bool:
    if name in NEUTRAL_VALUES:
        neutral = NEUTRAL_VALUES[name]
        if neutral is None:
            return value is not False and value not in ("", [])
        return bool(value != neutral)
    if name in transformers_arguments.NAMES and name not in OVERRIDES:
        return transformers_arguments.advice(name, value) is not None
    return name in OVERRIDES
