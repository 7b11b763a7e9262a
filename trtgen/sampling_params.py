"""Every option of a request, declared once, and its merging with the checkpoint's defaults.

The commands' flags and the server's request fields are derived from `OPTIONS`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Annotated, Any, Self, TypedDict, get_args, get_origin

from trtgen import transformers_arguments
from trtgen.errors import ArgumentError
from trtgen.option_names import RENAMED
from trtgen.option_values import CONSTRAINTS, Option, convert_value
from trtgen.reporting import log

MAX_LOGPROBS = 20
BAN = -math.inf  # The logit bias that bans a token.


@dataclass(frozen=True, kw_only=True)
class ReasoningSyntax:
    """How to see that a model is reasoning, and how to end that, for `max_reasoning_tokens`."""

    # The regexes search `prefix` and the answer's bytes, in which these tokens have these bytes.
    markers: Mapping[int, bytes]
    prefix: bytes
    is_open: bytes  # This regex matches while the answer is inside its reasoning.
    may_start: bytes  # This regex matches while reasoning can still begin.
    closing: tuple[frozenset[int], ...]  # A token from each set, in turn, ends the reasoning.


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A request's checked options. To add one, declare it here and name it in `GivenParams`."""

    max_new_tokens: Annotated[int, Option("The most tokens to generate.", 0)] = 256
    min_new_tokens: Annotated[int, Option("No end token comes before this many tokens.", 0)] = 0
    max_reasoning_tokens: Annotated[
        int | None, Option("Close a chat's reasoning after this many tokens.", 0)
    ] = None
    temperature: Annotated[float, Option("0 is greedy, and above 0 samples.", 0, 100)] = 0.0
    top_k: Annotated[int, Option("Sample from this many of the best tokens.", 0)] = 0
    top_p: Annotated[float, Option("Sample from the best tokens with this much mass.", 0, 1)] = 1.0
    min_p: Annotated[float, Option("Drop tokens below this share of the best one.", 0, 1)] = 0.0
    repetition_penalty: Annotated[
        float, Option("Above 1, discourage the tokens of the prompt and the output.", 0.01, 100)
    ] = 1.0
    presence_penalty: Annotated[
        float, Option("Subtracted once from the tokens of the output.", -100, 100)
    ] = 0.0
    frequency_penalty: Annotated[
        float, Option("Subtracted for each time that a token is in the output.", -100, 100)
    ] = 0.0
    logit_bias: Annotated[
        Mapping[int, float], Option("Added to the logits of these tokens.", flag=False)
    ] = field(default_factory=dict)
    seed: Annotated[int, Option("Makes sampling repeatable.", -(2**63), 2**64 - 1)] = 0
    stop: Annotated[tuple[str, ...], Option("End before this text.")] = ()
    stop_token_ids: Annotated[
        frozenset[int], Option("End tokens besides the model's own.", flag=False)
    ] = frozenset()  # `resolve` adds the model's own, unless `ignore_eos` is set.
    ignore_eos: Annotated[bool, Option("Go on past the model's end tokens.")] = False
    logprobs: Annotated[
        int | None, Option("How many of the best tokens to report.", 0, MAX_LOGPROBS, flag=False)
    ] = None
    prompt_logprobs: Annotated[
        int | None, Option("The same for the prompt's tokens.", 0, MAX_LOGPROBS, flag=False)
    ] = None
    json_schema: Annotated[str | None, Option("Answer in JSON that fits this schema.")] = None
    regex: Annotated[str | None, Option("Answer with a text that matches this.")] = None
    grammar: Annotated[str | None, Option("Answer with a text of this Lark grammar.")] = None
    choices: Annotated[tuple[str, ...], Option("Answer with one of these texts.")] = ()
    bad_words: Annotated[tuple[str, ...], Option("Never write this text.")] = ()
    cache_salt: Annotated[
        str | None, Option("Share cached prefixes only under the same salt.", flag=False)
    ] = None
    adapter: Annotated[str | None, Option("The name of the LoRA adapter to answer with.")] = None

    # The fields below are not options. `resolve` derives them from the options and the checkpoint.

    # Each of these tokens is banned until the answer has this many tokens.
    banned: Mapping[int, int] = field(default_factory=dict)
    # The checkpoint's counterpart of `min_new_tokens`, which counts the prompt too.
    min_length: int = 0
    # The input processor sets this one, if `max_reasoning_tokens` can take effect.
    reasoning_syntax: ReasoningSyntax | None = None

    @classmethod
    def resolve(
        cls, given: Mapping[str, Any], generation: Mapping[str, Any], vocab_size: int
    ) -> Self:
        """Check the given options, and fill in the rest from the checkpoint's generation config."""
        explicit = _check_given(given, vocab_size)
        overrides = {name: explicit.pop(name) for name in OVERRIDES if name in explicit}
        generation = {**generation, **overrides}

        values = _checkpoint_defaults(generation, explicit, vocab_size) | explicit
        values["temperature"] = _temperature(values, explicit, overrides.get("do_sample"))
        values |= _token_rules(values, generation, vocab_size)
        params = cls(**values)

        always_banned = [token for token, bias in params.logit_bias.items() if bias == BAN]
        if len({*always_banned, *params.banned_after(1)}) == vocab_size:
            raise ArgumentError(
                "Every token is banned, by logit_bias, min_new_tokens or the suppress lists."
            )
        return params

    @property
    def masked(self) -> bool:
        """Whether the host computes a mask of the allowed tokens for some steps."""
        return self.always_masked or self.reasoning_syntax is not None

    @property
    def always_masked(self) -> bool:
        return self.grammar is not None or bool(self.bad_words)

    def banned_after(self, prompt_length: int) -> Mapping[int, int]:
        """Return `banned` with the end tokens that `min_length` holds back after such a prompt."""
        num_missing = self.min_length - prompt_length
        if num_missing <= 0:
            return self.banned
        return {**self.banned, **dict.fromkeys(self.stop_token_ids, num_missing)}


def _declared_options() -> dict[str, Option]:
    options = {}
    for declared in fields(SamplingParams):
        if get_origin(declared.type) is Annotated:
            annotation, option = get_args(declared.type)
            options[declared.name] = option._replace(type=annotation)
    return options


OPTIONS = _declared_options()

# Each of these arguments of transformers' `generate` replaces the checkpoint's field of its name.
OVERRIDES = {
    "do_sample": Option("Whether to sample.", type=bool),
    "eos_token_id": Option("The model's end tokens.", type=frozenset[int]),
    "suppress_tokens": Option("Tokens that never come.", type=frozenset[int]),
    "begin_suppress_tokens": Option("Tokens that do not come first.", type=frozenset[int]),
}


class GivenParams(TypedDict, total=False):
    """The options for type checkers. None is the default. A test compares them with `OPTIONS`."""

    max_new_tokens: int | None
    min_new_tokens: int | None
    max_reasoning_tokens: int | None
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
    prompt_logprobs: int | None
    json_schema: Mapping[str, object] | type[object] | str | None
    regex: str | None
    grammar: str | None
    choices: Sequence[str] | None
    bad_words: str | Sequence[str] | None
    cache_salt: str | None
    adapter: str | None
    # These are the defaults of transformers.
    do_sample: bool | None
    eos_token_id: int | Sequence[int] | None
    suppress_tokens: Sequence[int] | None
    begin_suppress_tokens: Sequence[int] | None
    pad_token_id: int | None
    use_cache: bool | None


def checked(name: str, value: Any, vocab_size: int) -> Any:
    """Return an option's value as `SamplingParams` holds it, or refuse the value."""
    return convert_value(name, OPTIONS.get(name) or OVERRIDES[name], value, vocab_size)


def _check_given(given: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Return the checked values of the options that the caller set."""
    explicit = {}
    for name, value in given.items():
        if name not in OPTIONS and name not in OVERRIDES:
            _refuse_unless_harmless(name, value)
        elif value is not None:
            explicit[name] = checked(name, value, vocab_size)
    constraints = [name for name in CONSTRAINTS if name in explicit]
    if len(constraints) > 1:
        raise ArgumentError(f"Pass only one of {' and '.join(constraints)}.")
    return explicit


def _refuse_unless_harmless(name: str, value: Any) -> None:
    """Refuse a name that is no option, but for an argument of transformers that does nothing."""
    if name in transformers_arguments.NAMES:
        if advice := transformers_arguments.advice(name, value):
            raise ArgumentError(f"trtgen does not take transformers' {name}. {advice}")
        return
    similar = [RENAMED[name]] if name in RENAMED else get_close_matches(name, OPTIONS, 1, 0.85)
    hint = f"Did you mean {similar[0]}?" if similar else f"The options are {', '.join(OPTIONS)}."
    raise ArgumentError(f"There is no option {name}. {hint}")


def _checkpoint_defaults(
    generation: Mapping[str, Any], explicit: Mapping[str, Any], vocab_size: int
) -> dict[str, Any]:
    """Return the checkpoint's values of the options that the caller did not set."""
    stored = {name: generation[name] for name in OPTIONS if name in generation}
    stored["temperature"] = generation.get("temperature", 1) if generation.get("do_sample") else 0
    stored["stop"] = generation.get("stop_strings", ())
    defaults = {}
    for name in stored.keys() - explicit.keys():
        try:
            defaults[name] = checked(name, stored[name], vocab_size)
        except ArgumentError as error:
            error.args = (f"{error} It comes from the checkpoint: pass your own {name}.",)
            raise
    return defaults


def _temperature(
    values: Mapping[str, Any], explicit: Mapping[str, Any], do_sample: bool | None
) -> float:
    """Return the temperature to decode with, where 0 is greedy. `do_sample` is the caller's."""
    temperature: float = values["temperature"]
    if do_sample is False:
        return 0.0
    if do_sample:
        if explicit.get("temperature") == 0:
            raise ArgumentError("do_sample=True needs a temperature above 0, which is greedy.")
        return temperature or 1.0
    filters = explicit.keys() & {"top_k", "top_p", "min_p"}
    if filters and not temperature and "temperature" not in explicit:
        log.warning(f"Decoding is greedy despite {min(filters)}. Pass a temperature to sample.")
    return temperature


def _token_rules(
    values: Mapping[str, Any], generation: Mapping[str, Any], vocab_size: int
) -> dict[str, Any]:
    """Merge the end tokens, logit biases and bans of the options with those of the checkpoint."""

    def stored_tokens(name: str) -> set[int]:
        stored = generation.get(name, ())
        token_ids = [stored] if isinstance(stored, int) else stored
        return {token for token in token_ids if 0 <= token < vocab_size}

    end_tokens = frozenset(values.get("stop_token_ids", ()))
    if not values.get("ignore_eos"):
        end_tokens |= stored_tokens("eos_token_id")

    sequence_bias = generation.get("sequence_bias", ())
    logit_bias = {token: bias for (token,), bias in sequence_bias if token < vocab_size}
    logit_bias |= dict.fromkeys(stored_tokens("suppress_tokens"), BAN)
    logit_bias |= values.get("logit_bias", {})

    banned = dict.fromkeys(stored_tokens("begin_suppress_tokens"), 1)
    if values.get("min_new_tokens"):
        banned |= dict.fromkeys(end_tokens, values["min_new_tokens"])

    return {
        "stop_token_ids": end_tokens,
        "logit_bias": logit_bias,
        "banned": banned,
        "min_length": 0 if "min_new_tokens" in values else generation.get("min_length", 0),
    }
