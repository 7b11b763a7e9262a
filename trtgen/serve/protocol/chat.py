"""The fields of a conversation that several APIs have."""

from typing import Literal

from pydantic import AliasChoices, Field

from trtgen.serve.errors import ApiError
from trtgen.serve.protocol.body import Fields, Items, Json

Role = Literal["system", "developer", "user", "assistant", "tool"]
Verbosity = Literal["low", "medium", "high"]


class Part(Fields):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Content = str | Items[Part]


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class TemplateFields(Fields):
    """The fields that control the chat template, under the names of their options."""

    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def template_options(self, verbosity: Verbosity | None = None) -> Json:
        """`verbosity` is a hint that only a template can pass on, so it becomes a variable."""
        options = {name: getattr(self, name) for name in TemplateFields.model_fields}
        if verbosity:
            variables = self.chat_template_kwargs or {}
            options["chat_template_kwargs"] = {"verbosity": verbosity, **variables}
        return options


def text_of(content: Content | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content or ())


def template_role(role: Role) -> str:
    return "system" if role == "developer" else role


def tool_call(call_id: str | None, name: str | None, arguments: object) -> Json:
    """Return a past call, as an assistant message lists it."""
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str | None, content: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def cannot_run(tool: object) -> ApiError:
    message = f"tool_choice demands the built-in tool {tool!r:.80}, which trtgen cannot run."
    return ApiError(400, message, "tool_choice", "unsupported_value")
