"""What the CUDA executor asks of the model that it runs."""

from typing import Protocol, runtime_checkable

from trtgen.engine.compiler import Recipe
from trtgen.executor.cuda.adapters import CudaAdapterMemory
from trtgen.executor.cuda.programs import Programs
from trtgen.executor.cuda.sampler import CudaSampler
from trtgen.executor.cuda.staging import StagingBuffer
from trtgen.executor.limits import Limits
from trtgen.executor.protocol import Runner
from trtgen.kernels.sampling.source import sampling_source
from trtgen.kernels.slots.source import PREPARE_SOURCE
from trtgen.step.batch import Batch


def step_recipes(vocabulary: int) -> dict[str, Recipe]:
    """Return the kernels that the executor needs among a runner's programs."""
    return {"prepare": PREPARE_SOURCE, "sample": sampling_source(vocabulary)}


class CudaRunner(Runner, Protocol):
    """A model on a GPU: an engine folder, or a user's own ONNX file or plan (an export).

    Its methods are called with the GPU's context current, except `check`.
    """

    programs: Programs
    input_sizes: dict[str, int]
    # The cost of attention for one query and one key, as a share of a token's cost.
    attention_share: float

    @property
    def adapters(self) -> CudaAdapterMemory | None: ...

    def capture(self, limits: Limits, staging: StagingBuffer, sampler: CudaSampler) -> None:
        """Make the KV cache, and the graphs of all steps."""

    def launch(self, batch: Batch, sample_rows: bytes) -> None:
        """Send a step's inputs, and launch all of its stages."""


@runtime_checkable
class StagedRunner(Protocol):
    """A runner that can launch a step in two parts: up to its sampler, and the rest.

    The runner of an export is not one, as it has no stages after the sampler.
    """

    workspace: int  # The sampler may keep its scores here, as no plan runs while it samples.

    def launch_until_sampled(self, batch: Batch, sample_rows: bytes) -> None: ...

    def sample_again(self, rows: list[int], sample_rows: bytes) -> None:
        """Run the lm_head and the sampler for more of the last step's tokens."""

    def launch_rest(self) -> None:
        """Launch the stages that accept and propose drafts, if the last step has them."""

    def drafts(self, slot: int) -> list[int]: ...
