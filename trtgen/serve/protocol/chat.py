"""The fields of a conversation that several APIs have."""

from typing import Literal

from pydantic import AliasChoices, Field, ValidationInfo, field_validator
from pydantic_core import PydanticKnownError

from trtgen.serve.errors import ApiError
from trtgen.serve.protocol.body import Fields, Items, Json

Role = Literal["system", "developer", "user", "assistant", "tool"]
Verbosity = Literal["low", "medium", "high"]


IMAGE_TYPES = "image_url", "input_image"


class ImageUrl(Fields):
    url: str


class Part(Fields):
    type: Literal[
        "text", "input_text", "output_text", "reasoning_text", "refusal", "image_url", "input_image"
    ]
    text: str | None = Field(
        None, validation_alias=AliasChoices("text", "refusal"), validate_default=True
    )
    image_url: str | ImageUrl | None = Field(None, validate_default=True)

    @field_validator("text", "image_url")
    @classmethod
    def _require_own_field(cls, value: object, info: ValidationInfo) -> object:
        if value is None and "type" in info.data:
            own_field = "image_url" if info.data["type"] in IMAGE_TYPES else "text"
            if info.field_name == own_field:
                raise PydanticKnownError("missing")
        return value

    def for_template(self) -> Json:
        if self.type not in IMAGE_TYPES:
            return {"type": "text", "text": self.text}
        url = self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url
        return {"type": "image", "url": url}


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
        """Return the options for the chat template.

        `verbosity` is a hint that only a template can pass on, so it becomes a variable.
        """
        options = {name: getattr(self, name) for name in TemplateFields.model_fields}
        if verbosity:
            variables = self.chat_template_kwargs or {}
            options["chat_template_kwargs"] = {"verbosity": verbosity, **variables}
        return options


def content_of(content: Content | None) -> str | list[Json]:
    """Return a message's content as one text, or as parts if it has an image."""
    if isinstance(content, str):
        return content
    return joined_unless_images([part.for_template() for part in content or ()])


def text_of(content: Content | None) -> str:
    return only_text(content_of(content))


def joined_unless_images(parts: list[Json]) -> str | list[Json]:
    if any(part["type"] == "image" for part in parts):
        return parts
    return "\n".join(part["text"] for part in parts)


def only_text(content: str | list[Json]) -> str:
    if not isinstance(content, str):
        raise ApiError(400, "Only a user's message and a tool's result may have an image.")
    return content


def template_role(role: Role) -> str:
    return "system" if role == "developer" else role


def tool_call(call_id: str | None, name: str | None, arguments: object) -> Json:
    """Return a past call, as an assistant message lists it."""
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str | None, content: str | list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def cannot_run(tool: object) -> ApiError:
    message = f"tool_choice demands the built-in tool {tool!r:.80}, which trtgen cannot run."
    return ApiError(400, message, "tool_choice", "unsupported_value")
