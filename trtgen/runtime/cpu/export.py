"""A user's ONNX export, on the CPU. It is the reference for export.cu."""

import numpy as np

from trtgen.backends.ort import open_file
from trtgen.engine.signature import IDS, LOGITS, MASK, POSITIONS
from trtgen.exports.export import Export
from trtgen.graph.shapes import Buckets, Shape
from trtgen.runtime.cpu.network import Inputs


class ExportNetwork:
    def __init__(self, export: Export) -> None:
        assert export.path and export.onnx
        self._signature = signature = export.onnx
        buckets = export.buckets(signature, [signature.anything])
        self.buckets: Buckets = buckets
        self.vocabulary = signature.vocabulary
        self._run = open_file(export.path)
        self._caches = [
            np.zeros((p.outer, buckets.max_batch, p.inner, buckets.capacity, p.width), p.dtype)
            for p in signature.pasts
        ]
        rows = max(shape.outputs for shape in buckets.shapes)
        self.outputs = {"logits": np.zeros(rows * self.vocabulary, np.float32)}

    def run(self, shape: Shape, inputs: Inputs) -> None:
        signature, (_, rows, tokens, window) = self._signature, shape
        first, old = self.buckets.first_row(shape), window - tokens
        starts = inputs["positions"][:rows, None].clip(max=old)  # an idle row may be further on
        last, columns = 0 if shape.kind == "decode" else inputs["last"][0], np.arange(window)
        arrays = {
            IDS: inputs["tokens"][: rows * tokens],
            POSITIONS: starts + np.arange(tokens).clip(max=last),
            MASK: (columns < starts) | (columns >= old),
        }
        for past, cache in zip(signature.pasts, self._caches, strict=True):
            arrays[past.name] = cache[:, first : first + rows, :, :old]
        results = self._run(
            {
                name: np.ascontiguousarray(arrays[name], signature.inputs[name].dtype).reshape(size)
                for name, size in signature.input_shapes(shape).items()
            }
        )
        signature.check_outputs(shape, {name: array.shape for name, array in results.items()})

        for past, cache in zip(signature.pasts, self._caches, strict=True):
            present = results[past.present].reshape(past.outer, rows, past.inner, window, -1)
            for row, (start,) in enumerate(starts):
                if inputs["positions"][row] > old:  # an idle row, whose cache may still be wanted
                    continue
                new = present[:, row, :, old : old + last + 1]
                cache[:, first + row, :, start : start + last + 1] = new
        logits = results[LOGITS].reshape(rows, tokens, -1)
        wanted = (logits if shape.kind == "score" else logits[:, last]).ravel()
        self.outputs["logits"][: wanted.size] = wanted

    def move(self, source: int, target: int, length: int) -> None:
        for cache in self._caches:
            cache[:, target, :, :length] = cache[:, source, :, :length]
            cache[:, target, :, length:] = 0
