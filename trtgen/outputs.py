"""What a Generator gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str = field(compare=False)
    name: str
    arguments: str  # a JSON object, which only the finish reason "length" can leave incomplete


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of a call. The first has its id and name, and the arguments of all join up."""

    index: int  # of the call in its answer
    id: str | None = field(compare=False)
    name: str | None
    arguments: str


@dataclass(slots=True, unsafe_hash=True)  # a frozen one takes five times as long to make
class Chunk:
    """One new token."""

    text: str  # empty while a character is incomplete or a stop string may be starting
    token_id: int
    device_time: float = field(compare=False)  # when it was sampled: seconds on the device's clock
    finish_reason: FinishReason | None = None  # set on the last chunk
    logprob: float | None = None  # these two with the option `logprobs`
    top_logprobs: dict[int, float] | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Timings:
    """Times are in seconds."""

    time_to_first_token: float | None  # from the call; None if there was no token
    gaps: list[float] = field(repr=False)  # between tokens, as they reached the host
    device_gaps: list[float] = field(repr=False)  # between tokens, on the device's own clock
    acceptance_rate: float | None = None  # of speculation's proposals, if there were any


@dataclass(frozen=True)
class Result:
    """A finished request. The text and the token ids are the new ones only."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int = field(compare=False)  # of the prompt, which were not computed again
    timings: Timings = field(compare=False)
    logprobs: list[float] | None = None  # these two with the option `logprobs`
    top_logprobs: list[dict[int, float]] | None = None
    # These two with the option `prompt_logprobs`. The prompt's first token has None in each.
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
    """In the form of OpenAI's API, which chat templates take too."""
    tool_calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in calls
    ]
    extras = {"reasoning_content": reasoning, "tool_calls": tool_calls}
    return {"role": "assistant", "content": text} | {k: v for k, v in extras.items() if v}
