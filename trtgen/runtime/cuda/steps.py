"""What a step queues on the GPU: the networks, and our kernels around them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from trtgen.graph.shapes import DRAFT_CHUNK, Shape, draft_shapes
from trtgen.runtime.cuda.buffers import (
    CHUNK,
    INDEX,
    PARTS,
    THREADS,
    TRIAL,
    Buffers,
    offset,
    sampler_source,
)
from trtgen.runtime.cuda.driver import Gpu
from trtgen.runtime.cuda.kernels import Argument, Module
from trtgen.runtime.cuda.network import Network

Enqueue = Callable[[], None]


class Steps:
    def __init__(self, gpu: Gpu, buffers: Buffers, network: Network, draft: Network | None) -> None:
        self._gpu, self._buffers, self._network, self._draft = gpu, buffers, network, draft
        self._kernels = Module(gpu, sampler_source(network.buckets, network.vocabulary))
        self._trial = {name: buffers.trial + offset(TRIAL, name) for name in TRIAL.names or ()}
        self._chunk = {name: buffers.chunk + offset(CHUNK, name) for name in CHUNK.names or ()}

    def enqueuer(self, shape: Shape) -> Enqueue:
        parts = self._speculative(shape) if shape.kind == "verify" else self._plain(shape)

        def enqueue() -> None:
            for part in parts:
                part()

        return enqueue

    def verify(self, shape: Shape, tokens: Sequence[int]) -> None:
        self._gpu.upload(self._trial["tokens"], np.array(tokens, np.int64))
        self._gpu.copy(self._trial["positions"], self._buffers.positions, shape.rows * INDEX)
        self._network.step(shape, self._trial)()

    def _plain(self, shape: Shape) -> list[Enqueue]:
        buffers, network = self._buffers, self._network
        if shape.kind == "decode":
            run = network.step(shape, {"tokens": buffers.tokens, "positions": buffers.positions})
            return [run, self._in_teams("sample", network, shape, buffers.positions)]
        run = network.step(shape, self._chunk)
        if shape.kind == "score":
            return [run]
        drafts = [self._draft.step(shape, self._chunk)] if self._draft else []
        return [run, self._in_teams("sample", network, shape, self._chunk["fed"]), *drafts]

    def _speculative(self, shape: Shape) -> list[Enqueue]:
        network, draft, trial = self._network, self._draft, self._buffers.trial

        def for_each_row(name: str, threads: int) -> Enqueue:
            arguments = self._rows(shape), trial
            return partial(self._kernels.launch, name, (shape.rows, 1, 1), threads, arguments)

        if draft is None:
            parts = [for_each_row("look_up", THREADS)]
        else:
            inputs = {n: self._trial[f"draft_{n}"] for n in ("tokens", "positions", "last")}
            parts, (chunk, decode) = [for_each_row("recall", DRAFT_CHUNK)], draft_shapes(shape)
            for index in range(shape.tokens - 1):
                parts.append(draft.step(decode if index else chunk, inputs))
                parts.append(self._in_teams("propose", draft, decode, trial, index))
        run, draw = (
            network.step(shape, self._trial),
            self._in_teams("verify", network, shape, trial),
        )
        return [*parts, run, draw, for_each_row("accept", 1)]

    def _in_teams(self, name: str, network: Network, shape: Shape, *others: int) -> Enqueue:
        """A kernel that has a team of blocks for each row of the network's logits."""
        logits = network.outputs["logits"], self._buffers.scores, self._buffers.exchanges
        parts = max(1, min(PARTS, self._gpu.multiprocessors // shape.outputs))
        grid, arguments = (parts, shape.outputs, 1), (self._rows(shape), logits, *others)
        return partial(self._kernels.launch, name, grid, THREADS, arguments, parts > 1)

    def _rows(self, shape: Shape) -> Argument:
        """`struct Rows` in sample.cu."""
        buffers, first = self._buffers, self._network.buckets.first_row(shape)
        return (
            buffers.samplers + first * buffers.sampler.itemsize,
            buffers.tokens + first * INDEX,
            buffers.positions + first * INDEX,
            buffers.control,
            buffers.draw_ring.ctypes.data,
        )
