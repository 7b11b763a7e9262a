"""A user's export on a GPU. Two kernels around its plan move its KV cache."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trtgen import host
from trtgen.backends import tensorrt
from trtgen.backends.tensorrt import Context
from trtgen.executor.checks import PLAN_TOLERANCE
from trtgen.executor.cuda.capture import CudaGraph, capture
from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.runner import step_recipes
from trtgen.executor.cuda.sampler import CudaSampler
from trtgen.executor.cuda.staging import StagingBuffer, StepInputs
from trtgen.executor.limits import Limits, bucket_for
from trtgen.executor.protocol import EncoderRunner, Executor
from trtgen.exports.bound_plan import BoundPlan
from trtgen.exports.exact_length_check import require_chunks, wrong_shapes
from trtgen.exports.export import Export
from trtgen.exports.modes import first_mode, probe_from_host
from trtgen.exports.plan import Plans
from trtgen.exports.probe import Logits, check_export
from trtgen.exports.shapes import ExactShapes, Mode, Row, Shapes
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

GRID_BLOCKS = 64
THREADS = 256
ROW_WORDS = 7
MAX_REPAIRS = 8
MIN_TOLERANCE = 0.03  # A user's engine in FP32 may round to TF32.
TYPE_OF_SIZE = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "uint4"}


def word_bytes(signature: Signature) -> int:
    """Return the widest load that divides a column of every past."""
    return math.gcd(16, *(past.width * past.dtype.itemsize for past in signature.pasts))


def kernel_source(signature: Signature, masks_past: bool = True) -> CudaSource:
    tensors = {"ID": IDS, "POSITION": POSITIONS, "MASK": MASK}
    ids = signature.inputs[IDS]
    dtypes = {macro: signature.inputs.get(name, ids).dtype for macro, name in tensors.items()}
    dtypes["LOGIT"] = signature.outputs[LOGITS].dtype
    constants = {
        **{macro: TYPE_OF_SIZE[dtype.itemsize] for macro, dtype in dtypes.items()},
        "WORD": TYPE_OF_SIZE[word_bytes(signature)],
        "MASK_ONE": int.from_bytes(np.ones(1, dtypes["MASK"]).tobytes(), "little"),
        "MASKS_PAST": int(masks_past),
        "BFLOAT": int(dtypes["LOGIT"].name == "bfloat16"),
        "PASTS": len(signature.pasts),
        "VOCABULARY": signature.vocabulary,
        "BLOCK": BLOCK_SIZE,
    }
    return CudaSource((Path(__file__).with_name("past.cu"),), constants)


class ExportOnGpu:
    """Runs an export. Each pass whose shape was captured is a graph, and one more graph samples."""

    drafter: Drafter | None = None
    encoder: EncoderRunner | None = None
    adapters = None
    attention_share = 0.0  # A pass takes about as long at any length.

    def __init__(self, gpu: Gpu, export: Export) -> None:
        self._gpu = gpu
        self._plans = plans = Plans(gpu, export)
        self.programs = plans.programs
        self._signature = signature = export.onnx or Signature(*plans.loaded().tensors())
        profiles = [signature.widest_profile] if export.onnx else plans.loaded().profiles()

        def attempt(mode: Mode) -> tuple[Mode, Shapes, BoundPlan, Logits]:
            shapes = export.shapes(signature, profiles, mode)
            if isinstance(shapes, ExactShapes) and tensorrt.is_rtx():
                require_chunks(shapes)
            with ExitStack() as cleanup:
                bound = BoundPlan(gpu, plans.loaded(mode), signature, shapes, cleanup)
                logits = probe_from_host(signature, shapes, bound.run)
                gpu.on_close(cleanup.pop_all().close)
            return mode, shapes, bound, logits

        self._mode, shapes, self._bound, self._logits = first_mode(attempt, plans.modes())
        self._shapes = shapes
        self.vocabulary = signature.vocabulary
        self.limits = shapes.limits
        self.block_bytes = BlockBytes(BLOCK_SIZE * signature.position_bytes)
        past = kernel_source(signature, self._mode.masks_past)
        self.programs.load({"past": past, **step_recipes(self.vocabulary)})
        self.input_sizes = {
            "tokens": max(shapes.chunk, shapes.max_batch),
            "rows": shapes.max_batch * ROW_WORDS,
            "tables": shapes.max_batch * blocks_for(shapes.max_context),
        }

    def capture(self, limits: Limits, staging: StagingBuffer, sampler: CudaSampler) -> None:
        self._staging = staging
        self._sampler = sampler
        self._pasts = self._gpu.uploaded(self._allocate_kv_cache(limits))
        self._passes = {shape: self._graph(shape) for shape in self._to_capture()}
        self._samplers = {
            num_rows: capture(self._gpu, partial(self._enqueue_sampler, num_rows))
            for num_rows in limits.row_buckets
        }

    def launch(self, batch: Batch, sample_rows: bytes) -> None:
        for shape, rows in self._shapes.passes(batch.spans):
            self._staging.send(_pass_inputs(rows))
            if graph := self._passes.get(shape):
                graph.launch()
            else:
                self._enqueue_pass(shape, self._bound.context(shape))
        self._staging.send({"sample_rows": sample_rows})
        num_rows = sum(span.num_samples for span in batch.spans)
        self._samplers[bucket_for(num_rows, self.limits.row_buckets)].launch()

    def check(self, executor: Executor) -> None:
        if isinstance(self._shapes, ExactShapes):
            self._repair(executor, self._shapes)
        check_export(executor, self._shapes, self._shapes.all, self._signature, self._logits)
        self._plans.save(self._mode)

    def _allocate_kv_cache(self, limits: Limits) -> NDArray[np.uint64]:
        """Return a `struct Past` of past.cu for each of the export's pasts."""
        tensors = self._bound.addresses
        structs = []
        for past in self._signature.pasts:
            column_bytes = past.width * past.dtype.itemsize
            num_columns = limits.num_blocks * past.outer * past.inner * BLOCK_SIZE
            cache = self._gpu.zeros(num_columns * column_bytes)
            sizes = past.outer, past.inner, column_bytes // word_bytes(self._signature)
            structs.append((cache, tensors[past.name], tensors[past.present], *sizes))
        return np.array(structs, np.uint64)

    def _enqueue_pass(self, shape: Shape, context: Context) -> None:
        inputs = self._staging.addresses
        tensors = self._bound.addresses
        kernels = self.programs.modules["past"]
        grid = GRID_BLOCKS, shape.rows, len(self._signature.pasts) + 1
        common = self._pasts, inputs["rows"], inputs["tables"], shape.tokens, shape.past
        export_inputs = tensors[IDS], tensors.get(POSITIONS, 0), tensors.get(MASK, 0)
        self._staging.prepare()
        kernels.launch("before", grid, THREADS, *common, inputs["tokens"], *export_inputs)
        context.enqueue(self._gpu.stream)
        kernels.launch("after", grid, THREADS, *common, tensors[LOGITS], self._sampler.logits)

    def _enqueue_sampler(self, num_rows: int) -> None:
        self._staging.prepare()
        self._sampler.sample(num_rows)

    def _repair(self, executor: Executor, shapes: ExactShapes) -> None:
        """Isolate the shapes that give wrong logits on kernels of their own, until all pass."""
        tolerance = PLAN_TOLERANCE.get(self._signature.pasts[0].dtype.name, 0)
        for attempt in itertools.count():
            wrong = wrong_shapes(executor, shapes, max(tolerance, MIN_TOLERANCE))
            if not wrong:
                return
            log.debug("These shapes are wrong: %s.", wrong)
            if attempt == MAX_REPAIRS:
                past = min(shape.past for shape in wrong if shape.tokens == 1)
                raise CannotDrive(
                    f"on a past of {past}, {tensorrt.version()} gives a single token other logits "
                    "than it has in a prompt",
                    f'Lower max_context to {past}, or use device="cpu". {WAY_OUT}',
                )
            with self._gpu:
                self._bound.isolate(wrong)
                self._staging.reset()  # The runs of a capture must find empty packets.
                self._passes |= {x: self._graph(x) for x in wrong if x in self._passes}
                self._staging.reset()

    def _graph(self, shape: Shape) -> CudaGraph:
        return capture(self._gpu, partial(self._enqueue_pass, shape, self._bound.context(shape)))

    def _to_capture(self) -> Iterator[Shape]:
        """Yield the shapes to capture. Graphs may take half of the free GPU and host memory."""
        gpu_reserve = self._gpu.free_bytes() // 2
        host_reserve = host.free_memory() // 2
        for shape in self._shapes.prepared:
            if self._mode.exact and (
                self._gpu.free_bytes() < gpu_reserve or host.free_memory() < host_reserve
            ):
                log.warning(
                    f"Memory is short, so the tokens from position {shape.past} on run without a "
                    "CUDA graph, which is slower and less steady."
                )
                return
            yield shape


def _pass_inputs(rows: list[Row]) -> StepInputs:
    tokens: list[int] = []
    tables: list[int] = []
    words: list[int] = []  # These are the `struct Row`s of past.cu.
    for row in rows:
        words += row.start, row.length, row.first_logits_row, row.num_samples, row.num_filled
        words += len(tokens), len(tables)
        tokens += row.tokens
        tables += row.span.block_table
    return {"tokens": tokens, "rows": words, "tables": tables}
