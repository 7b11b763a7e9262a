import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from tests.checkpoints import real
from tests.inputs import kinds
from trtgen.inputs import tokenizer as ours
from trtgen.models.conventions import Conventions
from trtgen.parsing.detokenizer import Detokenizer
from trtgen.parsing.stop_strings import StopStrings


@pytest.fixture(scope="module")
def byte_level():
    return AutoTokenizer.from_pretrained(real("openai-community/gpt2")).backend_tokenizer


@pytest.fixture(scope="module")
def sentencepiece():
    """Spaces belong to the next word, the first one is dropped, and rare text becomes bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁a", "▁,", "▁b", "▁", "c"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def streamed(tokenizer, prompt, new):
    detokenizer = Detokenizer(tokenizer.decode, prompt)
    return [*map(detokenizer.push, new), detokenizer.flush()]


def test_any_byte_level_tokens_give_the_text_of_decoding_them_at_once(byte_level):
    chance = random.Random(0)
    for _ in range(300):
        new = [chance.randrange(chance.choice([256, 50257])) for _ in range(12)]
        assert "".join(streamed(byte_level, [32], new)) == byte_level.decode(new)


def test_long_runs_of_broken_bytes_and_special_tokens_take_bounded_work(byte_level):
    def decode(tokens):
        assert len(tokens) <= 16
        return byte_level.decode(tokens)

    chance, emoji = random.Random(0), byte_level.encode("\U0001f600").ids
    broken = [[172, 99, 123], [172], [123], [50256], emoji[:1]]  # the first lacks its fourth byte
    for _ in range(300):
        units = chance.sample([*broken, emoji, [32], byte_level.encode("\ufffd").ids], 3)
        new = [token for unit in chance.choices(units, k=60) for token in unit]
        detokenizer = Detokenizer(decode, [32])
        texts = [*map(detokenizer.push, new), detokenizer.flush()]
        assert "".join(texts) == byte_level.decode(new) and len(texts[-1]) < 32


def test_sentencepiece_keeps_its_spaces_and_characters(sentencepiece):
    units = [[n] for n in range(256, 262)] + [list(c.encode()) for c in "é語\U0001f600"]
    chance = random.Random(0)
    for _ in range(500):
        prompt, new = ([t for unit in chance.choices(units, k=6) for t in unit] for _ in range(2))
        text = "".join(streamed(sentencepiece, prompt, new))
        assert sentencepiece.decode(prompt) + text == sentencepiece.decode(prompt + new)


def test_broken_bytes_lose_no_words(sentencepiece):
    text = "".join(streamed(sentencepiece, [256], [0xC3, 0xA9, 0xFF, 258, 257]))
    assert text.startswith("é") and text.endswith("\ufffd b ,")
    for count in range(1, 40):
        assert (
            "".join(streamed(sentencepiece, [256], [0xFF] * count + [258]))
            == "\ufffd" * count + " b"
        )
        assert "".join(streamed(sentencepiece, [256], [261] * count + [258])) == " b"


@pytest.mark.parametrize("kind", [*kinds.KINDS, "bytes", "suffix"])
def test_cached_texts_change_no_chunk(kind, sentencepiece):
    backend = sentencepiece if kind == "bytes" else kinds.make(kind).backend_tokenizer
    if kind == "suffix":  # a token's text begins with the space that the one before it ends in
        backend.decoder = decoders.BPEDecoder("a")
    conventions = Conventions("", {}, backend.to_str().encode(), None, {})
    size, chance = backend.get_vocab_size(), random.Random(0)
    tokenizer, pool = ours.Tokenizer(conventions, size, 99), [*range(size), *range(size - 7, size)]
    for _ in range(300):
        prompt, new = (chance.choices(pool + 9 * pool[-7:], k=count) for count in (2, 30))
        detokenizer = tokenizer.detokenizer(prompt)
        assert [*map(detokenizer.push, new), detokenizer.flush()] == streamed(backend, prompt, new)
    assert bool(tokenizer._text_cache) == (kind not in ("prepend", "wordpiece", "suffix"))


def test_a_prompt_that_ends_inside_a_character(byte_level):
    first, second = byte_level.encode("\U0001f600").ids
    assert streamed(byte_level, [32, first], [second]) == ["\U0001f600", ""]
    assert streamed(byte_level, byte_level.encode("A \ufffd").ids, [347]) == [" B", ""]


def test_stop_strings_however_the_text_is_cut():
    chance = random.Random(0)

    def word(longest):
        return "".join(chance.choices("abc", k=chance.randint(1, longest)))

    for _ in range(1000):
        stop, pieces = word(4), [word(3) for _ in range(5)]
        stops, text = StopStrings([stop]), ""
        for index, piece in enumerate(pieces):
            text += "" if stops.found else stops.push(piece, last=index == 4)
        before, found, _ = "".join(pieces).partition(stop)
        assert (text, stops.found) == (before, found or None)


def test_many_stop_strings_hold_back_no_more_than_they_must():
    chance = random.Random(0)
    for _ in range(200):
        words = ["".join(chance.choices("abcdef", k=chance.randint(3, 6))) for _ in range(64)]
        stops, seen, given = StopStrings(words), "", ""
        while not stops.found:
            seen += (piece := "".join(chance.choices("abcdefg", k=chance.randint(0, 3))))
            given += stops.push(piece, last=False)
            found = [seen.find(word) for word in words if word in seen]
            begun = (n for n in range(len(seen) + 1) if any(w.startswith(seen[n:]) for w in words))
            assert (given, bool(stops.found)) == (seen[: min(found or begun)], bool(found))
        assert seen.startswith(given + stops.found)


def test_the_bytes_of_tokens_join_to_the_text(byte_level, sentencepiece):
    text = "a é語\U0001f600\ufffd\n"
    pieces = [256, *"é語".encode(), 258]
    for backend, ids, expected in (
        (byte_level, [*byte_level.encode(text).ids, 50256], text + "<|endoftext|>"),
        (sentencepiece, pieces, " aé語 b"),
    ):
        conventions = Conventions("", {}, backend.to_str().encode(), None, {})
        tokenizer = ours.Tokenizer(conventions, 60000, 99)
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == expected
