"""Reading a sequence's samples as chunks, and then as a result."""

from itertools import pairwise

from trtgen.core.sequence import Sequence
from trtgen.errors import TrtgenError
from trtgen.kernels.sampling.sampler import Sample
from trtgen.outputs import Chunk, FinishReason, Result, Timings
from trtgen.reporting import traced
from trtgen.text.stream import StopStrings
from trtgen.text.tokenizer import Tokenizer

FORGOTTEN = Sample(0, 0.0), 0.0


class OutputQueue:
    def __init__(self, sequence: Sequence, tokenizer: Tokenizer, started: float) -> None:
        self.sequence, self._samples = sequence, sequence.samples
        self.finish_reason: FinishReason | None = None if sequence.limit else "length"
        self.error: TrtgenError | None = None  # which ended it instead
        self._started = started
        self._detokenizer = tokenizer.detokenizer(sequence.prompt)
        self._stops = StopStrings(sequence.params.stop)
        self._texts: list[str] = []

    @property
    def finished(self) -> bool:
        return bool(self.finish_reason or self.error)

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def ready(self) -> bool:
        return len(self._texts) < len(self._samples) and not self.finished

    @property
    def arrival(self) -> float:
        """When the token that was read last reached the host."""
        return self._samples[len(self._texts) - 1][1]

    @traced("detokenize")
    def read(self) -> Chunk:
        index = len(self._texts)
        sample, _ = self._samples[index]
        ending = self.sequence.ending(index + 1)
        if ending == "not finite":
            raise not_finite(len(self.sequence.prompt) + index - 1)
        text = "" if ending == "stop" else self._detokenizer.push(sample.token)
        if ending:
            text += self._detokenizer.flush()
        text = self._stops.push(text, last=ending is not None)
        self.finish_reason = "stop" if self._stops.found else ending
        self._texts.append(text)
        return Chunk(
            text,
            sample.token,
            sample.device_time,
            self.finish_reason,
            sample.logprob,
            sample.top_logprobs,
        )

    def take(self) -> Chunk:
        """`read`, keeping only the text. Neither `result` nor a Loop can use the sequence then."""
        chunk = self.read()
        self._samples[len(self._texts) - 1] = FORGOTTEN
        return chunk

    def catch_up(self) -> None:
        """Read all that has arrived. An error is kept, so that it stops no other request."""
        try:
            while self.ready():
                self.read()
        except TrtgenError as error:
            self.error = error

    def result(self) -> Result:
        if self.error:
            raise self.error
        assert self.finish_reason
        sequence, read = self.sequence, self._samples[: len(self._texts)]
        samples, arrivals = [sample for sample, _ in read], [arrival for _, arrival in read]
        timings = Timings(
            time_to_first_token=arrivals[0] - self._started if arrivals else None,
            gaps=[b - a for a, b in pairwise(arrivals)],
            device_gaps=[b.device_time - a.device_time for a, b in pairwise(samples)],
            acceptance_rate=sequence.accepted / sequence.proposed if sequence.proposed else None,
        )
        wanted = sequence.params.logprobs is not None
        return Result(
            text=self.text,
            token_ids=[sample.token for sample in samples],
            finish_reason=self.finish_reason,
            prompt_tokens=len(sequence.prompt),
            cached_tokens=sequence.cached_tokens,
            timings=timings,
            logprobs=[sample.logprob or 0.0 for sample in samples] if wanted else None,
            top_logprobs=[sample.top_logprobs or {} for sample in samples] if wanted else None,
        )


def not_finite(position: int) -> TrtgenError:
    return TrtgenError(
        f"The model gave a logit that is not finite at position {position}. If the engine is "
        "float16, build it with dtype bfloat16 or float32. `trtgen verify` finds the layer."
    )
