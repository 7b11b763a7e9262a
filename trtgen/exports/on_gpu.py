"""A user's export as the CUDA executor's model. Two kernels around it move its cache."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from trtgen import host
from trtgen.backends import tensorrt
from trtgen.backends.tensorrt import Context
from trtgen.executor.checks import PLAN_TOLERANCE
from trtgen.executor.cuda.capture import CudaGraph, capture
from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.runner import step_recipes
from trtgen.executor.cuda.sampler import CudaSampler
from trtgen.executor.cuda.staging import StagingBuffer
from trtgen.executor.limits import Limits, bucket_for
from trtgen.executor.protocol import Executor
from trtgen.exports.bound import Bound
from trtgen.exports.export import Export
from trtgen.exports.lengths import require_chunks, wrong_shapes
from trtgen.exports.modes import first_mode, try_out
from trtgen.exports.plan import Plans
from trtgen.exports.probe import Logits, check_export
from trtgen.exports.shapes import ExactShapes, Mode, Shapes
from trtgen.exports.signature import (
    IDS,
    LOGITS,
    MASK,
    POSITIONS,
    WAY_OUT,
    CannotDrive,
    Shape,
    Signature,
)
from trtgen.kernels.compile import CudaSource
from trtgen.kernels.layers import BlockBytes
from trtgen.kernels.span import BLOCK_SIZE, blocks_for
from trtgen.reporting import log
from trtgen.step.batch import Batch
from trtgen.step.drafters.drafter import Drafter

BLOCKS, THREADS, ROW_WORDS = 64, 256, 7
ATTEMPTS = 8
LEAST_TOLERANCE = 0.03  # as an engine in FP32 may round to TF32
BITS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "uint4"}


def word_bytes(signature: Signature) -> int:
    return math.gcd(16, *(past.width * past.dtype.itemsize for past in signature.pasts))


def kernel_source(signature: Signature, masks_past: bool = True) -> CudaSource:
    tensors, ids = {"ID": IDS, "POSITION": POSITIONS, "MASK": MASK}, signature.inputs[IDS]
    dtypes = {macro: signature.inputs.get(name, ids).dtype for macro, name in tensors.items()}
    dtypes["LOGIT"] = signature.outputs[LOGITS].dtype
    constants = {
        **{macro: BITS[dtype.itemsize] for macro, dtype in dtypes.items()},
        "WORD": BITS[word_bytes(signature)],
        "MASK_ONE": int.from_bytes(np.ones(1, dtypes["MASK"]).tobytes(), "little"),
        "MASKS_PAST": int(masks_past),
        "BFLOAT": int(dtypes["LOGIT"].name == "bfloat16"),
        "PASTS": len(signature.pasts),
        "VOCABULARY": signature.vocabulary,
        "BLOCK": BLOCK_SIZE,
    }
    return CudaSource((Path(__file__).with_name("past.cu"),), constants)


class ExportOnGpu:
    """Each pass of a step is a graph if its shape has one, and one more graph samples."""

    drafter: Drafter | None = None
    attention_share = 0.0  # a pass takes about as long at any length

    def __init__(self, gpu: Gpu, export: Export) -> None:
        self._gpu, self._plans = gpu, (plans := Plans(gpu, export))
        self.programs = plans.programs
        self._signature = signature = export.onnx or Signature(*plans.loaded().tensors())
        profiles = [signature.anything] if export.onnx else plans.loaded().profiles()

        def attempt(mode: Mode) -> tuple[Mode, Shapes, Bound, Logits]:
            shapes = export.shapes(signature, profiles, mode)
            if isinstance(shapes, ExactShapes) and tensorrt.is_rtx():
                require_chunks(shapes)
            with ExitStack() as cleanup:
                bound = Bound(gpu, plans.loaded(mode), signature, shapes, cleanup)
                logits = try_out(signature, shapes, bound.run)
                gpu.on_close(cleanup.pop_all().close)
            return mode, shapes, bound, logits

        self._mode, shapes, self._bound, self._logits = first_mode(attempt, plans.modes())
        self._shapes, past = shapes, kernel_source(signature, self._mode.masks_past)
        self.vocabulary, self.limits = signature.vocabulary, shapes.limits
        self.block_bytes = BlockBytes(BLOCK_SIZE * signature.position_bytes)
        self.programs.load({"past": past, **step_recipes(self.vocabulary)})
        self.input_sizes = {
            "tokens": max(shapes.chunk, shapes.max_batch),
            "rows": shapes.max_batch * ROW_WORDS,
            "tables": shapes.max_batch * blocks_for(shapes.max_context),
        }

    def capture(self, limits: Limits, staging: StagingBuffer, sampler: CudaSampler) -> None:
        gpu, at, signature, self._staging = self._gpu, self._bound.at, self._signature, staging
        table = []  # of past.cu's struct Past
        for past in signature.pasts:
            column = past.width * past.dtype.itemsize
            cache = gpu.zeros(limits.blocks * past.outer * past.inner * BLOCK_SIZE * column)
            words = column // word_bytes(signature)
            table.append((cache, at[past.name], at[past.present], past.outer, past.inner, words))
        shared = (
            gpu.uploaded(np.array(table, np.uint64)),
            staging.addresses["rows"],
            staging.addresses["tables"],
        )

        def run(shape: Shape, context: Context) -> None:
            def launch(name: str, *arguments: int) -> None:
                grid, sizes = (BLOCKS, shape.rows, len(table) + 1), (shape.tokens, shape.past)
                self.programs.modules["past"].launch(
                    name, grid, THREADS, *shared, *sizes, *arguments
                )

            staging.prepare()
            launch(
                "before",
                staging.addresses["tokens"],
                at[IDS],
                at.get(POSITIONS, 0),
                at.get(MASK, 0),
            )
            context.enqueue(gpu.stream)
            launch("after", at[LOGITS], sampler.logits)

        def sample(rows: int) -> None:
            staging.prepare()
            sampler.sample(rows)

        self._run = run
        self._passes = {shape: self._graph(shape) for shape in self._to_capture()}
        self._samplers = {rows: capture(gpu, partial(sample, rows)) for rows in limits.row_buckets}

    def launch(self, batch: Batch, sample_rows: bytes) -> None:
        spans = batch.spans
        for shape, rows in self._shapes.passes(spans):
            message: Mapping[str, list[int]] = {"tokens": [], "rows": [], "tables": []}
            tokens, words, tables = message.values()
            for row in rows:
                words += row.start, row.length, row.logits, row.samples, row.filled
                words += len(tokens), len(tables)
                tokens += row.tokens
                tables += row.span.block_table
            self._staging.send({**message})
            if graph := self._passes.get(shape):
                graph.launch()
            else:
                self._run(shape, self._bound.context(shape))
        self._staging.send({"sample_rows": sample_rows})
        self._samplers[
            bucket_for(sum(span.num_samples for span in spans), self.limits.row_buckets)
        ].launch()

    def check(self, executor: Executor) -> None:
        if isinstance(self._shapes, ExactShapes):
            self._mend(executor, self._shapes)
        check_export(executor, self._shapes, self._shapes.all, self._signature, self._logits)
        self._plans.save(self._mode)

    def _mend(self, executor: Executor, shapes: ExactShapes) -> None:
        """Shapes that come out wrong get kernels of their own, until all are right."""
        tolerance = PLAN_TOLERANCE.get(self._signature.pasts[0].dtype.name, 0)
        for attempt in itertools.count():
            if not (wrong := wrong_shapes(executor, shapes, max(tolerance, LEAST_TOLERANCE))):
                return
            log.debug("These shapes are wrong: %s.", wrong)
            if attempt == ATTEMPTS:
                past = min(shape.past for shape in wrong if shape.tokens == 1)
                raise CannotDrive(
                    f"on a past of {past}, {tensorrt.version()} gives a single token other logits "
                    "than it has in a prompt",
                    f'Lower max_context to {past}, or use device="cpu". {WAY_OUT}',
                )
            with self._gpu:
                self._bound.set_apart(wrong)
                self._staging.reset()  # so that the runs of a capture fetch empty messages
                self._passes |= {x: self._graph(x) for x in wrong if x in self._passes}
                self._staging.reset()

    def _graph(self, shape: Shape) -> CudaGraph:
        return capture(self._gpu, partial(self._run, shape, self._bound.context(shape)))

    def _to_capture(self) -> Iterator[Shape]:
        """Graphs may take half of the memory that is left, on the GPU and on the host."""
        on_gpu, on_host = self._gpu.free_bytes() // 2, host.free_memory() // 2
        for shape in self._shapes.prepared:
            if self._mode.exact and (
                self._gpu.free_bytes() < on_gpu or host.free_memory() < on_host
            ):
                log.warning(
                    f"Memory is short, so the tokens from position {shape.past} on run without a "
                    "CUDA graph, which is slower and less steady."
                )
                return
            yield shape
