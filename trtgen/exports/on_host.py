"""Running an export from arrays on the host. It is the reference for past.cu."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.executor.cpu.runner import OpaqueRunner
from trtgen.executor.limits import Limits
from trtgen.executor.protocol import Executor
from trtgen.exports.probe import check_export
from trtgen.exports.shapes import Row, Shapes
from trtgen.exports.signature import IDS, LOGITS, MASK, POSITIONS, Shape, Signature
from trtgen.kernels.layers import BlockBytes
from trtgen.kernels.span import BLOCK_SIZE, Span

Arrays = dict[str, NDArray[Any]]
Run = Callable[[Shape, Arrays], Arrays]  # It turns an export's inputs into its outputs.


class OnHost(OpaqueRunner):
    """Copies between a paged KV cache and an export's past and present, around each pass."""

    def __init__(self, signature: Signature, shapes: Shapes, run: Run) -> None:
        self._signature = signature
        self._shapes = shapes
        self._run = run
        self.vocabulary = signature.vocabulary
        self.limits = shapes.limits
        self.block_bytes = BlockBytes(BLOCK_SIZE * signature.position_bytes)

    def allocate(self, limits: Limits) -> None:
        num_positions = limits.num_blocks * BLOCK_SIZE
        self._caches = [
            np.zeros((past.outer, past.inner, num_positions, past.width), past.dtype)
            for past in self._signature.pasts
        ]

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        logits = np.empty((sum(span.num_samples for span in spans), self.vocabulary), np.float32)
        for shape, rows in self._shapes.passes(spans):
            results = self._run(shape, self._inputs(shape, rows))
            self._signature.check_outputs(shape, {name: x.shape for name, x in results.items()})
            for index, row in enumerate(rows):
                self._store_present(shape, results, index, row)
                pass_logits = results[LOGITS].reshape(shape.rows, shape.tokens, -1)
                sampled = pass_logits[index, : row.length][row.length - row.num_samples :]
                first = row.first_logits_row
                logits[first : first + row.num_samples] = sampled
        return logits

    def check(self, executor: Executor) -> None:
        check_export(executor, self._shapes, self._shapes.decodes[-1:], self._signature)

    def _inputs(self, shape: Shape, rows: list[Row]) -> Arrays:
        """Return the export's inputs for one pass.

        A chunk's padding repeats its last token in the same position, so it cannot overflow.
        """
        signature = self._signature
        sizes = signature.input_shapes(shape)
        inputs = {past.name: np.zeros(sizes[past.name], past.dtype) for past in signature.pasts}
        ids, positions = np.zeros((2, shape.rows, shape.tokens), int)
        mask = np.zeros((shape.rows, shape.window), int)
        mask[:, shape.past :] = 1
        for index, row in enumerate(rows):
            token_indices = np.arange(shape.tokens).clip(max=row.length - 1)
            ids[index] = np.take(row.tokens, token_indices)
            positions[index] = row.start + token_indices
            mask[index, : row.start] = 1
            for past, cache in zip(signature.pasts, self._caches, strict=True):
                folded = inputs[past.name].reshape(
                    past.outer, shape.rows, past.inner, shape.past, past.width
                )
                cached = cache[:, :, _cache_indices(row, 0, row.num_filled)]
                folded[:, index, :, : row.num_filled] = cached
        mask = mask if shape.masks_past else mask[:, shape.past :]
        others = {IDS: ids, POSITIONS: positions, MASK: mask}
        for name in others.keys() & sizes:
            inputs[name] = others[name].astype(signature.inputs[name].dtype, order="C")
        return inputs

    def _store_present(self, shape: Shape, results: Arrays, index: int, row: Row) -> None:
        indices = _cache_indices(row, row.start, row.start + row.length)
        for past, cache in zip(self._signature.pasts, self._caches, strict=True):
            present = results[past.present].reshape(
                past.outer, shape.rows, past.inner, -1, past.width
            )
            cache[:, :, indices] = present[:, index, :, shape.past : shape.past + row.length]


def _cache_indices(row: Row, start: int, end: int) -> NDArray[Any]:
    blocks, offsets = np.divmod(np.arange(start, end), BLOCK_SIZE)
    return np.asarray(np.take(row.span.block_table, blocks) * BLOCK_SIZE + offsets)
