"""Reading a request's draws as chunks, and then as a result."""

from itertools import pairwise

from trtgen.errors import TrtgenError
from trtgen.outputs import Chunk, FinishReason, Result, Timings
from trtgen.reporting import traced
from trtgen.runtime.request import Request
from trtgen.text.stream import StopStrings
from trtgen.text.tokenizer import Tokenizer


class Reader:
    def __init__(self, request: Request, tokenizer: Tokenizer, started: float) -> None:
        self.request = request
        self.finish_reason: FinishReason | None = None if request.limit else "length"
        self.error: TrtgenError | None = None  # which ended it instead
        self._started = started
        self._detokenizer = tokenizer.detokenizer(request.prompt)
        self._stops = StopStrings(request.options.stop)
        self._texts: list[str] = []

    @property
    def finished(self) -> bool:
        return bool(self.finish_reason or self.error)

    def ready(self) -> bool:
        return not self.finished and len(self._texts) < len(self.request.draws)

    @property
    def arrival(self) -> float:
        """When the token that was read last reached the host."""
        return self.request.draws[len(self._texts) - 1][1]

    @traced("detokenize")
    def read(self) -> Chunk:
        index = len(self._texts)
        draw, _ = self.request.draws[index]
        ending = self.request.ending(index + 1)
        if ending == "not finite":
            raise not_finite(len(self.request.prompt) + index - 1)
        text = "" if ending == "stop" else self._detokenizer.push(draw.token)
        if ending:
            text += self._detokenizer.flush()
        text = self._stops.push(text, last=ending is not None)
        self.finish_reason = "stop" if self._stops.found else ending
        self._texts.append(text)
        return Chunk(
            text, draw.token, draw.device_time, self.finish_reason, draw.logprob, draw.top_logprobs
        )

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
        draws = [draw for draw, _ in self.request.draws[: len(self._texts)]]
        arrivals = [arrival for _, arrival in self.request.draws[: len(draws)]]
        proposed = self.request.proposed
        timings = Timings(
            time_to_first_token=arrivals[0] - self._started if arrivals else None,
            gaps=[b - a for a, b in pairwise(arrivals)],
            device_gaps=[b.device_time - a.device_time for a, b in pairwise(draws)],
            acceptance_rate=self.request.accepted / proposed if proposed else None,
        )
        wanted = self.request.options.logprobs is not None
        return Result(
            text="".join(self._texts),
            token_ids=[draw.token for draw in draws],
            finish_reason=self.finish_reason,
            prompt_tokens=len(self.request.prompt),
            cached_tokens=self.request.reused,
            timings=timings,
            logprobs=[draw.logprob or 0.0 for draw in draws] if wanted else None,
            top_logprobs=[draw.top_logprobs or {} for draw in draws] if wanted else None,
        )


def not_finite(position: int) -> TrtgenError:
    return TrtgenError(
        f"The model gave a logit that is not finite at position {position}. If the engine is "
        "float16, build it with dtype bfloat16 or float32. `trtgen verify` finds the layer."
    )
