"""What a decoder's steps consist of on a GPU: plans and kernel launches, in order."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple, Protocol

from trtgen.engine.compiler import PlanRecipe, Recipe
from trtgen.executor.limits import Limits
from trtgen.graph.calls import Call
from trtgen.graph.inputs import Precision
from trtgen.graph.subgraphs import (
    Subgraph,
    buffers,
    ending,
    layer_kinds,
    layer_subgraphs,
    row_bytes,
)
from trtgen.graph.writer import lower_subgraph
from trtgen.kernels.attention.tiles import PagedAttention
from trtgen.kernels.compile import Launch, Target
from trtgen.kernels.delta.chunks import DeltaRule
from trtgen.kernels.layers import Layer, layers_of
from trtgen.kernels.matmul.tiles import launch_for
from trtgen.kernels.span import Span
from trtgen.models.config import ModelConfig


class Mixer(Protocol):
    """The kernels in which tokens meet earlier ones: attention, or the delta rule."""

    def sections(self, tokens: int, spans: int) -> dict[str, int]:
        """The most words of `work` for a step of up to so many tokens and spans."""

    def work(self, spans: Sequence[Span], long_angles: int) -> dict[str, list[int]]:
        """The sections of a step's message that its kernels read."""

    def launches(self, layer: Layer, tokens: int, spans: int, mixed: bool) -> list[Launch]:
        """Unless the step is `mixed`, all its spans have one token."""


class Task(NamedTuple):
    work: str | Launch  # the name of a plan
    layer: int


class Steps:
    """The tasks of every step within the limits, and the programs and buffers that they need."""

    def __init__(
        self, config: ModelConfig, precision: Precision, limits: Limits, target: Target
    ) -> None:
        self._spec, self._precision, self._limits, self._target = config, precision, limits, target
        self.layers, self._kinds = layers_of(config), layer_kinds(config, precision)
        self.mixers: dict[object, Mixer] = {}
        self.recipes: dict[str, Recipe] = {}
        rows = row_bytes(*(buffers(layer.config, precision) for layer in self.layers))
        self.buffer_bytes = {name: size * limits.max_tokens for name, size in rows.items()}
        self._plans: dict[bytes, str] = {}
        self._piece = cache(self._prepare)

        self.decodes = {n: self._body(n, False) + self._head(n, False) for n in limits.row_buckets}
        self.bodies = {size: self._body(size, True) for size in limits.buckets[1:]}
        self.heads = {rows: self._head(rows, True) for rows in limits.row_buckets}

    def _body(self, size: int, mixed: bool) -> list[Task]:
        """The embedding runs as layer -1."""
        tasks = [Task(work, -1) for work in self._piece(layer_subgraphs(size)[0])]
        for index, layer in enumerate(self.layers):
            _, qkv, mlp = layer_subgraphs(size, self._kinds[index])
            launches = self._mixer(layer.config).launches(layer, size, self._limits.max_rows, mixed)
            works = *self._piece(qkv), *map(self._noted, launches), *self._piece(mlp)
            tasks += [Task(work, index) for work in works]
        return tasks

    def _head(self, rows: int, select: bool) -> list[Task]:
        pieces = ending(rows, len(self.layers), select)
        return [Task(work, layer) for piece, layer in pieces for work in self._piece(piece)]

    def _mixer(self, layer: ModelConfig) -> Mixer:
        key = layer.recurrent or (layer.kv_heads, layer.head_dim)
        if key not in self.mixers:
            kind = DeltaRule if layer.recurrent else PagedAttention
            self.mixers[key] = kind(layer, self._precision.dtype, self._target)
        return self.mixers[key]

    def _prepare(self, piece: Subgraph) -> list[str | Launch]:
        assert piece.tokens
        steps, work = lower_subgraph(self._spec, self._precision, piece)
        self._reserve({name: row.size * piece.tokens for name, row in work.items()})
        works: list[str | Launch] = []
        for index, step in enumerate(steps):
            if isinstance(step, Call):
                launch = launch_for(step, piece.tokens, self._precision.dtype, self._target)
                works.append(self._noted(launch))
            else:  # layers of two kinds may have a plan in common
                graph = step.SerializeToString()
                name = self._plans.setdefault(graph, f"{piece}.{index}" if index else str(piece))
                self.recipes[name] = PlanRecipe(graph)
                works.append(name)
        return works

    def _noted(self, launch: Launch) -> Launch:
        self.recipes[launch.kernel.name] = launch.kernel
        self._reserve(launch.scratch)
        return launch

    def _reserve(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            self.buffer_bytes[name] = max(size, self.buffer_bytes.get(name, 0))
