"""Turning chat messages into token ids. Only the template can write a control token."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from inspect import signature
from itertools import count
from typing import Any

import tokenizers

from trtgen.errors import ArgumentError
from trtgen.inputs.control_tokens import Markers
from trtgen.inputs.messages import Chat, for_template
from trtgen.models.conventions import Conventions
from trtgen.parsing.formats import AnswerFormat, Formats

STAND_INS = 0x20000  # rare ideographs start here: they have no case, and JSON and repr keep them


class ChatIds(list[int]):
    """The ids of a conversation. What follows them is a text of its own, not a continuation."""

    def __init__(self, ids: Iterable[int] = (), answer: AnswerFormat | None = None) -> None:
        super().__init__(ids)
        self.answer = answer  # how to parse that text, unless it is plain


class ChatTemplate:
    """`check` refuses a text that cannot be tokenized."""

    def __init__(
        self,
        conventions: Conventions,
        backend: tokenizers.Tokenizer | None,
        formats: Formats,
        check: Callable[[str], None],
    ) -> None:
        if backend is None or conventions.chat_template is None:
            raise ArgumentError(
                f"{conventions.source} has no chat template. "
                "Give it plain text, or use a model that is tuned for chat."
            )
        from transformers import PreTrainedTokenizerFast  # slow to import, and only chat needs it

        self._templater = PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
            **conventions.special_tokens,
        )
        self._template = conventions.chat_template
        self._tool_template = conventions.generation.get("tool_use_template", self._template)
        declared = conventions.generation.get("chat_control_tokens", ())
        self._markers = Markers(backend, self._template + self._tool_template, declared)
        self._backend, self._formats, self._check = backend, formats, check
        self._source = conventions.source
        arguments = signature(self._templater.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}

    def encode(self, given: list[Any], chat: Chat) -> ChatIds:
        messages = [for_template(message, self._formats.call_id) for message in given]
        if reserved := self._reserved & chat.variables.keys():
            raise ArgumentError(f"chat_template_kwargs cannot set {min(reserved)}.")
        has_calls = any("tool_calls" in message for message in messages)
        chosen = self._tool_template if chat.tools or has_calls else self._template
        if (template := self._formats.with_calls(chosen) if has_calls else chosen) is None:
            raise self._drops("the tool_calls of a message")
        variables = dict(chat.variables)
        if chat.tools:
            variables["tools"] = [tool.definition for tool in chat.tools.offered]
        elif chosen != self._template:
            variables["tools"] = []  # a template for tools counts on them

        def render(messages: list[Any], variables: Mapping[str, Any]) -> str:
            messages, variables = self._formats.fitted(messages, variables)
            try:
                text: str = self._templater.apply_chat_template(
                    messages,
                    chat_template=template,
                    tokenize=False,
                    add_generation_prompt=chat.add_generation_prompt,
                    continue_final_message=chat.continue_final_message,
                    **variables,
                )
            except Exception as error:  # a template can raise anything
                raise ArgumentError(f"The chat template refused the messages: {error}") from error
            self._check(text)
            return text

        def is_same(messages: list[Any], variables: Mapping[str, Any]) -> bool:
            with suppress(ArgumentError):
                return render(messages, variables) == text
            return False

        text = render(messages, variables)
        if chat.tools and is_same(messages, chat.variables):
            raise self._drops("the tools")
        for n in _doubtful(messages, text):
            if is_same(messages[:n] + messages[n + 1 :], variables):
                what = f"message {n + 1}, which has the role {messages[n]['role']!r:.80}"
                raise self._drops(what, "Move its text into another message")
        begun = messages[-1]["content"] if chat.continue_final_message else None
        ids = self._ids(text, messages, variables, render)
        return ChatIds(ids, self._formats.after(text, begun))

    def _ids(
        self, text: str, messages: list[Any], variables: Any, render: Callable[[Any, Any], str]
    ) -> list[int]:
        """All is also rendered in disguise, with a stand-in for each character that can start a
        marker. However the template trims or joins the texts, the markers left are its own.
        """
        characters = {*text}
        unused = (c for c in map(chr, count(STAND_INS)) if c not in characters)
        stand_ins = {ord(c): next(unused) for c in self._markers.initials(characters)}
        disguised, others = _disguised([messages, variables], stand_ins)

        if (disguised, others) != (messages, variables):
            own = self._markers.names_in(safe := render(disguised, others))
            if self._markers.names_in(text) != own:
                # A template may look for a marker in earlier answers, to cut their reasoning off.
                mixed = [
                    d | {"content": m["content"]} if m["role"] == "assistant" else d
                    for m, d in zip(messages, disguised, strict=True)
                ]
                partly = render(mixed, others)
                safe = partly if self._markers.names_in(partly) == own else safe
                originals = {ord(stand_in): chr(code) for code, stand_in in stand_ins.items()}
                return self._markers.encode(safe, originals)
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)

    def _drops(self, what: str, cure: str = "Use a model that is tuned for tools") -> ArgumentError:
        return ArgumentError(
            f"The chat template of {self._source} would leave out {what}. "
            f"{cure}, or pass another chat template."
        )


def _doubtful(messages: list[Any], text: str) -> Iterable[int]:
    """Where to test whether a template skips later system messages, results or unknown roles."""
    places = {
        role if role in ("system", "tool") else "unknown": n
        for n, role in enumerate(message["role"] for message in messages)
        if role not in ("user", "assistant") and (n, role) != (0, "system")
    }
    return [n for n in places.values() if messages[n]["content"].strip() not in text]


def _disguised(value: Any, stand_ins: dict[int, str]) -> Any:
    """A copy with stand-ins in every text, but for the roles and keys that templates look for."""

    def name(text: Any) -> Any:
        return text if str(text).isidentifier() else _disguised(text, stand_ins)

    if isinstance(value, Mapping):
        return {
            name(key): name(item) if key in ("role", "type") else _disguised(item, stand_ins)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_disguised(item, stand_ins) for item in value]
    return value.translate(stand_ins) if isinstance(value, str) else value
