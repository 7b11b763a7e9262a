"""Running a dense subgraph on the CPU."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgen.backends.ort import Session
from trtgen.graph.builder import FLOAT32
from trtgen.graph.calls import Call, Lora, Route
from trtgen.graph.subgraphs import MAX_TOKENS, Subgraph
from trtgen.kernels.lora.reference import lora_delta
from trtgen.kernels.matmul.reference import multiply, route
from trtgen.step.layer_cache import Lookup
from trtgen.step.model import Model


class CpuSubgraph:
    """ONNX Runtime runs the ONNX parts, and NumPy the quantized and MoE matmuls between them."""

    def __init__(self, model: Model, subgraph: Subgraph) -> None:
        parts, self._work_rows = model.lower(subgraph)
        self._parts = [part if isinstance(part, Call) else Session(part) for part in parts]
        max_tokens = subgraph.tokens or MAX_TOKENS
        self._work = {
            name: np.zeros((max_tokens, *row.shape), row.dtype)
            for name, row in self._work_rows.items()
        }
        self._chosen_experts: NDArray[Any] | None = None

    def bind(self, find_outside: Lookup, num_tokens: int) -> list[Callable[[], None]]:
        """Return a function for each part, bound to one layer's memory."""

        def find(name: str) -> NDArray[Any]:
            return self._work[name][:num_tokens] if name in self._work else find_outside(name)

        return [
            partial(self._call, part, {key: find(name) for key, name in part.tensors.items()})
            if isinstance(part, Call)
            else part.bind(lambda name: find(name).ctypes.data, num_tokens)
            for part in self._parts
        ]

    @np.errstate(over="ignore")  # The sampler reports what is not finite.
    def _call(self, call: Call, arrays: Mapping[str, NDArray[Any]]) -> None:
        x = arrays["x"].astype(FLOAT32, copy=False)
        if isinstance(call.operation, Route):
            self._chosen_experts, result = route(call.operation.experts, x, arrays.get("scales"))
        elif isinstance(call.operation, Lora):
            result = lora_delta(call.operation, x, arrays)
        else:
            result = multiply(call.operation, x, arrays, self._chosen_experts)
        arrays["out"][:] = result
