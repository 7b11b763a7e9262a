"""A request as the scheduler sees it."""

from array import array
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trtgen.kernels.sampling.sampler import NOT_FINITE, Penalties, Sample, Sampler
from trtgen.sampling_params import SamplingParams
from trtgen.structured.guide import Guide

Ending = Literal["stop", "length", "error"]

FIRST_CREDIT = 2.0  # see speculation.py


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """It has no phases. A step computes some of the tokens that it has and the KV cache lacks."""

    prompt: list[int]
    params: SamplingParams
    limit: int  # of new tokens
    streamed: bool = False  # someone sees its inter-token latency
    repeatable: bool = False  # it samples with a seed that the caller chose
    logits: NDArray[np.float32] | None = None  # to be filled, if it wants its prompt's logits
    guide: Guide | None = None  # the loop needs one if its params are `masked`

    # What it has been given. The rest can be made anew from this.
    samples: list[Sample] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)  # when each of them reached the host
    scores: list[Sample] = field(default_factory=list)  # of its prompt's tokens after the first
    scored: int = 0  # the first rows of `logits`, which are filled and finite
    cached_tokens: int = 0  # of its prompt, found in the prefix cache
    has_run: bool = False
    proposed: int = 0
    accepted: int = 0
    cancelled: bool = False

    tokens: list[int] = field(init=False)  # the prompt, and what has been collected
    sampler: Sampler = field(init=False)
    finished: bool = False
    computed: int = 0  # the positions that submitted steps fill
    pending: int = 0  # the submitted steps that sample for it
    slot: int = 0
    in_slot: list[int] = field(init=False)  # its latest token for a span, while that is pending
    block_table: "array[int]" = field(default_factory=lambda: array("i"))
    hybrid_table: "array[int] | None" = None  # see recent.py
    checkpoints: tuple[int, ...] = ()  # in blocks
    passed: int = 0  # it has given back the recent blocks before this index
    room: int = 0  # it needs no more blocks of either kind for the positions before this
    hashes: list[bytes] = field(default_factory=list)  # of its first blocks
    offered: int = 0  # its first blocks, which the prefix cache has seen
    long_rope: bool = False  # its KV cache is that of a sequence past the spec's `stable_length`
    needs_penalties: bool = False  # the device lacks its biases and penalties
    drafted: int = 0  # the positions that a draft model has in its KV cache
    credit: float = FIRST_CREDIT

    def __post_init__(self) -> None:
        self.sampler = Sampler.of(self.params)
        self.restart()

    def restart(self) -> None:
        """Forget all that lives on the device."""
        self.tokens = self.prompt + [sample.token for sample in self.samples]
        del self.arrivals[len(self.samples) :]
        self.block_table, self.hashes, self.computed, self.pending = array("i"), [], 0, 0
        self.hybrid_table = None
        if self.guide:
            self.guide.forget()
        if self.logits is None:
            self.finished = self.ending(len(self.samples)) is not None
        else:
            self.finished = self.scored == len(self.prompt) or bool(self.samples)

    def begin(self, slot: int) -> None:
        """It has been given blocks, for the first time or again."""
        self.slot, self.needs_penalties, self.drafted = slot, self.sampler.has_penalties, 0
        self.in_slot = [~slot]
        if not self.has_run:
            self.cached_tokens, self.has_run = self.computed, True

    def note_logits(self, start: int, samples: list[Sample], arrival: float) -> None:
        """A step has filled rows of `logits`. Their samples only tell whether they are finite."""
        self.scored = start
        for sample in samples:
            if sample.token == NOT_FINITE:
                self.append(sample, arrival)
                return
            self.scored += 1
        self.finished = self.scored == len(self.prompt)

    @property
    def unscored(self) -> int:
        """How many `scores` are still to come. They come before any sample."""
        wanted = self.params.prompt_logprobs is not None
        return len(self.prompt) - 1 - len(self.scores) if wanted else 0

    def add_scores(self, scores: list[Sample], arrival: float) -> None:
        for score in scores:
            if score.token == NOT_FINITE:
                self.append(score, arrival)
                break
            self.scores.append(score)
        self.finished = self.ending(len(self.samples)) is not None

    def append(self, sample: Sample, arrival: float) -> None:
        self.arrivals.append(arrival)  # first, as a reader takes a sample as soon as it is there
        self.samples.append(sample)
        self.tokens.append(token := sample.token)
        self.finished = (  # as `ending` says, without a call for each token
            len(self.samples) >= self.limit or token < 0 or token in self.params.stop_token_ids
        )

    def ending(self, count: int) -> Ending | None:
        """Why it ends after its first `count` samples, if it does."""
        if not count:
            return None if self.limit or self.unscored else "length"
        if (token := self.samples[count - 1].token) < 0:
            return "error"
        if token in self.params.stop_token_ids:
            return "stop"
        return "length" if count >= self.limit else None

    def penalties(self) -> Penalties:
        return self.sampler.penalties(self.prompt, self.tokens[len(self.prompt) :])
