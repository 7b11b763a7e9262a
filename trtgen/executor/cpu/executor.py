"""The CPU executor. It interprets a step's stages as soon as the step is submitted."""

import time
from collections import defaultdict, deque
from statistics import median

from trtgen import host
from trtgen.executor.cpu.interpreter import StepInterpreter
from trtgen.executor.cpu.runner import CpuRunner
from trtgen.executor.limits import Limits
from trtgen.executor.protocol import drafter_info
from trtgen.kernels.sampling.reference import PenaltyState
from trtgen.kernels.sampling.sampler import Masks
from trtgen.kernels.slots.reference import Slot
from trtgen.step.batch import Batch, StepOutput
from trtgen.step.shape import shape_of
from trtgen.step.stages import Stage

# Nothing is padded on a CPU, so these sizes only bound a step and its checks.
SIZES = (1, 8, 64, 128, 256, 512, 1024)


class CpuExecutor:
    device = "cpu"
    depth = 1  # Running ahead would only delay tokens.

    def __init__(self, model: CpuRunner) -> None:
        self.model = model
        self.vocabulary = model.vocabulary
        self.limits = model.limits
        self.encoder = model.encoder
        self.adapters = model.adapters
        self._slots: defaultdict[int, Slot] = defaultdict(Slot)
        self._outputs: deque[StepOutput] = deque()
        # The step that is running, and the stages that it has left.
        self._step: StepInterpreter | None = None
        self._stages: deque[Stage] = deque()
        self._step_seconds = 0.0
        self._step_cost = 1.0
        # Each of the latest steps gives an estimate of the time of a one-token step.
        self._token_seconds = deque([1e-3], maxlen=5)

    def free_bytes(self) -> int:
        return host.free_memory()

    def start(self, limits: Limits) -> None:
        self.limits = limits
        self.drafter = drafter_info(self.model.drafter, limits)
        self.model.allocate(limits)

    def submit(self, batch: Batch) -> None:
        for slot, penalties in batch.penalties.items():
            self._slots[slot].penalties = PenaltyState(self.vocabulary, penalties)
        if self.encoder:
            self.encoder.encode(batch.encodes)
        shape = shape_of(batch)
        self._step = StepInterpreter(batch, self.model, self._slots)
        self._stages = deque(self.model.stages(shape))
        self._step_seconds = 0.0
        self._step_cost = _cost(shape.forward.num_tokens)
        self._run_stages(stop_before="sample")
        if not batch.masked:
            self.sample({})

    def sample(self, masks: Masks) -> None:
        assert self._step
        self._step.masks = masks
        self._run_stages(stop_before="accept")
        self._token_seconds.append(self._step_seconds / self._step_cost)
        if self._stages:
            self._run_stages()
        self._outputs.append(self._step.output)

    def collect(self) -> StepOutput:
        return self._outputs.popleft()

    def ready(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def seconds(self, num_tokens: int, num_pairs: int = 0) -> float:
        return median(self._token_seconds) * _cost(num_tokens)  # One step may have been late.

    def speculative_seconds(self, num_sequences: int, num_drafts: int) -> float:
        assert self.model.drafter
        num_tokens = num_sequences * (1 + num_drafts)
        passes = 1 + self.model.drafter.num_passes(num_drafts)
        drafting = passes * self.model.drafter.relative_size * self.seconds(num_sequences)
        return self.seconds(num_tokens) + drafting

    def drafts(self, slot: int) -> list[int]:
        state = self._slots[slot]
        return state.tokens[1 : 1 + state.num_drafts]

    def extra_scoring_rows(self) -> int:
        return 0  # More rows would take more memory for logits, and save no time.

    def scoring_seconds(self, num_rows: int, num_logprobs: int) -> float:
        return 0  # `seconds` follows the latest steps, whatever they did.

    def reset(self) -> None:
        self._outputs.clear()
        self._step = None

    def close(self) -> None:
        self._step = None
        self._stages.clear()
        self.encoder = None
        self.adapters = None
        vars(self).pop("model", None)

    def _run_stages(self, stop_before: str | None = None) -> None:
        assert self._step
        started = time.perf_counter()
        while self._stages and self._stages[0].name != stop_before:
            for op in self._stages.popleft().ops:
                self._step.run(op)
        self._step_seconds += time.perf_counter() - started


def _cost(num_tokens: int) -> float:
    """Estimate a step's time, in one-token steps. For more tokens, matmuls repack the weights."""
    return 1 if num_tokens == 1 else 2 + num_tokens / 16
