"""What all bodies share. A field that is not declared is ignored, unless it would matter."""

from difflib import get_close_matches
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from trtgen import transformers_arguments
from trtgen.sampling_params import OVERRIDES
from trtgen.serve.errors import ApiError, invalid_body

T = TypeVar("T")
Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]

# The fields that change an answer on some route of OpenAI's API, or on another server of it.
# Each has the value with which it changes nothing. None stands for false, "" and [] too.
MATTERING: Json = {
    **dict.fromkeys(("prompt", "messages", "input", "instructions", "system", "documents")),
    **dict.fromkeys(("suffix", "echo", "prompt_logprobs", "reasoning_effort")),
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "max_new_tokens")),
    **dict.fromkeys(("tools", "functions", "audio", "image", "moderation", "web_search_options")),
    **dict.fromkeys(("reasoning", "thinking", "context_management")),
    **dict.fromkeys(("chat_template", "continue_final_message")),
    **dict.fromkeys(("tool_choice", "function_call"), "none"),
    "response_format": {"type": "text"},
    "chat_template_kwargs": {},
    "top_logprobs": 0,
    "best_of": 1,
    "modalities": ["text"],
    "verbosity": "medium",
    # Those of vLLM, llama.cpp and Qwen's own service.
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar")),
    **dict.fromkeys(("structured_outputs", "use_beam_search", "allowed_token_ids", "lora")),
    **dict.fromkeys(("truncate_prompt_tokens", "include_stop_str_in_output", "prompt_embeds")),
    **dict.fromkeys(("skip_special_tokens", "add_special_tokens", "enable_thinking"), True),
    **dict.fromkeys(("min_tokens", "mirostat", "dry_multiplier", "xtc_probability"), 0),
    "dynatemp_range": 0,
    "n_predict": -1,
    "repeat_penalty": 1,
}


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Body(Fields):
    model_config = ConfigDict(extra="allow")

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as invalid:
            raise invalid_body(invalid) from None


class CheckedBody(Body):
    """One that asks for an answer."""

    @model_validator(mode="after")
    def _check_others(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if (advice := self._objection(name, value)) is not None:
                message = f"{name} is not supported on this route. {advice}".strip()
                raise ApiError(400, message, name, "unsupported_parameter")
        return self

    @classmethod
    def _objection(cls, name: str, value: Any) -> str | None:
        if value is None:
            return None
        if name in MATTERING:
            off = MATTERING[name]
            empty = off is None and (value is False or value in ("", []))
            return None if value == off or empty else ""
        if name in OVERRIDES:
            return ""
        if name in transformers_arguments.NAMES:
            return transformers_arguments.advice(name, value) and ""
        near = get_close_matches(name, cls.model_fields, 1, cutoff=0.92)
        return f"Did you mean {near[0]}?" if near else None
