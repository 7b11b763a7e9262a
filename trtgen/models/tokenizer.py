"""Loading a checkpoint's tokenizer, in any of the forms that transformers reads."""

import os
from codecs import BOM_UTF8, BOM_UTF16_LE
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trtgen.errors import TrtgenError
from trtgen.reporting import log

# Patterns of file names. A folder has a tokenizer if it has one of VOCABULARY_FILES.
MODEL_FILES = ["tokenizer.model", "tiktoken.model", "sp*.model", "sentencepiece*.model"]
VOCABULARY_FILES = ["tokenizer.json", *MODEL_FILES, "tekken.json", "vocab.json", "vocab.txt"]
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    *("tokenizer*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/tool_use.jinja"),
]


def load_tokenizer(folder: Path) -> Any:
    """A transformers tokenizer, or None if the folder has none."""
    files = [path for pattern in VOCABULARY_FILES for path in folder.glob(pattern)]
    if not files:
        return None
    if files[0].suffix == ".model":
        _require_reader(files[0])
        os.environ.setdefault("TIKTOKEN_CACHE_DIR", "")  # its cache knows a file only by its path
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # the tokenizers library raises nothing narrower
        cause = _bom_in(folder) or error
        raise TrtgenError(f"Cannot load the tokenizer in {folder}: {cause}") from error
    # A class that does not find its own kind of file makes up a vocabulary of special tokens.
    if tokenizer.get_vocab().keys() <= {*tokenizer.get_added_vocab(), "\u2581"}:
        raise TrtgenError(
            f"transformers reads {folder} as a {type(tokenizer).__name__}, and gets no vocabulary "
            f"from {files[0].name}. Add tokenizer.json, or set tokenizer_class in "
            "tokenizer_config.json."
        )
    return tokenizer


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    """Those that are on, of the settings that transformers keeps outside tokenizer.json."""
    names = ["split_special_tokens", "chat_control_tokens"]
    if template := getattr(tokenizer, "response_template", None):
        from transformers.utils.chat_parsing.response_templates import load_response_template

        try:
            load_response_template(template)
            names.append("response_template")
        except ValueError as error:
            log.warning(f"The tokenizer's response_template is not used: {error}")
    if type(tokenizer.backend_tokenizer.model).__name__ != "BPE":  # there, it is ignored
        names.append("clean_up_tokenization_spaces")
    return {name: value for name in names if (value := getattr(tokenizer, name, None))}


def _bom_in(folder: Path) -> str | None:
    """transformers reads no JSON file that has one, and does not say which it was."""
    for pattern in "config.json", *TOKENIZER_FILES:
        for path in filter(Path.is_file, folder.glob(pattern)):
            with suppress(OSError), path.open("rb") as file:
                if path.suffix == ".json" and file.read(3).startswith((BOM_UTF8, BOM_UTF16_LE)):
                    return f"{path.name} starts with a BOM. Save it as UTF-8 without one."
    return None


def _require_reader(path: Path) -> None:
    """Two formats share these names, and transformers asks for tiktoken to read either."""
    with path.open("rb") as file:
        package = "sentencepiece" if file.read(1) == b"\n" else "tiktoken"  # protobuf, or base64
    if not find_spec(package):
        raise TrtgenError(f"Reading {path} needs another package. Run: pip install {package}")
