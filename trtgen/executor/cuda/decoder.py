"""An engine folder on the GPU: its pieces, with our attention kernels between them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from trtgen.engine.compiler import PlanRecipe, Recipe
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
from trtgen.executor.limits import Limits, bucket_for, gib, with_kv_cache
from trtgen.executor.protocol import Executor
from trtgen.graph.pieces import Piece, body_pieces, bound_to, buffers, ending, piece_graph
from trtgen.graph.tables import norm_tables
from trtgen.kernels.attention.layers import layers_of, rotary_angles
from trtgen.kernels.attention.tiles import TILE_WORDS, PagedAttention
from trtgen.kernels.span import Span, block_items, blocks_for, flatten


class DecoderOnGpu:
    """A step that only decodes is one graph. Any other is two: the layers, and then the head."""

    def __init__(self, gpu: Gpu, engine: Engine, limits: Limits, memory: float | None) -> None:
        self._gpu, self._engine, self.limits = gpu, engine, limits
        spec, weights, free = engine.spec, engine.weights, gpu.free_bytes()
        self.vocabulary, self._layers = spec.vocabulary, layers_of(spec)
        self.block_bytes = block_items(spec) * engine.dtype.itemsize
        if weights.size > free:
            raise TrtgenError(
                f"The weights take {gib(weights.size)}, and the {gpu.target.name} has {gib(free)} "
                'free. Try quantize="int8", or a smaller model.'
            )
        with_kv_cache(limits, memory, self.block_bytes, free - weights.size)  # to refuse it early

        self._attention = attention = PagedAttention(spec, engine.dtype, gpu.target)
        self.programs = Programs(gpu, engine.plans, weights.size)
        self.programs.load(self._recipes())
        self._allocate()

        decode, prefill = attention.most_tiles(limits.max_tokens, limits.max_rows)
        self.sections = dict.fromkeys(("tokens", "positions", "rows"), limits.max_tokens)
        self.sections |= {"decode": decode * TILE_WORDS, "prefill": prefill * TILE_WORDS}
        self.sections["tables"] = limits.max_rows * blocks_for(limits.max_context)
        dense = sum(math.prod(s) for n, s in spec.weight_shapes().items() if "layers.0." in n)
        self.attention_share = 3 * spec.heads * spec.head_dim / dense  # 2 products, a bit slower

    def capture(self, limits: Limits, inbox: Inbox, sampler: CudaSampler) -> None:
        gpu, self.limits, self._inbox = self._gpu, limits, inbox
        self.kv_cache = gpu.zeros(limits.blocks * self.block_bytes)
        self._at |= inbox.at | {"logits": sampler.logits}
        for name, angles in rotary_angles(self._engine.spec, limits.max_context).items():
            self._at[name] = gpu.uploaded(angles)

        def body(size: int, mixed: bool) -> None:
            for _ in self._body(size, mixed):
                pass

        def head(rows: int, select: bool = True) -> None:
            for piece, layer in ending(rows, len(self._layers), select):
                self._run(piece, layer)
            sampler.sample(rows)

        def decode(size: int) -> None:
            body(size, mixed=False)
            head(size, select=False)

        def graphs(
            step: Callable[[int], None], sizes: Sequence[int]
        ) -> dict[int, Callable[[], object]]:
            read_once = self._matrices if step is decode else None
            return {size: capture(gpu, partial(step, size), read_once) for size in sizes}

        self._decodes = graphs(decode, limits.row_buckets)
        self._bodies = graphs(partial(body, mixed=True), limits.buckets[1:])
        self._heads = graphs(head, limits.row_buckets)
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
        self._inbox.send({"rows": rows, **sampling})
        self._fetch()
        self._heads[bucket_for(len(rows), self.limits.row_buckets)]()

    def hidden_states(self, span: Span) -> Iterator[NDArray[np.float32]]:
        """The embedding and each layer's output, from a run outside the graphs."""
        gpu, spec = self._gpu, self._engine.spec
        with gpu:
            tokens, _ = self._send([span], {})
            for layer in self._body(bucket_for(tokens, self.limits.buckets[1:]), mixed=True):
                output = self._at[bound_to("output", layer, spec.layers)]
                yield gpu.download(output, tokens, spec.hidden)

    def check(self, executor: Executor) -> None:
        check_engine(executor, self._engine, self.programs.cache.is_new)
        self.programs.save()

    def _send(self, spans: Sequence[Span], sampling: Message) -> tuple[int, int]:
        tokens, positions, rows = flatten(spans)
        decode, prefill = self._attention.work(spans, long_angles=self.limits.max_context)
        message: Message = {"tokens": tokens, "positions": positions, "rows": rows}
        message |= {"decode": decode, "prefill": prefill, **sampling}
        message["tables"] = b"".join([span.block_table for span in spans])
        self._inbox.send(message)
        return len(tokens), len(rows)

    def _body(self, size: int, mixed: bool) -> Iterator[int]:
        """Queue the embedding, which is layer -1, and the layers. Yield the number of each."""
        embedding, qkv, mlp = body_pieces(size)
        self._inbox.fetch()
        self._run(embedding, -1)
        yield -1
        for layer in range(len(self._layers)):
            self._run(qkv, layer)
            self._attend(layer, size, mixed)
            self._run(mlp, layer)
            yield layer

    def _run(self, piece: Piece, layer: int) -> None:
        context, layers = self.programs.contexts[str(piece)], len(self._layers)
        context.bind(lambda name: self._at[bound_to(name, layer, layers)], self._scratch)
        context.enqueue(self._gpu.stream)

    def _attend(self, index: int, size: int, mixed: bool) -> None:
        layer, at, limits = self._layers[index], self._at, self.limits
        plane = limits.blocks * self.block_bytes // (2 * len(self._layers))
        keys = self.kv_cache + 2 * index * plane
        values: dict[str, float] = {name: at[name] for name in ("qkv", "queries", "tables")}
        values |= {"partials": at["partials"], "arrivals": at["arrivals"], "out": at["attended"]}
        values |= {"keys": keys, "values": keys + plane, "angles": at.get(layer.rope, 0)}
        values |= {"scale": layer.scale, "window": layer.window}
        for kernel, tiles, grid in self._attention.launches(size, limits.max_rows, mixed):
            self.programs.modules[kernel].launch_triton(kernel, grid, values | {"tiles": at[tiles]})

    def _recipes(self) -> dict[str, Recipe]:
        spec, precision = self._engine.spec, self._engine.precision
        pieces = [piece for size in self.limits.buckets for piece in body_pieces(size)]
        pieces += [piece for rows in self.limits.row_buckets for piece, _ in ending(rows, 0, True)]
        plans = {
            str(p): PlanRecipe(piece_graph(spec, precision, p).SerializeToString()) for p in pieces
        }
        return {**self._attention.kernels(), **step_recipes(spec.vocabulary), **plans}

    def _allocate(self) -> None:
        gpu, spec, precision = self._gpu, self._engine.spec, self._engine.precision
        weights = self._engine.weights
        start = gpu.zeros(weights.size)

        def upload(offset: int, chunk: Bytes) -> None:
            with gpu:  # on one of the readers' threads
                gpu.upload(start + offset, chunk)

        weights.read(upload)
        self._matrices = range(start, start + weights.matrix_bytes)
        self._at = {name: start + offset for name, offset in weights.offsets.items()}
        for name, table in norm_tables(spec, precision.quantized, weights).items():
            self._at[name] = gpu.uploaded(table)
        sizes = {
            n: math.prod(b.shape) * b.dtype.itemsize for n, b in buffers(spec, precision, 0).items()
        }
        sizes |= {"queries": sizes["attended"], **self._attention.scratch_bytes()}
        self._at |= {name: gpu.zeros(size) for name, size in sizes.items()}
        # No two pieces ever run at once, so they share their working memory.
        self._scratch = gpu.zeros(max(plan.scratch_bytes for plan in self.programs.plans.values()))
