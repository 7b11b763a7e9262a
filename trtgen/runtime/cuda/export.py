"""A user's export on the GPU. Two kernels inside the captured step keep its shapes fixed."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from trtgen.engine.signature import IDS, LOGITS, MASK, POSITIONS, Signature
from trtgen.errors import TrtgenError
from trtgen.exports.export import Export
from trtgen.exports.plan import load_export
from trtgen.graph.shapes import Buckets, Shape
from trtgen.runtime.cuda.driver import Gpu, OutOfMemory
from trtgen.runtime.cuda.kernels import Module, Source
from trtgen.runtime.drivable import check_export
from trtgen.runtime.executor import Executor

BLOCKS, THREADS = 64, 256
BITS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "uint4"}


def word_bytes(signature: Signature) -> int:
    return math.gcd(16, *(past.width * past.dtype.itemsize for past in signature.pasts))


def kernel_source(signature: Signature, buckets: Buckets) -> Source:
    tensors = {"ID": IDS, "POSITION": POSITIONS, "MASK": MASK}
    dtypes = {macro: signature.inputs[name].dtype for macro, name in tensors.items()}
    dtypes["LOGIT"] = signature.outputs[LOGITS].dtype
    constants = {
        **{macro: BITS[dtype.itemsize] for macro, dtype in dtypes.items()},
        "WORD": BITS[word_bytes(signature)],
        "MASK_ONE": int.from_bytes(np.ones(1, dtypes["MASK"]).tobytes(), "little"),
        "BFLOAT": int(dtypes["LOGIT"].name == "bfloat16"),
        "PASTS": len(signature.pasts),
        "VOCABULARY": signature.vocabulary,
        "CAPACITY": buckets.capacity,
    }
    return Source(("export.cu",), constants)


class ExportNetwork:
    def __init__(self, gpu: Gpu, export: Export) -> None:
        self._gpu = gpu
        loaded, self._keep_plan = load_export(export, gpu.name, gpu.uuid)
        gpu.on_close(loaded.close)
        self._signature = signature = export.onnx or Signature(*loaded.tensors())
        profiles = loaded.profiles()
        limits = [signature.anything] if export.onnx else profiles
        self.buckets: Buckets = export.buckets(signature, limits)
        self.vocabulary = signature.vocabulary

        self._contexts = {shape: loaded.context() for shape in self.buckets.shapes}
        counts: dict[str, int] = {}  # all contexts share one buffer for each tensor
        for shape, context in self._contexts.items():
            profile, inputs = signature.find_profile(shape, profiles), signature.input_shapes(shape)
            sizes = context.fix_shapes(profile or 0, inputs, int(gpu.stream))
            signature.check_outputs(shape, sizes)
            counts = {n: max(math.prod(size), counts.get(n, 1)) for n, size in sizes.items()}
        try:
            self._allocate(counts)
            scratch = gpu.zeros(loaded.scratch_bytes)
        except OutOfMemory:
            raise TrtgenError(
                f"The export and its cache do not fit on the {gpu.name}. Lower max_batch "
                f"(now {self.buckets.max_batch}) or max_context (now {self.buckets.max_context})."
            ) from None
        for context in self._contexts.values():
            context.bind(self._addresses, scratch)
        self._kernels = Module(gpu, kernel_source(signature, self.buckets))

    def step(self, shape: Shape, inputs: Mapping[str, int]) -> Callable[[], None]:
        at, first_row = self._addresses, self.buckets.first_row(shape)
        common = self._pasts, inputs["positions"], inputs.get("last", 0), first_row, shape.tokens
        step = *common, shape.window - shape.tokens

        def enqueue() -> None:
            self._launch(
                "before", shape.rows, *step, inputs["tokens"], at[IDS], at[POSITIONS], at[MASK]
            )
            self._contexts[shape].enqueue(int(self._gpu.stream))
            logits = at[LOGITS], self.outputs["logits"]
            self._launch("after", shape.rows, *step, *logits, int(shape.kind == "score"))

        return enqueue

    def read_once(self, shape: Shape) -> list[range]:
        return []  # only TensorRT knows where the weights are

    def move(self, source: int, target: int, length: int) -> None:
        self._launch("move_row", 1, self._pasts, source, target, length)

    def check(self, executor: Executor) -> None:
        check_export(executor, self.buckets.shapes, self._signature)
        self._keep_plan()
        del self._keep_plan  # it holds the whole plan

    def _launch(self, name: str, rows: int, *arguments: int) -> None:
        grid = BLOCKS, rows, len(self._signature.pasts) + 1
        self._kernels.launch(name, grid, THREADS, arguments)

    def _allocate(self, counts: Mapping[str, int]) -> None:
        gpu, signature, buckets = self._gpu, self._signature, self.buckets
        tensors = {**signature.inputs, **signature.outputs}
        self._addresses = {n: gpu.zeros(counts[n] * x.dtype.itemsize) for n, x in tensors.items()}
        rows = max(shape.outputs for shape in buckets.shapes)
        self.outputs = {"logits": gpu.zeros(rows * self.vocabulary * 4)}
        table = []  # of export.cu's struct Past
        for past in signature.pasts:
            column = past.width * past.dtype.itemsize
            cache = gpu.zeros(
                buckets.max_batch * past.outer * past.inner * buckets.capacity * column
            )
            theirs = self._addresses[past.name], self._addresses[past.present]
            table.append((cache, *theirs, past.outer, past.inner, column // word_bytes(signature)))
        self._pasts = gpu.uploaded(np.array(table, np.uint64))
