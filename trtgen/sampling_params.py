"""Every option of a request, declared once, and its merging with the checkpoint's defaults.

The commands' flags and the server's request fields are derived from `OPTIONS`.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Real
from typing import Annotated, Any, NamedTuple, Self, TypedDict, get_args, get_origin

import msgspec

from trtgen import transformers_arguments
from trtgen.errors import ArgumentError, whole_number
from trtgen.reporting import log

BOM = "\ufeff"  # a text that was read from a file may start with it
MAX_LOGPROBS = 20
BAN = -math.inf  # as a bias
MAX_BAD_WORDS, MAX_BAD_WORD = 256, 64  # words, and characters in one
STRUCTURES = "json_schema", "regex", "grammar", "choices"  # a request has at most one
RESTRICTING = re.compile(  # the keywords of JSON Schema that can rule a value out
    r"type|enum|const|not|if|format|pattern|required|items|contains|properties|propertyNames"
    r"|\$ref|dependen\w+|(min|max|exclusive)\w+|\w+(Of|Items|Properties|Ref)"
)


class Option(NamedTuple):
    help: str
    low: Any = None  # the range of a number
    high: Any = None
    flag: bool = True  # whether the commands take it
    type: Any = None  # filled in from the annotation


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A request's checked options. To add one, declare it here and name it in `GivenParams`."""

    max_new_tokens: Annotated[int, Option("The most tokens to generate.", 0)] = 256
    min_new_tokens: Annotated[int, Option("No end token comes before this many tokens.", 0)] = 0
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
    ] = frozenset()  # `resolve` adds the model's own, unless they are ignored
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

    # These are no options. They follow from the options and the checkpoint.
    banned: Mapping[int, int] = field(default_factory=dict)  # token: for how many first new tokens
    min_length: int = 0  # as `min_new_tokens`, but it counts the prompt

    @classmethod
    def resolve(
        cls, given: Mapping[str, Any], generation: Mapping[str, Any], vocabulary: int
    ) -> Self:
        """Explicit values win over `generation`, the checkpoint's generation config."""
        explicit = _explicit(given, vocabulary)
        if len(structures := [name for name in STRUCTURES if name in explicit]) > 1:
            raise ArgumentError(f"Pass only one of {' and '.join(structures)}.")
        own = {name: explicit.pop(name) for name in OVERRIDES if name in explicit}
        generation = {**generation, **own}
        values = _defaults(generation, explicit, vocabulary) | explicit

        if "do_sample" in own:
            if own["do_sample"] and explicit.get("temperature") == 0:
                raise ArgumentError("do_sample=True needs a temperature above 0, which is greedy.")
            values["temperature"] = (values["temperature"] or 1.0) if own["do_sample"] else 0.0
        elif not values["temperature"] and "temperature" not in explicit:
            for name in sorted(explicit.keys() & {"top_k", "top_p", "min_p"})[:1]:
                log.warning(f"Decoding is greedy despite {name}. Pass a temperature to sample.")

        def tokens(name: str) -> set[int]:
            ids = generation.get(name, ())
            return {t for t in ([ids] if isinstance(ids, int) else ids) if 0 <= t < vocabulary}

        ends = frozenset(() if values.get("ignore_eos") else tokens("eos_token_id"))
        values["stop_token_ids"] = ends = ends.union(values.get("stop_token_ids", ()))
        bias = {t: b for (t,), b in generation.get("sequence_bias", ()) if t < vocabulary}
        bias |= dict.fromkeys(tokens("suppress_tokens"), BAN)
        values["logit_bias"] = bias | values.get("logit_bias", {})
        values["banned"] = dict.fromkeys(tokens("begin_suppress_tokens"), 1)
        if "min_new_tokens" not in values:
            values["min_length"] = generation.get("min_length", 0)
        elif values["min_new_tokens"]:
            values["banned"] |= dict.fromkeys(ends, values["min_new_tokens"])

        params = cls(**values)
        forever = [token for token, bias in params.logit_bias.items() if bias == BAN]
        if len({*forever, *params.banned_after(1)}) == vocabulary:
            raise ArgumentError(
                "Every token is banned, by logit_bias, min_new_tokens or the suppress lists."
            )
        return params

    @property
    def masked(self) -> bool:
        """Whether the host decides, step by step, which tokens may come."""
        return self.grammar is not None or bool(self.bad_words)

    def banned_after(self, prompt_length: int) -> Mapping[int, int]:
        """`banned`, with the end tokens that `min_length` holds back after such a prompt."""
        if (missing := self.min_length - prompt_length) <= 0:
            return self.banned
        return {**self.banned, **dict.fromkeys(self.stop_token_ids, missing)}


OPTIONS: dict[str, Option] = {
    f.name: get_args(f.type)[1]._replace(type=get_args(f.type)[0])
    for f in fields(SamplingParams)
    if get_origin(f.type) is Annotated
}
# Arguments of transformers' `generate` that stand in for the checkpoint's field of their name.
OVERRIDES = {
    "do_sample": Option("Whether to sample.", type=bool),
    "eos_token_id": Option("The model's end tokens.", type=frozenset[int]),
    "suppress_tokens": Option("Tokens that never come.", type=frozenset[int]),
    "begin_suppress_tokens": Option("Tokens that do not come first.", type=frozenset[int]),
}


class GivenParams(TypedDict, total=False):
    """The options for type checkers, which a test holds to `OPTIONS`. None is the default."""

    max_new_tokens: int | None
    min_new_tokens: int | None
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
    # As in transformers.
    do_sample: bool | None
    eos_token_id: int | Sequence[int] | None
    suppress_tokens: Sequence[int] | None
    begin_suppress_tokens: Sequence[int] | None
    pad_token_id: int | None
    use_cache: bool | None


def _explicit(given: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    explicit = {}
    for name, value in given.items():
        if name in OPTIONS or name in OVERRIDES:
            if value is not None:
                explicit[name] = checked(name, value, vocabulary)
        elif name not in transformers_arguments.NAMES:
            near = get_close_matches(name, OPTIONS, 1, cutoff=0.85)
            hint = f"Did you mean {near[0]}?" if near else f"The options are {', '.join(OPTIONS)}."
            raise ArgumentError(f"There is no option {name}. {hint}")
        elif advice := transformers_arguments.advice(name, value):
            raise ArgumentError(f"trtgen does not take transformers' {name}. {advice}")
    return explicit


def _defaults(
    generation: Mapping[str, Any], explicit: Mapping[str, Any], vocabulary: int
) -> dict[str, Any]:
    stored = {name: generation[name] for name in OPTIONS if name in generation}
    stored["temperature"] = generation.get("temperature", 1) if generation.get("do_sample") else 0
    stored["stop"] = generation.get("stop_strings", ())
    defaults = {}
    for name in stored.keys() - explicit.keys():
        try:
            defaults[name] = checked(name, stored[name], vocabulary)
        except ArgumentError as error:
            error.args = (f"{error} It comes from the checkpoint: pass your own {name}.",)
            raise
    return defaults


def checked(name: str, value: Any, vocabulary: int) -> Any:
    """An option's value as `SamplingParams` holds it. One that cannot be used is refused."""
    try:
        value = _schema_text(value) if name == "json_schema" else _typed(name, value, vocabulary)
        if name in (*STRUCTURES, "bad_words", "stop"):
            _check_texts(name, value)
    except ArgumentError:
        raise
    except (OverflowError, RecursionError, TypeError, ValueError) as error:  # as for a huge int
        raise ArgumentError(f"This {name} cannot be used: {error}") from error
    if name in ("top_k", "logprobs", "prompt_logprobs") and value is not None:
        return min(value, vocabulary)
    if name == "grammar":
        return value.removeprefix(BOM)
    return value % 2**64 if name == "seed" else value


def _typed(name: str, value: Any, vocabulary: int) -> Any:
    def token(value: object) -> int:
        return whole_number(f"A token id in {name}", value, 0, vocabulary - 1)

    _, low, high, _, kind = OPTIONS.get(name) or OVERRIDES[name]
    if name in ("logprobs", "prompt_logprobs") and isinstance(value, bool):
        return 0 if value else None
    if name == "eos_token_id" and not isinstance(value, Iterable):
        value = [value]
    if kind in (int, int | None):
        return whole_number(name, value, low, high)
    if kind is float:
        return _number(name, value, low, high)
    if kind in (bool, str | None) and isinstance(value, kind):
        return value
    if kind == Mapping[int, float] and isinstance(value, Mapping):
        with suppress(msgspec.ValidationError):  # all at once, if they are Python's own numbers
            biases = msgspec.convert(value, dict[int, float])
            known = min(biases, default=0) >= 0 and max(biases, default=0) < vocabulary
            if known and not math.isnan(sum(biases.values())):
                return biases
        return {token(t): _number(name, bias, -math.inf, math.inf) for t, bias in value.items()}
    if kind == frozenset[int] and isinstance(value, Iterable):
        return frozenset(map(token, value))
    if kind == tuple[str, ...] and isinstance(value, Iterable):
        texts = (value,) if isinstance(value, str) else tuple(value)
        if all(isinstance(text, str) and text for text in texts):
            return texts
    expected = {
        bool: "True or False",
        str | None: "a string",
        Mapping[int, float]: "a mapping from token ids to numbers",
        frozenset[int]: "a list of token ids",
        tuple[str, ...]: "a string or a list of strings, none of them empty",
    }
    raise ArgumentError(f"{name} must be {expected[kind]}, not {value!r:.80}.")


def schema_in(name: str, response_format: Any) -> dict[str, Any] | None:
    """The json_schema that OpenAI's field stands for. Only one of its two APIs nests the schema."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object" | "json_schema" as kind}:
            match response_format.get("json_schema") or response_format:
                case {"schema": dict(schema)}:
                    return schema
                case dict(fields) if kind == "json_object" and fields.get("schema") is None:
                    return {"type": "object"}
            raise ArgumentError(f"{name} of the type {kind} needs a schema that is an object.")
    raise ArgumentError(
        f"{name} must have the type text, json_object or json_schema, "
        f"and not be {response_format!r:.80}."
    )


def _schema_text(schema: Any) -> str:
    if hasattr(schema, "model_json_schema"):
        try:
            schema = schema.model_json_schema()
        except Exception as error:  # pydantic has errors of several kinds
            raise ArgumentError(f"The model {schema!r:.80} has no json_schema: {error}") from error
    elif isinstance(schema, str):
        try:
            schema = json.loads(schema.removeprefix(BOM))
        except json.JSONDecodeError as error:
            raise ArgumentError(f"The json_schema {schema!r:.80} is not JSON: {error}.") from error
    if not isinstance(schema, Mapping):
        raise ArgumentError(
            f"json_schema must be a dict, its JSON or a pydantic model, not {schema!r:.80}."
        )
    if schema and not any(RESTRICTING.fullmatch(str(key)) for key in schema):
        raise ArgumentError(
            f"This json_schema would allow any JSON, as no key in {[*schema]!r:.80} restricts it. "
            'Pass the bare schema, such as {"type": "object", "properties": ...}, or {} for any.'
        )
    return json.dumps(dict(schema), allow_nan=False)


def _check_texts(name: str, texts: str | tuple[str, ...]) -> None:
    "".join(texts).encode()  # a lone surrogate raises
    if name == "choices" and not texts:
        raise ArgumentError("choices must have at least one text.")
    if name == "bad_words" and (
        len(texts) > MAX_BAD_WORDS or any(len(word) > MAX_BAD_WORD for word in texts)
    ):
        raise ArgumentError(
            f"bad_words takes up to {MAX_BAD_WORDS} words of up to {MAX_BAD_WORD} characters."
        )


def _number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, Real) and low <= float(value) <= high:
        return float(value)
    raise ArgumentError(f"{name} must be a number from {low} to {high}, not {value!r:.80}.")
