"""What masks can enforce of the keywords for strings and numbers.

llguidance has limits that only show when it runs, so each combination of keywords is tried on a
vocabulary of single bytes. Keywords are left out until it works.
"""

import json
import math
import re
from functools import cache, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from trtgen.structured.schema.formats import FORMAT_PATTERNS
from trtgen.structured.schema.keywords import LOWER_BOUNDS, MAX_EXACT_INTEGER, UPPER_BOUNDS
from trtgen.structured.schema.patterns import mask_pattern

MAX_COUNT = 2**24  # No answer is long enough to reach a larger maxLength or maxItems.
NUM_PROBE_BYTES = 8
PROBE_LIMITS = LLParserLimits(verbose_errors=False)


class Unsatisfiable(Exception):
    """No value fits a schema. The message says why."""


def string_keywords(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Return enforceable keywords for a string that must fit all `parts`."""
    formats = _distinct(parts, "format")
    patterns = _distinct(parts, "pattern")
    patterns += [FORMAT_PATTERNS[name] for name in formats if name in FORMAT_PATTERNS]
    shapes: list[dict[str, Any]] = [{"pattern": mask_pattern(pattern)} for pattern in patterns]
    lengths = count_keywords(parts, "minLength", "maxLength")

    if len(shapes) > 1:
        # An allOf constrains only strings here, as each of its keywords ignores other types.
        shapes.insert(0, {"allOf": list(shapes)})
    candidates = [option for shape in shapes for option in (shape | lengths, shape)]
    return _first_enforceable("string", [*candidates, lengths])


def number_keywords(parts: list[dict[str, Any]], kind: str) -> dict[str, Any]:
    """Return enforceable keywords for a number or an integer that must fit all `parts`."""
    bounds = {}
    for keywords, tightest in (LOWER_BOUNDS, max), (UPPER_BOUNDS, min):
        for keyword in keywords:
            if values := _distinct(parts, keyword):
                bounds[keyword] = tightest(values)

    lowest, highest = integer_range(bounds)
    if has_only_large_values(bounds):
        if lowest is not None and highest is not None and lowest > highest:
            raise Unsatisfiable("its minimum is greater than its maximum")
        return bounds
    # The remaining large bounds are those of types such as int64, and are left to the validator.
    bounds = {key: value for key, value in bounds.items() if abs(value) <= MAX_EXACT_INTEGER}

    steps = [bounds | {"multipleOf": step} for step in _distinct(parts, "multipleOf")]
    whole_bounds = {key: _widen(key, value) for key, value in bounds.items()}
    return _first_enforceable(kind, [*steps, bounds, whole_bounds])


def count_keywords(parts: list[dict[str, Any]], lower: str, upper: str) -> dict[str, int]:
    """Return the tightest of the bounds on a count, such as minItems and maxItems."""
    least = int(max(_distinct(parts, lower), default=0))
    most = int(min(_distinct(parts, upper), default=MAX_COUNT))
    if least > most:
        raise Unsatisfiable(f"its {lower} is greater than {min(most, MAX_COUNT)}, the {upper}")
    counts = {}
    if least:
        counts[lower] = least
    if most < MAX_COUNT:
        counts[upper] = most
    return counts


def integer_range(schema: dict[str, Any]) -> tuple[int | None, int | None]:
    """Return the lowest and the highest integer within a schema's bounds, or None for no bound."""
    lows = []
    highs = []
    if "minimum" in schema:
        lows.append(math.ceil(schema["minimum"]))
    if "exclusiveMinimum" in schema:
        lows.append(math.floor(schema["exclusiveMinimum"]) + 1)
    if "maximum" in schema:
        highs.append(math.floor(schema["maximum"]))
    if "exclusiveMaximum" in schema:
        highs.append(math.ceil(schema["exclusiveMaximum"]) - 1)
    return max(lows, default=None), min(highs, default=None)


def has_only_large_values(schema: dict[str, Any]) -> bool:
    """Return whether a schema's bounds rule out every number that llguidance holds exactly."""
    lowest, highest = integer_range(schema)
    return (lowest or 0) > MAX_EXACT_INTEGER or (highest or 0) < -MAX_EXACT_INTEGER


def is_enforceable(schema: dict[str, Any]) -> bool:
    """Return whether llguidance can run a small schema. Raise Unsatisfiable if nothing fits it."""
    error = _probe(json.dumps(schema))
    if found := re.search("Unsatisfiable schema: (.*)", error):
        is_pattern = found[1].startswith("Regex is empty")
        raise Unsatisfiable("no string fits its pattern and length" if is_pattern else found[1])
    return not error


def _first_enforceable(kind: str, candidates: list[dict[str, Any]]) -> dict[str, Any]:
    for keywords in candidates:
        if not keywords or is_enforceable({"type": kind} | keywords):
            return keywords
    return {}


def _distinct(parts: list[dict[str, Any]], keyword: str) -> list[Any]:
    return list(dict.fromkeys(part[keyword] for part in parts if keyword in part))


def _widen(keyword: str, bound: float) -> int:
    return math.floor(bound) if keyword in LOWER_BOUNDS else math.ceil(bound)


@lru_cache(4096)
def _probe(schema: str) -> str:
    """Write the first few bytes of a value, and return llguidance's error, if there is one."""
    grammar = LLMatcher.grammar_from_lark(f"start: %json {schema}")
    matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=PROBE_LIMITS)
    for _ in range(NUM_PROBE_BYTES):
        allowed = matcher.compute_logit_bias()
        # A letter keeps a string open, where the lowest byte that is allowed would close it.
        byte = next((byte for byte in _PROBE_ORDER if allowed[byte]), None)
        if byte is None:
            break
        matcher.consume_token(byte)
    return matcher.get_error()


_PROBE_ORDER = b"a1" + bytes(range(127, -1, -1))


class _Bytes:
    """A tokenizer with a token for each byte, as llguidance's TokenizerWrapper expects one."""

    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")
    eos_token_id = 256
    bos_token_id = None
    special_token_ids = (256,)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])
