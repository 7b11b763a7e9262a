"""The ways to generate that the benchmarks compare. All are greedy and ignore end tokens."""

from typing import NamedTuple, Protocol

from harness import Row
from harness.traffic import Request, TokenStream


class DraftCounts(NamedTuple):
    """The draft tokens that a peer has verified and accepted since it was loaded."""

    num_verified: int | None  # vLLM does not say.
    num_accepted: int

    def per_step(self, before: "DraftCounts", num_tokens: int) -> Row:
        """Return a stream's tokens and drafts per step, given the tokens made since `before`."""
        num_steps = max(1, num_tokens - (self.num_accepted - before.num_accepted))
        row = {"tokens/step": num_tokens / num_steps}
        if self.num_verified is not None:
            row["drafts/step"] = (self.num_verified - before.num_verified) / num_steps
        return row


class AsyncPeer(Protocol):
    """An engine that serves many requests at once, through its asyncio API."""

    NUM_WARM_UP_REQUESTS: int
    COMPILES_LATE: bool  # It compiles some kernels only when a batch of their size first comes.

    def describe(self) -> Row:
        """Return the settings that the peer ended up with."""

    def send(self, request: Request) -> TokenStream: ...

    def draft_counts(self) -> DraftCounts: ...
