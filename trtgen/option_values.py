"""Checking the value of one option, and converting it to the type that `SamplingParams` holds."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import msgspec

from trtgen.errors import ArgumentError, whole_number

BOM = "\ufeff"  # A text that was read from a file may start with it.
MAX_BAD_WORDS = 256
MAX_BAD_WORD_LENGTH = 64
CONSTRAINTS = "json_schema", "regex", "grammar", "choices"  # A request has at most one of them.

# The keywords of JSON Schema that can rule a value out.
RESTRICTING_KEYWORD = re.compile(
    r"type|enum|const|not|if|format|pattern|required|items|contains|properties|propertyNames"
    r"|\$ref|dependen\w+|(min|max|exclusive)\w+|\w+(Of|Items|Properties|Ref)"
)
TYPE_DESCRIPTIONS: dict[Any, str] = {
    bool: "True or False",
    str | None: "a string",
    Mapping[int, float]: "a mapping from token ids to numbers",
    frozenset[int]: "a list of token ids",
    tuple[str, ...]: "a string or a list of strings, none of them empty",
}


class Option(NamedTuple):
    """The declaration of an option. `low` and `high` bound a number."""

    help: str
    low: Any = None
    high: Any = None
    flag: bool = True  # Whether the commands take the option as a flag.
    type: Any = None  # `OPTIONS` fills this in from the annotation.


def convert_value(name: str, option: Option, value: Any, vocab_size: int) -> Any:
    """Return the option's value in its declared type, or refuse the value by the option's name."""
    try:
        if name == "json_schema":
            value = _schema_text(value)
        else:
            value = _to_declared_type(name, option, value, vocab_size)
        if name in (*CONSTRAINTS, "bad_words", "stop"):
            _check_texts(name, value)
    except ArgumentError:
        raise
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        # A huge int or a deeply nested schema ends here.
        raise ArgumentError(f"This {name} cannot be used: {error}") from error

    if name in ("top_k", "logprobs", "prompt_logprobs") and value is not None:
        return min(value, vocab_size)
    if name == "grammar":
        return value.removeprefix(BOM)
    if name == "seed":
        return value % 2**64
    return value


def _to_declared_type(name: str, option: Option, value: Any, vocab_size: int) -> Any:
    if name in ("logprobs", "prompt_logprobs") and isinstance(value, bool):
        return 0 if value else None
    if name == "eos_token_id" and not isinstance(value, Iterable):
        value = [value]

    kind = option.type
    if kind in (int, int | None):
        return whole_number(name, value, option.low, option.high)
    if kind is float:
        return _number(name, value, option.low, option.high)
    if kind in (bool, str | None) and isinstance(value, kind):
        return value
    if kind == Mapping[int, float] and isinstance(value, Mapping):
        return _biases(name, value, vocab_size)
    if kind == frozenset[int] and isinstance(value, Iterable):
        return frozenset(_token_id(name, token, vocab_size) for token in value)
    if kind == tuple[str, ...] and isinstance(value, Iterable):
        texts = (value,) if isinstance(value, str) else tuple(value)
        if all(isinstance(text, str) and text for text in texts):
            return texts
    raise ArgumentError(f"{name} must be {TYPE_DESCRIPTIONS[kind]}, not {value!r:.80}.")


def _number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, Real) and low <= float(value) <= high:
        return float(value)
    raise ArgumentError(f"{name} must be a number from {low} to {high}, not {value!r:.80}.")


def _token_id(name: str, value: object, vocab_size: int) -> int:
    return whole_number(f"A token id in {name}", value, 0, vocab_size - 1)


def _biases(name: str, given: Mapping[Any, Any], vocab_size: int) -> dict[int, float]:
    # A bias may list a whole vocabulary, which msgspec checks far faster than a loop does.
    with suppress(msgspec.ValidationError):
        biases = msgspec.convert(given, dict[int, float])
        in_vocabulary = min(biases, default=0) >= 0 and max(biases, default=0) < vocab_size
        if in_vocabulary and not math.isnan(sum(biases.values())):
            return biases
    # The loop accepts NumPy's numbers too, and names the entry that is wrong.
    return {
        _token_id(name, token, vocab_size): _number(name, bias, -math.inf, math.inf)
        for token, bias in given.items()
    }


def _schema_text(schema: Any) -> str:
    """Return the JSON of a schema that is given as a dict, as JSON or as a pydantic model."""
    if hasattr(schema, "model_json_schema"):
        try:
            schema = schema.model_json_schema()
        except Exception as error:  # pydantic raises errors of several kinds.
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
    if schema and not any(RESTRICTING_KEYWORD.fullmatch(str(key)) for key in schema):
        raise ArgumentError(
            f"This json_schema would allow any JSON, as no key in {[*schema]!r:.80} restricts it. "
            'Pass the bare schema, such as {"type": "object", "properties": ...}, or {} for any.'
        )
    return json.dumps(dict(schema), allow_nan=False)


def _check_texts(name: str, texts: str | tuple[str, ...]) -> None:
    "".join(texts).encode()  # This raises for a lone surrogate.
    if name == "choices" and not texts:
        raise ArgumentError("choices must have at least one text.")
    if name != "bad_words":
        return
    if len(texts) > MAX_BAD_WORDS or any(len(word) > MAX_BAD_WORD_LENGTH for word in texts):
        raise ArgumentError(
            f"bad_words takes up to {MAX_BAD_WORDS} words "
            f"of up to {MAX_BAD_WORD_LENGTH} characters."
        )
