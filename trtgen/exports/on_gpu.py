"""A user's export as the CUDA executor's model. Two kernels around it keep its shapes fixed."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from trtgen.executor.cuda.capture import capture
from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.executor import step_recipes
from trtgen.executor.cuda.inbox import Inbox, Message
from trtgen.executor.cuda.sampler import CudaSampler
from trtgen.executor.limits import Limits, bucket_for
from trtgen.executor.protocol import Executor
from trtgen.exports.export import Export
from trtgen.exports.plan import load_export
from trtgen.exports.probe import check_export
from trtgen.exports.signature import IDS, LOGITS, MASK, POSITIONS, Shape, Signature
from trtgen.kernels.compile import CudaSource
from trtgen.kernels.span import BLOCK_SIZE, Span, blocks_for

BLOCKS, THREADS, ROW_WORDS = 64, 256, 7
BITS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "uint4"}


def word_bytes(signature: Signature) -> int:
    return math.gcd(16, *(past.width * past.dtype.itemsize for past in signature.pasts))


def kernel_source(signature: Signature) -> CudaSource:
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
        "BLOCK": BLOCK_SIZE,
    }
    return CudaSource((Path(__file__).with_name("past.cu"),), constants)


class ExportOnGpu:
    """Each pass of a step is a graph, and one more samples."""

    attention_share = 0.0  # its attention reads a fixed window

    def __init__(self, gpu: Gpu, export: Export) -> None:
        self._gpu, (self.programs, loaded) = gpu, load_export(gpu, export)
        self._signature = signature = export.onnx or Signature(*loaded.tensors())
        profiles = loaded.profiles()
        self._shapes = shapes = export.shapes(
            signature, [signature.anything] if export.onnx else profiles
        )
        self.vocabulary, self.limits = signature.vocabulary, shapes.limits
        self.block_bytes = BLOCK_SIZE * signature.position_bytes
        self.programs.load({"past": kernel_source(signature), **step_recipes(self.vocabulary)})
        self.sections = {
            "tokens": max(shapes.chunk, shapes.max_batch),
            "rows": shapes.max_batch * ROW_WORDS,
            "tables": shapes.max_batch * blocks_for(shapes.max_context),
        }

        self._contexts = {shape: loaded.context() for shape in shapes.all}
        counts: dict[str, int] = {}  # all contexts share one buffer for each tensor
        for shape, context in self._contexts.items():
            profile, inputs = signature.find_profile(shape, profiles), signature.input_shapes(shape)
            sizes = context.fix_shapes(profile or 0, inputs, gpu.stream)
            signature.check_outputs(shape, sizes)
            counts = {n: max(math.prod(size), counts.get(n, 1)) for n, size in sizes.items()}
        tensors = {**signature.inputs, **signature.outputs}
        self._at = {name: gpu.zeros(counts[name] * x.dtype.itemsize) for name, x in tensors.items()}
        scratch = gpu.zeros(loaded.scratch_bytes)
        for context in self._contexts.values():
            context.bind(self._at.__getitem__, scratch)

    def capture(self, limits: Limits, inbox: Inbox, sampler: CudaSampler) -> None:
        gpu, at, signature, self._inbox = self._gpu, self._at, self._signature, inbox
        table = []  # of past.cu's struct Past
        for past in signature.pasts:
            column = past.width * past.dtype.itemsize
            cache = gpu.zeros(limits.blocks * past.outer * past.inner * BLOCK_SIZE * column)
            words = column // word_bytes(signature)
            table.append((cache, at[past.name], at[past.present], past.outer, past.inner, words))
        shared = gpu.uploaded(np.array(table, np.uint64)), inbox.at["rows"], inbox.at["tables"]

        def run(shape: Shape) -> None:
            def launch(name: str, *arguments: int) -> None:
                grid, sizes = (BLOCKS, shape.rows, len(table) + 1), (shape.tokens, shape.past)
                self.programs.modules["past"].launch(
                    name, grid, THREADS, *shared, *sizes, *arguments
                )

            inbox.fetch()
            launch("before", inbox.at["tokens"], at[IDS], at[POSITIONS], at[MASK])
            self._contexts[shape].enqueue(gpu.stream)
            launch("after", at[LOGITS], sampler.logits)

        def sample(rows: int) -> None:
            inbox.fetch()
            sampler.sample(rows)

        self._passes = {shape: capture(gpu, partial(run, shape)) for shape in self._contexts}
        self._samplers = {rows: capture(gpu, partial(sample, rows)) for rows in limits.row_buckets}

    def launch(self, spans: Sequence[Span], sampling: Message) -> None:
        for shape, rows in self._shapes.passes(spans):
            message: Mapping[str, list[int]] = {"tokens": [], "rows": [], "tables": []}
            tokens, words, tables = message.values()
            for row in rows:
                words += row.start, row.length, row.logits, row.samples, row.filled
                words += len(tokens), len(tables)
                tokens += row.tokens
                tables += row.span.block_table
            self._inbox.send({**message})
            self._passes[shape]()
        self._inbox.send(sampling)
        self._samplers[bucket_for(sum(span.samples for span in spans), self.limits.row_buckets)]()

    def check(self, executor: Executor) -> None:
        check_export(executor, self._shapes, self._shapes.all, self._signature)
        self.programs.save()
