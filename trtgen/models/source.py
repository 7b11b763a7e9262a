"""Which files make up a checkpoint, on disk or on the Hugging Face hub."""

import glob
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from trtgen.errors import TrtgenError
from trtgen.models.digests import digest
from trtgen.models.hub import fetch
from trtgen.models.quantized.format import refusal
from trtgen.models.tokenizer import TOKENIZER_FILES, VOCABULARY_FILES

CONFIGS = CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
SMALL_FILES = [CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES]  # patterns for all but the weights

# In transformers' and PEFT's order: the first that exists is read.
WEIGHT_NAMES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
ADAPTER_NAMES = ("adapter_model.safetensors", "adapter_model.bin")


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder holds a model, an adapter or both."""
    return first_of(folder, CONFIGS) is not None


def locate(model: str, patterns: Sequence[str]) -> Path:
    """`model` is a folder, ID or ID@REVISION. From the hub, files that match are fetched."""
    folder = Path(model).expanduser()
    if folder.is_file():
        refuse_gguf(folder)
    folder = folder.resolve() if folder.is_dir() else fetch(model, patterns)
    if not is_checkpoint(folder):
        refuse_gguf(folder)
    return folder


def refuse_gguf(place: Path) -> None:
    """For a file or a folder that has no checkpoint. From the hub, only its name tells."""
    hub_id = place.parent.parent.name if place.parent.name == "snapshots" else ""
    if place.suffix == ".gguf" or hub_id.lower().endswith("gguf") or any(place.glob("*.gguf")):
        raise refusal("GGUF")


def locate_checkpoint(model: str) -> Path:
    """The folder with a checkpoint's own files. Only the weights that will be read are fetched."""
    folder = locate(model, [*SMALL_FILES, ADAPTER_CONFIG])
    if Path(model).expanduser().is_dir():
        return folder

    def fetch_files(*names: str) -> None:
        # The commit cannot move meanwhile. With the configs, the client never finds no match.
        commit = f"{model.partition('@')[0]}@{folder.name}"
        fetch(commit, [*CONFIGS, *map(glob.escape, names)])

    for names in weight_names(folder), ADAPTER_NAMES if has_adapter(folder) else ():
        for name in names:
            fetch_files(name)
            if (folder / name).exists():
                fetch_files(*set(shard_index(folder / name).values()))
                break
    return folder


def has_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def base_name(folder: Path) -> str | None:
    """The model that an adapter is for, unless the folder holds that itself."""
    if not has_adapter(folder) or first_of(folder, weight_names(folder)):
        return None
    config = read_json(folder / ADAPTER_CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not name or not isinstance(name, str):
        raise TrtgenError(
            f"{folder} holds only an adapter. Name its base model in base_model_name_or_path, "
            f"in {ADAPTER_CONFIG}."
        )
    if revision and not Path(name).expanduser().is_dir():
        name = f"{name}@{revision}"
    try:
        if has_adapter(locate(name, CONFIGS)):
            raise TrtgenError(f"{name} has an adapter too. Merge that one with PEFT first.")
    except TrtgenError as error:
        raise TrtgenError(
            f"Cannot use the base_model_name_or_path in {folder / ADAPTER_CONFIG}. {error}"
        ) from error
    return name


def locate_base(folder: Path) -> Path:
    """The folder with the config and the weights of the checkpoint in `folder`."""
    name = base_name(folder)
    return locate_checkpoint(name) if name else folder


def weight_names(folder: Path) -> Sequence[str]:
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    named = config.get("transformers_weights")
    return [str(named)] if named else WEIGHT_NAMES


def first_of(folder: Path, names: Sequence[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def shard_index(path: Path) -> dict[str, str]:
    """The file of each tensor if `path` is an index, and nothing if it holds tensors itself."""
    if path.suffix != ".json":
        return {}
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or set(map(type, index.values())) != {str}:
        raise TrtgenError(f"{path} has no weight_map from the tensors' names to their files.")
    return index


def weight_files(folder: Path) -> list[Path]:
    """The one file with the weights, or the index and its shards."""
    found = first_of(folder, weight_names(folder))
    shards = sorted(set(shard_index(found).values())) if found else []
    return [found, *(folder / name for name in shards)] if found else []


def small_files(folder: Path, base: Path) -> dict[str, Path]:
    """The configs and the tokenizer's files by name. An adapter inherits what it lacks."""

    def matching(place: Path, *patterns: str) -> dict[str, Path]:
        return {p.name: p for pattern in patterns for p in place.glob(pattern) if p.is_file()}

    files = matching(base, GENERATION_CONFIG)
    if not matching(folder, *VOCABULARY_FILES):
        files |= matching(base, *TOKENIZER_FILES)
    if (folder / TOKENIZER_CONFIG).exists():  # the base's template would overrule the one in it
        files.pop("chat_template.jinja", None)
    return files | matching(folder, *SMALL_FILES) | matching(base, CONFIG)


def fingerprint(folder: Path) -> str:
    """A hash of the content of all files that a build reads, also those of an adapter's base."""
    base = locate_base(folder)
    files = [path for _, path in sorted(small_files(folder, base).items())] + weight_files(base)
    if has_adapter(folder):
        files += filter(None, [folder / ADAPTER_CONFIG, first_of(folder, ADAPTER_NAMES)])
    try:
        contents = [(path.name, digest(path)) for path in files]
    except FileNotFoundError as error:
        raise TrtgenError(f"The checkpoint is incomplete: {error.filename} is missing.") from error
    except OSError as error:
        raise TrtgenError(f"Cannot read the checkpoint in {folder}: {error}") from error
    return xxh3_128(repr(contents).encode()).hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise TrtgenError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise TrtgenError(f"{path} must hold a JSON object.")
    return content
