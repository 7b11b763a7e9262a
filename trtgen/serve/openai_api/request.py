"""The bodies of completions and chat completions."""

from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from trtgen.inputs.tokenizer import Prompt
from trtgen.serve import limits
from trtgen.serve.errors import ApiError
from trtgen.serve.protocol.body import Fields, Items, Json
from trtgen.serve.protocol.chat import (
    Content,
    Function,
    Role,
    TemplateFields,
    Verbosity,
    content_of,
    template_role,
)
from trtgen.serve.protocol.request import Count, GenerationBody, NumLogprobs

DEFAULT_COMPLETION_TOKENS = 16


class ResponseSettings(NamedTuple):
    include_usage: bool
    return_token_ids: bool
    return_prompt_logprobs: bool


class StreamOptions(Fields):
    include_usage: bool | None = None


class ChoicesBody(GenerationBody):
    """What completions and chat completions share."""

    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    prompt_logprobs: NumLogprobs | None = None

    def api_options(self) -> Json:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "A stream has no place for prompt_logprobs.", "prompt_logprobs")
        return {"prompt_logprobs": self.prompt_logprobs}

    def response_settings(self) -> ResponseSettings:
        return ResponseSettings(
            include_usage=bool(self.stream_options and self.stream_options.include_usage),
            return_token_ids=bool(self.return_token_ids),
            return_prompt_logprobs=self.prompt_logprobs is not None,
        )


class CompletionBody(ChoicesBody):
    prompt: str | Items[int] | Items[str | Items[int]]
    logprobs: NumLogprobs | None = None
    echo: bool | None = None
    suffix: str | None = None

    @cached_property
    def prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            return list(self.prompt)
        return [self.prompt]

    @property
    def echoes_prompts(self) -> bool:
        return bool(self.echo)

    def api_options(self) -> Json:
        if self.echo and self.suffix:
            raise ApiError(400, "Send only one of echo and suffix.", "echo")
        options = super().api_options() | {"logprobs": self.logprobs, "suffix": self.suffix}
        if self.max_tokens is None:
            options["max_tokens"] = DEFAULT_COMPLETION_TOKENS
        if self.echo and self.logprobs is not None:
            if self.prompt_logprobs not in (None, self.logprobs):
                message = "With echo, prompt_logprobs must be the same as logprobs."
                raise ApiError(400, message, "prompt_logprobs")
            options["prompt_logprobs"] = self.logprobs
        return options


class Message(Fields):
    role: Role
    content: Content | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # Some clients have this name for reasoning_content.
    tool_calls: Items[Json] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None
    images: Items[Any] | None = None  # This is Ollama's field, which is refused unless it is empty.

    def for_template(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise ApiError(400, f"A message of the role {self.role} needs a content.", "messages")
        return {
            "role": template_role(self.role),
            "content": content_of(self.content or self.refusal),
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": self.tool_calls,
            "tool_call_id": self.tool_call_id,
            "images": self.images or None,
        }


Messages = Annotated[Items[Message], Field(min_length=1, max_length=limits.MAX_MESSAGES)]


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class Conversation(TemplateFields):
    """The fields of a chat completion that make up its prompt."""

    messages: Messages
    tools: Items[Tool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    verbosity: Verbosity | None = None

    def template_messages(self) -> list[Json]:
        return [message.for_template() for message in self.messages]

    def chat_options(self) -> Json:
        tool_options = self.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"})
        return tool_options | self.template_options(self.verbosity)


class ChatBody(ChoicesBody, Conversation):
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: NumLogprobs | None = None
    response_format: Json | None = None

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [self.template_messages()]

    def api_options(self) -> Json:
        return {
            **super().api_options(),
            **self.chat_options(),
            "max_completion_tokens": self.max_completion_tokens,
            "logprobs": bool(self.logprobs),
            "top_logprobs": self.top_logprobs,
            "response_format": self.response_format,
        }
