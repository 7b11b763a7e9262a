"""Finding a checkpoint's files, on disk or on the Hugging Face hub."""

import hashlib
import json
from pathlib import Path
from typing import Any

from trtgen.errors import TrtgenError

# Patterns for the hub. Code and pickles are never fetched.
SMALL_FILES = [
    *("config.json", "generation_config.json", "model.safetensors.index.json", "chat_template.*"),
    *("tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
]
WEIGHT_FILES = ["model*.safetensors"]


def locate(model: str, patterns: list[str]) -> Path:
    """The folder of a checkpoint. From the hub, the files that match `patterns` are fetched."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))
    except (OSError, errors.HFValidationError) as error:
        raise TrtgenError(
            f"{model!r} is not a folder, and could not be fetched from the hub: {error}"
        ) from error


def fingerprint(folder: Path) -> str:
    """A value that changes when the checkpoint in `folder` is saved again."""
    files = sorted(path for pattern in SMALL_FILES + WEIGHT_FILES for path in folder.glob(pattern))
    state = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise TrtgenError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise TrtgenError(f"{path} must hold a JSON object.")
    return content
