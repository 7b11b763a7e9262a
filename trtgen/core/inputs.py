"""From a prompt and its options to what the loop runs. The server does this in other processes."""

import secrets
from dataclasses import replace
from typing import NamedTuple

from trtgen.core.sequence import Sequence
from trtgen.models.conventions import Conventions
from trtgen.sampling_params import GivenParams, SamplingParams
from trtgen.text.tokenizer import Prompt, Tokenizer


class ModelInfo(NamedTuple):
    """All that a process without the device needs to know of a loaded model."""

    conventions: Conventions
    vocabulary: int
    max_context: int
    max_batch: int

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.conventions, self.vocabulary, self.max_context)


class Input(NamedTuple):
    """The first fields of a Sequence. Unlike that, it is cheap to send to another process."""

    prompt: list[int]
    params: SamplingParams
    limit: int
    streamed: bool
    repeatable: bool

    @classmethod
    def of(cls, sequence: Sequence) -> "Input":
        return cls._make(getattr(sequence, name) for name in cls._fields)

    def sequence(self) -> Sequence:
        return Sequence(**self._asdict())


class InputProcessor:
    def __init__(self, model: ModelInfo) -> None:
        self.model, self.tokenizer = model, model.tokenizer()

    def process(
        self, prompt: Prompt, given: GivenParams, streamed: bool, n: int = 1
    ) -> list[Input]:
        """`n` for each prompt of a batch. With a seed, they get that seed and those after it."""
        tokenizer, seeded, inputs = self.tokenizer, given.get("seed") is not None, []
        options = SamplingParams.resolve(given, tokenizer.generation, self.model.vocabulary)
        stop_ids = options.stop_token_ids | tokenizer.special_ids(options.stop)
        for tokens in [tokenizer.encode(prompt)] if streamed else tokenizer.encode_all(prompt):
            limit = min(options.max_new_tokens, self.model.max_context - len(tokens))
            for choice in range(n):
                seed = (options.seed + choice) % 2**64 if seeded else secrets.randbits(64)
                own = replace(options, seed=seed, stop_token_ids=stop_ids)
                inputs.append(Input(tokens, own, limit, streamed, seeded and own.temperature > 0))
        return inputs
