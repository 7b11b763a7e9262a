"""The response of /v1/completions."""

from typing import Any

from msgspec import Struct

from trtgen.outputs import Chunk
from trtgen.parsing.detokenizer import Detokenizer
from trtgen.serve.openai_api.choices import ChoicesBuilder
from trtgen.serve.protocol.body import Json
from trtgen.serve.protocol.prompt_tokens import PromptChunk
from trtgen.serve.protocol.response import Generation


class CompletionLogprobs(Struct, gc=False):
    tokens: Any
    token_logprobs: Any
    top_logprobs: Any
    text_offset: Any


class TextOffsets:
    """Finds where each token starts in a choice's text.

    A chunk's text cannot tell that, because text is held back while it may start a stop string.
    All tokens that hold bytes of one character start where that character does.
    """

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._length = 0

    def advance(self, chunk: Chunk, token_text: str) -> int:
        start = self._length
        if isinstance(chunk, PromptChunk):
            self._length += len(chunk.text)
            return start
        new_text = self._detokenizer.push(chunk.token_id)
        self._length += len(new_text)
        if token_text and new_text.endswith(token_text):  # Broken bytes may have come before it.
            return self._length - len(token_text)
        return start


class CompletionBuilder(ChoicesBuilder):
    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"
    logprobs_type = CompletionLogprobs
    num_logprobs_lists = 4
    prompt_fields_in_choices = True

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        if self._has_logprobs:
            tokenizer = generation.tokenizer
            self._offsets = [TextOffsets(each.detokenizer(tokenizer)) for each in self._inputs]

    def _delta(self, index: int, chunk: Chunk) -> Json:
        return {"index": index, "text": chunk.text}

    def _content(self, index: int) -> Json:
        text = self._generation.outputs[index].text
        prepared = self._generation.prepared
        if prepared.echoed_prompts:
            text = prepared.echoed_prompts[index // prepared.n].text + text
        return {"index": index, "text": text}

    def _logprobs_items(self, index: int, chunk: Chunk) -> tuple[Any, ...]:
        text_of = self._generation.spellings.text
        text = text_of(chunk.token_id)
        offset = self._offsets[index].advance(chunk, text)
        if chunk.logprob is None:  # The first token of a prompt has no score.
            return text, None, None, offset
        best: dict[str, float] = {}
        for token, logprob in (chunk.top_logprobs or {}).items():
            best.setdefault(text_of(token), logprob)  # Of tokens with one text, the best stays.
        best.setdefault(text, chunk.logprob)
        return text, chunk.logprob, best, offset
