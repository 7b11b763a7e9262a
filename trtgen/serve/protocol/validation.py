"""Turning pydantic's validation errors into one plain sentence that names the field."""

import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trtgen.serve.errors import ApiError

# The keys of these tables are pydantic's types of error.
EXPECTED_TYPES = {
    "string_type": "a string",
    "bool_type": "true or false",
    **dict.fromkeys(("int_type", "int_parsing", "int_parsing_size"), "a whole number"),
    **dict.fromkeys(("float_type", "finite_number"), "a number"),
    **dict.fromkeys(("list_type", "sequence_str"), "a list"),
    **dict.fromkeys(("dict_type", "model_type"), "an object"),
}
PROBLEMS = {
    "missing": "is required",
    "none_required": "is not supported",
    "literal_error": "is not supported with {value}. It must be {expected}",
    "json_invalid": "is not JSON: {error}",
    "greater_than_equal": "must be at least {ge}",
    "less_than_equal": "must be at most {le}",
    "less_than": "must be below {lt}",
    "too_long": "may have at most {max_length} items",
    "string_too_long": "may have at most {max_length} characters",
    **dict.fromkeys(("too_short", "string_too_short"), "must not be empty"),
}
ERROR_CODES = {"none_required": "unsupported_parameter", "literal_error": "unsupported_value"}

# An error's location also names the union members that pydantic tried. This leaves them out.
FIELD_OR_INDEX = re.compile(r"(?!(str|int)$)\w+")


def explain(invalid: ValidationError) -> ApiError:
    """Turn pydantic's errors into one error that names the field.

    A field of several types has an error for each. The one that got furthest says most.
    """
    errors = invalid.errors(include_url=False)
    error = max(errors, key=lambda e: (_path(e).count("."), e["type"] not in EXPECTED_TYPES))
    param = _path(error)[:80] or None
    message = f"{param or 'The body'} {_problem(error, errors)}."
    return ApiError(400, message, param, ERROR_CODES.get(error["type"]))


def _path(error: ErrorDetails) -> str:
    return ".".join(filter(FIELD_OR_INDEX.fullmatch, map(str, error["loc"])))


def _problem(error: ErrorDetails, all_errors: list[ErrorDetails]) -> str:
    if error["type"] in EXPECTED_TYPES:
        kinds = [other["type"] for other in all_errors if _path(other) == _path(error)]
        expected = [EXPECTED_TYPES[kind] for kind in kinds if kind in EXPECTED_TYPES]
        return "must be " + " or ".join(dict.fromkeys(expected))
    given = error["input"]
    value = f"the value {given[:80]!r}" if isinstance(given, str) else "this value"
    template = PROBLEMS.get(error["type"], "cannot have this value")
    return template.format_map({**error.get("ctx", {}), "value": value})
