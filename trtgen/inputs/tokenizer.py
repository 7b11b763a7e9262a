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
from trtgen.inputs.image_tokens import ImageTokens
from trtgen.inputs.messages import Chat, refuse_media
from trtgen.inputs.padding import is_encoding, refuse_padding, unpadded
from trtgen.models.conventions import Conventions
from trtgen.parsing.answer_format import ModelFormats
from trtgen.parsing.detokenizer import INCOMPLETE, CleanUpDetokenizer, Detokenizer, TextCache
from trtgen.reporting import traced

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages | Any  # Any stands for arrays and BatchEncoding.

# A text that would exceed the context even at this ratio is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 256
DECODE_CACHE_SIZE = 2**12
PROCESSOR_MEDIA_FIELDS = "pixel_values", "pixel_values_videos", "input_features"

# A byte-level vocabulary writes visible bytes as themselves, and the others as U+0100 and up.
VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
INVISIBLE_BYTES = sorted(set(range(256)).difference(VISIBLE_BYTES))
BYTE_OF_CHARACTER = {chr(byte): byte for byte in VISIBLE_BYTES}
BYTE_OF_CHARACTER |= {chr(256 + index): byte for index, byte in enumerate(INVISIBLE_BYTES)}


class Tokenizer:
    """An engine's tokenizer and chat template. Without a tokenizer, it takes only token ids.

    With `opens_files`, an image may be a path. That must stay off for the prompts of a server.
    """

    def __init__(
        self, conventions: Conventions, vocabulary: int, max_context: int, opens_files: bool = False
    ) -> None:
        self._opens_files = opens_files
        self._conventions = conventions
        self._vocabulary = vocabulary
        self._max_context = max_context
        self._backend = backend = _load_backend(conventions)

        self._text_cache: TextCache | None = {} if backend and _decodes_by_token(backend) else None
        # Tokens that hold a part of a character are each decoded several times, in short windows.
        self._cached_decode = lru_cache(DECODE_CACHE_SIZE)(backend.decode) if backend else None

        added = backend.get_added_tokens_decoder() if backend else {}
        added_names = {token: added[token].content for token in added if token < vocabulary}
        self.added: dict[str, int] = {name: token for token, name in added_names.items()}
        self.formats = ModelFormats(conventions, added_names)
        if "response_template" in conventions.generation:
            import_module("transformers.utils.chat_parsing")  # The first call would wait for it.

        stored = conventions.generation.get("eos_token_id", [])
        end_tokens = {stored} if isinstance(stored, int) else set(stored)
        end_tokens.update(self._ids_of_role("eos_token"))
        # These are the defaults for generating, with the end tokens of configs and tokenizer alike.
        self.generation: dict[str, Any] = dict(conventions.generation)
        self.generation["eos_token_id"] = sorted(end_tokens)

    def prompts_in(self, prompt: Prompt) -> list[Prompt]:
        """Return each prompt of a batch without its padding, or else the single prompt."""
        if not is_batch(prompt):
            return [prompt]
        rows = [as_lists(row) for row in as_lists(prompt)]
        has_mask = is_encoding(prompt) and prompt.get("attention_mask") is not None
        may_be_padded = self._backend or not isinstance(prompt, list | tuple)
        if may_be_padded and not has_mask:
            # People pad with the end token when a tokenizer has no pad token.
            pads = self._ids_of_role("pad_token") or self.generation["eos_token_id"]
            refuse_padding(rows, [*pads, self.generation.get("pad_token_id", -1)])
        return rows

    @traced("tokenize")
    def encode(
        self, prompt: Prompt, chat: Chat | None = None, cache_salt: str | None = None
    ) -> list[int]:
        """Return the token ids of a text, of messages or of ids, within the engine's limits."""
        if is_batch(prompt):
            rows = as_lists(prompt)
            if is_encoding(prompt) and len(rows) == 1:
                return self.encode(rows[0])
            if rows:
                raise ArgumentError("This takes one prompt. Pass a list of prompts to generate.")
        prompt = as_lists(prompt)
        if isinstance(prompt, str):
            return self._checked_ids(self.split(prompt))
        if not isinstance(prompt, list):
            raise ArgumentError(
                f"A prompt is text, token ids or chat messages, not {prompt!r:.80}."
            )
        if prompt and isinstance(prompt[0], Mapping):
            return self._checked_ids(self.template.encode(prompt, chat or Chat(), cache_salt))
        return self._checked_ids(prompt)

    def split(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenize a text, in which the names of special tokens become those tokens."""
        if self._backend is None:
            raise ArgumentError("The model came without a tokenizer, so prompts must be token ids.")
        self._check_text(text)
        # Unlike the backend's `encode`, this lets other threads run meanwhile.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def ends(self, text: str) -> list[int]:
        """Return the offset in the text at which each token of `split` ends."""
        assert self._backend
        return list(accumulate((end for _, end in self._backend.encode(text).offsets), max))

    def detokenizer(self, prompt: list[int]) -> Detokenizer:
        """Return a detokenizer for the tokens that follow `prompt`."""
        markers = self.formats.marker_tokens
        if not isinstance(prompt, ChatIds):
            return Detokenizer(self.decode, prompt, self._text_cache, markers)
        if self.generation.get("clean_up_tokenization_spaces"):
            return CleanUpDetokenizer(self.decode, [], self._text_cache, markers)
        return Detokenizer(self.decode, [], self._text_cache, markers)

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text without special tokens. It is empty if the engine has no tokenizer."""
        return "" if self._cached_decode is None else str(self._cached_decode(tuple(tokens)))

    def spell(self, tokens: Sequence[int]) -> str:
        """Return the text with the names of its special tokens."""
        if self._backend is None:
            raise ArgumentError("The model came without a tokenizer, so its tokens have no text.")
        return str(self._backend.decode(tokens, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """Return the UTF-8 of a token, even a special one, as it reads in the middle of a text."""
        if self._backend is None:
            return b""
        before = self._backend.decode(self._some_word)
        text = self.spell([*self._some_word, token])[len(before) :]
        if INCOMPLETE in text:
            piece = self._backend.id_to_token(token) or ""
            if re.fullmatch("<0x..>", piece):  # SentencePiece names a byte this way.
                return bytes.fromhex(piece[3:5])
            if BYTE_OF_CHARACTER.keys() >= set(piece):
                return bytes(BYTE_OF_CHARACTER[character] for character in piece)
        return text.encode()

    def special_ids(self, texts: Sequence[str]) -> set[int]:
        """Return the ids of those `texts` that are special tokens, which decoded text never has."""
        if self._backend is None:
            return set()
        ids = map(self._backend.token_to_id, texts)
        return {token for token in ids if token is not None and not self.decode([token])}

    @cached_property
    def template(self) -> ChatTemplate:
        encoder = self._conventions.encoder
        images = None
        if encoder and self._backend:
            images = ImageTokens(encoder, self._backend, self._max_context, self._opens_files)
        return ChatTemplate(
            self._conventions, self._backend, self.formats, self._check_text, images
        )

    @cached_property
    def _some_word(self) -> list[int]:
        return self.split("a", add_special_tokens=False)

    def _checked_ids(self, tokens: list[Any]) -> list[int]:
        if len(tokens) > self._max_context:
            raise PromptTooLong(
                f"The prompt has {len(tokens)} tokens, and the engine's max_context is "
                f"{self._max_context}."
            )
        if not tokens:
            if "bos_token_id" not in self._conventions.generation:
                raise ArgumentError("The prompt is empty, and the model has no start token.")
            tokens = [self._conventions.generation["bos_token_id"]]
        last_id = self._vocabulary - 1
        # Nearly every prompt passes this quick test, and needs no Python call for each token.
        if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) <= last_id:
            return tokens
        tokens[:] = [whole_number("A token id", token, 0, last_id) for token in tokens]
        return tokens

    def _check_text(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._max_context:
            raise PromptTooLong(
                f"The prompt has {len(text)} characters, far more than fit in the engine's "
                f"max_context of {self._max_context} tokens."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"The prompt is not valid Unicode: {error}") from error

    def _ids_of_role(self, role: str) -> list[int]:
        """Return the id of the token that has a role such as eos_token, if the model has one."""
        name = self._conventions.special_tokens.get(role)
        token = self._backend.token_to_id(name) if self._backend and name else None
        return [token] if token is not None and token < self._vocabulary else []


def as_lists(prompt: Prompt) -> Any:
    """Return an array, a tuple or a tokenizer's output as a new list, and all else as it is."""
    if is_encoding(prompt):
        refuse_media(prompt, PROCESSOR_MEDIA_FIELDS, "The prompt")
        ids = as_lists(prompt["input_ids"])
        mask = as_lists(prompt.get("attention_mask"))
        return ids if mask is None else unpadded(ids, mask)
    if isinstance(prompt, ChatIds):
        return ChatIds(prompt, prompt.answer, prompt.crops)
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    return list(prompt) if isinstance(prompt, list | tuple | range) else prompt


def is_batch(prompt: Prompt) -> bool:
    """Return whether this is a list of prompts. An empty list counts as one."""
    items = as_lists(prompt)
    if not isinstance(items, list):
        return False
    return not items or isinstance(as_lists(items[0]), str | list) or has_options(items[0])


def has_options(prompt: Prompt) -> TypeGuard[Mapping[str, Any]]:
    """Return whether a prompt has options of its own, as {"prompt": "a", "seed": 1} has."""
    if not isinstance(prompt, Mapping) or "role" in prompt:
        return False
    return "prompt" in prompt or "messages" in prompt


def _load_backend(conventions: Conventions) -> tokenizers.Tokenizer | None:
    if conventions.tokenizer is None:
        return None
    try:
        backend = tokenizers.Tokenizer.from_buffer(conventions.tokenizer)
    except ValueError as error:
        raise TrtgenError(
            f"The tokenizer in {conventions.source} is damaged ({error}). Build it again."
        ) from error
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = bool(conventions.generation.get("split_special_tokens"))
    return backend


def _decodes_by_token(backend: tokenizers.Tokenizer) -> bool:
    """Return whether a token adds the same text after any token of whole characters."""
    if backend.decoder is None:
        return False
    decoder = json.loads(backend.decoder.__getstate__())
    match decoder.get("decoders", [decoder]):
        case [{"type": "ByteLevel" | "Metaspace"}]:
            return True
        case [{"type": "Replace"}, {"type": "ByteFallback"}, {"type": "Fuse"}, *rest]:
            return all(step["type"] == "Strip" and not step["stop"] for step in rest)
    return False
