"""The sampling kernels' memory, and the ring in which their samples reach the host."""

from collections.abc import Sequence

import numpy as np

from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.programs import Module
from trtgen.executor.cuda.staging import WORD, StagingBuffer, StepInputs
from trtgen.executor.limits import Limits
from trtgen.executor.memory_plan import LOGIT_BYTES, PENALTY_BYTES, scores_bytes
from trtgen.kernels.sampling.sampler import Masks, Penalties, Sample, mask_words
from trtgen.kernels.sampling.source import (
    EXCHANGE_BYTES,
    MAX_TEAM_BLOCKS,
    ROW,
    ROW_POSITION,
    ROW_RESULT,
    ROW_TARGET,
    SAMPLE,
    SAMPLE_TIME_AND_TOKEN,
    SAMPLE_WITH_TOP,
    THREADS,
)
from trtgen.kernels.span import Span

WantedLogprobs = list[int | None]  # The option `logprobs` for each sample of a step.
CLOCK_MASK = 2**52 - 1  # A float holds this many bits of the GPU's nanoseconds exactly.


def sampler_input_sizes(vocabulary: int, limits: Limits) -> dict[str, int]:
    return {"sample_rows": limits.max_rows * ROW.size // WORD, "penalties": 2 + 3 * vocabulary}


class CudaSampler:
    """Launches the sampling kernels, and reads their samples from a ring buffer.

    Each step in flight has an *entry* of the ring, with room for `max_rows` samples.
    """

    def __init__(
        self,
        gpu: Gpu,
        module: Module,
        staging: StagingBuffer,
        limits: Limits,
        vocabulary: int,
        logits_width: int,  # A drafter's rows of logits may be wider than the vocabulary.
        num_entries: int,
        workspace: int | None,  # Without the plans' working memory, the scores get their own.
    ) -> None:
        self._gpu = gpu
        self._module = module
        self._staging = staging
        self._max_rows = max_rows = limits.max_rows
        self.rows = staging.addresses["sample_rows"]
        self.logits = gpu.zeros(max_rows * logits_width * LOGIT_BYTES)
        self.scores = workspace or gpu.zeros(scores_bytes(limits, vocabulary))
        self.exchanges = gpu.zeros(max_rows * EXCHANGE_BYTES)
        self.penalties = gpu.zeros(limits.max_batch * vocabulary * PENALTY_BYTES)
        self.sampled = gpu.zeros(max_rows * WORD)
        self.ring, self._ring_bytes = gpu.pinned(num_entries * max_rows * SAMPLE.size)

        self._mask_size = mask_words(vocabulary) * WORD
        self._host_masks, self._host_mask_bytes = gpu.pinned(max_rows * self._mask_size)
        self._masks = gpu.zeros(max_rows * self._mask_size)
        self._last_masks: Masks = {}

    def launch_teams(self, module: Module, name: str, num_rows: int, *arguments: int) -> None:
        """Queue a kernel that has a team of thread blocks for each row of logits."""
        team = max(1, min(MAX_TEAM_BLOCKS, self._gpu.target.multiprocessors // num_rows))
        module.launch(name, (team, num_rows), THREADS, *arguments, cooperative=team > 1)

    def sample(self, num_rows: int) -> None:
        self.launch_teams(
            self._module,
            "sample",
            num_rows,
            self.rows,
            self.logits,
            self.scores,
            self.exchanges,
            self.penalties,
            self._staging.slots,
            self.ring,
            self.sampled,
            self._masks,
        )

    def sample_masked(self, num_rows: int) -> None:
        """Queue the kernels that read a packet of rows, copy the masks, and sample."""
        self._staging.prepare()
        grid = -(-self._mask_size // (WORD * THREADS)), num_rows
        self._module.launch("copy_masks", grid, THREADS, self.rows, self._host_masks, self._masks)
        self.sample(num_rows)

    def set_masks(self, masks: Masks) -> None:
        """Write the masks for the next `sample_masked`. No queued step may need the last ones."""
        last_masks = self._last_masks
        self._last_masks = {}  # If Ctrl-C interrupts this, all masks are written again next time.
        size = self._mask_size
        for row, mask in masks.items():
            if mask is not last_masks.get(row):
                self._host_mask_bytes[row * size : (row + 1) * size] = mask
        self._last_masks = dict(masks)

    def store_penalties(self) -> None:
        """Queue the kernels that read a packet from `penalty_inputs`, and store it in its slot."""
        self._staging.prepare()
        given = self._staging.addresses["penalties"]
        self._module.launch("store_penalties", (1,), THREADS, given, self.penalties)

    def penalty_inputs(self, slot: int, penalties: Penalties) -> StepInputs:
        header = np.array([slot, len(penalties)], np.int32)
        return {"penalties": header.tobytes() + penalties.tobytes()}

    def pack_rows(self, spans: Sequence[Span], entry: int) -> tuple[bytes, WantedLogprobs]:
        """Describe each row of logits to the kernel. This runs once for every token."""
        first_result = entry * self._max_rows
        # Nearly every span decodes one token, and those spans come first.
        rows: list[bytes] = []
        for result, span in enumerate(spans, first_result):
            if span.num_samples != 1 or len(span.tokens) != 1 or span.targets:
                break
            in_slot = span.tokens[0] < 0
            position = 1 if in_slot else span.start + 1
            packed = span.sampler.packed
            row = ROW.pack(position, result, span.slot, in_slot, True, span.masked, -1, packed)
            rows.append(row)
        wanted = [span.sampler.params.logprobs for span in spans[: len(rows)]]

        for span in spans[len(rows) :]:
            in_slot = span.tokens[0] < 0
            sampler = span.sampler
            last = len(span.tokens) if in_slot else span.start + len(span.tokens)
            position = last - span.num_samples + 1
            while position <= last:
                row = ROW.pack(
                    position,
                    first_result + len(wanted),
                    span.slot,
                    in_slot,
                    span.num_samples == 1,
                    span.masked,
                    -1,
                    sampler.packed,
                )
                if span.targets:
                    rows.append(_scoring_rows(row, span.targets))
                    wanted += [sampler.params.logprobs] * span.num_samples
                    break
                rows.append(row)
                wanted.append(sampler.params.logprobs)
                position += 1
        return b"".join(rows), wanted

    def read(self, entry: int, wanted: WantedLogprobs) -> list[Sample]:
        start = entry * self._max_rows * SAMPLE.size
        results = self._ring_bytes[start : start + len(wanted) * SAMPLE.size]
        samples = [
            Sample(token, (nanoseconds & CLOCK_MASK) * 1e-9)
            for nanoseconds, token in SAMPLE_TIME_AND_TOKEN.iter_unpack(results)
        ]
        if wanted.count(None) == len(wanted):
            return samples
        for row, count in enumerate(wanted):
            if count is not None:
                _, _, logprob, *top = SAMPLE_WITH_TOP[count].unpack_from(results, row * SAMPLE.size)
                samples[row].logprob = logprob
                samples[row].top_logprobs = dict(zip(top[:count], top[count:]))  # noqa: B905
        return samples


def _scoring_rows(first_row: bytes, targets: Sequence[int]) -> bytes:
    """Derive all rows of a span that scores a prompt from its first row."""
    words = np.tile(np.frombuffer(first_row, np.int32), (len(targets), 1))
    words[:, [ROW_POSITION, ROW_RESULT]] += np.arange(len(targets), dtype=np.int32)[:, None]
    words[:, ROW_TARGET] = targets
    return words.tobytes()
