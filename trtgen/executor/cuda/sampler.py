"""The sampling kernels' memory, and the ring in which their results reach the host."""

from collections.abc import Sequence

import numpy as np

from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.inbox import WORD, Inbox, Message
from trtgen.executor.cuda.programs import Module
from trtgen.executor.limits import Limits
from trtgen.kernels.sampling.layout import (
    EXCHANGE_BYTES,
    PARTS,
    ROW,
    ROW_COUNTERS,
    ROW_TARGET,
    SAMPLE,
    SAMPLE_START,
    SAMPLE_WITH,
    THREADS,
)
from trtgen.kernels.sampling.sampler import Masks, Penalties, Sample, mask_words
from trtgen.kernels.span import Span, flatten

Expected = list[int | None]  # for each sample of a step, its option `logprobs`
CLOCK_BITS = 2**52 - 1  # of the GPU's nanoseconds, so that a float holds them all


def sampler_sections(vocabulary: int, limits: Limits) -> dict[str, int]:
    return {"samples": limits.max_rows * ROW.size // WORD, "adjustments": 2 + 3 * vocabulary}


class CudaSampler:
    """The ring has `places` of `max_rows` results. A wide step fills several in a row."""

    def __init__(
        self, gpu: Gpu, module: Module, inbox: Inbox, vocabulary: int, limits: Limits, places: int
    ) -> None:
        self._gpu, self._module, self._inbox, self._rows = gpu, module, inbox, limits.max_rows
        self.logits, scores = (gpu.zeros(self._rows * vocabulary * 4) for _ in range(2))
        self._adjustments = gpu.zeros(limits.max_batch * vocabulary * 8)
        ring, self._ring = gpu.pinned(places * self._rows * SAMPLE.size)
        self._mask_words = words = mask_words(vocabulary)
        on_host, self._masks = gpu.pinned(self._rows * words * WORD)
        self._last_masks: Masks = {}
        masks = gpu.zeros(self._rows * words * WORD)
        self._mask_arguments = inbox.at["samples"], on_host, masks
        self._arguments = (
            *(inbox.at["samples"], inbox.at["tokens"], self.logits, scores),
            *(gpu.zeros(self._rows * EXCHANGE_BYTES), self._adjustments, inbox.last_sampled, ring),
            masks,
        )

    def sample(self, rows: int) -> None:
        """Queue the kernel for a bucket of rows."""
        parts = max(1, min(PARTS, self._gpu.target.multiprocessors // rows))
        self._module.launch("sample", (parts, rows), THREADS, *self._arguments, together=parts > 1)

    def sample_masked(self, rows: int) -> None:
        """Queue the kernels that take the message of `postponed`, and the masks."""
        self._inbox.fetch()
        grid = -(-self._mask_words // THREADS), rows
        self._module.launch("fetch_masks", grid, THREADS, *self._mask_arguments)
        self.sample(rows)

    def postponed(self, spans: Sequence[Span], sampling: Message) -> Message:
        """`sampling` as a message of its own. Penalties read the drafts among a step's tokens."""
        if any(span.num_samples > 1 and span.sampler.has_penalties for span in spans):
            return {"tokens": flatten(spans).tokens, **sampling}
        return sampling

    def set_masks(self, masks: Masks) -> None:
        """No step that is queued may still need the last ones."""
        size = self._mask_words * WORD
        last, self._last_masks = self._last_masks, {}  # after Ctrl-C, all are written again
        for row, mask in masks.items():
            if mask is not last.get(row):
                self._masks[row * size : (row + 1) * size] = mask
        self._last_masks = dict(masks)

    def adjust(self) -> None:
        """Queue the kernels that take the message of `adjusting`."""
        self._inbox.fetch()
        self._module.launch(
            "adjust", (1,), THREADS, self._inbox.at["adjustments"], self._adjustments
        )

    def adjusting(self, slot: int, penalties: Penalties) -> Message:
        start = b"".join(n.to_bytes(WORD, "little") for n in (slot, len(penalties)))
        return {"adjustments": start + penalties.tobytes()}

    def sampling(self, spans: Sequence[Span], place: int) -> tuple[Message, Expected]:
        rows: list[bytes] = []
        expected: Expected = []
        end, first = 0, place * self._rows
        for span in spans:
            count, sampler, behind = len(span.tokens), span.sampler, span.num_samples
            end += count
            while (behind := behind - 1) >= 0:
                row = ROW.pack(
                    span.start + count - behind,
                    first + len(expected),
                    span.slot,
                    span.num_samples - 1 - behind if span.num_samples > 1 else -1,
                    end - behind,
                    span.masked,
                    -1,
                    sampler.packed,
                )
                if span.targets:
                    rows.append(_scored_rows(row, span.targets))
                    expected += [sampler.params.logprobs] * span.num_samples
                    break
                rows.append(row)
                expected.append(sampler.params.logprobs)
        return {"samples": b"".join(rows)}, expected

    def part(self, sampling: Message, first: int) -> Message:
        """As many of its rows as the kernel takes at once."""
        return {"samples": sampling["samples"][first * ROW.size : (first + self._rows) * ROW.size]}

    def read(self, place: int, expected: Expected) -> list[Sample]:
        first, size = place * self._rows, SAMPLE.size
        results = self._ring[first * size : (first + len(expected)) * size]
        samples = [
            Sample(token, (nanoseconds & CLOCK_BITS) * 1e-9)
            for nanoseconds, token in SAMPLE_START.iter_unpack(results)
        ]
        for row, count in enumerate(expected):
            if count is not None:
                sample, best = samples[row], SAMPLE_WITH[count].unpack_from(results, row * size)
                sample.logprob = best[2]
                sample.top_logprobs = dict(zip(best[3 : 3 + count], best[3 + count :]))  # noqa: B905
        return samples


def _scored_rows(first: bytes, targets: Sequence[int]) -> bytes:
    """All rows of a span, from its first."""
    words = np.tile(np.frombuffer(first, np.int32), (len(targets), 1))
    words[:, ROW_COUNTERS] += np.arange(len(targets), dtype=np.int32)[:, None]
    words[:, ROW_TARGET] = targets
    return words.tobytes()
