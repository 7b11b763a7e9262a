"""What the scheduler asks of a device."""

from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from trtgen.graph.shapes import Buckets, Shape
from trtgen.runtime.sampling import Draw
from trtgen.sampling_params import SamplingParams

Wait = Literal["spin", "sleep"]


class Executor(Protocol):
    """An engine on a device. Work is queued and runs in order, and only three methods wait for it.

    The device holds `max_batch` rows, each with a cache, a sampler, a position and the token to
    feed next. A graph cannot pick its rows, so a decode step always runs the first few. Prompts are
    processed in the last row, the entry, and then moved down. A decode step may write rubbish into
    the cache of an idle row, but only after that row's last step. A speculative one may also write
    into its last few positions, which any chunk that gets so far computes again.
    """

    buckets: Buckets
    vocabulary: int
    device: str
    drafts: bool  # whether a draft model makes the proposals
    depth: int  # how many steps may be launched and not yet collected
    seconds: dict[Shape, float]  # what a step takes, at least for the shapes that have run twice
    move_seconds: float  # what the device takes for a `move`, once that call has returned

    def begin(self, length: int, source: int = 0, cached: int = 0) -> None:
        """Start the entry for a prompt of `length` tokens, with `cached` positions of a row.

        The rest of its cache is zeroed, as a mask does not hide a NaN.
        """

    def configure(self, options: SamplingParams, prompt: Sequence[int], new: Sequence[int]) -> None:
        """Set the entry's sampler, for the step that is launched next."""

    def prefill(self, shape: Shape, tokens: Sequence[int], start: int) -> None:
        """Launch a step that puts `tokens` into the entry from `start` on, and draws the next."""

    def move(self, source: int, target: int, length: int) -> None:
        """Copy a row with `length` positions of its cache, and zero the rest of the target's."""

    def feed(self, tokens: Sequence[int]) -> None:
        """Replace the tokens that the first rows drew."""

    def decode(self, shape: Shape, rows: int) -> None:
        """Launch a step that advances the first `rows` rows by a token.

        In a `trial` shape it proposes more, and keeps those that the rows would have drawn.
        """

    def catch_up(self, shape: Shape, behind: int) -> None:
        """Give the draft a chunk of the first rows, which ends `behind` their last tokens."""

    def try_tokens(self, shape: Shape, tokens: Sequence[int]) -> None:
        """Run a `trial` shape on given tokens, row by row. It draws nothing."""

    def score(self, tokens: Sequence[int], start: int) -> None:
        """Run the scoring graph in the entry. It draws nothing, so there is nothing to collect."""

    def finished(self) -> bool:
        """Whether `collect` would return at once."""

    def collect(self) -> list[list[Draw]]:
        """Wait for the oldest launched step, and return what each of its rows drew."""

    def read(self, output: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Wait for all work, and copy the start of the latest "logits" or "hidden"."""

    def reset(self) -> None:
        """Wait for all work, and forget the steps that were not collected."""

    def close(self) -> None:
        """Free the device's memory."""
