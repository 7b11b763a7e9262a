"""New values for an engine's weights, checked in full before any of them is written.

NumPy arrays and quantized matrices go through the build's converter, into host memory. A torch
tensor that only needs the engine's dtype is converted on its own device, as it is written.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen import host
from trtgen.engine.convert import Converter, is_finite, lm_head_name
from trtgen.engine.manifest import Manifest
from trtgen.engine.packings import Choice, rounded_packings
from trtgen.errors import ArgumentError
from trtgen.graph.tables import norm_tables
from trtgen.models.quantized.arrays import blocks
from trtgen.models.state_dict import StateDict, Tensor, is_torch


class Block(NamedTuple):
    """Some rows of a stored tensor, contiguous and in their stored dtype."""

    name: str
    offset: int  # This counts bytes from the start of the stored tensor.
    values: Tensor


class WeightUpdate:
    """Checked new weights. The constructor raises any error in them, and changes no weight."""

    def __init__(self, state: StateDict, manifest: Manifest) -> None:
        self.names = state.names
        self._state = state
        self._config = manifest.spec
        self._precision = manifest.precision
        self._refuse_prequantized(manifest)
        in_torch = []
        for name in state.names:
            tensor = state.arranged(name)  # This checks its shape.
            if is_torch(tensor) and not self._is_packed(name):
                in_torch.append(name)
        self._require_finite()

        self._converted: list[Block] = []
        with ThreadPoolExecutor(host.threads()) as pool:
            choice = Choice(self._precision, kept={}, notice=None)
            converter = Converter(state, choice, pool, self._keep)
            on_host = [name for name in state.names if name not in in_torch]
            for name in on_host:
                converter.write(name)

        self._torch = None
        if in_torch:
            from trtgen.engine.torch_update import TorchConverter

            dtype = self._precision.dtype
            self._torch = TorchConverter(state, in_torch, lm_head_name(self._config), dtype)

    def blocks(self) -> Iterator[Block]:
        yield from self._converted
        if self._torch:
            yield from map(Block._make, self._torch.blocks())

    def norm_tables(self, stored: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[np.float32]]:
        """Compute the fused LayerNorms' tables. `stored` has the weights after this update."""
        shortcut = self._torch.multiply if self._torch else None
        return norm_tables(self._config, self._precision, stored, shortcut)

    def _keep(self, name: str, offset: int, values: NDArray[Any]) -> None:
        self._converted.append(Block(name, offset, values))

    def _is_packed(self, name: str) -> bool:
        return name.removesuffix(".weight") in self._precision.packings

    def _refuse_prequantized(self, manifest: Manifest) -> None:
        """Refuse a matrix that came quantized, as we can only make `quantize`'s packings."""
        rounded = rounded_packings(self._config, manifest.dtype, manifest.quantize)
        for name in self.names:
            module = name.removesuffix(".weight")
            if self._precision.packings.get(module) != rounded.get(module):
                raise ArgumentError(
                    f"{name} has the packing of a quantized checkpoint, so it cannot be updated. "
                    "Load the unquantized checkpoint, with quantize if you want it smaller."
                )

    def _require_finite(self) -> None:
        """Refuse values that are not finite, naming the caller's tensor and not a checkpoint."""
        arrays = {name: x for name, x in self._state.given.items() if not is_torch(x)}
        for name, array in arrays.items():
            if not all(is_finite(array[rows]) for rows in blocks(len(array), array[:1].size)):
                raise ArgumentError(f"{name} holds NaN or infinity.")
        if tensors := {name: x for name, x in self._state.given.items() if name not in arrays}:
            from trtgen.engine.torch_update import require_in_range

            require_in_range(tensors, self._precision.dtype)
