"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trtgen.inputs.processor import InputProcessor
from trtgen.inputs.tokenizer import Prompt
from trtgen.serve import limits
from trtgen.serve.anthropic_api.messages import (
    Content,
    Message,
    Tool,
    check_blocks,
    offered_tools,
    to_chat_messages,
)
from trtgen.serve.errors import ApiError
from trtgen.serve.protocol.body import Fields, Items, Json, TokenizerBody, unsupported
from trtgen.serve.protocol.chat import TemplateFields, cannot_run
from trtgen.serve.protocol.request import Count, GenerationBody, StopStrings
from trtgen.serve.tokenizer_api.request import tokenize_chat


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(Fields):
    effort: str | None = None
    format: Json | None = None


class ContextEdit(Fields):
    type: str


class ContextManagement(Fields):
    edits: Items[ContextEdit] | None = None


class MessagesBody(GenerationBody, TemplateFields):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: Content | None = None
    tools: Items[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    stop_sequences: StopStrings | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None  # This is the earlier name of output_config.format.
    context_management: ContextManagement | None = None
    n: Literal[1] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_blocks(self.system, "system")
        for index, message in enumerate(self.messages):
            check_blocks(message.content, f"messages.{index}.content")
        edits = self.context_management.edits if self.context_management else None
        for edit in edits or ():
            # The chat template decides which of the earlier thinking the model sees.
            if not edit.type.startswith("clear_thinking"):
                raise unsupported("context_management", f"Leave out {edit.type!r:.80}.")
        if self.stop and self.stop_sequences:
            raise ApiError(400, "Send only one of stop and stop_sequences.", "stop")
        return self

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [to_chat_messages(self.system, self.messages)]

    def api_options(self) -> Json:
        output = self.output_config or OutputConfig()
        options = self.template_options() | self._tool_options()
        options["stop"] = self.stop_sequences or None
        options["response_format"] = output.format or self.output_format
        if self.messages[-1].role == "assistant" and self.continue_final_message is None:
            options["continue_final_message"] = True
        return options | self._thinking_options(output.effort or self.reasoning_effort)

    def response_settings(self) -> None:
        return None

    def _thinking_options(self, effort: str | None) -> Json:
        """Translate the fields that control thinking into trtgen's options.

        As in Anthropic's API, thinking is off unless the request asks for it in some way.
        """
        template_decides = "enable_thinking" in (self.chat_template_kwargs or {})
        if self.thinking is None:
            is_asked_for = effort or self.enable_thinking or template_decides
            return {"reasoning_effort": effort if is_asked_for else "none"}
        if self.thinking.type == "disabled":
            return {"reasoning_effort": "none"}
        return {
            "reasoning_effort": effort,
            "enable_thinking": True,
            "thinking_token_budget": self.thinking.budget_tokens,
        }

    def _tool_options(self) -> Json:
        declared = self.tools or []
        functions = [tool.function() for tool in offered_tools(declared, self.messages)]
        choice = self.tool_choice or ToolChoice(type="auto")
        built_in = [tool.name for tool in declared if tool.is_built_in]
        tool_choice: str | Json = choice.type
        if choice.type == "any":
            tool_choice = "required"
            if built_in and not functions:
                raise cannot_run(built_in[0])
        elif choice.type == "tool":
            choice.require("tool_choice", "name")
            tool_choice = {"type": "function", "function": {"name": choice.name}}
            if choice.name in built_in:
                raise cannot_run(choice.name)
        return {
            "tools": functions or None,
            "tool_choice": tool_choice,
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
        }


class CountTokensBody(MessagesBody, TokenizerBody):
    model: str

    def answer(self, processor: InputProcessor, cache_salt: str) -> Json:
        options = self.options(processor.model.max_context)
        messages = to_chat_messages(self.system, self.messages)
        return {"input_tokens": len(tokenize_chat(processor, messages, options, cache_salt))}
