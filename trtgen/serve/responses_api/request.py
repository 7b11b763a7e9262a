"""The body of /v1/responses."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from msgspec import Raw
from msgspec.json import encode
from pydantic import Field, TypeAdapter, model_validator

from trtgen.inputs.tokenizer import Prompt
from trtgen.option_names import schema_in
from trtgen.serve import limits
from trtgen.serve.errors import ApiError
from trtgen.serve.processes.pickled import out_of_band
from trtgen.serve.protocol.body import Fields, Items, Json, unsupported
from trtgen.serve.protocol.chat import TemplateFields, Verbosity
from trtgen.serve.protocol.request import Count, GenerationBody
from trtgen.serve.responses_api import store
from trtgen.serve.responses_api.items import Item, to_messages
from trtgen.serve.responses_api.tools import Origin, Tool, Toolbox

INCLUDE_LOGPROBS = "message.output_text.logprobs"
# The response repeats these fields as the request has them.
REPEATED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "previous_response_id",
    "reasoning",
    "temperature",
    "top_p",
}
ITEM_LIST = TypeAdapter(list[Item])


@out_of_band
class ResponseSettings(NamedTuple):
    repeated_fields: dict[str, Raw]
    tool_origins: dict[str, Origin]
    items_to_store: bytes | None  # The input as the store keeps it, unless store is false.


class Reasoning(Fields):
    effort: str | None = None
    max_tokens: Count | None = Field(default=None, exclude=True)  # This is OpenRouter's field.
    mode: Literal["standard"] | None = None


class Text(Fields):
    format: Json | None = None
    verbosity: Verbosity | None = None


class ResponsesBody(GenerationBody, TemplateFields):
    input: str | Annotated[Items[Item], Field(max_length=limits.MAX_MESSAGES)] = []  # noqa: RUF012
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Count | None = None
    tools: Items[Tool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None
    include: Items[str] | None = None
    metadata: Json | None = None
    n: Literal[1] | None = None
    # These are declared only to be refused.
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in "conversation", "prompt", "background":
            if getattr(self, name):
                raise unsupported(name, "Send input, and previous_response_id to continue.")
        if self.input == [] and not self.previous_response_id:
            raise ApiError(400, "input is required, and must not be empty.", "input")
        if INCLUDE_LOGPROBS in (self.include or ()):
            message = (
                f"include is not supported with {INCLUDE_LOGPROBS}. Chat completions give them."
            )
            raise ApiError(400, message, "include", "unsupported_value")
        for index, item in enumerate(self.items):
            item.check(f"input.{index}")
        return self

    @cached_property
    def items(self) -> list[Item]:
        """The conversation. `insert_stored` adds to it what the request only refers to."""
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        return list(self.input)

    def stored_ids(self) -> list[str]:
        ids = [item.id or "" for item in self.items if item.kind == "item_reference"]
        for item_id in ids:
            if item_id.startswith(store.RESPONSE_PREFIX):
                raise store.item_not_found(item_id)
        if not self.previous_response_id:
            return ids
        if not self.previous_response_id.startswith(store.RESPONSE_PREFIX):
            raise store.previous_response_not_found(self.previous_response_id)
        return [self.previous_response_id, *ids]

    def insert_stored(self, stored: Mapping[str, bytes]) -> None:
        def items_of(stored_id: str | None) -> list[Item]:
            return ITEM_LIST.validate_json(b"[%b]" % stored[stored_id]) if stored_id else []

        items = items_of(self.previous_response_id)
        for item in self.items:
            items += items_of(item.id) if item.kind == "item_reference" else [item]
        if len(items) > limits.MAX_MESSAGES:
            message = f"A conversation may have at most {limits.MAX_MESSAGES} items."
            raise ApiError(400, message, "input")
        self.items[:] = items

    @cached_property
    def prompts(self) -> list[Prompt]:
        messages = to_messages(self.items)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        if not messages:
            raise ApiError(400, "input has no message.", "input")
        return [messages]

    @cached_property
    def toolbox(self) -> Toolbox:
        toolbox = Toolbox(self.tools or ())
        for item in self.items:
            if item.tools:
                toolbox.add_discovered(item.tools)
        return toolbox

    def api_options(self) -> Json:
        text = self.text or Text()
        reasoning = self.reasoning or Reasoning()
        options = self.template_options(text.verbosity) | {
            "max_output_tokens": self.max_output_tokens,
            "max_reasoning_tokens": reasoning.max_tokens,
            "reasoning_effort": reasoning.effort or self.reasoning_effort,
            "tools": self.toolbox.functions or None,
            "tool_choice": self.toolbox.translate_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        schema = None if text.format is None else schema_in("text.format", text.format)
        if schema is not None and self.json_schema is not None:
            raise ApiError(400, "Send only one of text.format and json_schema.", "text.format")
        return options | {"json_schema": schema}

    def response_settings(self) -> ResponseSettings:
        is_stored = self.store is not False
        text = self.text.model_dump(exclude_none=True) if self.text else {}
        repeated = self.model_dump(include=REPEATED_FIELDS) | {
            "store": is_stored,
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.tools or ()],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": {"type": "text"}} | text,  # LangChain parses the answer by this.
        }
        items = ITEM_LIST.dump_json(self.items, exclude_none=True)[1:-1] if is_stored else None
        return ResponseSettings(
            repeated_fields={name: Raw(encode(value)) for name, value in repeated.items()},
            tool_origins=self.toolbox.origins,
            items_to_store=items,
        )
