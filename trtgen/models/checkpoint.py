"""A Hugging Face checkpoint, read as a `ModelConfig` and weights. Its own code is never run."""

import math
import shutil
import tempfile
import weakref
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models import source
from trtgen.models.adapter import Adapter
from trtgen.models.catalog import describe
from trtgen.models.quantized.catalog import Quantized, split_config
from trtgen.models.quantized.format import refusal
from trtgen.models.quantized.packed import Packed
from trtgen.models.tensors import Readers, only_floats, stored_tensors


class Checkpoint:
    """A model from a folder or from the hub, with any LoRA adapter merged in.

    Methods take a weight's name in `config.weight_shapes()`. A weight is made of one or more stored
    tensors, which have the checkpoint's own names. `folder` holds the configs and the tokenizer for
    as long as this object lives.
    """

    _stored: Readers  # The keys are the checkpoint's names, without their prefix.

    def __init__(self, model: str) -> None:
        # The configs come first, so that a model we cannot run is refused before its download.
        adapter = adapter_folder = None
        base_name = model
        if source.has_adapter(source.locate(model, source.CONFIGS)):
            adapter_folder = source.locate_checkpoint(model)
            adapter = Adapter(adapter_folder)
            base_name = source.base_name(adapter_folder) or model
        config_folder = source.locate(base_name, [*source.CONFIGS, source.QUANTIZATION_CONFIG])
        hf_config = source.read_config(config_folder)
        hf_config, self.quantization = split_config(hf_config)
        self.family, self.config = describe(hf_config)
        self.hf_config = hf_config
        self.adapter = adapter  # `stored` has its changes to the text model, but not to an encoder.

        self._base = source.locate_checkpoint(base_name)
        named_folder = adapter_folder or self._base
        self.fingerprint = source.fingerprint(named_folder)
        self.folder = self._base
        if named_folder != self._base:
            self.folder = self._gather_small_files(named_folder)

        self._open_tensors(adapter)
        self._shapes = replace(self.config, tied=False).weight_shapes()
        for name in self.config.weight_shapes():
            self._stored_names(name)  # This reports a missing tensor.
        self._stored = self.family.fold(self._stored, hf_config)

    @property
    def stored(self) -> Readers:
        """A reader for each stored tensor, by its name without the family's prefix."""
        return self._stored

    def read(self, name: str) -> NDArray[Any]:
        """Read a weight in its stored dtype, or in FP32 if it is adapted or dequantized."""
        stored_names = self._stored_names(name)
        parts = [self._stored[stored]() for stored in stored_names]
        with suppress(ValueError):
            tensor = self._arranged(name, parts)
            if tensor.shape == self._shapes[name]:
                return tensor
        pairs = zip(stored_names, parts, strict=True)
        found = ", ".join(f"{stored} {list(part.shape)}" for stored, part in pairs)
        raise TrtgenError(f"The sizes in {self._base / source.CONFIG} do not fit {found}.")

    def is_quantized(self, name: str) -> bool:
        """Tell whether the checkpoint has quantized any of the tensors that make up a weight."""
        return bool(self._quantized) and not self._quantized.isdisjoint(self._stored_names(name))

    def packed(self, name: str, codes: bool = True) -> Packed | None:
        """Read a matrix without dequantizing it. With `codes=False`, read only its outline.

        Return None if its stored tensors are not all quantized alike, if an adapter or the family
        has changed their values, or if the family's layout does not keep their rows whole.
        """
        readers = [self._stored[stored] for stored in self._stored_names(name)]
        quantized = [read for read in readers if isinstance(read, Quantized)]
        if quantized != readers:
            return None
        parts = [read.packed(codes) for read in quantized]
        matrix = Packed.stacked(parts)
        num_rows, num_columns = self._shapes[name]
        if matrix is None or len(matrix.groups) != num_columns:
            return None

        # Let the family arrange a probe in which row r is [2r, 2r + 1]. The result shows where each
        # row goes, and whether it stays whole.
        probe = np.arange(2 * len(matrix.codes)).reshape(-1, 2)
        boundaries = np.cumsum([len(part.codes) for part in parts[:-1]], dtype=int)
        probe_parts = list(map(Quantized.as_stored, quantized, np.split(probe, boundaries)))
        try:
            moved = self._arranged(name, probe_parts)
        except ValueError:
            return None
        if moved.shape != (num_rows, 2) or (moved % 2 != [0, 1]).any():
            return None
        return matrix if np.array_equal(moved, probe) else matrix[moved[:, 0] // 2]

    def as_stored(self, name: str, tensor: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Reverse `read`: split a weight into stored tensors. Elements that it lacks are zero."""
        shapes = {stored: self._stored[stored]().shape for stored in self._stored_names(name)}
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])

        def unflatten(flat: NDArray[Any]) -> list[NDArray[Any]]:
            return list(map(np.ndarray.reshape, np.split(flat, ends[:-1]), shapes.values()))

        flat_indices = self._arranged(name, unflatten(np.arange(ends[-1])))
        flat = np.zeros(ends[-1], tensor.dtype)
        flat[flat_indices] = tensor
        return dict(zip(shapes, unflatten(flat), strict=True))

    def _open_tensors(self, adapter: Adapter | None) -> None:
        """Make a reader for each stored tensor, and correct the config where the tensors differ."""
        readers = stored_tensors(self._base)
        if self.quantization:
            readers = self.quantization.widened(readers, self.family)
        quantized = {name: read for name, read in readers.items() if isinstance(read, Quantized)}
        readers = only_floats(readers) | quantized
        self._stored = {self.family.bare(name): read for name, read in readers.items()}
        self._quantized = set(map(self.family.bare, quantized))

        (head,) = self.family.stored_names("head.weight")
        (embedding,) = self.family.stored_names("embedding.weight")
        self._settle_tying(head, embedding)
        if adapter:
            self._stored = adapter.merged(self._stored, self.family, self.config.tied)
            if embedding in self._stored:  # The adapter may bring new tokens.
                self.config = replace(self.config, vocabulary=len(self._stored[embedding]()))
            self._settle_tying(head, embedding)

    def _arranged(self, name: str, parts: list[NDArray[Any]]) -> NDArray[Any]:
        stacked = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return self.family.arrange(name, stacked, self.config)

    def _settle_tying(self, head: str, embedding: str) -> None:
        """Untie an LM head that differs from the embedding, as transformers does."""
        readers = [self._stored[name] for name in (head, embedding) if name in self._stored]
        if not self.config.tied or not readers:
            return
        if len(set(readers)) == 1 or np.array_equal(readers[0](), readers[1]()):
            # The checkpoint may store the tied matrix under either name.
            self._stored |= dict.fromkeys((head, embedding), readers[0])
        else:
            self.config = replace(self.config, tied=False)

    def _stored_names(self, name: str) -> list[str]:
        """Name the stored tensors that make up a weight, and check that they exist."""
        names = self.family.stored_names(name, self.config, self._stored)
        for stored in names:
            codes = stored.removesuffix("weight") + "qweight"
            if codes in self._stored:
                raise refusal(f"{codes} and no quantization_config for it in {source.CONFIG}")
            if stored not in self._stored:
                raise TrtgenError(f"The checkpoint in {self._base} lacks the tensor {stored}.")
        return names

    def _gather_small_files(self, adapter: Path) -> Path:
        """Copy an adapter's configs and tokenizer, with what it inherits, to a temporary folder."""
        folder = Path(tempfile.mkdtemp(prefix=f"trtgen-{adapter.name}-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for name, path in source.small_files(adapter, self._base).items():
            shutil.copyfile(path, folder / name)
        return folder
