"""Scheduling images: when the encoder runs, and where a prompt chunk finds their features.

A chunk may reach into a crop once the crop's features are in the feature cache. Until then, each
step runs as many of the encoder's layers as the gap budget allows.
"""

from collections.abc import Hashable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from trtgen.core.chunked_prefill import PrefillBudget
from trtgen.core.sequence import Sequence
from trtgen.core.step import Step
from trtgen.executor.protocol import EncoderRunner, Executor
from trtgen.models.encoders.crop import Crop
from trtgen.step.batch import Encode


class FeatureCache:
    """A ring of rows on the device. A new crop takes the place of the oldest ones."""

    def __init__(self, num_rows: int) -> None:
        self.rows: dict[Hashable, range] = {}
        self.in_use: set[Hashable] = set()  # The step that is being filled reads these.
        self._num_rows = num_rows
        self._next_row = 0

    def allocate(self, key: Hashable, num_tokens: int) -> int | None:
        """Return a crop's first row, or None if this step still reads the crops that lie there."""
        start = self._next_row if self._next_row + num_tokens <= self._num_rows else 0
        end = start + num_tokens
        replaced = [
            old for old, rows in self.rows.items() if rows.start < end and start < rows.stop
        ]
        if not self.in_use.isdisjoint(replaced):
            return None
        for old in replaced:
            del self.rows[old]
        self.rows[key] = range(start, end)
        self._next_row = end
        return start


class ImageScheduler:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        # The next step that is submitted does this work. A step without spans is not submitted.
        self.encodes: list[Encode] = []
        self._step: Step | None = None  # The step for which the cache's `in_use` holds.
        self._unfinished: Hashable = None  # The key of the crop that the encoder is working on.
        self._next_layer = 0

    def unsplit_crop(self, sequence: Sequence, end: int) -> Crop | None:
        """Return the crop that a chunk up to `end` would split, if its tokens must run together."""
        for crop in sequence.request.crops:
            if crop.start < end < crop.end and self._encoder.config.bidirectional != "none":
                return crop
        return None

    def prepare_chunk(
        self, step: Step, budget: PrefillBudget, sequence: Sequence, end: int, scored: bool
    ) -> int:
        """Encode what the sequence's chunk up to `end` needs. Return where the chunk can end."""
        if step is not self._step:
            self._step = step
            self._cache.in_use.clear()
        start = sequence.num_computed
        for crop in _crops_within(sequence, start, end):
            key = _key(sequence, crop)
            if key not in self._cache.rows and not self._encode(key, crop, budget):
                end = max(start, crop.start)
                break
            self._cache.in_use.add(key)
        end = min(end, start + budget.max_chunk(sequence, scored))  # Encoding has lowered it.

        unsplit = self.unsplit_crop(sequence, end)
        if unsplit is None or end <= start:
            return end
        if start < unsplit.start:
            return unsplit.start
        fits = unsplit.end - start <= budget.max_lone_chunk(sequence, scored)
        return unsplit.end if fits else start

    def describe_chunk(self, step: Step, sequence: Sequence) -> None:
        """Add what the device must know about the images in the step's last span."""
        config = self._encoder.config
        span = step.batch.spans[-1]
        end = span.start + len(span.tokens)
        first_token = step.num_tokens - len(span.tokens)
        if config.mrope_axes:
            span.rope_offset = _rope_offset(sequence, span.start)
            sequence.rope_offset = _rope_offset(sequence, end)
        crops = _crops_within(sequence, span.start, end)
        if not crops:
            return

        tokens = np.array(span.tokens)
        feature_rows = np.zeros(len(tokens), np.int32)
        last_keys = np.zeros(len(tokens), np.int32)
        for crop in crops:
            positions = np.arange(max(crop.start, span.start), min(crop.end, end))
            own = positions - span.start
            first_row = self._cache.rows[_key(sequence, crop)].start
            feature_rows[own] = 1 + first_row + positions - crop.start
            last_keys[own] = crop.end - 1
            if config.filler_token is not None:
                tokens[own] = config.filler_token
        span.tokens = tokens.tolist()

        inputs = {"feature_rows": feature_rows}
        if config.bidirectional != "none":
            inputs["last_keys"] = last_keys
        if config.mrope_axes:
            inputs["mrope_positions"] = _mrope_positions(sequence, span.start, end)
            span.rope_offset = self._executor.limits.max_context + first_token - span.start
        for name, rows in inputs.items():  # The tokens since the last such span get zeros.
            earlier = step.batch.image_inputs.get(name, b"")
            padded = earlier.ljust(first_token * rows[:1].nbytes, b"\0")
            step.batch.image_inputs[name] = padded + rows.tobytes()

    def add_encodes(self, step: Step) -> None:
        """Hand the encoder's work to a step that will be submitted."""
        step.batch.encodes = self.encodes
        self.encodes = []
        for work in step.batch.encodes:
            step.seconds += len(work.layers) * self._encoder.layer_seconds(work.crop.num_patches)

    def _encode(self, key: Hashable, crop: Crop, budget: PrefillBudget) -> bool:
        """Schedule as many of the crop's layers as fit. Return whether that finishes the crop."""
        if key != self._unfinished:  # The request of any other crop has ended or was preempted.
            self._unfinished = key
            self._next_layer = 0
        num_layers = self._encoder.config.layers
        seconds = self._encoder.layer_seconds(crop.num_patches)
        end = self._next_layer + budget.take_layers(num_layers - self._next_layer, seconds)
        feature_row = None
        if end == num_layers:
            feature_row = self._cache.allocate(key, crop.num_tokens)
            if feature_row is None:
                end -= 1
        if end > self._next_layer:
            self.encodes.append(Encode(crop, range(self._next_layer, end), feature_row))
            self._next_layer = end
        if feature_row is not None:
            self._unfinished = None
        return feature_row is not None

    @cached_property
    def _encoder(self) -> EncoderRunner:
        assert self._executor.encoder
        return self._executor.encoder

    @cached_property
    def _cache(self) -> FeatureCache:
        return FeatureCache(self._encoder.num_feature_rows)


def _key(sequence: Sequence, crop: Crop) -> Hashable:
    """Return a crop's key in the feature cache.

    Requests with different salts share no features, as the time would reveal a hit.
    """
    return sequence.request.params.cache_salt, crop.digest


def _crops_within(sequence: Sequence, start: int, end: int) -> list[Crop]:
    return [crop for crop in sequence.request.crops if crop.start < end and start < crop.end]


def _rope_offset(sequence: Sequence, position: int) -> int:
    """Return what the crops add to a later token's RoPE position.

    With M-RoPE, a crop takes only as many positions as its longer side has tokens.
    """
    passed = (crop for crop in sequence.request.crops if crop.end <= position)
    return sum(max(crop.rows, crop.columns) - crop.num_tokens for crop in passed)


def _mrope_positions(sequence: Sequence, start: int, end: int) -> NDArray[np.int32]:
    """Return the three positions of each token from `start` to `end`."""
    indices = np.arange(start, end)
    positions = np.repeat(indices[:, None], 3, axis=1) + _rope_offset(sequence, start)
    for crop in _crops_within(sequence, start, end):
        inside = (crop.start <= indices) & (indices < crop.end)
        rows, columns = np.divmod(indices[inside] - crop.start, crop.columns)
        first = crop.start + _rope_offset(sequence, crop.start)
        positions[inside] = first + np.stack([np.zeros_like(rows), rows, columns], axis=1)
        after = indices >= crop.end
        positions[after] = indices[after, None] + _rope_offset(sequence, crop.end)
    return positions.astype(np.int32)
