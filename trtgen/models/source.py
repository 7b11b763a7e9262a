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

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = CONFIG, ADAPTER_CONFIG
QUANTIZATION_CONFIG = "hf_quant_config.json"  # ModelOpt writes it
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"
PROCESSOR_CONFIGS = IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG
SMALL_FILES = [
    CONFIG,
    QUANTIZATION_CONFIG,
    GENERATION_CONFIG,
    *PROCESSOR_CONFIGS,
    *TOKENIZER_FILES,
]  # These patterns match all files but the weights.

# The first of these files that exists is read, as in transformers and PEFT.
WEIGHT_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_NAMES = ("adapter_model.safetensors", "adapter_model.bin")


def is_checkpoint(folder: Path) -> bool:
    """Tell whether the folder holds a model, an adapter or both."""
    return first_of(folder, CONFIGS) is not None


def locate(model: str, patterns: Sequence[str]) -> Path:
    """Return the folder for a path, ID or ID@REVISION. From the hub, fetch the matching files."""
    folder = Path(model).expanduser()
    if folder.is_file():
        refuse_gguf(folder)
    folder = folder.resolve() if folder.is_dir() else fetch(model, patterns)
    if not is_checkpoint(folder):
        refuse_gguf(folder)
    return folder


def refuse_gguf(place: Path) -> None:
    """Raise an error if a path without a checkpoint is GGUF. For a hub model, the name decides."""
    hub_id = place.parent.parent.name if place.parent.name == "snapshots" else ""
    if place.suffix == ".gguf" or hub_id.lower().endswith("gguf") or any(place.glob("*.gguf")):
        raise refusal("GGUF")


def locate_checkpoint(model: str) -> Path:
    """Return a checkpoint's folder. From the hub, fetch only the files that a build reads."""
    folder = locate(model, [*SMALL_FILES, ADAPTER_CONFIG])
    if Path(model).expanduser().is_dir():
        return folder

    def fetch_files(*names: str) -> None:
        # Pin the commit, as a branch may move. Asking for the configs too means that some file
        # always matches.
        commit = f"{model.partition('@')[0]}@{folder.name}"
        fetch(commit, [*CONFIGS, *map(glob.escape, names)])

    def fetch_first_of(names: Sequence[str]) -> None:
        for name in names:
            fetch_files(name)
            if (folder / name).exists():
                fetch_files(*set(shard_index(folder / name).values()))
                return

    fetch_first_of(weight_names(folder))
    if has_adapter(folder):
        fetch_first_of(ADAPTER_NAMES)
    return folder


def locate_adapter(adapter: str) -> Path:
    """Return the folder of a PEFT adapter. From the hub, only the adapter's files are fetched."""
    folder = locate(adapter, [*CONFIGS, ADAPTER_NAMES[0]])
    if not has_adapter(folder):
        raise TrtgenError(f"{adapter} is no LoRA adapter: it has no {ADAPTER_CONFIG}.")
    if first_of(folder, ADAPTER_NAMES):
        return folder
    return locate(adapter, [*CONFIGS, *ADAPTER_NAMES])


def has_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def base_name(folder: Path) -> str | None:
    """Name an adapter's base model. Return None if the folder holds a whole model itself."""
    if not has_adapter(folder) or first_of(folder, weight_names(folder)):
        return None
    config = read_json(folder / ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    revision = config.get("revision")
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
    """Return the folder with the model's config and weights, which for an adapter is its base."""
    name = base_name(folder)
    return locate_checkpoint(name) if name else folder


def weight_names(folder: Path) -> Sequence[str]:
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    named = config.get("transformers_weights")
    return [str(named)] if named else WEIGHT_NAMES


def first_of(folder: Path, names: Sequence[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def shard_index(path: Path) -> dict[str, str]:
    """Map each tensor to its shard if `path` is an index. For a file of tensors, return {}."""
    if path.suffix != ".json":
        return {}
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or set(map(type, index.values())) != {str}:
        raise TrtgenError(f"{path} has no weight_map from the tensors' names to their files.")
    return index


def weight_files(folder: Path) -> list[Path]:
    """List the one file with the weights, or the index and its shards."""
    found = first_of(folder, weight_names(folder))
    if found is None:
        return []
    shards = sorted(set(shard_index(found).values()))
    return [found, *(folder / name for name in shards)]


def small_files(folder: Path, base: Path) -> dict[str, Path]:
    """Find the configs and the tokenizer's files. An adapter inherits those that it lacks."""

    def matching(place: Path, *patterns: str) -> dict[str, Path]:
        paths = [path for pattern in patterns for path in place.glob(pattern)]
        return {path.name: path for path in paths if path.is_file()}

    files = matching(base, GENERATION_CONFIG)
    if not matching(folder, *VOCABULARY_FILES):
        files |= matching(base, *TOKENIZER_FILES)
    if not (folder / IMAGE_PROCESSOR_CONFIG).exists():
        files |= matching(base, *PROCESSOR_CONFIGS)
    if (folder / TOKENIZER_CONFIG).exists():  # The base's template would overrule the one in it.
        files.pop("chat_template.jinja", None)
    return files | matching(folder, *SMALL_FILES) | matching(base, CONFIG, QUANTIZATION_CONFIG)


def fingerprint(folder: Path) -> str:
    """Hash the content of all files that a build reads, including those of an adapter's base."""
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


def read_config(folder: Path) -> dict[str, Any]:
    """Read config.json. If it has no quantization_config, hf_quant_config.json may give one."""
    config = read_json(folder / CONFIG)
    if not config.get("quantization_config") and (folder / QUANTIZATION_CONFIG).exists():
        config["quantization_config"] = read_json(folder / QUANTIZATION_CONFIG)
    return config


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise TrtgenError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise TrtgenError(f"{path} must hold a JSON object.")
    return content
