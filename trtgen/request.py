"""The messages of the core: a `Request` goes in, and `RequestOutput`s come out.

Both are plain data that msgspec can serialise, so the core may run in another process.
"""

import secrets
from collections.abc import Callable, Sequence
from itertools import count
from typing import Literal

import msgspec

from trtgen.kernels.sampling.sampler import Sample
from trtgen.models.encoders.crop import Crop
from trtgen.sampling_params import SamplingParams

Ending = Literal[
    "stop",  # The last sample is a stop token.
    "length",  # The request has all the tokens, scores or logits that it asked for.
    "not_finite",  # An error: the model gave a logit that is NaN or infinite.
    "dead_end",  # An error: the grammar, bad words and stop tokens allow no token.
    "too_complex",  # An error: the grammar's next mask could not be computed.
]


# Each process counts from a random id, so that processes need not agree on their ids.
_request_ids = count(secrets.randbits(62))


def new_request_id() -> int:
    return next(_request_ids)


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """One answer to generate. The prompt and `params.max_new_tokens` together fit the context."""

    id: int = msgspec.field(default_factory=new_request_id)
    prompt: list[int]
    params: SamplingParams
    crops: tuple[Crop, ...] = ()  # The prompt's images, in their order.
    streamed: bool = False  # Someone sees each token as it comes, so the gap budget applies.
    repeatable: bool = False  # The request samples with a seed that the caller chose.
    returns_logits: bool = False  # The request wants its prompt's logits, and no new tokens.
    client: str = ""  # Waiting requests are admitted fairly among clients.

    @property
    def num_scores(self) -> int:
        """The number of prompt tokens to score. The first token has no score."""
        return 0 if self.params.prompt_logprobs is None else len(self.prompt) - 1

    @property
    def num_pixel_bytes(self) -> int:
        return sum(len(crop.pixels) for crop in self.crops)

    @property
    def is_empty(self) -> bool:
        """Whether the request asks for nothing that the model would have to compute."""
        return not (self.params.max_new_tokens or self.num_scores or self.returns_logits)


class RequestStats(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A request's totals so far."""

    num_cached_tokens: int = 0  # The prompt tokens that were found in the prefix cache.
    queue_seconds: float = 0.0  # The time until the request was first admitted to a batch.
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0  # The draft tokens that were right.


class RequestOutput(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step gave one request: new samples, scores of its prompt, or rows of logits.

    All scores come before the first sample. After an interrupted step, the latest output may come
    a second time. A receiver that stores the items at `start` is not affected by that.
    """

    request_id: int
    start: int  # The number of earlier items of the same kind.
    samples: Sequence[Sample]
    timestamp: float  # When the step's results reached the host, by `time.perf_counter`.
    stats: RequestStats
    # The finish reason or the error. Only the request's last output has one.
    ending: Ending | None = None
    scores: Sequence[Sample] = ()
    # Rows of float32, with one value for each token id. They are valid only during the receiver's
    # call, so a receiver must copy them.
    logits: memoryview | None = None


class LoopStats(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The state of the whole loop, for metrics."""

    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0  # The share of the blocks that running requests hold.
    # These three are totals since the model was loaded.
    num_preemptions: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


# Receives a request's outputs. It is called in the middle of a step, by whichever thread drives the
# loop, so it must only store the output.
Receiver = Callable[[RequestOutput], object]
