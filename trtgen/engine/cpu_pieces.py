"""Running pieces on the CPU. They are made and bound when they first run."""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.backends.ort import Session
from trtgen.graph.builder import FLOAT32
from trtgen.graph.calls import Call, Route
from trtgen.graph.inputs import Precision
from trtgen.graph.packing import Stored
from trtgen.graph.subgraphs import MAX_TOKENS, Subgraph, bound_to, buffers
from trtgen.graph.writer import lower_subgraph
from trtgen.kernels.matmul.reference import multiply, route
from trtgen.models.config import ModelConfig

Arrays = Mapping[str, NDArray[Any]]


class CpuPieces:
    def __init__(
        self, config: ModelConfig, precision: Precision, weights: Arrays, row_bytes: dict[str, int]
    ) -> None:
        self.buffers = {n: np.zeros(MAX_TOKENS * size, np.uint8) for n, size in row_bytes.items()}
        arrays = {**weights, **self.buffers}
        routes: list[NDArray[Any]] = []  # the latest

        @cache
        def made(piece: Subgraph) -> tuple[list[Session | Call], dict[str, Stored], Arrays]:
            steps, work = lower_subgraph(config, precision, piece)
            most = piece.tokens or MAX_TOKENS
            own = {name: np.zeros(most * row.size, np.uint8) for name, row in work.items()}
            sessions = [step if isinstance(step, Call) else Session(step) for step in steps]
            return sessions, buffers(config.layer(piece.layer), precision) | work, own

        @lru_cache(maxsize=8 * config.layers)
        def bound(piece: Subgraph, layer: int, tokens: int) -> list[Callable[[], None]]:
            steps, rows, own = made(piece)

            def find(name: str) -> NDArray[Any]:
                name = bound_to(name, layer, config.layers)
                memory, row = own[name] if name in own else arrays[name], rows.get(name)
                return np.ndarray((tokens, *row.shape), row.dtype, memory) if row else memory

            return [
                partial(_call, step, {k: find(name) for k, name in step.tensors.items()}, routes)
                if isinstance(step, Call)
                else step.bind(lambda name: find(name).ctypes.data, tokens)
                for step in steps
            ]

        self._bound = bound

    def run(self, piece: Subgraph, layer: int, tokens: int) -> None:
        for step in self._bound(piece, layer, tokens):
            step()


@np.errstate(over="ignore")
def _call(call: Call, arrays: Arrays, routes: list[NDArray[Any]]) -> None:
    x = arrays["x"].astype(FLOAT32, copy=False)
    if isinstance(call.operation, Route):
        chosen, arrays["out"][:] = route(call.operation.experts, x, arrays.get("scales"))
        routes[:] = [chosen]
    else:
        arrays["out"][:] = multiply(call.operation, x, arrays, routes[0] if routes else None)
