"""A model's tokenizer, as grammars and bad words need it."""

import re
from functools import cached_property
from typing import Any

import msgspec
import tokenizers
from llguidance import LLTokenizer

from trtgen.errors import ArgumentError
from trtgen.structured.bad_words import TokenTexts

# llguidance needs one end token. Each request has its own, so it gets one that no model has.
END_TOKEN = "<|end of the grammar|>"
REQUIREMENT = "Structured output and bad_words need a tokenizer that can write every byte"
# Gemma has added tokens for these tags. They are text, and no format uses them as markers.
HTML_TAG = re.compile(
    "</?(table|caption|thead|tbody|tfoot|tr|th|td|h[1-6]|blockquote|strong|em|b|i|u|s|sub|sup|code"
    "|a|html|body|img|span|ul|li|div|iframe|footer)>"
)

# A slice is the tokens that match a pattern. If a grammar allows all text of that pattern, they
# enter the mask at once. llguidance's shortest slice for strings has up to 10 characters, so in the
# last 9 before a maxLength it would test every token.
STRING_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
SLICES = [*LLTokenizer.json_slices(), *(f"{STRING_CHARACTER}{{1,{n}}}" for n in (4, 6, 20))]


class Vocabulary:
    """Reads a tokenizer.json for a model with `size` logits. That holds the GIL for a while."""

    def __init__(self, tokenizer_json: bytes | None, size: int) -> None:
        if tokenizer_json is None:
            raise ArgumentError(f"{REQUIREMENT}, and the model came without one.")
        backend = tokenizers.Tokenizer.from_buffer(tokenizer_json)
        backend.no_truncation()
        backend.no_padding()
        self.size = size
        self._special_ids = {
            token.content: token_id
            for token_id, token in backend.get_added_tokens_decoder().items()
            if token.special and token_id < size
        }
        backend.add_special_tokens([END_TOKEN])
        added = backend.get_added_tokens_decoder().items()
        (self.end_token,) = (token_id for token_id, token in added if token.content == END_TOKEN)
        try:
            self.tokenizer = LLTokenizer(
                _with_html_tags_as_text(backend),
                n_vocab=max(size, self.end_token + 1),
                eos_token=self.end_token,
                slices=SLICES,
            )
        except ValueError as error:
            raise ArgumentError(
                f"{REQUIREMENT}: a byte-level one, or one with byte fallback."
            ) from error

    @cached_property
    def token_texts(self) -> TokenTexts:
        textless = {*self._special_ids.values(), *range(self.end_token, self.size)}
        texts = [
            b"" if token in textless else self.tokenizer.decode_bytes([token])
            for token in range(self.size)
        ]
        return TokenTexts(texts, self._special_ids)


def _with_html_tags_as_text(backend: tokenizers.Tokenizer) -> str:
    """Return a tokenizer's JSON, in which HTML tags are ordinary tokens of the vocabulary.

    llguidance takes any added token in angle brackets as special, and so keeps it out of all text.
    """

    def is_tag(token: dict[str, Any]) -> bool:
        name = token["content"]
        is_in_vocabulary = backend.model.token_to_id(name) == token["id"]
        return is_in_vocabulary and not token["special"] and bool(HTML_TAG.fullmatch(name))

    fields = msgspec.json.decode(backend.to_str(), type=dict[str, msgspec.Raw])
    added = [token for token in msgspec.json.decode(fields["added_tokens"]) if not is_tag(token)]
    return msgspec.json.encode(fields | {"added_tokens": added}).decode()
