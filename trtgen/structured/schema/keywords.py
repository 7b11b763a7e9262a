"""The keywords of JSON Schema 2020-12, and walking the subschemas that they hold."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any] | bool

DEFS_PREFIX = "#/$defs/"
MAX_EXACT_INTEGER = 2**53 - 1  # llguidance holds numbers as doubles, which round larger integers.
# Our own keyword for an object that needs a member. llguidance ignores it, and takes minProperties
# only if at most one property is optional.
NOT_EMPTY = "x-not-empty"

LOWER_BOUNDS = "minimum", "exclusiveMinimum"
UPPER_BOUNDS = "maximum", "exclusiveMaximum"
NUMBER_KEYWORDS = *LOWER_BOUNDS, *UPPER_BOUNDS, "multipleOf"
STRING_KEYWORDS = "pattern", "format", "minLength", "maxLength"
SCALAR_KEYWORDS = "type", "enum", "const", *NUMBER_KEYWORDS, *STRING_KEYWORDS
# The keywords that restrict a value and hold no subschema.
ASSERTIONS = {
    *SCALAR_KEYWORDS,
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("minProperties", "maxProperties", "required", "dependentRequired"),
}

HOLD_ONE = {
    *("not", "if", "then", "else", "items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
}
HOLD_A_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
HOLD_A_DICT = {"properties", "patternProperties", "dependentSchemas"}
SUBSCHEMA_KEYWORDS = HOLD_ONE | HOLD_A_LIST | HOLD_A_DICT


def map_subschemas(schema: dict[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    """Return a copy of a schema, with `function` applied to each of its direct subschemas."""
    mapped = dict(schema)
    for keyword, value in schema.items():
        if keyword in HOLD_ONE:
            mapped[keyword] = function(value)
        elif keyword in HOLD_A_LIST and isinstance(value, list):
            mapped[keyword] = [function(part) for part in value]
        elif (keyword in HOLD_A_DICT or keyword == "$defs") and isinstance(value, dict):
            mapped[keyword] = {name: function(part) for name, part in value.items()}
    return mapped


def subschemas(schema: dict[str, Any]) -> list[Any]:
    """Return the direct subschemas of a schema."""
    found: list[Any] = []
    map_subschemas(schema, found.append)
    return found
