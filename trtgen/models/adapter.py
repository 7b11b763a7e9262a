"""Reading a LoRA adapter that PEFT saved, to merge it into its base or to serve it beside that."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.encoders.family import in_vision_encoder, usual_name
from trtgen.models.family import Family
from trtgen.models.source import ADAPTER_CONFIG, ADAPTER_NAMES, first_of, read_json
from trtgen.models.tensors import Reader, Readers, only_floats, open_tensors

Floats = NDArray[np.float32]

# These settings are applied here, or are already reflected in the saved tensors, or matter only in
# training. Any other setting that is turned on makes a variant of LoRA, which is refused.
PLAIN_SETTINGS = {
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights", "modules_to_save"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "ensure_weight_tying", "lora_dropout", "inference_mode"),
    *("task_type", "auto_mapping", "peft_version", "runtime_config", "megatron_core"),
    *("qalora_group_size", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Other initializations, such as PiSSA, change the base's weights in a way that is not saved.
PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "nora")
MERGE_YOURSELF = "If PEFT's merge_and_unload() takes this adapter, save its result."
MERGE_INSTEAD = "To merge the adapter into an engine of its own, give it as the model."

# A saved tensor's name is a module and then the tensor's role in it, such as "lora_A.weight".
SAVED_NAME = re.compile(
    r"(?:base_model\.model\.)?(.*?)\."
    r"((?:lora_\w+|base_layer|original_module|modules_to_save)\b.*|\w+)"
)


class LowRank(NamedTuple):
    """An adapter adds `b @ a` to a matrix of [out, in]."""

    a: Floats
    b: Floats  # It includes LoRA's scale.


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._config = folder / ADAPTER_CONFIG
        self._settings = read_json(self._config)
        self._refuse_variants()
        self._modules_to_save = self._read_modules_to_save()
        path = first_of(folder, ADAPTER_NAMES)
        if path is None:
            raise TrtgenError(f"The adapter is incomplete: {folder / ADAPTER_NAMES[0]} is missing.")
        self._path = path
        # The keys are modules, and the inner keys are the tensors' roles.
        self._modules: dict[str, Readers] = defaultdict(dict)
        for name, read in only_floats(open_tensors(path)).items():
            match = SAVED_NAME.fullmatch(name)
            module, role = match.groups() if match else (name, "")
            self._modules[module][role] = read
        if not self._modules:
            raise TrtgenError(f"{path} holds no tensors.")

    @property
    def was_trained_on_text_model(self) -> bool:
        """Tell whether the names are those of a text-only class, not of one that takes images."""
        return any(module.startswith("model.layers.") for module in self._modules)

    def changes_vision_encoder(self, family: Family) -> bool:
        return any(in_vision_encoder(module, family) for module in self._modules)

    def merged(self, base: Readers, family: Family, tied: bool) -> Readers:
        """Return `base` with the changes to the text model. Names have no family prefix."""
        return self._merged(self._text_modules(family), base, family, tied)

    def merged_encoder(self, base: Readers, family: Family) -> Readers:
        """Return `base` with the changes to the vision encoder. Names are those of `usual_name`."""
        modules = [module for module in self._modules if in_vision_encoder(module, family)]
        return self._merged(modules, base, family, tied=False)

    def low_rank_factors(self, family: Family) -> dict[str, LowRank]:
        """Return the factors by the name of the base's tensor. Refuse any other kind of change."""
        factors = {}
        for module in self._text_modules(family):
            tensors = self._modules[module]
            if others := tensors.keys() - {"lora_A.weight", "lora_B.weight"}:
                is_saved = self._is_module_to_save(module)
                cause = "is in modules_to_save" if is_saved else "is no LoRA matrix of a layer"
                raise TrtgenError(
                    f"{self._path} cannot be served, as its {module}.{min(others)} {cause}. "
                    f"{MERGE_INSTEAD}"
                )
            if len(tensors) == 1:
                raise TrtgenError(f"{self._path} has only one of lora_A and lora_B for {module}.")
            name = f"{self._bare(module, family)}.weight"
            factors[name] = self._factors(
                module, tensors["lora_A.weight"], tensors["lora_B.weight"]
            )
        if not factors:
            raise TrtgenError(f"{self._path} changes nothing in the model's text decoder.")
        return factors

    def _text_modules(self, family: Family) -> list[str]:
        others = family.other_modules
        return [
            name for name in self._modules if not name.removeprefix("model.").startswith(others)
        ]

    def _merged(self, modules: list[str], base: Readers, family: Family, tied: bool) -> Readers:
        embedding_and_head = [
            *family.stored_names("embedding.weight"),
            *family.stored_names("head.weight"),
        ]
        merged = dict(base)
        changes = []
        for module in modules:
            bare = usual_name(self._bare(module, family))
            unused = dict(self._modules[module])
            for kind in dict.fromkeys(["weight", "bias", *unused]):
                name = f"{bare}.{kind}"
                if name not in base:
                    continue
                new_base, private_copy = self._take_replacements(module, kind, unused)
                if new_base:
                    is_shared = tied and name in embedding_and_head
                    merged |= dict.fromkeys(embedding_and_head if is_shared else [name], new_base)
                transposed = family.fan_in_fan_out and name not in embedding_and_head
                update = self._take_update(module, kind, unused, transposed)
                changes.append((name, private_copy, update))
            if unused:
                raise TrtgenError(
                    f"{self._path} holds {module}.{min(unused)}, which fits no weight."
                )
        for name, private_copy, update in changes:
            merged[name] = partial(self._read, name, private_copy or merged[name], update)
        return merged

    def _bare(self, module: str, family: Family) -> str:
        return family.modules["head"][0] if module == "lm_head" else family.bare(module)

    def _is_module_to_save(self, module: str) -> bool:
        """Tell whether modules_to_save names the module, or one that contains it."""
        return any(f"{name}." in f"{module}." for name in self._modules_to_save)

    def _take_replacements(
        self, module: str, kind: str, tensors: Readers
    ) -> tuple[Reader | None, Reader | None]:
        """Remove a module's full tensors from `tensors`, and return up to two of them.

        The first replaces the base's tensor. The second is a copy for this module alone, which PEFT
        trains for each of `modules_to_save`. The difference matters if the tensor is tied.
        """
        plain, base_layer, original, copy = (
            tensors.pop(wrapper + kind, None)
            for wrapper in ("", "base_layer.", "original_module.", "modules_to_save.")
        )
        if module.endswith(self._modules_to_save):
            return base_layer or original, plain or copy
        return base_layer or original or plain, copy

    def _take_update(
        self, module: str, kind: str, tensors: Readers, transposed: bool
    ) -> Callable[[], Floats] | None:
        """Remove a module's LoRA tensors from `tensors`, and return a reader for what they add.

        As in PEFT, the layer's own layout overrules the setting fan_in_fan_out.
        """
        if kind == "bias":
            bias = tensors.pop("lora_B.bias", None)
            return bias and (lambda: self._scale(module) * bias().astype(np.float32))
        if {"lora_embedding_A", "lora_embedding_B"} <= tensors.keys():
            read_a = tensors.pop("lora_embedding_A")
            read_b = tensors.pop("lora_embedding_B")
            transposed = True
        elif {"lora_A.weight", "lora_B.weight"} <= tensors.keys():
            read_a = tensors.pop("lora_A.weight")
            read_b = tensors.pop("lora_B.weight")
        else:
            return None

        def update() -> Floats:
            factors = self._factors(module, read_a, read_b)
            product: Floats = factors.b @ factors.a
            return product.T if transposed else product

        return update

    def _factors(self, module: str, read_a: Reader, read_b: Reader) -> LowRank:
        a = read_a()
        b = read_b()
        rank = self._setting(module, "r", "rank_pattern")
        if a.ndim > 2:
            raise TrtgenError(
                f"{self._path} adapts {module}, which is no linear layer. {MERGE_YOURSELF}"
            )
        if not (rank and a.shape[:-1] == b.shape[1:] == (rank,)):
            raise TrtgenError(
                f"{self._config} gives {module} the rank {rank:g}, which does not fit its "
                f"tensors, {list(a.shape)} and {list(b.shape)}."
            )
        return LowRank(a.astype(np.float32), self._scale(module) * b.astype(np.float32))

    def _read(self, name: str, read: Reader, update: Callable[[], Floats] | None) -> Floats:
        tensor = read().astype(np.float32)
        if update:
            change = update()
            if change.shape != tensor.shape:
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
        """Return the value of the first pattern that matches the module, or else of `field`."""
        try:
            values = (self._settings.get(patterns) or {}).items()
            matches = (v for pattern, v in values if re.fullmatch(rf"(.*\.)?({pattern})", module))
            # 8 is PEFT's default for both the rank and alpha.
            return float(next(matches, self._settings.get(field, 8)))
        except (AttributeError, OverflowError, TypeError, ValueError, re.error) as error:
            raise TrtgenError(f"{field} or {patterns} in {self._config} is not valid.") from error

    def _read_modules_to_save(self) -> tuple[str, ...]:
        names = self._settings.get("modules_to_save") or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise TrtgenError(f"modules_to_save in {self._config} must be a list of names.")
        return tuple(names)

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
                f"{self._config} sets {name} to {settings.get(name)!r:.80}, and trtgen reads only "
                f"plain LoRA. {MERGE_YOURSELF}"
            )
