"""Loading a checkpoint's tokenizer, in any of the forms that transformers reads."""

from pathlib import Path
from typing import Any

from trtgen.errors import TrtgenError

# Patterns of file names. A folder has a tokenizer if it has one of the first list.
VOCABULARY_FILES = ["tokenizer.json", "*.model", "tokenizer.model.*", "*tekken*.json"]
VOCABULARY_FILES += ["*.tiktoken", "vocab.json", "vocab.txt"]
TOKENIZER_FILES = [*VOCABULARY_FILES, "tokenizer*", "merges.txt", "chat_template.*"]
TOKENIZER_FILES += ["special_tokens_map.json", "added_tokens.json"]


def load_tokenizer(folder: Path) -> Any:
    """A transformers tokenizer, or None if the folder has none."""
    if not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        return None
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise TrtgenError(f"Cannot load the tokenizer in {folder}: {error}") from error
