"""A prompt that comes back before its answer, token by token, with its scores as they arrive."""

from array import array
from itertools import accumulate
from typing import NamedTuple, Self

from trtgen.core.sequence import Sequence
from trtgen.inputs.tokenizer import Tokenizer
from trtgen.kernels.sampling.sampler import Sample
from trtgen.outputs import Chunk
from trtgen.parsing.detokenizer import Detokenizer
from trtgen.parsing.output_processor import OutputQueue

NO_SCORE = Sample(0, 0.0)


class Echo(Chunk):
    """A token of the prompt."""

    __slots__ = ()


class EchoedPrompt(NamedTuple):
    text: str
    bounds: "array[int]"  # in the text, before each token and after the last

    @classmethod
    def of(cls, given: object, tokens: list[int], tokenizer: Tokenizer) -> Self:
        if isinstance(given, str):
            text, ends = given, tokenizer.ends(given)
        else:
            detokenizer = Detokenizer(tokenizer.spell, [])
            pieces = list(map(detokenizer.push, tokens))
            text, ends = "".join(pieces) + detokenizer.flush(), list(accumulate(map(len, pieces)))
        return cls(text, array("i", [0, *ends[:-1], len(text)]))


class EchoQueue(OutputQueue):
    def __init__(
        self, prompt: EchoedPrompt, sequence: Sequence, tokenizer: Tokenizer, started: float
    ) -> None:
        super().__init__(sequence, tokenizer, started)
        self._prompt, self._echoed, self.finish_reason = prompt, 0, None

    def ready(self) -> bool:
        return self._can_echo() or super().ready()

    def take(self) -> Chunk:
        if not self._can_echo():
            return super().take()
        (text, bounds), at, sequence = self._prompt, self._echoed, self.sequence
        self._echoed, score = at + 1, NO_SCORE
        if at and sequence.scores:
            score, sequence.scores[at - 1] = sequence.scores[at - 1], NO_SCORE
        if self._echoed == len(sequence.prompt) and not sequence.limit:
            self.finish_reason = "length"
        piece, token = text[bounds[at] : bounds[at + 1]], sequence.prompt[at]
        return Echo(piece, token, 0.0, self.finish_reason, score.logprob, score.top_logprobs)

    def _can_echo(self) -> bool:
        return self._echoed < len(self.sequence.prompt) - self.sequence.unscored
