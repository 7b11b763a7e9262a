"""A Hugging Face checkpoint, read as a spec and weights. Its own code is never run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, about bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from trtgen.errors import TrtgenError
from trtgen.models import gpt2, gpt_bigcode, llama
from trtgen.models.family import Family, unsupported
from trtgen.models.source import SMALL_FILES, WEIGHT_FILES, locate, read_json
from trtgen.models.spec import Spec
from trtgen.reporting import log

FAMILIES = {"gpt2": gpt2.FAMILY, "gpt_bigcode": gpt_bigcode.FAMILY, "llama": llama.FAMILY}

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
GENERATION_FIELDS = (
    *("bos_token_id", "eos_token_id", "max_new_tokens", "stop_strings", "do_sample"),
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
)
# Each with the value that turns it off.
UNUSED_GENERATION_FIELDS = {
    **dict.fromkeys(("num_beams", "typical_p"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "sequence_bias"), None),
}


class Checkpoint:
    def __init__(self, model: str) -> None:
        # The config comes first, so that a model we cannot run is refused before its download.
        self.config = read_json(locate(model, ["config.json"]) / "config.json")
        self._family, self.spec = describe(self.config)
        self.folder = locate(model, SMALL_FILES + WEIGHT_FILES)
        self._files = _index(self.folder)
        self._shapes = replace(self.spec, tied=False).weight_shapes()

        # As in transformers, a stored head that differs from the embedding wins over the config.
        stored = self.spec.tied and "lm_head.weight" in self._files
        if stored and not np.array_equal(self.read("head.weight"), self.read("embedding.weight")):
            self.spec = replace(self.spec, tied=False)
        for name in self.spec.weight_shapes():
            self._sources(name)

    def read(self, name: str) -> NDArray[Any]:
        """One of the spec's weights, in the checkpoint's own precision."""
        sources = self._sources(name)
        parts = [self._read_stored(source) for source in sources]
        try:
            stacked = parts[0] if len(parts) == 1 else np.concatenate(parts)
            tensor = self._family.arrange(name, stacked, self.spec)
            if tensor.shape == self._shapes[name]:
                return tensor
        except ValueError:
            pass
        found = ", ".join(f"{s} {list(part.shape)}" for s, part in zip(sources, parts, strict=True))
        raise TrtgenError(f"The sizes in {self.folder / 'config.json'} do not fit {found}.")

    def generation_config(self) -> dict[str, Any]:
        """The defaults for generating. Older checkpoints keep them in config.json."""
        path = self.folder / "generation_config.json"
        stored = read_json(path) if path.exists() else self.config
        fields = {name: self.config.get(name) for name in ("bos_token_id", "eos_token_id")}
        fields |= {name: stored[name] for name in GENERATION_FIELDS if stored.get(name) is not None}
        for name, neutral in UNUSED_GENERATION_FIELDS.items():
            if stored.get(name) and stored[name] != neutral:
                log.warning(f"trtgen does not apply this checkpoint's {name}={stored[name]}.")
        return {name: value for name, value in fields.items() if value is not None}

    def tokenizer(self) -> Any:
        """The checkpoint's transformers tokenizer, or None if it comes without one."""
        if not any((self.folder / name).exists() for name in TOKENIZER_FILES):
            log.warning(f"{self.folder} has no tokenizer, so the engine will take token ids only.")
            return None
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise TrtgenError(f"Cannot load the tokenizer in {self.folder}: {error}") from error

    def _sources(self, name: str) -> list[str]:
        """The stored tensors that make up the weight that we call `name`."""
        sources = []
        for bare in self._family.stored_names(name):
            source = bare if bare in self._files else self._family.prefix + bare
            if source not in self._files:
                raise TrtgenError(f"The checkpoint in {self.folder} lacks the tensor {bare}.")
            sources.append(source)
        return sources

    def _read_stored(self, source: str) -> NDArray[Any]:
        with safe_open(self._files[source], "numpy") as file:
            if (stored := file.get_slice(source).get_dtype()) not in ("F16", "BF16", "F32", "F64"):
                raise TrtgenError(f"{source} is quantized ({stored}). Use unquantized weights.")
            return np.asarray(file.get_tensor(source))


def describe(config: dict[str, Any]) -> tuple[Family, Spec]:
    model_type = config.get("model_type")
    architectures = config.get("architectures") or []
    family = FAMILIES.get(str(model_type))
    if family is None or not set(architectures) <= set(family.architectures):
        known = ", ".join(family.architectures[0] for family in FAMILIES.values())
        raise TrtgenError(
            f"trtgen cannot run {', '.join(architectures) or 'this model'} "
            f"(model_type {model_type!r}). It runs {known}."
        )
    for field in ("quantization_config", "is_encoder_decoder"):
        if config.get(field):
            raise unsupported(field, config[field])
    if config.get("is_causal") is False:
        raise unsupported("is_causal", False)
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        raise TrtgenError(
            "The checkpoint's config.json names its own model code in auto_map, which trtgen never "
            "runs. If that code computes what transformers' class does, remove auto_map."
        )

    from transformers import CONFIG_MAPPING

    try:
        parsed = CONFIG_MAPPING[str(model_type)].from_dict(dict(config))
    except Exception as error:  # its validators share no narrower class
        raise TrtgenError(f"The checkpoint's config.json is not valid: {error}") from error
    return family, family.describe(parsed)


def _index(folder: Path) -> dict[str, Path]:
    """The file that holds each stored tensor."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        paths = {single}
    elif index.exists():
        paths = {folder / name for name in read_json(index).get("weight_map", {}).values()}
    else:
        raise TrtgenError(
            f"{folder} holds neither {single.name} nor {index.name}. "
            "Save the model with transformers' save_pretrained to get them."
        )
    files = {}
    for path in paths:
        try:
            with safe_open(path, "numpy") as file:
                files.update(dict.fromkeys(file.keys(), path))
        except (OSError, SafetensorError) as error:
            raise TrtgenError(f"{path} is missing or damaged: {error}") from error
    return files
