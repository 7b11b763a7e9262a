"""What a Generator gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call of one of the request's tools."""

    id: str = field(compare=False)
    name: str
    arguments: str  # A JSON object. Only the finish reason "length" can leave it incomplete.


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of a streamed tool call. Only a call's first piece has the id and the name."""

    index: int  # The call's position among the answer's calls.
    id: str | None = field(compare=False)
    name: str | None
    arguments: str


@dataclass(slots=True, unsafe_hash=True)  # A frozen class takes five times as long to make.
class Chunk:
    """One new token."""

    text: str  # This is empty while a character is incomplete or a stop string may be starting.
    token_id: int
    device_time: float = field(compare=False)  # When it was sampled, on the device's clock.
    finish_reason: FinishReason | None = None  # Only the last chunk has one.
    logprob: float | None = None  # This and the next need the option `logprobs`.
    top_logprobs: dict[int, float] | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Timings:
    """A request's times, in seconds. A gap is the time between two tokens: inter-token latency."""

    # The time from the call to the first token, or None if there was no token.
    time_to_first_token: float | None
    gaps: list[float] = field(repr=False)  # The gaps as the tokens reached the host.
    device_gaps: list[float] = field(repr=False)  # The gaps on the device's own clock.
    acceptance_rate: float | None = None  # The share of the draft tokens that were right, if any.


@dataclass(frozen=True)
class Result:
    """A finished request. The text and the token ids are the new ones only."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int = field(compare=False)  # The prompt tokens found in the prefix cache.
    timings: Timings = field(compare=False)
    logprobs: list[float] | None = None  # This and the next need the option `logprobs`.
    top_logprobs: list[dict[int, float]] | None = None
    # These two need the option `prompt_logprobs`. The prompt's first token has None in each.
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next message of its conversation."""
        return assistant_message(self.text, self.reasoning, self.tool_calls)

    def __str__(self) -> str:
        return self.text


def assistant_message(text: str, reasoning: str | None, calls: list[ToolCall]) -> dict[str, Any]:
    """Return an answer as a message of OpenAI's API, which chat templates take too."""
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in calls
        ]
    return message
