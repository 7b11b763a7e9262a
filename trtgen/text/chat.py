"""Turning chat messages into token ids. Only the template can write a control token."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import tokenizers

from trtgen.errors import ArgumentError
from trtgen.models.conventions import Conventions
from trtgen.text.markers import Markers

STAND_INS = 0x20000  # rare ideographs start here: they have no case, and JSON and repr keep them


class ChatIds(list[int]):
    """The ids of a conversation. What follows them is a text of its own, not a continuation."""


class ChatTemplate:
    """`check` refuses a text that cannot be tokenized."""

    def __init__(
        self,
        conventions: Conventions,
        backend: tokenizers.Tokenizer | None,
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
            chat_template=conventions.chat_template,
            **conventions.special_tokens,
        )
        declared = conventions.generation.get("chat_control_tokens", ())
        self._markers = Markers(backend, conventions.chat_template, declared)
        self._backend, self._check = backend, check

    def encode(self, messages: list[Any]) -> ChatIds:
        """The messages are also rendered in disguise, with a stand-in for each character that can
        start a marker. However the template trims or joins them, the markers left are its own.
        """
        for message in messages:
            fields = message if isinstance(message, Mapping) else {}
            if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
                raise ArgumentError(
                    f"A message needs a role and a content as text: {message!r:.80}"
                )
        text = self._render(messages)
        characters = {*text}
        unused = (c for c in map(chr, count(STAND_INS)) if c not in characters)
        stand_ins = {ord(c): next(unused) for c in self._markers.initials(characters)}
        disguised = [_disguised(message, stand_ins) for message in messages]

        if disguised != messages:
            own = self._markers.names_in(safe := self._render(disguised))
            if self._markers.names_in(text) != own:
                # A template may look for a marker in earlier answers, to cut their reasoning off.
                pairs = zip(messages, disguised, strict=True)
                partly = self._render([m if m["role"] == "assistant" else d for m, d in pairs])
                safe = partly if self._markers.names_in(partly) == own else safe
                originals = {ord(stand_in): chr(code) for code, stand_in in stand_ins.items()}
                return ChatIds(self._markers.encode(safe, originals))
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return ChatIds(encoding.ids)

    def _render(self, messages: list[Any]) -> str:
        try:
            render = self._templater.apply_chat_template
            text = str(render(messages, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # a template can raise anything
            raise ArgumentError(f"The chat template refused the messages: {error}") from error
        self._check(text)
        return text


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
