"""Tensors under transformers' names, from torch or NumPy, read as some of a model's weights."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import ArgumentError
from trtgen.models.config import ModelConfig
from trtgen.models.encoders.family import in_vision_encoder
from trtgen.models.family import Family
from trtgen.models.tensors import FLOATS, torch_to_numpy

Tensor = Any  # This is a NumPy array or a torch tensor.
NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

# DistributedDataParallel puts its prefix before every name. torch.compile and activation
# checkpointing may also wrap single layers, so theirs can stand within a name.
WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+|\b(_orig_mod|_checkpoint_wrapped_module)\.")
# Older checkpoints store these constants, which are no weights.
BUFFERS = (".inv_freq", ".attn.bias", ".attention.bias", ".masked_bias", ".attn.causal_mask")


class StateDict:
    """The tensors that a caller gave, matched to the model's weights.

    It refuses wrong names and types when it is made, and wrong shapes when a weight is read.
    """

    def __init__(
        self, tensors: NamedTensors, config: ModelConfig, family: Family, hf_config: dict[str, Any]
    ) -> None:
        """Check and index the tensors. Only a family with `folded` tensors needs `hf_config`."""
        self.config = config
        self._family = family
        self._shapes = config.weight_shapes()
        self.given: dict[str, Tensor] = {}  # These have the names that the caller used.
        # These are no weights of the text model. Their names lack only the wrappers' prefixes.
        self.in_vision_encoder: dict[str, Tensor] = {}
        self._given_names: dict[str, str] = {}  # The keys here and below lack the family's prefix.
        self._tensors: dict[str, Tensor] = {}
        for name, tensor in _pairs(tensors):
            self._add(name, tensor)
        if isinstance(tensors, Iterator):
            self._refuse_reused_memory()
        if config.tied:
            self._merge_tied()
        self._fold(hf_config)
        self._sources = self._find_sources()
        self.names = list(self._sources)  # These are our names for the weights that it holds.

    def arranged(self, name: str) -> Tensor:
        """Return one of our weights. It is a torch tensor if all its parts are, on one device."""
        parts = [self._tensors[source] for source in self._sources[name]]
        if len({str(part.device) if is_torch(part) else None for part in parts}) > 1:
            parts = [as_numpy(part) for part in parts]
        try:
            tensor = self._family.arrange(name, _stacked(parts), self.config)
            if tuple(tensor.shape) == self._shapes[name]:
                return tensor
        except (ValueError, IndexError, RuntimeError) as error:
            if "memory" in str(error):  # torch reports a shortage as a RuntimeError too.
                raise
        found = ", ".join(
            f"{self._given_names[source]} {list(part.shape)}"
            for source, part in zip(self._sources[name], parts, strict=True)
        )
        raise ArgumentError(
            f"The shape of {found} does not fit this model, whose {name} is "
            f"{list(self._shapes[name])}."
        )

    def read(self, name: str) -> NDArray[Any]:
        return as_numpy(self.arranged(name))

    def packed(self, name: str) -> None:
        """Return None, as a state dict has only floats and no quantized matrices."""

    def _add(self, name: str, tensor: Tensor) -> None:
        unwrapped = WRAPPERS.sub("", name)
        if name.endswith(BUFFERS):
            return
        if unwrapped.removeprefix("model.").startswith(self._family.other_modules):
            if in_vision_encoder(unwrapped, self._family):
                self.in_vision_encoder[unwrapped] = _plain_floats(name, tensor)
            return
        bare = self._family.bare(unwrapped)
        if bare == "lm_head.weight":  # transformers may give this name to a checkpoint's embed_out.
            (bare,) = self._family.stored_names("head.weight")
        if bare in self._tensors:
            raise ArgumentError(f"{name} is given twice.")
        tensor = _plain_floats(name, tensor)
        if not tensor.shape:
            raise ArgumentError(f"{name} has the shape [], which fits no weight.")
        self.given[name] = self._tensors[bare] = tensor
        self._given_names[bare] = name

    def _refuse_reused_memory(self) -> None:
        """Refuse tensors that an iterator has given in the same memory.

        No tensor is read before the last has come, so an iterator must not reuse a buffer.
        """
        tied = self._family.stored_names("head.weight") if self.config.tied else []
        untied = {self._given_names[n]: self._tensors[n] for n in self._tensors if n not in tied}
        names_by_address: dict[int, str] = {}
        for name, tensor in (untied | self.in_vision_encoder).items():
            first_name = names_by_address.setdefault(_address(tensor), name)
            if first_name != name:
                raise ArgumentError(
                    f"{name} lies in the same memory as {first_name}, which the iterator may have "
                    "overwritten. Yield copies, or call update_weights for each batch of tensors."
                )

    def _merge_tied(self) -> None:
        """Treat a tied LM head and the embedding as one tensor.

        Either name may bring the matrix that the LM head shares with the embedding.
        """
        (head,) = self._family.stored_names("head.weight")
        (embedding,) = self._family.stored_names("embedding.weight")
        if head not in self._tensors:
            return
        matrix = self._tensors.pop(head)
        self._given_names.setdefault(embedding, self._given_names[head])
        if not _equal(self._tensors.setdefault(embedding, matrix), matrix):
            raise ArgumentError(
                f"{self._given_names[head]} differs from {self._given_names[embedding]}, and this "
                "model ties the two. Build a new engine for a model with an LM head of its own."
            )

    def _fold(self, hf_config: dict[str, Any]) -> None:
        names = self._family.folded
        if self._tensors.keys().isdisjoint(names):
            return
        self._require_all(names)
        readers = {name: partial(as_numpy, self._tensors[name]) for name in names}
        folded = self._family.fold(dict(readers), hf_config)
        self._tensors |= {name: folded[name]() for name in names}

    def _find_sources(self) -> dict[str, list[str]]:
        """Return the given tensors that make up each of our weights, for those that have any."""
        sources = {}
        for name in self._shapes:
            parts = self._family.stored_names(name, self.config, self._tensors)
            if not self._tensors.keys().isdisjoint(parts):
                sources[name] = parts
        used = {part for parts in sources.values() for part in parts}.union(self._family.folded)
        if unknown := [self._given_names[bare] for bare in self._tensors if bare not in used]:
            is_adapted = any("lora_" in name or "base_layer" in name for name in unknown)
            raise ArgumentError(
                f"This model has no tensor {unknown[0]!r:.200}. Use the names of its state dict in "
                "transformers." + (" Merge a LoRA adapter first." if is_adapted else "")
            )
        if not (sources or self.in_vision_encoder):
            raise ArgumentError("update_weights got none of the model's weights.")
        for parts in sources.values():
            self._require_all(parts)
        return sources

    def _require_all(self, names: Sequence[str]) -> None:
        given = [self._given_names[name] for name in names if name in self._tensors]
        if missing := [name for name in names if name not in self._tensors]:
            raise ArgumentError(
                f"{given[0]} must come together with {missing[0]}, as trtgen combines them."
            )


def is_torch(tensor: object) -> bool:
    """Tell whether a value is a torch tensor, without importing torch.

    Only a caller that has imported torch can have its tensors.
    """
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def as_numpy(tensor: Tensor) -> NDArray[Any]:
    return torch_to_numpy(tensor.cpu()) if is_torch(tensor) else tensor


def _pairs(tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    usage = "update_weights takes a state dict, or an iterable of pairs of a name and a tensor"
    if isinstance(tensors, str) or not isinstance(tensors, Iterable):
        raise ArgumentError(f"{usage}, not {type(tensors).__name__}.")
    pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ArgumentError(f"{usage}, and one item is a {type(pair).__name__}.")
        yield pair[0], pair[1]


def _plain_floats(name: str, tensor: Tensor) -> Tensor:
    if is_torch(tensor):
        tensor = tensor.detach()
        if type(tensor).__name__ != "Tensor" or tensor.is_meta or tensor.is_sparse:
            raise ArgumentError(f"{name} must be a whole tensor with its values, on one device.")
    elif not isinstance(tensor, np.ndarray):
        raise ArgumentError(f"{name} is a {type(tensor).__name__}, and no tensor or NumPy array.")
    if str(tensor.dtype).removeprefix("torch.") not in FLOATS:
        raise ArgumentError(f"{name} must be one of {', '.join(FLOATS)}, not {tensor.dtype}.")
    if 0 in tensor.shape:
        raise ArgumentError(f"{name} has the shape {list(tensor.shape)}, which fits no weight.")
    return tensor


def _address(tensor: Tensor) -> int:
    return int(tensor.data_ptr() if is_torch(tensor) else tensor.ctypes.data)


def _equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    if _address(first) == _address(second):
        return True
    if is_torch(first) and is_torch(second) and first.device == second.device:
        return bool(first.equal(second.to(first.dtype)))
    return np.array_equal(as_numpy(first), as_numpy(second))


def _stacked(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return sys.modules["torch"].cat(parts) if is_torch(parts[0]) else np.concatenate(parts)
