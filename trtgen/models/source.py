"""Finding a checkpoint's files, on disk or on the Hugging Face hub."""

import hashlib
import json
from pathlib import Path
from typing import Any

from trtgen.errors import TrtgenError

# Patterns for the hub. Code is never fetched.
SMALL_FILES = [
    *("config.json", "generation_config.json", "chat_template.*", "tokenizer*"),
    *("vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
]
SAFETENSORS = ["model*.safetensors", "model.safetensors.index.json"]
PICKLES = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
WEIGHT_NAMES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def locate_checkpoint(model: str) -> Path:
    """The folder with all of a checkpoint. Its .bin files are fetched only if it has no others."""
    folder = locate(model, SMALL_FILES + SAFETENSORS)
    return folder if any(folder.glob(SAFETENSORS[0])) else locate(model, PICKLES)


def locate(model: str, patterns: list[str]) -> Path:
    """`model` is a folder, ID or ID@REVISION. From the hub, files that match are fetched."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    from huggingface_hub import errors, snapshot_download

    hub_id, _, revision = model.partition("@")
    try:
        return Path(
            snapshot_download(
                hub_id, revision=revision or None, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    except errors.GatedRepoError as error:
        raise TrtgenError(
            f"{hub_id} is gated. Accept its terms on its page of the Hugging Face hub, and then "
            "run `hf auth login` or set HF_TOKEN."
        ) from error
    except (OSError, errors.HFValidationError) as error:
        raise TrtgenError(
            f"{model!r} is not a folder, and could not be fetched from the hub: {error}"
        ) from error


def fingerprint(folder: Path) -> str:
    """A value that changes when the checkpoint in `folder` is saved again."""
    weights = SAFETENSORS if any(folder.glob(SAFETENSORS[0])) else PICKLES
    files = sorted(path for pattern in SMALL_FILES + weights for path in folder.glob(pattern))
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
