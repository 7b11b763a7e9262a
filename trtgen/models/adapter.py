"""PEFT's LoRA adapters, merged into the tensors of their base as those are read."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.family import Family
from trtgen.models.source import ADAPTER_CONFIG, ADAPTER_NAMES, first_of, read_json
from trtgen.models.tensors import Reader, Readers, only_floats, open_tensors

Floats = NDArray[np.float32]

# Settings that we follow, that the saved tensors reflect, or that matter only in training.
# Any other that is turned on makes a variant of LoRA.
PLAIN_SETTINGS = {
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights", "modules_to_save"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "ensure_weight_tying", "lora_dropout", "inference_mode"),
    *("task_type", "auto_mapping", "peft_version", "runtime_config", "megatron_core"),
    *("qalora_group_size", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Others, such as PiSSA, also change the base's weights, and the adapter does not hold that change.
PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "nora")
MERGE_YOURSELF = "If PEFT's merge_and_unload() takes this adapter, save its result."

# A saved name is a module's, and then the role of the tensor in it.
SAVED_NAME = re.compile(
    r"(?:base_model\.model\.)?(.*?)\."
    r"((?:lora_\w+|base_layer|original_module|modules_to_save)\b.*|\w+)"
)


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._config = folder / ADAPTER_CONFIG
        self._settings = read_json(self._config)
        self._refuse_variants()
        if not (path := first_of(folder, ADAPTER_NAMES)):
            raise TrtgenError(f"The adapter is incomplete: {folder / ADAPTER_NAMES[0]} is missing.")
        self._path = path
        self._modules: dict[str, Readers] = defaultdict(dict)
        for name, read in only_floats(open_tensors(path)).items():
            module, role = match.groups() if (match := SAVED_NAME.fullmatch(name)) else (name, "")
            self._modules[module][role] = read
        if not self._modules:
            raise TrtgenError(f"{path} holds no tensors.")

    def merged(self, base: Readers, family: Family, tied: bool) -> Readers:
        """The tensors of `base` with the adapter applied. Both are named without prefixes."""
        ends = family.stored_names("embedding.weight") + family.stored_names("head.weight")
        merged, changes = dict(base), []
        for module, tensors in self._modules.items():
            if module.removeprefix("model.").startswith(family.other_modules):
                continue
            bare = family.modules["head"][0] if module == "lm_head" else family.bare(module)
            unused = dict(tensors)
            for kind in "weight", "bias":
                if (name := f"{bare}.{kind}") not in base:
                    continue
                original, copy = self._take_replacements(module, kind, unused)
                if original:
                    merged |= dict.fromkeys(ends if tied and name in ends else [name], original)
                transposed = family.fan_in_fan_out and name not in ends
                changes.append((name, copy, self._take_update(module, kind, unused, transposed)))
            if unused:
                raise TrtgenError(
                    f"{self._path} holds {module}.{min(unused)}, which fits no weight."
                )
        for name, copy, update in changes:
            merged[name] = partial(self._read, name, copy or merged[name], update)
        return merged

    def _take_replacements(
        self, module: str, kind: str, tensors: Readers
    ) -> tuple[Reader | None, Reader | None]:
        """What replaces the base's tensor, and what this module alone uses in its place.

        The two differ for a tied tensor, as PEFT trains a copy of each module to save.
        """
        saved = module.endswith(tuple(self._settings.get("modules_to_save") or ()))
        plain, layer, original, copy = (
            tensors.pop(wrapper + kind, None)
            for wrapper in ("", "base_layer.", "original_module.", "modules_to_save.")
        )
        return (layer or original, plain or copy) if saved else (layer or original or plain, copy)

    def _take_update(
        self, module: str, kind: str, tensors: Readers, transposed: bool
    ) -> Callable[[], Floats] | None:
        """What LoRA adds. As in PEFT, the layer's own layout overrules fan_in_fan_out."""
        if kind == "bias":
            bias = tensors.pop("lora_B.bias", None)
            return bias and (lambda: self._scale(module) * bias().astype(np.float32))
        if {"lora_embedding_A", "lora_embedding_B"} <= tensors.keys():
            a, b, transposed = (
                tensors.pop("lora_embedding_A"),
                tensors.pop("lora_embedding_B"),
                True,
            )
        elif {"lora_A.weight", "lora_B.weight"} <= tensors.keys():
            a, b = tensors.pop("lora_A.weight"), tensors.pop("lora_B.weight")
        else:
            return None

        def update() -> Floats:
            down, up, rank = a(), b(), self._setting(module, "r", "rank_pattern")
            if down.ndim > 2:
                raise TrtgenError(
                    f"{self._path} adapts {module}, which is no linear layer. {MERGE_YOURSELF}"
                )
            if not down.shape[:-1] == up.shape[1:] == (rank,):
                raise TrtgenError(
                    f"{self._config} gives {module} the rank {rank:g}, which does not fit its "
                    f"tensors, {list(down.shape)} and {list(up.shape)}."
                )
            product: Floats = self._scale(module) * up.astype(np.float32) @ down.astype(np.float32)
            return product.T if transposed else product

        return update

    def _read(self, name: str, read: Reader, update: Callable[[], Floats] | None) -> Floats:
        tensor = read().astype(np.float32)
        if update:
            if (change := update()).shape != tensor.shape:
                raise TrtgenError(
                    f"{self._path} is for another base model: it makes {name} "
                    f"{list(change.shape)}, and this one's is {list(tensor.shape)}."
                )
            tensor += change
        return tensor

    def _scale(self, module: str) -> float:
        rank = self._setting(module, "r", "rank_pattern")
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def _setting(self, module: str, field: str, patterns: str) -> float:
        """The value of the first pattern that matches the end of the name, or else the field's."""
        try:
            values = (self._settings.get(patterns) or {}).items()
            matches = (v for pattern, v in values if re.fullmatch(rf"(.*\.)?({pattern})", module))
            return float(next(matches, self._settings.get(field, 8)))  # PEFT's default for both
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise TrtgenError(f"{field} or {patterns} in {self._config} is not valid.") from error

    def _refuse_variants(self) -> None:
        settings = self._settings
        variants = [name for name in settings if name not in PLAIN_SETTINGS and settings[name]]
        if settings.get("init_lora_weights") not in PLAIN_INITIALIZATIONS:
            variants = ["init_lora_weights"]
        if settings.get("peft_type") != "LORA":
            variants = ["peft_type"]
        if variants:
            name = variants[0]
            raise TrtgenError(
                f"{self._config} sets {name} to {settings.get(name)!r:.80}, and trtgen merges only "
                f"plain LoRA. {MERGE_YOURSELF}"
            )
