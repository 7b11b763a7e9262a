"""The sampling kernels' memory, and the ring in which their results reach the host."""

from collections.abc import Sequence

from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.inbox import WORD, Inbox, Message
from trtgen.executor.cuda.programs import Module
from trtgen.executor.limits import Limits
from trtgen.kernels.sampling.layout import EXCHANGE_BYTES, PARTS, ROW, SAMPLE, SAMPLE_START, THREADS
from trtgen.kernels.sampling.sampler import Adjustments, Sample
from trtgen.kernels.span import Span
from trtgen.sampling_params import MAX_LOGPROBS

Expected = list[int | None]  # for each sample of a step, its option `logprobs`


def sampler_sections(vocabulary: int, limits: Limits) -> dict[str, int]:
    return {"samples": limits.max_rows * ROW.size // WORD, "adjustments": 2 + 3 * vocabulary}


class CudaSampler:
    """The ring has a place for each of `steps` steps."""

    def __init__(
        self, gpu: Gpu, module: Module, inbox: Inbox, vocabulary: int, limits: Limits, steps: int
    ) -> None:
        self._gpu, self._module, self._inbox, self._rows = gpu, module, inbox, limits.max_rows
        self.logits, scores = (gpu.zeros(self._rows * vocabulary * 4) for _ in range(2))
        self._adjustments = gpu.zeros(limits.max_batch * vocabulary * 8)
        ring, self._ring = gpu.pinned(steps * self._rows * SAMPLE.size)
        self._arguments = (
            *(inbox.at["samples"], inbox.at["tokens"], self.logits, scores),
            *(gpu.zeros(self._rows * EXCHANGE_BYTES), self._adjustments, inbox.last_sampled, ring),
        )

    def sample(self, rows: int) -> None:
        """Queue the kernel for a bucket of rows."""
        parts = max(1, min(PARTS, self._gpu.target.multiprocessors // rows))
        self._module.launch("sample", (parts, rows), THREADS, *self._arguments, together=parts > 1)

    def adjust(self) -> None:
        """Queue the kernels that take the message of `adjusting`."""
        self._inbox.fetch()
        self._module.launch(
            "adjust", (1,), THREADS, self._inbox.at["adjustments"], self._adjustments
        )

    def adjusting(self, slot: int, adjustments: Adjustments) -> Message:
        start = b"".join(n.to_bytes(WORD, "little") for n in (slot, len(adjustments)))
        return {"adjustments": start + adjustments.tobytes()}

    def sampling(self, spans: Sequence[Span], place: int) -> tuple[Message, Expected]:
        rows: list[bytes] = []
        expected: Expected = []
        end, first = 0, place * self._rows
        for span in spans:
            count, sampler = len(span.tokens), span.sampler
            end += count
            for behind in range(span.samples - 1, -1, -1):
                position, result = span.start + count - behind, first + len(rows)
                drafts = span.samples - 1 - behind if span.samples > 1 else -1
                rows.append(
                    ROW.pack(position, result, span.slot, drafts, end - behind, sampler.packed)
                )
                expected.append(sampler.params.logprobs)
        return {"samples": b"".join(rows)}, expected

    def read(self, place: int, expected: Expected) -> list[Sample]:
        samples, at = [], place * self._rows * SAMPLE.size
        for count in expected:
            nanoseconds, token = SAMPLE_START.unpack_from(self._ring, at)
            sample = Sample(token, nanoseconds % 2**52 * 1e-9)
            if count is not None:
                _, _, logprob, *best = SAMPLE.unpack_from(self._ring, at)
                top = dict(zip(best[:count], best[MAX_LOGPROBS:], strict=False))
                sample = Sample(token, sample.device_time, logprob, top)
            samples.append(sample)
            at += SAMPLE.size
        return samples
