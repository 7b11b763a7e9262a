import base64
import json
import sys

import pytest
import tokenizers
from tokenizers import pre_tokenizers

from tests.checkpoints import edit_json
from tests.inputs.kinds import CHATML, make
from trtgen import TrtgenError
from trtgen.inputs.tokenizer import Tokenizer
from trtgen.models.conventions import read_conventions
from trtgen.models.tokenizer import TEKKEN_TOKENS

PIECES = [base64.b64encode(p).decode() for p in [*(bytes([n]) for n in range(256)), b"ab"]]


def folder_with(folder, family, files):
    for name, content in {"config.json": {"model_type": family}, **files}.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def encode(folder, text):
    return Tokenizer(read_conventions("", folder), 999, 99).split(text, add_special_tokens=False)


def assert_names_the_package(package, folder, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TrtgenError, match=f"install {package}"):
        patch.setitem(sys.modules, package, None)
        encode(folder, "ab")


def test_vocab_json(tmp_path):
    files = {"vocab.json": {"a": 0, "b": 1, "ab": 2}, "merges.txt": "#version: 0.2\na b\n"}
    assert encode(folder_with(tmp_path, "gpt2", files), "aba") == [2, 0]


def test_vocab_txt(tmp_path):
    folder_with(tmp_path, "gpt2", {"vocab.txt": "[UNK]\n[CLS]\n[SEP]\na\n##b\n"})
    with pytest.raises(TrtgenError, match=r"no vocabulary from vocab\.txt"):
        encode(tmp_path, "ab")
    edit_json(tmp_path / "config.json", tokenizer_class="BertTokenizer")
    assert encode(tmp_path, "ab") == [3, 4]


def test_tekken(tmp_path):
    specials = ["<unk>", "<s>", "</s>"]
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_num_special_tokens": 3},
        "vocab": [{"rank": n, "token_bytes": piece} for n, piece in enumerate(PIECES)],
        "special_tokens": [{"rank": n, "token_str": name} for n, name in enumerate(specials)],
    }
    folder_with(tmp_path, "mistral", {"tekken.json": tekken})
    assert encode(tmp_path, "<s>aba") == [1, 3 + 256, 3 + ord("a")]


@pytest.mark.parametrize("name", ["tokenizer.model", "tiktoken.model"])
def test_tiktoken(name, tmp_path, monkeypatch):
    def write(pieces):
        ranks = "".join(f"{piece} {n}\n" for n, piece in enumerate(pieces))
        config = {"tokenizer_class": "PreTrainedTokenizerFast"}
        return folder_with(tmp_path, "llama", {name: ranks, "tokenizer_config.json": config})

    assert_names_the_package("tiktoken", write(PIECES), monkeypatch)
    pytest.importorskip("tiktoken")
    assert encode(tmp_path, "aba") == [256, ord("a")]
    assert encode(write(PIECES[:-1]), "ab") == [ord("a"), ord("b")]


def test_sentencepiece(tmp_path, monkeypatch):
    sentencepiece = pytest.importorskip("sentencepiece")
    path, text = folder_with(tmp_path, "llama", {}) / "tokenizer.model", "the cat sat on the mat"
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]), model_writer=file, model_type="bpe", vocab_size=20
        )
    assert_names_the_package("sentencepiece", tmp_path, monkeypatch)
    assert encode(tmp_path, text) == sentencepiece.SentencePieceProcessor(str(path)).encode(text)


def test_a_bom_is_dropped_from_a_template_and_named_in_json(tmp_path):
    make("byte level").save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(CHATML, "utf-8-sig", newline="\r\n")
    assert read_conventions("It", tmp_path).chat_template == CHATML
    (tmp_path / "config.json").write_text('{"model_type": "llama"}', "utf-8-sig")
    with pytest.raises(TrtgenError, match=r": config\.json starts with a BOM"):
        read_conventions("It", tmp_path)


def test_a_processors_template_serves_a_tokenizer_that_has_none(tmp_path):
    make("byte level", template=None).save_pretrained(tmp_path)
    (path := tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert read_conventions("It", tmp_path).chat_template == CHATML
    path.write_text("{}")
    with pytest.raises(TrtgenError, match=r"chat_template\.json must hold"):
        read_conventions("It", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ own }}")
    assert read_conventions("It", tmp_path).chat_template == "{{ own }}"


def byte_level_folder(folder, family, specials, regex):
    """Save a tokenizer that can join 'T and Th, and whose config names Llama's class."""
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), "'T", "Th", "Ġa"]
    merges = [("Ġ", "a"), ("T", "h"), ("'", "T")]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    split = pre_tokenizers.Split(tokenizers.Regex(regex), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(specials))
    config = {"tokenizer_class": "LlamaTokenizerFast"}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": config}
    return folder_with(folder, family, files), backend


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3"])
def test_a_byte_level_file_wins_over_the_class_in_its_config(family, tmp_path):
    folder, backend = byte_level_folder(tmp_path, family, ["<s>"], r" ?\S+")
    tokenizer = Tokenizer(read_conventions("", folder), 999, 99)
    ids = tokenizer.split("a a a", add_special_tokens=False)
    assert ids == backend.encode("a a a").ids
    assert tokenizer.decode(ids) == "a a a"


@pytest.mark.parametrize(
    ("specials", "expected"),
    [(TEKKEN_TOKENS, ["'", "Th", "e", "'"]), (["<s>"], ["'T", "h", "e", "'"])],
    ids=["Tekken", "another vocabulary"],
)
def test_only_mistrals_vocabulary_gets_mistrals_regex(specials, expected, tmp_path):
    regex = r"(?i:'s|'t|'re)|\p{L}+|\S"
    folder, backend = byte_level_folder(tmp_path, "mistral", specials, regex)
    assert list(map(backend.id_to_token, encode(folder, "'The'"))) == expected
