"""Reading a sequence's samples as chunks, and then as a result."""

from itertools import pairwise

from trtgen.core.sequence import Sequence
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.inputs.chat_template import ChatIds
from trtgen.inputs.tokenizer import Tokenizer
from trtgen.kernels.sampling.sampler import DEAD_END, NOT_FINITE, Sample
from trtgen.outputs import Chunk, FinishReason, Result, Timings, ToolCall, ToolCallDelta
from trtgen.parsing.detokenizer import StopStrings
from trtgen.parsing.parser import AnswerParser, Parts
from trtgen.reporting import traced

FORGOTTEN = Sample(0, 0.0)


class OutputQueue:
    def __init__(self, sequence: Sequence, tokenizer: Tokenizer, started: float) -> None:
        self.sequence, self._samples = sequence, sequence.samples
        self.finish_reason: FinishReason | None = "length" if sequence.finished else None
        self.error: TrtgenError | None = None  # which ended it instead
        self.reasoning_tokens = 0  # up to the last that gave reasoning
        self._started = started
        self._only_scores = not sequence.limit
        # A chat's answer may be tidied, which could break a grammar or put a bad word together.
        context = list(sequence.prompt) if sequence.params.masked else sequence.prompt
        self._detokenizer = tokenizer.detokenizer(context)
        self._stops = StopStrings(sequence.params.stop) if sequence.params.stop else None
        answer = sequence.prompt.answer if isinstance(sequence.prompt, ChatIds) else None
        self._parser = AnswerParser(answer) if answer else None
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._deltas: list[list[ToolCallDelta]] = []  # for each call

    @property
    def finished(self) -> bool:
        return bool(self.finish_reason or self.error)

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def reasoning(self) -> str | None:
        return "".join(self._thoughts) or None

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [
            ToolCall(call[0].id or "", call[0].name or "", "".join(d.arguments for d in call))
            for call in self._deltas
        ]

    def ready(self) -> bool:
        """Whether there is a chunk to read, or the scores of a request that gets no chunks."""
        if self._only_scores:
            return self.sequence.finished and not self.finished
        return len(self._texts) < len(self._samples) and not (self.finish_reason or self.error)

    @property
    def arrival(self) -> float:
        """When the token that was read last reached the host."""
        return self.sequence.arrivals[len(self._texts) - 1]

    @traced("detokenize")
    def read(self) -> Chunk:
        index = len(self._texts)
        sample = self._samples[index]
        ending = self.sequence.ending(index + 1)
        if ending == "error":
            raise self._failure(sample.token, index)
        text = "" if ending == "stop" else self._detokenizer.push(sample.token)
        if ending:
            text += self._detokenizer.flush()
        self.finish_reason, reasoning = ending, ""
        calls: tuple[ToolCallDelta, ...] = ()
        if self._parser:
            token = None if ending == "stop" else sample.token
            text, reasoning, calls = self._parse(self._parser, token, text)
        if self._stops:
            text = self._stops.push(text, self.finish_reason is not None)
            if self._stops.found:
                self.finish_reason = "stop"
        if self._deltas and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"
        self._texts.append(text)
        return Chunk(
            text,
            sample.token,
            sample.device_time,
            self.finish_reason,
            sample.logprob,
            sample.top_logprobs,
            reasoning,
            calls,
        )

    def _parse(self, parser: AnswerParser, token: int | None, text: str) -> Parts:
        parts = parser.push(token, text, self.finish_reason is not None)
        self._thoughts.append(parts.reasoning)
        if parts.reasoning:
            self.reasoning_tokens = len(self._thoughts)
        for delta in parts.calls:
            if delta.id:
                self._deltas.append([])
            self._deltas[delta.index].append(delta)
        if parser.ended and self.finish_reason != "length":
            self.finish_reason = "stop"
        if parser.idle:
            self._parser = None
        return parts

    def take(self) -> Chunk:
        """`read`, keeping no sample. Neither `result` nor a Loop can use the sequence then."""
        chunk = self.read()
        self._samples[len(self._texts) - 1] = FORGOTTEN
        return chunk

    def catch_up(self) -> None:
        """Read all that has arrived. An error is kept, so that it stops no other request."""
        try:
            while self.ready():
                if self._samples:
                    self.read()
                else:
                    self.finish_reason = "length"
        except TrtgenError as error:
            self.error = error

    def result(self) -> Result:
        if self.error:
            raise self.error
        assert self.finish_reason
        sequence, read = self.sequence, len(self._texts)
        samples, arrivals = sequence.samples[:read], sequence.arrivals[:read]
        timings = Timings(
            time_to_first_token=arrivals[0] - self._started if arrivals else None,
            gaps=[b - a for a, b in pairwise(arrivals)],
            device_gaps=[b.device_time - a.device_time for a, b in pairwise(samples)],
            acceptance_rate=sequence.accepted / sequence.proposed if sequence.proposed else None,
        )
        wanted = sequence.params.logprobs is not None
        scored, scores = sequence.params.prompt_logprobs is not None, sequence.scores
        return Result(
            text=self.text,
            token_ids=[sample.token for sample in samples],
            finish_reason=self.finish_reason,
            prompt_tokens=len(sequence.prompt),
            cached_tokens=sequence.cached_tokens,
            timings=timings,
            logprobs=[sample.logprob or 0.0 for sample in samples] if wanted else None,
            top_logprobs=[sample.top_logprobs or {} for sample in samples] if wanted else None,
            reasoning=self.reasoning,
            tool_calls=self.tool_calls,
            prompt_logprobs=[None, *(score.logprob for score in scores)] if scored else None,
            prompt_top_logprobs=[None, *(s.top_logprobs for s in scores)] if scored else None,
        )

    def _failure(self, kind: int, index: int) -> TrtgenError:
        if kind == NOT_FINITE:
            return not_finite(len(self.sequence.prompt) - self.sequence.unscored + index - 1)
        if kind == DEAD_END:
            return ArgumentError(
                f"No token is allowed after {self.text[-80:]!r}. The answer is not complete, and "
                "the grammar, bad_words or stop_token_ids rule out every way to go on."
            )
        return ArgumentError(
            f"After {self.text[-80:]!r}, the grammar has no way to go on, or too many to search. "
            "Make it simpler or less ambiguous."
        )


def not_finite(position: int) -> TrtgenError:
    return TrtgenError(
        f"The model gave a logit that is not finite at position {position}. If the engine is "
        "float16, build it with dtype bfloat16 or float32. `trtgen verify` finds the layer."
    )
