"""An engine folder on the GPU: its pieces, with our kernels between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.folder import Engine
from trtgen.engine.weights import Bytes
from trtgen.errors import TrtgenError
from trtgen.executor.checks import check_engine
from trtgen.executor.cuda.capture import capture
from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.executor import step_recipes
from trtgen.executor.cuda.inbox import Inbox, Message
from trtgen.executor.cuda.programs import Programs
from trtgen.executor.cuda.sampler import CudaSampler
from trtgen.executor.cuda.steps import Steps, Task
from trtgen.executor.limits import Limits, bucket_for, gib, with_kv_cache
from trtgen.executor.protocol import Executor
from trtgen.graph.inputs import ALIGNMENT
from trtgen.graph.subgraphs import bound_to
from trtgen.graph.tables import norm_tables
from trtgen.kernels.layers import block_bytes, rope_tables
from trtgen.kernels.span import Span, blocks_for, flatten


class DecoderOnGpu:
    """A step that only decodes is one graph. Any other is two: the layers, and then the head."""

    def __init__(self, gpu: Gpu, engine: Engine, limits: Limits, memory: float | None) -> None:
        self._gpu, self._engine, self.limits = gpu, engine, limits
        config, weights, free = engine.config, engine.weights, gpu.free_bytes()
        self.vocabulary = config.vocabulary
        self.block_bytes = block_bytes(config, engine.dtype.itemsize)
        if weights.size > free:
            raise TrtgenError(
                f"The weights take {gib(weights.size)}, and the {gpu.target.name} has {gib(free)} "
                'free. Try quantize="int8" or "int4", or a smaller model.'
            )
        with_kv_cache(limits, memory, self.block_bytes, free - weights.size)  # to refuse early

        self._steps = steps = Steps(config, engine.precision, limits, gpu.target)
        tables = limits.max_rows * blocks_for(limits.max_context)
        self.sections = dict.fromkeys(("tokens", "positions", "rows"), limits.max_tokens)
        self.sections |= {"count": 1, "tables": tables}
        self.sections |= {"hybrid_tables": tables} if self.block_bytes.recent else {}
        for mixer in steps.mixers.values():
            self.sections |= mixer.sections(limits.max_tokens, limits.max_rows)
        self.programs = Programs(gpu, engine.plans, weights.size)
        self.programs.load(step_recipes(config.vocabulary) | steps.recipes)
        self._allocate()
        attending = sum(layer.config.attention_width for layer in steps.layers if not layer.recent)
        self.attention_share = 3 * attending / config.active_weights  # 2 products, a bit slower

    def capture(self, limits: Limits, inbox: Inbox, sampler: CudaSampler) -> None:
        gpu, steps, self.limits, self._inbox = self._gpu, self._steps, limits, inbox
        self._make_kv_cache()
        self._at |= inbox.at | {"logits": sampler.logits}
        for name, angles in rope_tables(self._engine.config, limits.max_context).items():
            self._at[name] = gpu.uploaded(angles)

        def graph(tasks: list[Task], fetches: bool, rows: int = 0) -> Callable[[], object]:
            def enqueue() -> None:
                if fetches:
                    inbox.fetch()
                self._enqueue(tasks)
                if rows:
                    sampler.sample(rows)

            return capture(gpu, enqueue, self._matrices if fetches and rows else None)

        self._decodes = {size: graph(tasks, True, size) for size, tasks in steps.decodes.items()}
        self._bodies = {size: graph(tasks, True) for size, tasks in steps.bodies.items()}
        self._heads = {rows: graph(tasks, False, rows) for rows, tasks in steps.heads.items()}
        self._fetch = capture(gpu, inbox.fetch)

    def launch(self, spans: Sequence[Span], sampling: Message) -> None:
        tokens, rows = self._send(spans, sampling)
        if tokens == rows == len(spans):
            self._decodes[bucket_for(tokens, self.limits.row_buckets)]()
        else:
            self._bodies[bucket_for(tokens, self.limits.buckets[1:])]()
            buckets = self.limits.row_buckets
            self._heads[bucket_for(rows, buckets) if rows < buckets[-1] else buckets[-1]]()

    def repeat_head(self, rows: list[int], sampling: Message) -> None:
        """The last layer's output is still there, as `select` writes the other residual buffer."""
        self._inbox.send({"rows": rows, "count": [len(rows)], **sampling})
        self._fetch()
        self._heads[bucket_for(len(rows), self.limits.row_buckets)]()

    def hidden_states(self, span: Span) -> Iterator[NDArray[np.float32]]:
        """The embedding and each layer's output, from a run outside the graphs."""
        gpu, config = self._gpu, self._engine.config
        with gpu:
            tokens, _ = self._send([span], {})
            self._inbox.fetch()
            body = self._steps.bodies[bucket_for(tokens, self.limits.buckets[1:])]
            for layer, tasks in groupby(body, lambda task: task.layer):
                self._enqueue(tasks)
                output = self._at[bound_to("output", layer, config.layers)]
                yield gpu.download(output, tokens, config.hidden)

    def check(self, executor: Executor) -> None:
        check_engine(executor, self._engine, self.programs.cache.is_new)
        self.programs.save()

    def _send(self, spans: Sequence[Span], sampling: Message) -> tuple[int, int]:
        tokens, positions, rows = flatten(spans)
        message: Message = {"tokens": tokens, "positions": positions, "rows": rows, **sampling}
        message["count"] = [len(tokens)]  # our products compute no more rows, in the head too
        message["tables"] = b"".join([span.block_table for span in spans])
        if self.block_bytes.recent:
            message["hybrid_tables"] = b"".join([span.hybrid_blocks for span in spans])
        for mixer in self._steps.mixers.values():
            message |= mixer.work(spans, long_angles=self.limits.max_context)
        self._inbox.send(message)
        return len(tokens), len(rows)

    def _enqueue(self, tasks: Iterable[Task]) -> None:
        for work, layer in tasks:
            address = partial(self._address, layer)
            if isinstance(work, str):
                (context := self.programs.contexts[work]).bind(address, self._scratch)
                context.enqueue(self._gpu.stream)
            else:
                values = {
                    k: address(v) if isinstance(v, str) else v for k, v in work.arguments.items()
                }
                module = self.programs.modules[work.kernel.name]
                module.launch_triton(work.kernel.function, work.grid, values)

    def _address(self, layer: int, name: str) -> int:
        return self._at[bound_to(name, layer, len(self._steps.layers))]

    def _make_kv_cache(self) -> None:
        limits, itemsize = self.limits, self._engine.dtype.itemsize
        sizes = [
            layer.block_bytes(itemsize)
            * (limits.num_hybrid_blocks if layer.recent else limits.blocks)
            for layer in self._steps.layers
        ]
        sizes = [size + -size % ALIGNMENT for size in sizes]
        self.kv_cache = range(at := self._gpu.zeros(sum(sizes)), at + sum(sizes))
        for index, size in enumerate(sizes):
            own = {"states": at, "keys": at, "values": at + size // 2}
            self._at |= {f"layers.{index}.{name}": address for name, address in own.items()}
            at += size

    def _allocate(self) -> None:
        gpu, config, precision = self._gpu, self._engine.config, self._engine.precision
        weights = self._engine.weights
        start = gpu.zeros(weights.size)

        def upload(offset: int, chunk: Bytes) -> None:
            with gpu:  # on one of the readers' threads
                gpu.upload(start + offset, chunk)

        weights.read(upload)
        self._matrices = range(start, start + weights.matrix_bytes)
        self._at = {name: start + offset for name, offset in weights.offsets.items()}
        for name, table in norm_tables(config, precision, weights).items():
            self._at[name] = gpu.uploaded(table)
        for name, size in self._steps.buffer_bytes.items():
            if name not in self.sections and name != "logits":  # the sampler has those
                self._at[name] = gpu.zeros(size)
        # No two pieces ever run at once, so they share their working memory.
        self._scratch = gpu.zeros(max(plan.scratch_bytes for plan in self.programs.plans.values()))
