"""A Hugging Face checkpoint, read as a spec and weights. Its own code is never run."""

import math
import shutil
import tempfile
import weakref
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
from trtgen.models.tensors import only_floats, stored_tensors


class Checkpoint:
    """`folder` holds its configs and its tokenizer, for as long as this object lives."""

    def __init__(self, model: str) -> None:
        # The configs come first, so that a model we cannot run is refused before its download.
        adapter, base_name = None, model
        if source.has_adapter(source.locate(model, source.CONFIGS)):
            adapter = Adapter(own := source.locate_checkpoint(model))
            base_name = source.base_name(own) or model
        hf_config = source.read_json(source.locate(base_name, source.CONFIGS) / source.CONFIG)
        hf_config, self.quantization = split_config(hf_config)
        self.family, self.config = describe(hf_config)
        self._base = source.locate_checkpoint(base_name)
        own = own if adapter else self._base
        self.fingerprint = source.fingerprint(own)  # of the files that the spec describes
        self.folder = own if own == self._base else self._gather(own)

        stored = stored_tensors(self._base)
        if self.quantization:
            stored = self.quantization.widened(stored, self.family)
        quantized = {name: read for name, read in stored.items() if isinstance(read, Quantized)}
        self._stored = {
            self.family.bare(n): r for n, r in (only_floats(stored) | quantized).items()
        }
        self._quantized = set(map(self.family.bare, quantized))
        (head,), (embedding,) = map(self.family.stored_names, ("head.weight", "embedding.weight"))
        self._settle_tying(head, embedding)
        if adapter:
            self._stored = adapter.merged(self._stored, self.family, self.config.tied)
            if embedding in self._stored:  # the adapter may bring new tokens
                self.config = replace(self.config, vocabulary=len(self._stored[embedding]()))
            self._settle_tying(head, embedding)
        self._shapes = replace(self.config, tied=False).weight_shapes()
        for name in self.config.weight_shapes():
            self._sources(name)
        self._stored = self.family.fold(self._stored, hf_config)

    def read(self, name: str) -> NDArray[Any]:
        """One of the spec's weights, in its stored precision, or FP32 if adapted or quantized."""
        sources = self._sources(name)
        parts = [self._stored[stored]() for stored in sources]
        try:
            tensor = self._arranged(name, parts)
            if tensor.shape == self._shapes[name]:
                return tensor
        except ValueError:
            pass
        found = ", ".join(f"{s} {list(part.shape)}" for s, part in zip(sources, parts, strict=True))
        raise TrtgenError(f"The sizes in {self._base / source.CONFIG} do not fit {found}.")

    def is_quantized(self, name: str) -> bool:
        """In any of its parts."""
        return bool(self._quantized) and not self._quantized.isdisjoint(self._sources(name))

    def packed(self, name: str, codes: bool = True) -> Packed | None:
        """One of the spec's matrices, or its outline, if all its parts are quantized alike."""
        readers = [self._stored[source] for source in self._sources(name)]
        quantized = [read for read in readers if isinstance(read, Quantized)]
        if quantized != readers:  # also where an adapter or the family has changed the values
            return None
        parts = [read.packed(codes) for read in quantized]
        if not (matrix := Packed.stacked(parts)):
            return None
        # Two columns of numbers show where the family moves each row, and that it stays whole.
        numbers = np.arange(2 * len(matrix.codes)).reshape(-1, 2)
        own = np.split(numbers, np.cumsum([len(part.codes) for part in parts[:-1]], dtype=int))
        try:
            moved = self._arranged(name, list(map(Quantized.as_stored, quantized, own)))
        except ValueError:
            return None
        rows, columns = self._shapes[name]
        if moved.shape != (rows, 2) or columns != len(matrix.groups) or (moved % 2 != [0, 1]).any():
            return None
        return matrix if np.array_equal(moved, numbers) else matrix[moved[:, 0] // 2]

    def as_stored(self, name: str, tensor: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The reverse of `read`, by their names. Places that the weight does not have get zeros."""
        shapes = {source: self._stored[source]().shape for source in self._sources(name)}
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])

        def parts(flat: NDArray[Any]) -> list[NDArray[Any]]:
            return list(map(np.ndarray.reshape, np.split(flat, ends[:-1]), shapes.values()))

        stored = np.zeros(ends[-1], tensor.dtype)
        stored[self._arranged(name, parts(np.arange(ends[-1])))] = tensor
        return dict(zip(shapes, parts(stored), strict=True))

    def _arranged(self, name: str, parts: list[NDArray[Any]]) -> NDArray[Any]:
        stacked = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return self.family.arrange(name, stacked, self.config)

    def _settle_tying(self, head: str, embedding: str) -> None:
        """As in transformers, a head that differs from the embedding wins over the config."""
        readers = [self._stored[name] for name in (head, embedding) if name in self._stored]
        if not self.config.tied or not readers:
            return
        if len(set(readers)) == 1 or np.array_equal(readers[0](), readers[1]()):
            self._stored |= dict.fromkeys((head, embedding), readers[0])  # either may hold it
        else:
            self.config = replace(self.config, tied=False)

    def _sources(self, name: str) -> list[str]:
        """The stored tensors that make up the weight that we call `name`."""
        for stored in (sources := self.family.stored_names(name, self.config, self._stored)):
            if (codes := stored.removesuffix("weight") + "qweight") in self._stored:
                raise refusal(f"{codes} and no quantization_config for it in {source.CONFIG}")
            if stored not in self._stored:
                raise TrtgenError(f"The checkpoint in {self._base} lacks the tensor {stored}.")
        return sources

    def _gather(self, adapter: Path) -> Path:
        """A folder with an adapter's small files, and those that it inherits from its base."""
        folder = Path(tempfile.mkdtemp(prefix=f"trtgen-{adapter.name}-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for name, path in source.small_files(adapter, self._base).items():
            shutil.copyfile(path, folder / name)
        return folder
