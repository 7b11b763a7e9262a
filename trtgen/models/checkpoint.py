"""A Hugging Face checkpoint, read as a spec and weights. Its own code is never run."""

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
from trtgen.models.quantized.catalog import split_config
from trtgen.models.quantized.format import refusal
from trtgen.models.tensors import only_floats, stored_tensors


class Checkpoint:
    """`folder` holds its configs and its tokenizer, for as long as this object lives."""

    def __init__(self, model: str) -> None:
        # The configs come first, so that a model we cannot run is refused before its download.
        adapter, base_name = None, model
        if source.has_adapter(source.locate(model, source.CONFIGS)):
            adapter = Adapter(own := source.locate_checkpoint(model))
            base_name = source.base_name(own) or model
        config = source.read_json(source.locate(base_name, source.CONFIGS) / source.CONFIG)
        config, self.quantization = split_config(config)
        self.family, self.spec = describe(config)
        self._base = source.locate_checkpoint(base_name)
        own = own if adapter else self._base
        self.fingerprint = source.fingerprint(own)  # of the files that the spec describes
        self.folder = own if own == self._base else self._gather(own)

        stored = stored_tensors(self._base)
        if self.quantization:
            stored = self.quantization.widened(stored, self.family)
        self._stored = {self.family.bare(name): read for name, read in only_floats(stored).items()}
        (head,), (embedding,) = map(self.family.stored_names, ("head.weight", "embedding.weight"))
        self._settle_tying(head, embedding)
        if adapter:
            self._stored = adapter.merged(self._stored, self.family, self.spec.tied)
            if embedding in self._stored:  # the adapter may bring new tokens
                self.spec = replace(self.spec, vocabulary=len(self._stored[embedding]()))
            self._settle_tying(head, embedding)
        self._shapes = replace(self.spec, tied=False).weight_shapes()
        for name in self.spec.weight_shapes():
            self._sources(name)
        self._stored = self.family.fold(self._stored, config)

    def read(self, name: str) -> NDArray[Any]:
        """One of the spec's weights, in its stored precision, or FP32 if adapted or quantized."""
        sources = self._sources(name)
        parts = [self._stored[stored]() for stored in sources]
        try:
            stacked = parts[0] if len(parts) == 1 else np.concatenate(parts)
            tensor = self.family.arrange(name, stacked, self.spec)
            if tensor.shape == self._shapes[name]:
                return tensor
        except ValueError:
            pass
        found = ", ".join(f"{s} {list(part.shape)}" for s, part in zip(sources, parts, strict=True))
        raise TrtgenError(f"The sizes in {self._base / source.CONFIG} do not fit {found}.")

    def _settle_tying(self, head: str, embedding: str) -> None:
        """As in transformers, a head that differs from the embedding wins over the config."""
        readers = [self._stored[name] for name in (head, embedding) if name in self._stored]
        if not self.spec.tied or not readers:
            return
        if len(set(readers)) == 1 or np.array_equal(readers[0](), readers[1]()):
            self._stored |= dict.fromkeys((head, embedding), readers[0])  # either may hold it
        else:
            self.spec = replace(self.spec, tied=False)

    def _sources(self, name: str) -> list[str]:
        """The stored tensors that make up the weight that we call `name`."""
        for stored in (sources := self.family.stored_names(name, self.spec, self._stored)):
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
