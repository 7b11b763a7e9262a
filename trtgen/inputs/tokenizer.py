"""Turning a prompt of any kind into token ids, and token ids into text."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from importlib import import_module
from itertools import accumulate
from typing import Any, TypeGuard

import tokenizers

from trtgen.errors import ArgumentError, PromptTooLong, TrtgenError, whole_number
from trtgen.inputs.chat_template import ChatIds, ChatTemplate
from trtgen.inputs.messages import ENCODED_MEDIA, Chat, refuse_media
from trtgen.inputs.padding import is_encoding, refuse_padding, unpadded
from trtgen.models.conventions import Conventions
from trtgen.parsing.detokenizer import INCOMPLETE, Detokenizer, KnownTexts, TidyDetokenizer
from trtgen.parsing.formats import Formats
from trtgen.reporting import traced

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages | Any  # the last stands for arrays and BatchEncoding

MAX_CHARACTERS_PER_TOKEN = 256  # a text that exceeds the context even so is not tokenized
CACHED_RUNS = 2**12

# A byte-level vocabulary writes visible bytes as themselves, and the others as U+0100 and up.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTES = {chr(byte): byte for byte in VISIBLE}
BYTES |= {chr(256 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*VISIBLE}))}


class Tokenizer:
    def __init__(self, conventions: Conventions, vocabulary: int, max_context: int) -> None:
        self._conventions, self._vocabulary, self._max_context = (
            conventions,
            vocabulary,
            max_context,
        )
        self._backend = None
        if conventions.tokenizer is not None:
            try:
                self._backend = tokenizers.Tokenizer.from_buffer(conventions.tokenizer)
            except ValueError as error:
                raise TrtgenError(
                    f"The tokenizer in {conventions.source} is damaged ({error}). Build it again."
                ) from error
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = bool(
                conventions.generation.get("split_special_tokens")
            )
        decoder = self._backend.decoder if self._backend else None
        by_token = decoder and _decodes_by_token(json.loads(decoder.__getstate__()))
        self._known: KnownTexts | None = {} if by_token else None
        # Tokens that hold a part of a character are each decoded several times, in short runs.
        self._decode_run = lru_cache(CACHED_RUNS)(self._backend.decode) if self._backend else None
        added = self._backend.get_added_tokens_decoder() if self._backend else {}
        self.added: dict[str, int] = {a.content: t for t, a in added.items() if t < vocabulary}
        self.formats = Formats(conventions, {token: name for name, token in self.added.items()})
        if "response_template" in conventions.generation:  # or the first tool call would stall
            import_module("transformers.utils.chat_parsing")

        stored = conventions.generation.get("eos_token_id", [])
        ends = {*([stored] if isinstance(stored, int) else stored), *self._named("eos_token")}
        # The defaults for generating, with the end tokens of both the configs and the tokenizer.
        self.generation: dict[str, Any] = conventions.generation | {"eos_token_id": sorted(ends)}

    def prompts_in(self, prompt: Prompt) -> list[Prompt]:
        """Each prompt of a batch without its padding, or the single one."""
        if not is_batch(prompt):
            return [prompt]
        rows = list(map(plain, plain(prompt)))
        masked = is_encoding(prompt) and prompt.get("attention_mask") is not None
        if not masked and (self._backend or not isinstance(prompt, list | tuple)):
            # People pad with the end token when a tokenizer has no pad token.
            pads = self._named("pad_token") or self.generation["eos_token_id"]
            refuse_padding(rows, [*pads, self.generation.get("pad_token_id", -1)])
        return rows

    @traced("tokenize")
    def encode(self, prompt: Prompt, chat: Chat | None = None) -> list[int]:
        """The ids of a text, of chat messages or of ids, checked against the engine's limits."""
        if is_batch(prompt):
            if is_encoding(prompt) and len(rows := plain(prompt)) == 1:
                return self.encode(rows[0])
            if plain(prompt):
                raise ArgumentError("This takes one prompt. Pass a list of prompts to generate.")
        prompt = plain(prompt)
        if isinstance(prompt, str):
            tokens = self.split(prompt)
        elif not isinstance(prompt, list):
            raise ArgumentError(
                f"A prompt is text, token ids or chat messages, not {prompt!r:.80}."
            )
        elif prompt and isinstance(prompt[0], Mapping):
            tokens = self.template.encode(prompt, chat or Chat())
        else:
            tokens = prompt

        limit, last = self._max_context, self._vocabulary - 1
        if len(tokens) > limit:
            raise PromptTooLong(
                f"The prompt has {len(tokens)} tokens, and the engine's max_context is {limit}."
            )
        if not tokens:
            if "bos_token_id" not in self._conventions.generation:
                raise ArgumentError("The prompt is empty, and the model has no start token.")
            tokens = [self._conventions.generation["bos_token_id"]]
        if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) <= last:
            return tokens
        return [whole_number("A token id", token, 0, last) for token in tokens]

    def detokenizer(self, prompt: list[int]) -> Detokenizer:
        """What gives the text of the tokens that follow `prompt`."""
        if not isinstance(prompt, ChatIds):
            return Detokenizer(self.decode, prompt, self._known)
        if self.generation.get("clean_up_tokenization_spaces"):
            return TidyDetokenizer(self.decode, self._known)
        return Detokenizer(self.decode, [], self._known)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text without special tokens. It is empty if the engine has no tokenizer."""
        return "" if self._decode_run is None else str(self._decode_run(tuple(tokens)))

    def spell(self, tokens: Sequence[int]) -> str:
        """The text with its special tokens."""
        if self._backend is None:
            raise ArgumentError("The model came without a tokenizer, so its tokens have no text.")
        return str(self._backend.decode(tokens, skip_special_tokens=False))

    def ends(self, text: str) -> list[int]:
        """Where in the text each token of `split` ends."""
        assert self._backend
        return list(accumulate((end for _, end in self._backend.encode(text).offsets), max))

    def token_bytes(self, token: int) -> bytes:
        """One token's UTF-8, also a special one's, as it reads in the middle of a text."""
        if self._backend is None:
            return b""
        before = self._backend.decode(self._word)
        text = str(self._backend.decode([*self._word, token], False))[len(before) :]
        name = self._backend.id_to_token(token) or ""
        if INCOMPLETE in text and re.fullmatch("<0x..>", name):
            return bytes.fromhex(name[3:5])
        if INCOMPLETE in text and BYTES.keys() >= set(name):
            return bytes(BYTES[character] for character in name)
        return text.encode()

    def special_ids(self, texts: Sequence[str]) -> set[int]:
        """The ids of those `texts` that are special tokens, and so never appear in decoded text."""
        ids = (self._backend.token_to_id(text) for text in texts) if self._backend else ()
        return {token for token in ids if token is not None and not self.decode([token])}

    def split(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self._backend is None:
            raise ArgumentError("The model came without a tokenizer, so prompts must be token ids.")
        self._check(text)
        # Unlike `encode`, this lets other threads run meanwhile.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _check(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._max_context:
            raise PromptTooLong(
                f"The prompt has {len(text)} characters, far more than fit in the engine's "
                f"max_context of {self._max_context} tokens."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"The prompt is not valid Unicode: {error}") from error

    def _named(self, role: str) -> list[int]:
        """The id of the token that has a role such as eos_token, if the model has that token."""
        name = self._conventions.special_tokens.get(role)
        token = self._backend.token_to_id(name) if self._backend and name else None
        return [token] if token is not None and token < self._vocabulary else []

    @cached_property
    def _word(self) -> list[int]:
        return self.split("a", add_special_tokens=False)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._conventions, self._backend, self.formats, self._check)


def _decodes_by_token(decoder: Mapping[str, Any]) -> bool:
    """Whether a token adds the same text behind any token of whole characters."""
    match decoder.get("decoders", [decoder]):
        case [{"type": "ByteLevel" | "Metaspace"}]:
            return True
        case [{"type": "Replace"}, {"type": "ByteFallback"}, {"type": "Fuse"}, *rest]:
            return all(step["type"] == "Strip" and not step["stop"] for step in rest)
    return False


def plain(prompt: Prompt) -> Any:
    """Arrays, tuples and encodings as new lists, and anything else as it is."""
    if is_encoding(prompt):
        refuse_media(prompt, ENCODED_MEDIA, "The prompt")
        ids, mask = plain(prompt["input_ids"]), plain(prompt.get("attention_mask"))
        return ids if mask is None else unpadded(ids, mask)
    if isinstance(prompt, ChatIds):
        return ChatIds(prompt, prompt.answer)
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    return list(prompt) if isinstance(prompt, list | tuple | range) else prompt


def is_batch(prompt: Prompt) -> bool:
    """Whether this is a list of prompts. An empty list is one."""
    prompt = plain(prompt)
    if not (isinstance(prompt, list) and prompt):
        return isinstance(prompt, list)
    return isinstance(plain(prompt[0]), str | list) or has_options(prompt[0])


def has_options(prompt: Prompt) -> TypeGuard[Mapping[str, Any]]:
    """Whether this is a prompt with options of its own, such as {"prompt": "a", "seed": 1}."""
    keys = prompt.keys() if isinstance(prompt, Mapping) else ()
    return "role" not in keys and ("prompt" in keys or "messages" in keys)
