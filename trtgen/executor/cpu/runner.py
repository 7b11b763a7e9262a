"""What the CPU executor asks of the model that it runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from trtgen.executor.limits import Limits
from trtgen.executor.protocol import EncoderRunner, Runner
from trtgen.kernels.span import Span
from trtgen.step.drafters.drafter import Drafter
from trtgen.step.ops import Op, Prepare, RunExport, SampleTokens
from trtgen.step.shape import StepShape
from trtgen.step.stages import Stage, stage


class CpuRunner(Runner, Protocol):
    def allocate(self, limits: Limits) -> None:
        """Make the KV cache."""

    def stages(self, shape: StepShape) -> list[Stage]: ...

    def prepare(self, spans: Sequence[Span]) -> None:
        """Take the inputs of a step. Each span has its real tokens and start, not a slot's."""

    def run(self, op: Op, spans: Sequence[Span]) -> None:
        """Run one of the model's own ops."""

    def logits(self, num_rows: int) -> NDArray[np.float32]:
        """Return the step's logits. Later ops may overwrite them."""


class OpaqueRunner(ABC):
    """A base for models whose whole forward pass is one call, such as a user's ONNX file."""

    drafter: Drafter | None = None
    encoder: EncoderRunner | None = None
    adapters = None

    @abstractmethod
    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Return a row of logits for each sample of the spans."""

    def stages(self, shape: StepShape) -> list[Stage]:
        return [
            stage("prepare", [Prepare()]),
            stage("layer", [RunExport()]),
            stage("sample", [SampleTokens(shape.num_rows)]),
        ]

    def prepare(self, spans: Sequence[Span]) -> None:
        self._logits = np.empty(0, np.float32)

    def run(self, op: Op, spans: Sequence[Span]) -> None:
        self._logits = self.forward(spans)

    def logits(self, num_rows: int) -> NDArray[np.float32]:
        return self._logits
