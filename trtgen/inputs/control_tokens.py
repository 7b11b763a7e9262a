"""Control tokens, and tokenizing a text in which only some of their names are meant as such."""

import re
import secrets
from collections.abc import Collection
from functools import cached_property

import tokenizers

# Many markers are not flagged as special. Other added tokens, such as indents or <table>, are text.
MARKER_NAME = re.compile(r"<[|\uff5c].*[|\uff5c]>|\W+(system|user|assistant|tool)\W+", re.I)

Variant = tuple[tokenizers.Tokenizer, dict[int, int]]  # with the real ids of its added tokens


class Markers:
    """`declared` are control tokens besides those that `backend` and `template` reveal."""

    def __init__(
        self, backend: tokenizers.Tokenizer, template: str, declared: Collection[str]
    ) -> None:
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        self._names = {
            token: name
            for token, added in self._added.items()
            if (name := added.content.strip())
            and (
                added.special
                or name in declared
                or MARKER_NAME.fullmatch(name)
                or (name in template and re.fullmatch(r"\W.*\w.*\W", name))
            )
        }
        self._initials = {name[0].lower() for name in self._names.values()}
        secret = secrets.token_hex(16)
        self._aliases = {token: f"<{secret}{token}>" for token in self._names}
        self._finder = self._variant(tokenizers.models.BPE(), {})  # sees only added tokens

    def initials(self, characters: set[str]) -> list[str]:
        """Those that a marker can start with, also once they are normalized."""
        return [c for c in characters if self._initials & {*(c + self._normalized(c)).lower()}]

    def names_in(self, text: str) -> list[str]:
        """Also those in the normalized text, where the vocabulary's own pieces may match them."""
        found = self._find(text) + self._find(self._normalized(text))
        return [self._names[token] for token, _ in found]

    def encode(self, disguised: str, originals: dict[int, str]) -> list[int]:
        """The ids of `disguised.translate(originals)`, with only the markers of `disguised`.

        These get secret aliases, in a tokenizer that knows them by no other name. So the text is
        tokenized in one piece, and spaces around a marker are treated as they always are.
        """
        pieces: list[str] = []
        done = 0
        for token, (start, end) in self._find(disguised):
            span = disguised[start:end]
            pieces += disguised[done:start], span.replace(span.strip(), self._aliases[token])
            done = end
        text = "".join([*pieces, disguised[done:]]).translate(originals)

        tokenizer, real = self._aliased
        (encoding,) = tokenizer.encode_batch([text])
        ids = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            name = self._names.get(token)
            if token not in real and name and name in self._normalized(text[start:end]):
                # The vocabulary has the name as an ordinary piece too.
                ids += [piece.id for c in name for piece in tokenizer.model.tokenize(c)]
            else:
                ids.append(real.get(token, token))
        return ids

    def _find(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        """Each marker's id, and its span with any spaces that it swallows."""
        tokenizer, real = self._finder
        (found,) = tokenizer.encode_batch([text])
        pairs = zip(found.ids, found.offsets, strict=True)
        return [(real[token], span) for token, span in pairs if real[token] in self._names]

    def _normalized(self, text: str) -> str:
        normalizer = self._backend.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

    @cached_property
    def _aliased(self) -> Variant:
        tokenizer, real = self._variant(self._backend.model, self._aliases)
        tokenizer.pre_tokenizer = self._backend.pre_tokenizer
        return tokenizer, real

    def _variant(self, model: tokenizers.models.Model, aliases: dict[int, str]) -> Variant:
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.normalizer = self._backend.normalizer
        tokenizer.encode_special_tokens = self._backend.encode_special_tokens
        ids = {aliases.get(token, added.content): token for token, added in self._added.items()}
        tokenizer.add_tokens([_renamed(self._added[token], name) for name, token in ids.items()])
        added = tokenizer.get_added_tokens_decoder()
        return tokenizer, {token: ids[added[token].content] for token in added}


def _renamed(added: tokenizers.AddedToken, name: str) -> tokenizers.AddedToken:
    flags = "single_word", "lstrip", "rstrip", "normalized", "special"
    return tokenizers.AddedToken(name, **{flag: getattr(added, flag) for flag in flags})
