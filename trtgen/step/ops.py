"""The operations that a step consists of. They are plain data, and each executor runs them.

A model's ops are dense subgraphs and Triton kernels. The others read or change the slots.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtgen.graph.subgraphs import Subgraph
from trtgen.kernels.compile import Launch, Target
from trtgen.kernels.span import Span
from trtgen.step.layer_cache import Lookup
from trtgen.step.model import PROPOSAL, Model
from trtgen.step.shape import PassShape


@dataclass(frozen=True, kw_only=True)
class ModelOp:
    model: Model
    layer: int  # The embedding runs as layer -1.
    proposal: bool = False  # It belongs to a pass that proposes drafts.
    bindings: tuple[tuple[str, str], ...] = ()  # Each pair replaces one local name by another.

    def resolve(self, name: str) -> str:
        name = dict(self.bindings).get(name, name)
        return self.model.resolve(name, self.layer, self.proposal)


@dataclass(frozen=True, kw_only=True)
class RunSubgraph(ModelOp):
    """Dense work. TensorRT or ONNX Runtime runs it, with our matmul kernels where it needs them."""

    subgraph: Subgraph
    num_tokens: int


@dataclass(frozen=True, kw_only=True)
class KernelOp(ModelOp, ABC):
    """Triton kernels on a GPU, and their NumPy reference on a CPU."""

    shape: PassShape

    @abstractmethod
    def launches(self, gpu: Target) -> list[Launch]: ...

    @abstractmethod
    def run_reference(self, find: Lookup, spans: Sequence[Span]) -> None: ...

    def with_own_work_lists(self, launches: list[Launch], gpu: Target) -> list[Launch]:
        """Point a planner's launches at the work lists of this op's pass."""
        if not self.proposal:
            return launches
        work_lists = self.model.planner(self.layer, gpu).input_sizes(max_tokens=1, max_spans=1)

        def own(value: Any) -> Any:
            return PROPOSAL + value if value in work_lists else value

        return [
            launch._replace(arguments={key: own(x) for key, x in launch.arguments.items()})
            for launch in launches
        ]


@dataclass(frozen=True, kw_only=True)
class Attend(KernelOp):
    """Paged attention, or the gated delta rule in a recurrent layer. Both update the cache."""

    # If this is False, attention is bidirectional within a span, or in a mixed step within a crop.
    causal: bool = True

    def launches(self, gpu: Target) -> list[Launch]:
        options: dict[str, Any] = {} if self.causal else {"causal": False}
        launches = self.model.planner(self.layer, gpu).launches(
            self.model.caches[self.layer].layer,
            self.shape.num_tokens,
            self.shape.max_spans,
            self.shape.mode,
            span_tokens=self.shape.span_tokens,
            **options,
        )
        return self.with_own_work_lists(launches, gpu)

    @np.errstate(over="ignore")  # The sampler reports what is not finite.
    def run_reference(self, find: Lookup, spans: Sequence[Span]) -> None:
        cache = self.model.caches[self.layer]
        result = cache.run_reference(find, spans, self.shape.mode, self.causal)
        find("attended")[:] = result.reshape(len(result), -1)


@dataclass(frozen=True)
class Prepare:
    """Fill in the step's inputs. The slots give the tokens and positions that the host lacks."""


@dataclass(frozen=True)
class SampleTokens:
    num_rows: int


@dataclass(frozen=True)
class Accept:
    """Keep the drafts that the target confirmed, and write the drafter's inputs.

    Those are `drafter.tokens`, and in `proposal.rows` each proposing sequence's last valid token.
    """

    max_spans: int
    shift: int  # With 1, the drafter gets the token after each position instead of the one at it.


@dataclass(frozen=True)
class PrepareProposal:
    """Fill in the tokens and positions for one pass of the drafter."""

    num_sequences: int
    slot_index: int = 0  # This picks the slot's last token (0) or one of its drafts (1, 2, ...).
    shift: int = 0  # The token runs this many positions before its own.
    tokens_per_sequence: int = 1  # Mask tokens follow the first one.
    mask_token: int = 0


@dataclass(frozen=True)
class SampleDrafts:
    """Draw drafts from the drafter's logits, with the noise that the target will use.

    A sequence's rows of logits give the slot's tokens from `first_index` on. The row for index 0
    is skipped, as that token is no draft.
    """

    num_sequences: int
    first_index: int
    rows_per_sequence: int = 1


@dataclass(frozen=True)
class StoreTokens:
    """Write the step's token ids into the n-gram drafter's cache."""

    max_spans: int


@dataclass(frozen=True)
class MatchNgrams:
    num_sequences: int
    num_drafts: int


@dataclass(frozen=True)
class RunExport:
    """The whole forward pass of a model that is no engine folder, such as a user's ONNX file."""


SlotOp = (
    Prepare | SampleTokens | Accept | PrepareProposal | SampleDrafts | StoreTokens | MatchNgrams
)
Op = RunSubgraph | KernelOp | SlotOp | RunExport
