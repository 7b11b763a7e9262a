"""A request's options, checked and merged with the checkpoint's defaults."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Real
from typing import Any, Self, TypedDict

from trtgen.errors import ArgumentError, whole_number
from trtgen.reporting import log

MAX_LOGPROBS = 20
RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}


class GivenParams(TypedDict, total=False):
    """What callers may pass. None stands for the default. docs/api.md describes each."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()  # with the end tokens, unless they are ignored
    logprobs: int | None = None

    @classmethod
    def resolve(
        cls, given: Mapping[str, Any], generation: Mapping[str, Any], vocabulary: int
    ) -> Self:
        """Explicit values win over `generation`, the checkpoint's generation config."""
        explicit = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() - GivenParams.__annotations__:
            near = get_close_matches(name, GivenParams.__annotations__, 1)
            hint = f"Did you mean {near[0]}?" if near else "docs/api.md lists the options."
            raise ArgumentError(f"There is no option {name}. {hint}")

        values = {f.name: generation[f.name] for f in fields(cls) if f.name in generation}
        values["temperature"] = (
            generation.get("temperature", 1) if generation.get("do_sample") else 0
        )
        values["stop"] = generation.get("stop_strings", ())
        values |= explicit
        for name, value in values.items():
            try:
                values[name] = _checked(name, value, vocabulary)
            except ArgumentError as error:
                if name not in explicit:
                    error.args = (f"{error} It comes from the checkpoint: pass your own {name}.",)
                raise

        if not values.pop("ignore_eos", False):
            ends = generation.get("eos_token_id", [])
            ends = frozenset([ends] if isinstance(ends, int) else ends)
            values["stop_token_ids"] = ends.union(values.get("stop_token_ids", ()))
        filters = explicit.keys() & {"top_k", "top_p", "min_p"}
        if filters and not values["temperature"] and "temperature" not in explicit:
            log.warning(f"Decoding is greedy despite {min(filters)}. Pass a temperature to sample.")
        return cls(**values)


def _checked(name: str, value: Any, vocabulary: int) -> Any:
    def token(value: object) -> int:
        return whole_number(f"A token id in {name}", value, 0, vocabulary - 1)

    match name, value:
        case "max_new_tokens", _:
            return whole_number(name, value, 0)
        case "top_k", _:
            return min(whole_number(name, value, 0), vocabulary)
        case "seed", _:
            return whole_number(name, value, -(2**63), 2**64 - 1) % 2**64
        case "logprobs", True | False:
            return 0 if value else None
        case "logprobs", _:
            return min(whole_number(name, value, 0, MAX_LOGPROBS), vocabulary)
        case "ignore_eos", bool():
            return value
        case "logit_bias", Mapping():
            return {token(t): _number(name, bias, -math.inf, math.inf) for t, bias in value.items()}
        case "stop_token_ids", Iterable():
            return frozenset(map(token, value))
        case "stop", Iterable():
            stops = (value,) if isinstance(value, str) else tuple(value)
            if all(isinstance(stop, str) and stop for stop in stops):
                return stops
        case _ if name in RANGES:
            return _number(name, value, *RANGES[name])
    expected = {
        "ignore_eos": "True or False",
        "logit_bias": "a mapping from token ids to numbers",
        "stop_token_ids": "a list of token ids",
        "stop": "a string or a list of strings, none of them empty",
    }
    raise ArgumentError(f"{name} must be {expected[name]}, not {value!r:.80}.")


def _number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, Real) and low <= float(value) <= high:
        return float(value)
    raise ArgumentError(f"{name} must be a number from {low} to {high}, not {value!r:.80}.")
