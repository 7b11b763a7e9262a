"""The body of a request, whose items become chat messages."""

from functools import cached_property
from typing import Annotated, Literal, cast

from msgspec import Raw
from msgspec.json import encode
from pydantic import Field

from trtgen.inputs.tokenizer import Prompt
from trtgen.serve.chat_fields import (
    MAX_MESSAGES,
    Content,
    Function,
    Role,
    TemplateFields,
    joined,
    schema_of,
    template_role,
)
from trtgen.serve.errors import ApiError
from trtgen.serve.fields import Fields, Items, Json
from trtgen.serve.requests import Count, RequestBody, first_given

STATEFUL = "previous_response_id", "conversation", "prompt", "background"
LOGPROBS = "message.output_text.logprobs"
NEEDED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


class Item(Fields):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Role | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content | None = None

    def message(self) -> Json:
        if self.type == "function_call_output":
            return {"role": "tool", "tool_call_id": self.call_id, "content": joined(self.output)}
        message: Json = {"role": template_role(self.role or "assistant"), "content": ""}
        if self.type == "function_call":
            function = {"name": self.name, "arguments": self.arguments}
            return message | {"tool_calls": [{"id": self.call_id, "function": function}]}
        field = "content" if self.type == "message" else "reasoning_content"
        return message | {field: joined(self.content)}


class Typed(Fields):
    type: Literal["function"]


class Tool(Function, Typed):
    """Its type is checked first, so that a built-in tool is refused as such."""


class Reasoning(Fields):
    effort: str | None = None
    mode: Literal["standard"] | None = None


class Text(Fields):
    format: Json | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesRequest(RequestBody, TemplateFields):
    input: str | Annotated[Items[Item], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Items[Tool] | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None
    include: Items[str] | None = None
    metadata: Json | None = None
    n: Literal[1] | None = None
    logprobs: None = None

    @cached_property
    def prompts(self) -> list[Prompt]:
        items = (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(items):
            for name in NEEDED[item.type]:
                if getattr(item, name) is None:
                    raise ApiError(400, f"input.{index}.{name} is required.", "input")
            _add(messages, item.message())
        return [messages]

    def options(self, max_context: int) -> Json:
        if LOGPROBS in (self.include or ()):
            message = f"include is not supported with {LOGPROBS}. Chat completions give them."
            raise ApiError(400, message, "include", "unsupported_value")
        options = super().options(max_context) | self.chat_options()
        effort, form = (
            self.reasoning and self.reasoning.effort,
            self.text.format if self.text else None,
        )
        return options | {
            "max_new_tokens": first_given(self.max_output_tokens, options["max_new_tokens"]),
            "reasoning_effort": effort or self.reasoning_effort,
            "json_schema": schema_of(form, "text.format", self.json_schema),
        }

    def repeated(self) -> dict[str, Raw]:
        names = {
            "instructions",
            "max_output_tokens",
            "metadata",
            "temperature",
            "top_p",
            "reasoning",
        }
        text = self.text.model_dump(by_alias=True, exclude_none=True) if self.text else {}
        fields = self.model_dump(include=names) | {
            "tools": [tool.model_dump() for tool in self.tools or ()],
            "text": {"format": {"type": "text"}} | text,  # LangChain parses an answer by it
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }
        return {name: Raw(encode(value)) for name, value in fields.items()}

    @classmethod
    def _objection(cls, name: str, value: object) -> str | None:
        if name in STATEFUL and value:
            return "This server stores nothing, so send the whole conversation as input."
        return cast(str | None, super()._objection(name, value))


def _add(messages: list[Json], new: Json) -> None:
    """The reasoning, text and calls of one turn are items of their own, and make one message."""
    last = messages[-1] if messages else {}
    another = "reasoning_content" in new or (
        new["content"] and last.get("content") and "tool_calls" not in last
    )
    if another or not (new["role"] == last.get("role") == "assistant"):
        messages.append(new)
        return
    last["content"] += new["content"]
    if "tool_calls" in new:
        last.setdefault("tool_calls", []).extend(new["tool_calls"])
