"""Logits that the build computes on the CPU, for checking plans against."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from trtgen.backends.ort import Session
from trtgen.errors import TrtgenError
from trtgen.graph.decoder import decoder_graph
from trtgen.graph.inputs import Precision, cache_planes
from trtgen.graph.shapes import Shape
from trtgen.graph.tables import rotary_tables
from trtgen.models.spec import Spec

MIN_TOKENS, MAX_TOKENS = 64, 1024
MULTIPLICATIONS = 2e11  # the text is as long as this allows: a few seconds of a CPU's work
COLUMNS = 1024


class Reference(NamedTuple):
    tokens: NDArray[np.int64]
    columns: NDArray[np.int64]  # a sample of the vocabulary
    logits: NDArray[np.float32]  # [tokens, columns]

    @classmethod
    def compute(
        cls, spec: Spec, precision: Precision, weights: dict[str, NDArray[Any]], max_context: int
    ) -> Self:
        dtype, size = precision.dtype, sum(map(math.prod, spec.weight_shapes().values()))
        affordable = int(MULTIPLICATIONS / size)
        count = min(max(affordable, MIN_TOKENS), MAX_TOKENS, max_context, spec.stable_length)
        random = np.random.default_rng(0)
        tokens = random.integers(spec.vocabulary, size=count)
        columns = random.permutation(spec.vocabulary)[:COLUMNS]
        logits = np.empty((count, spec.vocabulary), np.float32)
        plane = spec.kv_heads, count, spec.head_dim

        graph = decoder_graph(spec, precision, count, Shape("score", 1, count, count))
        session = Session(graph, once=True)
        arrays = weights | rotary_tables(spec, count)
        arrays |= {name: np.zeros(plane, dtype) for name in cache_planes(spec)}
        arrays |= {"tokens": tokens, "positions": np.array([0]), "last": np.array([count - 1])}
        hidden = np.empty((spec.layers + 1, count, spec.hidden), np.float32)
        session.bind(arrays | {"logits": logits, "hidden": hidden})
        session.run()
        if not np.isfinite(logits).all():
            raise TrtgenError(
                f"The model's logits are not finite in {dtype}. Build with bfloat16 or float32."
            )
        return cls(tokens, columns, np.ascontiguousarray(logits[:, columns]))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            return cls(**load(content))
        except SafetensorError as error:
            raise ValueError(f"the reference values: {error}") from error

    def to_bytes(self) -> bytes:
        return save(self._asdict())
