"""Turning chat messages into token ids. Only the template can write a control token."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from inspect import signature
from typing import Any

import tokenizers

from trtgen.errors import ArgumentError, PromptTooLong
from trtgen.inputs.content_parts import IMAGE, ContentParts
from trtgen.inputs.control_tokens import ControlTokens, Disguise
from trtgen.inputs.image_tokens import ImageTokens
from trtgen.inputs.messages import Chat, normalize_message
from trtgen.inputs.template_quirks import TemplateQuirks, simplified_tool
from trtgen.models.conventions import Conventions
from trtgen.models.encoders.crop import Crop
from trtgen.parsing.answer_format import AnswerFormat, ModelFormats
from trtgen.parsing.tool_formats.base import Message


class ChatIds(list[int]):
    """The token ids of a conversation. The answer is a text of its own, not a continuation."""

    def __init__(
        self,
        ids: Iterable[int] = (),
        answer: AnswerFormat | None = None,
        crops: tuple[Crop, ...] = (),
    ) -> None:
        super().__init__(ids)
        self.answer = answer  # This says how to parse the answer, unless it is plain text.
        self.crops = crops  # These are the conversation's images.


@dataclass(frozen=True)
class _Rendering:
    """The inputs of one run of a template."""

    template: str
    messages: list[Message]
    variables: dict[str, Any]
    chat: Chat

    def disguised(self, disguise: Disguise) -> "_Rendering":
        messages, variables = disguise.apply([self.messages, self.variables])
        return replace(self, messages=messages, variables=variables)


class ChatTemplate:
    """A checkpoint's chat template. `check_text` refuses a prompt that cannot be tokenized."""

    def __init__(
        self,
        conventions: Conventions,
        backend: tokenizers.Tokenizer | None,
        formats: ModelFormats,
        check_text: Callable[[str], None],
        images: ImageTokens | None = None,
    ) -> None:
        if backend is None or conventions.chat_template is None:
            raise ArgumentError(
                f"{conventions.source} has no chat template. "
                "Give it plain text, or use a model that is tuned for chat."
            )
        from transformers import PreTrainedTokenizerFast  # It is slow to import.

        self._backend = backend
        self._formats = formats
        self._check_text = check_text
        self._source = conventions.source
        self._images = images
        self._without_encoder = conventions.without_encoder
        self._template = conventions.chat_template
        self._tool_template = conventions.generation.get("tool_use_template", self._template)
        self._quirks = cache(lambda text: TemplateQuirks(text, partial(self._probe, text)))
        marker = images.marker if images else None
        self._parts = cache(lambda text: ContentParts(text, partial(self._try_as_is, text), marker))
        declared = conventions.generation.get("chat_control_tokens", ())
        self._control_tokens = ControlTokens(
            backend,
            template=self._template + self._tool_template,
            declared=[*declared, *(images.control_tokens if images else ())],
        )
        # transformers only renders the text, so its tokenizer needs no vocabulary.
        self._renderer = PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
            **conventions.special_tokens,
        )
        arguments = signature(self._renderer.apply_chat_template).parameters
        self._reserved_names = {*arguments, "self", "messages", "conversations"} - {"documents"}

    def encode(self, given: list[Any], chat: Chat, cache_salt: str | None = None) -> ChatIds:
        if reserved := self._reserved_names & chat.variables.keys():
            raise ArgumentError(f"chat_template_kwargs cannot set {min(reserved)}.")
        image_parts: list[Mapping[str, Any]] = []
        messages = [normalize_message(message, image_parts) for message in given]
        if image_parts and not self._images:
            raise ArgumentError(f"A message has an image, and {self._without_encoder}.")
        has_calls = any("tool_calls" in message for message in messages)
        template = self._tool_template if chat.tools or has_calls else self._template
        quirks = self._quirks(template)
        rendering = _Rendering(
            template=self._template_that_writes_calls(template) if has_calls else template,
            messages=quirks.fit_messages(messages),
            variables=self._variables(template, chat),
            chat=chat,
        )

        rendering, text, disguise = self._render_with_fallbacks(rendering)
        self._check_nothing_is_dropped(rendering, text, messages)
        source, disguise = (text, disguise) if disguise else self._safe_text(rendering, text)
        crops: tuple[Crop, ...] = ()
        if self._images and image_parts:
            images = self._images.prepare(image_parts, cache_salt)
            ids = self._ids(self._images.expand_markers(source, images), disguise)
            ids, crops = self._images.place_crops(ids, images)
        else:
            ids = self._ids(source, disguise)
        continued = messages[-1]["content"] if chat.continue_final_message else None
        thinking_is_off = quirks.thinking_is_off(chat.variables)
        return ChatIds(ids, self._formats.after_prompt(text, continued, thinking_is_off), crops)

    def _template_that_writes_calls(self, template: str) -> str:
        if "tool_calls" in template:
            return template
        tool_format = self._formats.tool_format
        prelude = tool_format and tool_format.template_prelude()
        if not prelude:
            raise self._dropped("the tool_calls of a message")
        return prelude + template

    def _variables(self, template: str, chat: Chat) -> dict[str, Any]:
        variables = self._quirks(template).fit_variables(chat.variables)
        if chat.tools:
            variables["tools"] = [tool.definition for tool in chat.tools.offered]
        elif template != self._template:
            variables["tools"] = []  # A template for tools counts on this variable.
        return variables

    def _render_with_fallbacks(
        self, rendering: _Rendering
    ) -> tuple[_Rendering, str, Disguise | None]:
        """Render a conversation, and try again with simpler inputs if the template refuses it.

        Return the inputs that the template took, its text, and the disguise that they needed.
        """
        try:
            return rendering, self._render(rendering), None
        except PromptTooLong:
            raise
        except ArgumentError:
            for attempt, disguise in self._fallbacks(rendering):
                text = self._try_render(attempt)
                if text is not None:
                    return attempt, text, disguise
            raise

    def _fallbacks(self, rendering: _Rendering) -> Iterator[tuple[_Rendering, Disguise | None]]:
        # A template may refuse a message that spells one of its markers, as an earlier answer can.
        disguise = self._control_tokens.disguise(set(repr(rendering)))
        yield rendering.disguised(disguise), disguise
        # A template may fail on a schema that it does not expect.
        if tools := rendering.variables.get("tools"):
            simple = [tool | {"function": simplified_tool(tool["function"])} for tool in tools]
            yield replace(rendering, variables=rendering.variables | {"tools": simple}), None

    def _render(self, rendering: _Rendering) -> str:
        messages = rendering.messages
        variables = rendering.variables
        if tool_format := self._formats.tool_format:
            messages = tool_format.adapt_messages(messages)
            variables = tool_format.adapt_variables(variables)
        messages = self._parts(rendering.template).fit(messages)
        try:
            text: str = self._renderer.apply_chat_template(
                messages,
                chat_template=rendering.template,
                tokenize=False,
                add_generation_prompt=rendering.chat.add_generation_prompt,
                continue_final_message=rendering.chat.continue_final_message,
                **variables,
            )
        except Exception as error:  # A template can raise anything.
            raise ArgumentError(f"The chat template refused the messages: {error}") from error
        self._check_text(text)
        return text.replace(IMAGE, self._images.template_text) if self._images else text

    def _try_as_is(self, template: str, messages: list[Message]) -> str | None:
        try:
            return str(
                self._renderer.apply_chat_template(messages, chat_template=template, tokenize=False)
            )
        except Exception:  # A template can raise anything.
            return None

    def _try_render(self, rendering: _Rendering) -> str | None:
        try:
            return self._render(rendering)
        except ArgumentError:
            return None

    def _probe(
        self, template: str, messages: list[Message], variables: Mapping[str, Any]
    ) -> str | None:
        tools: dict[str, Any] = {} if template == self._template else {"tools": []}
        return self._try_render(_Rendering(template, messages, {**tools, **variables}, Chat()))

    def _check_nothing_is_dropped(
        self, rendering: _Rendering, text: str, given: list[Message]
    ) -> None:
        """Refuse a conversation whose text stays the same without its tools or a message."""
        if rendering.chat.tools:
            others = {name: value for name, value in rendering.variables.items() if name != "tools"}
            if self._try_render(replace(rendering, variables=others)) == text:
                raise self._dropped("the tools")
        for index in _possibly_skipped(rendering.messages, text):
            rest = rendering.messages[:index] + rendering.messages[index + 1 :]
            if self._try_render(replace(rendering, messages=rest)) == text:
                message = rendering.messages[index]
                number = given.index(message) + 1 if message in given else index + 1
                what = f"message {number}, which has the role {message['role']!r:.80}"
                raise self._dropped(what, "Move its text into another message")

    def _safe_text(self, rendering: _Rendering, text: str) -> tuple[str, Disguise | None]:
        """Return a rendered prompt with only the template's own markers, and any disguise for that.

        The prompt is rendered again with its inputs in disguise. However the template trims or
        joins those texts, the markers that remain are its own.
        """
        control_tokens = self._control_tokens
        disguise = control_tokens.disguise(set(text))
        disguised = rendering.disguised(disguise)
        if disguised != rendering:
            safe_text = self._render(disguised)
            own_markers = control_tokens.names_in(safe_text)
            if control_tokens.names_in(text) != own_markers:
                # A template may look for a marker in earlier answers, to cut their reasoning off.
                messages = [
                    hidden | {"content": plain["content"]}
                    if plain["role"] == "assistant"
                    else hidden
                    for plain, hidden in zip(rendering.messages, disguised.messages, strict=True)
                ]
                with_plain_answers = self._render(replace(disguised, messages=messages))
                if control_tokens.names_in(with_plain_answers) == own_markers:
                    safe_text = with_plain_answers
                return safe_text, disguise
        return text, None

    def _ids(self, text: str, disguise: Disguise | None) -> list[int]:
        if disguise:
            return self._control_tokens.encode(text, disguise)
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)

    def _dropped(self, what: str, cure: str = "Use a model that is tuned for tools") -> Exception:
        return ArgumentError(
            f"The chat template of {self._source} would leave out {what}. "
            f"{cure}, or pass another chat template."
        )


def _possibly_skipped(messages: list[Message], text: str) -> list[int]:
    """Return the places of the last instruction, result and unknown role that `text` lacks."""
    last_of_kind = {}
    for index, message in enumerate(messages):
        role = message["role"]
        if role not in ("user", "assistant") and (index, role) != (0, "system"):
            last_of_kind[role if role in ("system", "tool") else "unknown"] = index
    return [i for i in last_of_kind.values() if messages[i]["content"].strip() not in text]
