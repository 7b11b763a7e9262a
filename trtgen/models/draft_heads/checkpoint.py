"""A draft head's checkpoint, read as a config and weights for one target."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models import source
from trtgen.models.config import ModelConfig
from trtgen.models.draft_heads import dflash, eagle3, mtp
from trtgen.models.draft_heads.config import Method
from trtgen.models.draft_heads.layers import Description, HfJson, misfit
from trtgen.models.families import llama
from trtgen.models.quantized.arrays import Floats, blocks, cast
from trtgen.models.quantized.catalog import split_config
from trtgen.models.tensors import Readers, only_floats, stored_tensors

DESCRIBERS = {"dflash": dflash.describe, "eagle3": eagle3.describe, "mtp": mtp.describe}
EMBEDDING = "embed_tokens.weight"
LM_HEAD = "lm_head.weight"
# Tensors that only training uses, or that are read apart from the head's own weights.
SPARE_TENSORS = ("t2d", "d2t", EMBEDDING, LM_HEAD, "verifier_", "rotary_emb.inv_freq")
MASK_EMBEDDING_FILE = "mask_embedding.pt"
# Two embeddings count as one if no row differs by more than this share of a typical row's length.
# Rounding the target's to 8 bits stays well below it.
SAME_EMBEDDING = 0.1


class Target(Protocol):
    """The model that a head drafts for."""

    config: ModelConfig

    def matrix(self, module: str) -> Callable[[slice], Floats]:
        """Return a reader of rows of its "embedding" or "head"."""


class DraftHeadCheckpoint:
    """A draft head's config and weights. For MTP, `model` is the target's own checkpoint."""

    def __init__(self, model: str, method: Method, target: Target) -> None:
        self._target = target
        self._folder = source.locate_base(source.locate_checkpoint(model))
        hf_config, self._stored = _open(self._folder, method)
        with_mask_file = source.locate(model, [*source.CONFIGS, MASK_EMBEDDING_FILE])
        if (with_mask_file / MASK_EMBEDDING_FILE).exists():
            raise TrtgenError(f"trtgen cannot run a draft head with a {MASK_EMBEDDING_FILE}.")

        self.config, self._family, self._logit_scale = self._describe(method, hf_config)
        self.config = replace(self.config, own_embedding=self._has_own_embedding())
        if target_ids := self._target_ids():
            self.config = replace(self.config, vocabulary=len(target_ids), target_ids=target_ids)
        if self.config.selector and self.config.target_ids:
            raise TrtgenError("trtgen cannot run a DFlash 2 head with a vocabulary of its own.")
        self._shapes = self.config.weight_shapes()
        self._check_tensor_names()
        self.stored_dtype = self._stored["fc.weight"]().dtype

    def read(self, name: str) -> NDArray[Any]:
        """Return one of the config's weights."""
        tensor = self._lm_head() if name == "head.weight" else self._stacked(name)
        if tensor.shape != self._shapes[name]:
            raise self._wrong_shape(name)
        return tensor

    def packed(self, name: str) -> None:
        """Return None, as a quantized head is dequantized when it is read."""

    def _describe(self, method: Method, hf_config: HfJson) -> Description:
        try:
            return DESCRIBERS[method](hf_config, self._stored, self._target.config)
        except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
            raise TrtgenError(f"{self._folder / source.CONFIG} is not valid: {error}") from error

    def _stacked(self, name: str) -> NDArray[Any]:
        parts = [only_floats(self._stored)[stored]() for stored in self._sources(name)]
        try:
            tensor = self._family.arrange(name, np.concatenate(parts), self.config)
        except ValueError as error:
            raise self._wrong_shape(name) from error
        return tensor.ravel() if name.endswith("_conv.weight") else tensor

    def _lm_head(self) -> NDArray[Any]:
        """Read the draft head's LM head.

        A head that has no LM head gets a copy of the target's, which can be rounded.
        """
        if LM_HEAD in self._stored:
            matrix = self._stacked("head.weight")
        else:
            read_rows = self._target.matrix("head")
            matrix = np.empty((self.config.target_vocabulary, self.config.target_hidden), "f4")
            for rows in blocks(*matrix.shape):
                matrix[rows] = read_rows(rows)
            if self.config.target_ids:
                matrix = matrix[self.config.target_ids]
        return matrix if self._logit_scale == 1 else cast(matrix) * self._logit_scale

    def _sources(self, name: str) -> list[str]:
        """Return the names of the stored tensors that make up one of the config's weights."""
        module, _, kind = name.rpartition(".")
        if module in ("context_kv", "context_key_norm"):
            parts = ["k_proj", "v_proj"] if module == "context_kv" else ["k_norm"]
            layers = range(self.config.layers)
            return [f"layers.{n}.self_attn.{part}.{kind}" for n in layers for part in parts]
        return self._family.stored_names(name, self.config, self._stored)

    def _check_tensor_names(self) -> None:
        """Refuse a checkpoint that has tensors which we would not read.

        Such a tensor belongs to a variant of the method that we lack.
        """
        used = {own for name in self._shapes for own in self._sources(name)}
        if missing := used - self._stored.keys() - {LM_HEAD}:
            raise TrtgenError(f"The draft head in {self._folder} lacks the tensor {min(missing)}.")
        for name in sorted(self._stored.keys() - used):
            if not (name.startswith(SPARE_TENSORS) or name.endswith(SPARE_TENSORS)):
                raise TrtgenError(
                    f"The draft head in {self._folder} has the tensor {name}, "
                    "which belongs to maths that trtgen does not implement."
                )

    def _has_own_embedding(self) -> bool:
        """Tell whether the head's embedding differs from the target's.

        Many checkpoints hold a copy of the target's embedding, which we need not load.
        """
        needs_own = self.config.hidden != self.config.target_hidden
        if needs_own and not {EMBEDDING, LM_HEAD} <= self._stored.keys():
            raise misfit("its hidden size differs, and it lacks its own embedding or LM head")
        if EMBEDDING not in self._stored:
            return False
        embedding = self._stored[EMBEDDING]()
        if embedding.shape != (self.config.target_vocabulary, self.config.target_hidden):
            return True
        read_rows = self._target.matrix("embedding")
        for rows in blocks(*embedding.shape):
            own = cast(embedding[rows])
            distances = np.linalg.norm(own - read_rows(rows), axis=1)
            if distances.max() > SAME_EMBEDDING * np.linalg.norm(own, axis=1).mean():
                return True
        return False

    def _target_ids(self) -> list[int] | None:
        """Return the target's id for each token of the head's vocabulary.

        `d2t` holds what to add to each of the head's token ids to get the target's.
        """
        if "d2t" not in self._stored:
            return None
        offsets = self._stored["d2t"]().astype(np.int64).ravel()
        ids = np.arange(len(offsets)) + offsets
        vocabulary = np.arange(self.config.target_vocabulary)
        if not len(ids) or len(np.intersect1d(ids, vocabulary)) != len(ids):
            raise misfit(f"its d2t does not name different tokens among {len(vocabulary)}")
        return None if np.array_equal(ids, vocabulary) else list(ids.tolist())

    def _wrong_shape(self, name: str) -> TrtgenError:
        sources = self._sources(name)[:3]
        found = ", ".join(f"{own} of shape {self._stored[own]().shape}" for own in sources)
        return misfit(f"{found} should give a weight of shape {self._shapes[name]}")


def _open(folder: Path, method: Method) -> tuple[HfJson, Readers]:
    """Return the config, and the head's tensors under the names that the readers expect."""
    hf_config, quantization = split_config(source.read_config(folder))
    stored = stored_tensors(folder)
    if quantization:
        stored = quantization.widened(stored, llama.FAMILY)
    tensors = Readers()
    for stored_name, read in stored.items():
        name = stored_name.removeprefix("model.").replace("midlayer.", "layers.0.")
        if name.endswith("_codebook"):
            name += ".weight"
        if method != "mtp" or name.startswith(mtp.PREFIX):
            tensors[name.removeprefix(mtp.PREFIX)] = read
    return hf_config, tensors
