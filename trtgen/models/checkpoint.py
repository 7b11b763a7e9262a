"""A Hugging Face checkpoint, read as a spec and weights. Its own code is never run."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.models.catalog import describe
from trtgen.models.source import fingerprint, locate, locate_checkpoint, read_json
from trtgen.models.tensors import stored_tensors


class Checkpoint:
    def __init__(self, model: str) -> None:
        # The config comes first, so that a model we cannot run is refused before its download.
        self.family, self.spec = describe(read_json(locate(model, ["config.json"]) / "config.json"))
        self.folder = locate_checkpoint(model)
        self.fingerprint = fingerprint(self.folder)  # of the files that the spec describes
        self._stored = stored_tensors(self.folder)
        self._shapes = replace(self.spec, tied=False).weight_shapes()

        # As in transformers, a stored head that differs from the embedding wins over the config.
        (head,), (embedding,) = map(self.family.stored_names, ("head.weight", "embedding.weight"))
        stored = self.spec.tied and self._find(head)
        if stored and not self._find(embedding):  # either name may hold what is tied
            self._stored[embedding] = self._stored[stored]
        if stored and not np.array_equal(self.read("head.weight"), self.read("embedding.weight")):
            self.spec = replace(self.spec, tied=False)
        for name in self.spec.weight_shapes():
            self._sources(name)

    def read(self, name: str) -> NDArray[Any]:
        """One of the spec's weights, in the checkpoint's own precision."""
        sources = self._sources(name)
        parts = [self._stored[source]() for source in sources]
        try:
            stacked = parts[0] if len(parts) == 1 else np.concatenate(parts)
            tensor = self.family.arrange(name, stacked, self.spec)
            if tensor.shape == self._shapes[name]:
                return tensor
        except ValueError:
            pass
        found = ", ".join(f"{s} {list(part.shape)}" for s, part in zip(sources, parts, strict=True))
        raise TrtgenError(f"The sizes in {self.folder / 'config.json'} do not fit {found}.")

    def _sources(self, name: str) -> list[str]:
        """The stored tensors that make up the weight that we call `name`."""
        sources = []
        for bare in self.family.stored_names(name):
            if not (source := self._find(bare)):
                raise TrtgenError(f"The checkpoint in {self.folder} lacks the tensor {bare}.")
            sources.append(source)
        return sources

    def _find(self, bare: str) -> str | None:
        names = (prefix + bare for prefix in ("", *self.family.prefixes))
        return next((name for name in names if name in self._stored), None)
