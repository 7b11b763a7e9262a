"""The vision encoder on the CPU."""

import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.backends.ort import Session
from trtgen.graph.builder import FLOAT32
from trtgen.graph.encoder import MERGERS
from trtgen.kernels.images.reference import attend_within_crop
from trtgen.step.batch import Encode
from trtgen.step.encoder import Encoder, EncoderOp


class CpuEncoder:
    def __init__(self, encoder: Encoder) -> None:
        self.config = encoder.config
        self.num_feature_rows = encoder.num_feature_rows
        self._layers = encoder.layers
        # The buffers start as untouched zeros, so they take memory only once written.
        self.feature_cache = {
            name: np.zeros(shape, dtype) for name, (dtype, shape) in encoder.feature_cache().items()
        }
        self._arrays: dict[str, NDArray[Any]] = dict(encoder.weights)
        for name, (dtype, shape) in encoder.buffers().items():
            self._arrays[name] = np.zeros(shape, dtype)
        self._session = cache(lambda kind: Session(encoder.lower(kind, num_patches=None)))
        self._seconds_per_patch = 1e-4  # This is for one layer, and follows the latest work.

    def layer_seconds(self, num_patches: int) -> float:
        return num_patches * self._seconds_per_patch

    def encode(self, encodes: Sequence[Encode]) -> None:
        for work in encodes:
            started = time.perf_counter()
            self._encode(work)
            seconds = time.perf_counter() - started
            self._seconds_per_patch = seconds / (work.crop.num_patches * len(work.layers))

    def write_weights(self, weights: Mapping[str, NDArray[Any]]) -> None:
        for name, values in weights.items():
            self._arrays[name][:] = values

    def _encode(self, work: Encode) -> None:
        crop = work.crop
        if work.layers.start == 0:
            for name, content in ("pixels", crop.pixels), ("geometry", crop.geometry):
                buffer = self._arrays[name][: crop.num_patches]
                buffer[:] = np.frombuffer(content, buffer.dtype).reshape(buffer.shape)
        for layer in work.layers:
            for op in self._layers[layer]:
                self._run(op, crop.num_tokens if op.kind in MERGERS else crop.num_patches)
        if work.feature_row is not None:
            rows = slice(work.feature_row, work.feature_row + crop.num_tokens)
            for merger in self.config.mergers:
                merged = self._arrays[f"merged.{merger}"][: crop.num_tokens]
                self.feature_cache[f"features.{merger}"][rows] = merged

    def _run(self, op: EncoderOp, num_rows: int) -> None:
        if op.kind != "attention":
            session = self._session(op.kind)
            session.bind(lambda name: self._arrays[op.resolve(name)].ctypes.data, num_rows)()
            return
        shape = num_rows, self.config.heads, self.config.head_dim
        query, key, value = (
            self._arrays[name][:num_rows].astype(FLOAT32, copy=False).reshape(shape)
            for name in ("query", "key", "value")
        )
        attended = attend_within_crop(query, key, value, self.config.attention_scale)
        self._arrays["attended"][:num_rows] = attended.reshape(num_rows, -1)
