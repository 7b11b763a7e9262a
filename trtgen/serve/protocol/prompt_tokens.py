"""Reading a prompt's tokens as chunks before those of its answer, for `echo` and prompt logprobs.

A long prompt's scores are thus encoded a few at a time, and never stall the other streams.
"""

from array import array
from itertools import accumulate
from typing import NamedTuple, Self

from trtgen.inputs.tokenizer import Tokenizer
from trtgen.outputs import Chunk
from trtgen.parsing.detokenizer import Detokenizer
from trtgen.parsing.output_processor import FORGOTTEN, OutputProcessor


class PromptChunk(Chunk):
    """A token of the prompt. Its text is empty unless the prompt is echoed."""

    __slots__ = ()


class EchoedPrompt(NamedTuple):
    text: str
    offsets: "array[int]"  # Where each token starts in the text, and then where the last one ends.

    @classmethod
    def of(cls, given: object, tokens: list[int], tokenizer: Tokenizer) -> Self:
        """Find a prompt's text, and where each of its tokens starts.

        `given` is the prompt as the client sent it, which is a text or token ids.
        """
        if isinstance(given, str):
            text = given
            ends = tokenizer.ends(given)
        else:
            detokenizer = Detokenizer(tokenizer.spell, [])
            pieces = [detokenizer.push(token) for token in tokens]
            text = "".join(pieces) + detokenizer.flush()
            ends = list(accumulate(map(len, pieces)))
        return cls(text, array("i", [0, *ends[:-1], len(text)]))

    def text_of_token(self, position: int) -> str:
        return self.text[self.offsets[position] : self.offsets[position + 1]]


class PromptReader:
    """Wraps an output processor, and gives each prompt token as soon as its score has arrived."""

    def __init__(self, output: OutputProcessor, echoed: EchoedPrompt | None) -> None:
        self.request = output.request
        self.add = output.add
        self._output = output
        self._echoed = echoed
        self._position = 0

    @property
    def finished(self) -> bool:
        if self._position < len(self.request.prompt):
            return False
        return self._output.finished or not self.request.params.max_new_tokens

    def ready(self) -> bool:
        return self._has_prompt_token() or (self._output.ready() and not self.finished)

    def take(self) -> Chunk:
        if not self._has_prompt_token():
            return self._output.take()
        position = self._position
        self._position += 1
        scores = self._output.scores
        score = FORGOTTEN
        if position and scores:
            score = scores[position - 1]
            scores[position - 1] = FORGOTTEN
        return PromptChunk(
            text=self._echoed.text_of_token(position) if self._echoed else "",
            token_id=self.request.prompt[position],
            device_time=0.0,
            finish_reason="length" if self.finished else None,
            logprob=score.logprob,
            top_logprobs=score.top_logprobs,
        )

    def _has_prompt_token(self) -> bool:
        num_unscored = self.request.num_scores - len(self._output.scores)
        return self._position < len(self.request.prompt) - num_unscored
