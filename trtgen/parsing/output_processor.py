"""Turning a request's outputs into chunks and a result: detokenizing, stop strings and parsing."""

from itertools import pairwise

from trtgen.errors import ArgumentError, TrtgenError
from trtgen.kernels.sampling.sampler import Sample
from trtgen.outputs import Chunk, FinishReason, Result, Timings, ToolCall, ToolCallDelta
from trtgen.parsing.detokenizer import Detokenizer
from trtgen.parsing.parser import AnswerParser, Parts
from trtgen.parsing.stop_strings import StopStrings
from trtgen.reporting import traced
from trtgen.request import Ending, Request, RequestOutput, RequestStats
from trtgen.structured.validation import AnswerSchemas

FORGOTTEN = Sample(0, 0.0)  # Stands for a sample that `take` has dropped.


class OutputProcessor:
    """Collects one request's outputs with `add`, and gives a chunk for each token with `read`.

    One thread may add while another reads. `started` is when the caller made the request.
    """

    def __init__(
        self,
        request: Request,
        detokenizer: Detokenizer,
        parser: AnswerParser | None,
        started: float,
        schemas: AnswerSchemas | None = None,
    ) -> None:
        self.request = request
        self.schemas = schemas
        self.stats = RequestStats()
        self.scores: list[Sample] = []  # For the prompt's tokens after the first.
        # Everything has been read, up to a finish reason or an error.
        self.finished = request.is_empty
        self.finish_reason: FinishReason | None = "length" if self.finished else None
        self.error: TrtgenError | None = None
        self.reasoning_tokens = 0  # The number of tokens up to the last one that gave reasoning.

        self._started = started
        self._samples: list[Sample] = []
        self._arrivals: list[float] = []  # When each sample reached the host.
        self._ending: Ending | None = None
        self._last_index = -1  # The index of the read that reaches `_ending`.
        # This counts the samples, and one more for an ending that has no sample.
        self._num_readable = 0

        self._detokenizer = detokenizer
        self._parser = parser
        self._stops = StopStrings(request.params.stop) if request.params.stop else None
        self._texts: list[str] = []  # One for each token that has been read.
        self._thoughts: list[str] = []
        self._deltas: list[list[ToolCallDelta]] = []  # One list for each tool call.

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def reasoning(self) -> str | None:
        return "".join(self._thoughts) or None

    @property
    def tool_calls(self) -> list[ToolCall]:
        calls = []
        for deltas in self._deltas:
            arguments = "".join(delta.arguments for delta in deltas)
            calls.append(ToolCall(deltas[0].id or "", deltas[0].name or "", arguments))
        return calls

    @property
    def needs_validation(self) -> bool:
        """Whether the answer is complete, and must fit `schemas` before anyone is told so."""
        return self.schemas is not None and self.finish_reason in ("stop", "tool_calls")

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the text, if one did."""
        return self._stops.found if self._stops else None

    @property
    def arrival(self) -> float:
        """When the token that was read last reached the host."""
        return self._arrivals[len(self._texts) - 1]

    def add(self, output: RequestOutput) -> None:
        """Store an output. Adding the latest output again changes nothing."""
        self.stats = output.stats
        samples = self._samples
        if output.samples:
            if len(output.samples) == 1 and output.start == len(self._arrivals):  # This is quicker.
                self._arrivals.append(output.timestamp)
                samples += output.samples
            else:
                self._arrivals[output.start :] = [output.timestamp] * len(output.samples)
                samples[output.start :] = output.samples
        elif output.scores:
            self.scores[output.start :] = output.scores
        if output.ending:
            self._ending = output.ending
            # A finish reason belongs to the last sample, and an error comes after that sample.
            self._last_index = len(samples) if self._ends_without_sample else len(samples) - 1
            self._num_readable = self._last_index + 1
        else:
            self._num_readable = len(samples)

    def ready(self) -> bool:
        """Whether `catch_up` has anything to do.

        If the request may generate tokens, `read` then gives a chunk or raises the request's error.
        """
        return len(self._texts) < self._num_readable and not self.finished

    @traced("detokenize")
    def read(self) -> Chunk:
        """Return the next token's chunk, or raise the error that ended the request."""
        index = len(self._texts)
        # Most tokens only need their text.
        if index != self._last_index and not (self._parser or self._stops):
            sample = self._samples[index]
            token = sample.token
            text = self._detokenizer.push(token)
            self._texts.append(text)
            return Chunk(text, token, sample.device_time, None, sample.logprob, sample.top_logprobs)

        ending = self._ending if index == self._last_index else None
        if ending and self._ends_without_sample:
            raise self._failure(ending)
        sample = self._samples[index]
        text = "" if ending == "stop" else self._detokenizer.push(sample.token)
        if ending:
            text += self._detokenizer.flush()
            self.finish_reason = "stop" if ending == "stop" else "length"
        reasoning = ""
        calls: tuple[ToolCallDelta, ...] = ()
        if self._parser:
            parsed_token = None if ending == "stop" else sample.token
            text, reasoning, calls = self._parse(self._parser, parsed_token, text)
        if self._stops:
            text = self._stops.push(text, self.finish_reason is not None)
            if self._stops.found:
                self.finish_reason = "stop"
        self._texts.append(text)
        if self.finish_reason:
            self._finish()
        # Keyword arguments would cost time for each token.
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

    def take(self) -> Chunk:
        """Read a chunk and drop its sample, to save memory. `result` cannot be used afterwards."""
        chunk = self.read()
        self._samples[len(self._texts) - 1] = FORGOTTEN
        return chunk

    def catch_up(self) -> None:
        """Read all that has arrived. An error is kept in `error`, so it stops no other request."""
        try:
            while len(self._texts) < self._num_readable and not self.finished:
                if self._ending == "length" and not self.request.params.max_new_tokens:
                    self.finish_reason = "length"
                    self.finished = True
                else:
                    self.read()
        except TrtgenError as error:
            self.error = error
            self.finished = True

    def result(self) -> Result:
        """Return the finished request's result, or raise its error."""
        if self.error:
            raise self.error
        assert self.finish_reason
        samples = self._samples[: len(self._texts)]  # Later ones came after a stop string.
        has_logprobs = self.request.params.logprobs is not None
        has_scores = self.request.params.prompt_logprobs is not None
        scores = self.scores
        return Result(
            text=self.text,
            token_ids=[sample.token for sample in samples],
            finish_reason=self.finish_reason,
            prompt_tokens=len(self.request.prompt),
            cached_tokens=self.stats.num_cached_tokens,
            timings=self._timings(samples),
            logprobs=[sample.logprob or 0.0 for sample in samples] if has_logprobs else None,
            top_logprobs=[s.top_logprobs or {} for s in samples] if has_logprobs else None,
            reasoning=self.reasoning,
            tool_calls=self.tool_calls,
            prompt_logprobs=[None, *(s.logprob for s in scores)] if has_scores else None,
            prompt_top_logprobs=[None, *(s.top_logprobs for s in scores)] if has_scores else None,
        )

    @property
    def _ends_without_sample(self) -> bool:
        return self._ending not in ("stop", "length") or not self.request.params.max_new_tokens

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

    def _finish(self) -> None:
        if self._deltas and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"
        self.finished = True

    def _timings(self, samples: list[Sample]) -> Timings:
        arrivals = self._arrivals[: len(samples)]
        num_drafts = self.stats.num_draft_tokens
        return Timings(
            time_to_first_token=arrivals[0] - self._started if arrivals else None,
            gaps=[b - a for a, b in pairwise(arrivals)],
            device_gaps=[b.device_time - a.device_time for a, b in pairwise(samples)],
            acceptance_rate=self.stats.num_accepted_tokens / num_drafts if num_drafts else None,
        )

    def _failure(self, ending: Ending) -> TrtgenError:
        if ending == "not_finite":
            num_unscored = self.request.num_scores - len(self.scores)
            return not_finite_error(len(self.request.prompt) - num_unscored + len(self._texts) - 1)
        if ending == "dead_end":
            return ArgumentError(
                f"No token is allowed after {self.text[-80:]!r}. The answer is not complete, and "
                "the grammar, bad_words or stop_token_ids rule out every way to go on."
            )
        return ArgumentError(
            f"After {self.text[-80:]!r}, the grammar has no way to go on, or too many to search. "
            "Make it simpler or less ambiguous."
        )


def not_finite_error(position: int) -> TrtgenError:
    return TrtgenError(
        f"The model gave a logit that is not finite at position {position}. If the engine is "
        "float16, build it with dtype bfloat16 or float32. `trtgen verify` finds the layer."
    )
