"""Small tokenizers, and reading the masks of a guide."""

import random
from functools import cache

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from trtgen.inputs.processor import InputProcessor, ModelInfo
from trtgen.models.conventions import conventions_of

PIECES = ["</s>", "<call>", "▁", "a", "b", "▁a", "ab", "ba", "aba", "▁ab", "é", "<b>"]
MERGES = [("▁", "a"), ("a", "b"), ("b", "a"), ("ab", "a"), ("▁a", "b")]
FIRST_BYTE = len(PIECES)


def processor_for(tokenizer, vocabulary, disposable=True):
    model = ModelInfo(conventions_of("It", tokenizer, []), vocabulary, 99, 1)
    return InputProcessor(model, disposable)


@cache
def sentencepiece_processor():
    """A SentencePiece tokenizer, as Llama 2, Mistral and Gemma have. Its end token is 0."""
    pieces = {piece: n for n, piece in enumerate(PIECES + [f"<0x{n:02X}>" for n in range(256)])}
    backend = Tokenizer(models.BPE(pieces, MERGES, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(PIECES[:2])
    backend.add_tokens(["<b>"])
    return processor_for(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"), 280)


def params_of(processor, **options):
    return processor.process([3], options, streamed=False)[0].params


def allowed(guide, tokens):
    guide.follow(tokens, 0)
    bits = np.unpackbits(np.frombuffer(next(guide.masks()), np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def walk(processor, params, seed):
    """Return the tokens of a random answer, without its end token."""
    guide, tokens, chance = processor.grammars.guide(params), [], random.Random(seed)
    while token := chance.choice(allowed(guide, tokens)):
        tokens.append(token)
    return tokens


def allows(schema, text):
    """Return whether the masks of a schema let a model write this text byte by byte, and stop."""
    processor = sentencepiece_processor()
    guide = processor.grammars.guide(params_of(processor, json_schema=schema))
    guide.follow([], 0)
    matcher = guide._matcher  # Masks allow only the tokenizer's own split of a text that is forced.
    tokens = [FIRST_BYTE + byte for byte in text.encode()]
    return matcher.consume_tokens(tokens) and matcher.is_accepting()
