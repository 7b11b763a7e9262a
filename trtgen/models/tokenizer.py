"""Loading a checkpoint's tokenizer, in any of the forms that transformers reads."""

import json
import os
from codecs import BOM_UTF8, BOM_UTF16_LE
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers

from trtgen.errors import TrtgenError
from trtgen.reporting import log

# These are patterns of file names. A folder has a tokenizer if it has one of VOCABULARY_FILES.
MODEL_FILES = ["tokenizer.model", "tiktoken.model", "sp*.model", "sentencepiece*.model"]
VOCABULARY_FILES = ["tokenizer.json", *MODEL_FILES, "tekken.json", "vocab.json", "vocab.txt"]
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    *("tokenizer*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/tool_use.jinja"),
]

# Mistral's Tekken tokenizers start with these tokens, and split a text by this regex.
TEKKEN_TOKENS = "<unk>", "<s>", "</s>", "[INST]", "[/INST]"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
TEKKEN_REGEX = (
    rf"{_WORD_START}{_UPPER}*{_LOWER}+|{_WORD_START}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(folder: Path) -> Any:
    """Return a transformers tokenizer, or None if the folder has none."""
    files = [path for pattern in VOCABULARY_FILES for path in folder.glob(pattern)]
    if not files:
        return None
    if files[0].suffix == ".model":
        _require_reader(files[0])
        # tiktoken's cache knows a file only by its path, and would miss a change to it.
        os.environ.setdefault("TIKTOKEN_CACHE_DIR", "")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # The tokenizers library raises nothing narrower.
        cause = _describe_bom(folder) or error
        raise TrtgenError(f"Cannot load the tokenizer in {folder}: {cause}") from error
    # A class that does not find its own kind of file makes up a vocabulary of special tokens.
    if tokenizer.get_vocab().keys() <= {*tokenizer.get_added_vocab(), "\u2581"}:
        raise TrtgenError(
            f"transformers reads {folder} as a {type(tokenizer).__name__}, and gets no vocabulary "
            f"from {files[0].name}. Add tokenizer.json, or set tokenizer_class in "
            "tokenizer_config.json."
        )
    if hasattr(tokenizer, "backend_tokenizer"):
        _fix_mistral_regex(tokenizer.backend_tokenizer)
    return tokenizer


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    """Return the settings that transformers keeps outside tokenizer.json, if they are on."""
    names = ["split_special_tokens", "chat_control_tokens"]
    template = getattr(tokenizer, "response_template", None)
    if template:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        try:
            load_response_template(template)
            names.append("response_template")
        except ValueError as error:
            log.warning(f"The tokenizer's response_template is not used: {error}")
    # transformers ignores this setting for BPE models.
    if not isinstance(tokenizer.backend_tokenizer.model, tokenizers.models.BPE):
        names.append("clean_up_tokenization_spaces")
    return {name: getattr(tokenizer, name) for name in names if getattr(tokenizer, name, None)}


def _fix_mistral_regex(backend: tokenizers.Tokenizer) -> None:
    """Give a Tekken tokenizer its own regex, if it was published with that of GPT-4.

    transformers' `fix_mistral_regex` decides by config.json. It misses a checkpoint that was saved
    again by transformers 5, and breaks a Mistral model that has another vocabulary.
    """
    first_tokens = tuple(backend.id_to_token(token) for token in range(len(TEKKEN_TOKENS)))
    if first_tokens != TEKKEN_TOKENS or backend.pre_tokenizer is None:
        return
    match json.loads(backend.pre_tokenizer.__getstate__()).get("pretokenizers"):
        case [{"pattern": {"Regex": regex}}, {"type": "ByteLevel"}] if "'s|'t" in regex:
            split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(TEKKEN_REGEX), "isolated")
            backend.pre_tokenizer[0] = split


def _describe_bom(folder: Path) -> str | None:
    """Name a JSON file that starts with a BOM. transformers fails on one, but does not name it."""
    for pattern in "config.json", *TOKENIZER_FILES:
        for path in filter(Path.is_file, folder.glob(pattern)):
            with suppress(OSError), path.open("rb") as file:
                if path.suffix == ".json" and file.read(3).startswith((BOM_UTF8, BOM_UTF16_LE)):
                    return f"{path.name} starts with a BOM. Save it as UTF-8 without one."
    return None


def _require_reader(path: Path) -> None:
    """Name the package that a .model file needs. transformers would ask for tiktoken for any."""
    with path.open("rb") as file:
        is_protobuf = file.read(1) == b"\n"  # The files of tiktoken hold base64 instead.
    package = "sentencepiece" if is_protobuf else "tiktoken"
    if not find_spec(package):
        raise TrtgenError(f"Reading {path} needs another package. Run: pip install {package}")
