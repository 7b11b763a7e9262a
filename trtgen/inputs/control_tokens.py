"""Control tokens, and tokenizing a text in which only some of their names are meant as tokens."""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import tokenizers

# Many control tokens are not flagged as special. Other added tokens, such as <table>, are text.
CONTROL_TOKEN_NAME = re.compile(r"<[|\uff5c].*[|\uff5c]>|\W+(system|user|assistant|tool)\W+", re.I)
BRACKETED_WORD = re.compile(r"\W.*\w.*\W")
# Rare ideographs start here. They have no case, and JSON and repr leave them as they are.
FIRST_STAND_IN = 0x20000


class Disguise:
    """Hides the names of control tokens, with a stand-in for each character that can start one."""

    def __init__(self, hidden: Iterable[str], in_use: Collection[str]) -> None:
        unused = (code for code in count(FIRST_STAND_IN) if chr(code) not in in_use)
        self._stand_ins = {ord(character): next(unused) for character in hidden}

    def apply(self, value: Any) -> Any:
        """Copy a value with all its texts in disguise, but for the names that templates look up."""
        if isinstance(value, str):
            return value.translate(self._stand_ins)
        if isinstance(value, list | tuple):
            return [self.apply(item) for item in value]
        if not isinstance(value, Mapping):
            return value
        return {
            self._name(key): self._name(item) if key in ("role", "type") else self.apply(item)
            for key, item in value.items()
        }

    def remove(self, text: str) -> str:
        return text.translate({stand_in: code for code, stand_in in self._stand_ins.items()})

    def _name(self, name: Any) -> Any:
        return name if str(name).isidentifier() else self.apply(name)


class _Variant(NamedTuple):
    """A tokenizer that is derived from the model's, and numbers the added tokens anew."""

    tokenizer: tokenizers.Tokenizer
    real_ids: dict[int, int]


class ControlTokens:
    """The added tokens that only a chat template may write.

    `declared` names control tokens besides those that the tokenizer and the template reveal.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, template: str, declared: Collection[str]
    ) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._names: dict[int, str] = {}
        for token, added in self._added.items():
            name = added.content.strip()
            is_flagged = added.special or name in declared
            is_in_template = name in template and BRACKETED_WORD.fullmatch(name)
            if name and (is_flagged or is_in_template or CONTROL_TOKEN_NAME.fullmatch(name)):
                self._names[token] = name
        self._first_characters = {name[0].lower() for name in self._names.values()}
        secret = secrets.token_hex(16)
        self._aliases = {token: f"<{secret}{token}>" for token in self._names}
        self._finder = self._variant(tokenizers.models.BPE(), {})  # It has only the added tokens.

    def disguise(self, characters: set[str]) -> Disguise:
        """Return a disguise for texts that consist of these characters."""
        hidden = [
            character
            for character in characters
            if self._first_characters.intersection((character + self._normalize(character)).lower())
        ]
        return Disguise(hidden, in_use=characters)

    def names_in(self, text: str) -> list[str]:
        """Return the control tokens in a text, and then those in its normalized form.

        The vocabulary's ordinary pieces are matched after normalizing, and may spell one too.
        """
        found = self._find(text) + self._find(self._normalize(text))
        return [self._names[token] for token, _ in found]

    def encode(self, text: str, disguise: Disguise) -> list[int]:
        """Tokenize a disguised text's original, with only the control tokens that are not hidden.

        Those get secret aliases, in a tokenizer that knows them by no other name. So the text is
        tokenized in one piece, and the spaces around a control token are treated as usual.
        """
        pieces: list[str] = []
        position = 0
        for token, (start, end) in self._find(text):
            span = text[start:end]
            pieces += text[position:start], span.replace(span.strip(), self._aliases[token])
            position = end
        aliased_text = disguise.remove("".join(pieces) + text[position:])

        tokenizer, real_ids = self._aliased
        (encoding,) = tokenizer.encode_batch([aliased_text])
        ids = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            name = self._names.get(token)
            if token not in real_ids and name and name in self._normalize(aliased_text[start:end]):
                # The vocabulary has this name as an ordinary piece too, so it must be spelled out.
                ids += [piece.id for letter in name for piece in tokenizer.model.tokenize(letter)]
            else:
                ids.append(real_ids.get(token, token))
        return ids

    def _find(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        """Return each control token's id, and its span with any spaces that it swallows."""
        tokenizer, real_ids = self._finder
        (encoding,) = tokenizer.encode_batch([text])
        found = zip((real_ids[token] for token in encoding.ids), encoding.offsets, strict=True)
        return [(token, span) for token, span in found if token in self._names]

    def _normalize(self, text: str) -> str:
        normalizer = self._backend.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

    @cached_property
    def _aliased(self) -> _Variant:
        variant = self._variant(self._backend.model, self._aliases)
        variant.tokenizer.pre_tokenizer = self._backend.pre_tokenizer
        return variant

    def _variant(self, model: tokenizers.models.Model, aliases: dict[int, str]) -> _Variant:
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.normalizer = self._backend.normalizer
        tokenizer.encode_special_tokens = self._backend.encode_special_tokens
        ids = {aliases.get(token, added.content): token for token, added in self._added.items()}
        tokenizer.add_tokens([_renamed(self._added[token], name) for name, token in ids.items()])
        renumbered = tokenizer.get_added_tokens_decoder()
        real_ids = {token: ids[added.content] for token, added in renumbered.items()}
        return _Variant(tokenizer, real_ids)


def _renamed(added: tokenizers.AddedToken, name: str) -> tokenizers.AddedToken:
    flags = "single_word", "lstrip", "rstrip", "normalized", "special"
    return tokenizers.AddedToken(name, **{flag: getattr(added, flag) for flag in flags})
