"""Messages, tools and formats as clients send them, and as a Generator takes them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from trtgen.errors import ArgumentError
from trtgen.inputs.messages import ChatOptions
from trtgen.sampling_params import schema_in
from trtgen.serve.errors import ApiError
from trtgen.serve.fields import Fields, Items, Json

MAX_MESSAGES = 4096

Role = Literal["system", "developer", "user", "assistant", "tool"]


class Part(Fields):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


Content = str | Items[Part]


def joined(content: Content | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())


def template_role(role: Role) -> str:
    return "system" if role == "developer" else role


class Message(Fields):
    role: Role
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, as some clients name it
    tool_calls: Items[Json] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None
    images: Items[Any] | None = None  # Ollama's field, which is refused unless it is empty

    def for_template(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise ApiError(400, f"A message of the role {self.role} needs a content.", "messages")
        return {
            "role": template_role(self.role),
            "content": joined(self.content),
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": self.tool_calls,
            "tool_call_id": self.tool_call_id,
            "images": self.images or None,
        }


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class TemplateFields(Fields):
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def chat_options(self) -> Json:
        return self.model_dump(include={*ChatOptions.__annotations__})


class Conversation(TemplateFields):
    messages: Messages
    tools: Items[Tool] | None = None

    def for_template(self) -> list[Json]:
        return [message.for_template() for message in self.messages]


def schema_of(form: Json | None, name: str, own: Any) -> Any:
    """The option `json_schema`, from the field `name` or from the request's `own`."""
    try:
        schema = None if form is None else schema_in(name, form)
    except ArgumentError as error:
        raise ApiError(400, str(error), name) from error
    if schema is not None and own is not None:
        raise ApiError(400, f"Send only one of {name} and json_schema.", name)
    return own if schema is None else schema
