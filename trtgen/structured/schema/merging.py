"""Merging schemas that all apply to one value into a single schema that masks can enforce.

allOf, and keywords beside a $ref or an anyOf, make several schemas apply to one value. Merging
them makes several subschemas apply to each property and item in turn. The functions here merge
one level, and hand each list of subschemas to `combine`, which returns what stands for them.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from trtgen.errors import ArgumentError
from trtgen.structured.limits import MAX_PROPERTIES
from trtgen.structured.schema.drafts import new_validator
from trtgen.structured.schema.keywords import NOT_EMPTY, SCALAR_KEYWORDS, Schema
from trtgen.structured.schema.patterns import is_maskable, mask_pattern
from trtgen.structured.schema.scalars import (
    Unsatisfiable,
    count_keywords,
    is_enforceable,
    number_keywords,
    string_keywords,
)

Parts = list[dict[str, Any]]
Combine = Callable[[list[Schema]], Any]

TYPES = ["object", "array", "string", "number", "boolean", "null"]
MAX_KEY_PATTERNS = 16  # llguidance compares each pair of them.
MAX_COUNTED_PROPERTIES = 32  # For minProperties, llguidance's grammar grows with their square.


def merge(parts: Parts, combine: Combine, flatten: Callable[[Schema], Parts]) -> dict[str, Any]:
    """Merge the keywords of `parts`, apart from allOf, anyOf, oneOf and $ref.

    `flatten` returns the parts that a subschema consists of. Raise Unsatisfiable if they conflict.
    """
    types = _common_types(parts)
    if any("enum" in part or "const" in part for part in parts):
        merged: dict[str, Any] = {"enum": _common_values(parts)}
    else:
        merged = {}
        for kind in list(types):
            try:
                merged |= _keywords_for(kind, parts, combine, flatten)
            except Unsatisfiable:
                types.remove(kind)
                if not types:
                    raise
    if types == TYPES:
        return merged
    return {"type": types[0] if len(types) == 1 else types} | merged


def _keywords_for(
    kind: str, parts: Parts, combine: Combine, flatten: Callable[[Schema], Parts]
) -> dict[str, Any]:
    match kind:
        case "string":
            return string_keywords(parts)
        case "number" | "integer":
            return number_keywords(parts, kind)
        case "array":
            return _array_keywords(parts, combine)
        case "object":
            name_parts = flatten({"allOf": [part.get("propertyNames", True) for part in parts]})
            return _object_keywords(parts, name_parts, combine)
    return {}


def _common_types(parts: Parts) -> list[str]:
    allowed = {*TYPES, "integer"}
    for part in parts:
        declared = part.get("type", TYPES)
        own = {declared} if isinstance(declared, str) else set(declared)
        allowed &= own | {"integer"} if "number" in own else own
    if not allowed:
        raise Unsatisfiable("its types conflict")
    if "number" in allowed:
        allowed.remove("integer")
    return [kind for kind in [*TYPES, "integer"] if kind in allowed]


def _common_values(parts: Parts) -> list[Any]:
    listing = next(part for part in parts if "enum" in part or "const" in part)
    values = [listing["const"]] if "const" in listing else listing["enum"]
    rules = [{key: part[key] for key in SCALAR_KEYWORDS if key in part} for part in parts]
    fitting = list(filter(new_validator({"allOf": rules}).is_valid, values))
    if not fitting:
        raise Unsatisfiable("no value of its enum or const fits its other keywords")
    return fitting


def _array_keywords(parts: Parts, combine: Combine) -> dict[str, Any]:
    def item_at(part: dict[str, Any], index: int) -> Any:
        prefix = part.get("prefixItems", [])
        return prefix[index] if index < len(prefix) else part.get("items", True)

    keywords: dict[str, Any] = count_keywords(parts, "minItems", "maxItems")
    prefix_length = max(len(part.get("prefixItems", [])) for part in parts)
    *prefix, rest = (
        combine([item_at(part, index) for part in parts]) for index in range(prefix_length + 1)
    )
    if prefix:
        keywords["prefixItems"] = prefix
    if rest is not True:
        keywords["items"] = rest
    return keywords


def _object_keywords(parts: Parts, name_parts: Parts, combine: Combine) -> dict[str, Any]:
    """Merge the keywords that apply to an object.

    `name_parts` are the schemas that propertyNames puts on each key.
    """
    required = list(dict.fromkeys(name for part in parts for name in part.get("required", [])))
    names = [name for part in parts for name in part.get("properties", {})] + required
    lists_all_names = any("enum" in part or "const" in part for part in name_parts)
    if lists_all_names:
        with suppress(Unsatisfiable):
            names += _common_values([*name_parts, {"type": "string"}])

    num_optional = len(set(names)) - len(required)
    if num_optional > MAX_PROPERTIES:
        raise ArgumentError(
            f"An object of the schema has {num_optional} optional properties, and at most "
            f"{MAX_PROPERTIES} are allowed."
        )
    properties = {
        name: combine([schema for part in parts for schema in _schemas_of_property(part, name)])
        for name in dict.fromkeys(names)
    }
    keywords: dict[str, Any] = {}
    if properties:
        keywords["properties"] = properties
    if required:
        keywords["required"] = required
    if lists_all_names:
        keywords["additionalProperties"] = False
    else:
        keywords |= _other_properties(parts, name_parts, list(properties), combine)

    counts = count_keywords(parts, "minProperties", "maxProperties")
    if counts and len(properties) <= MAX_COUNTED_PROPERTIES:
        outline = keywords | {"properties": dict.fromkeys(properties, True)}
        outline["additionalProperties"] = keywords.get("additionalProperties") is not False
        outline["patternProperties"] = dict.fromkeys(keywords.get("patternProperties", {}), True)
        if is_enforceable({"type": "object"} | outline | counts):
            return keywords | counts
    if "minProperties" in counts and not required:
        keywords[NOT_EMPTY] = True
    return keywords


def _schemas_of_property(part: dict[str, Any], name: str) -> list[Schema]:
    schemas = [own for key, own in part.get("patternProperties", {}).items() if _matches(key, name)]
    if name in part.get("properties", {}):
        schemas.insert(0, part["properties"][name])
    return schemas or [part.get("additionalProperties", True)]


def _other_properties(
    parts: Parts, name_parts: Parts, names: list[str], combine: Combine
) -> dict[str, Any]:
    """Return the keywords for the properties that are not among `names`."""
    patterned = next((part for part in parts if part.get("patternProperties")), {})
    shared = [p.get("additionalProperties", True) for p in parts if not p.get("patternProperties")]
    by_pattern = patterned.get("patternProperties", {})
    unmatched = patterned.get("additionalProperties", True)

    name_patterns = [part["pattern"] for part in name_parts if "pattern" in part]
    if name_patterns and not by_pattern and _are_key_patterns_enforceable(name_patterns[:1], names):
        by_pattern = {name_patterns[0]: True}
        unmatched = False

    keywords: dict[str, Any] = {}
    if by_pattern and _are_key_patterns_enforceable(list(by_pattern), names):
        keywords["patternProperties"] = {
            mask_pattern(pattern): combine([own, *shared]) for pattern, own in by_pattern.items()
        }
    elif by_pattern and unmatched is not True:
        unmatched = {"anyOf": [*by_pattern.values(), unmatched]}
    others = combine([unmatched, *shared])
    if others is not True:
        keywords["additionalProperties"] = others
    return keywords


def _are_key_patterns_enforceable(patterns: list[str], names: list[str]) -> bool:
    """Tell whether llguidance can enforce these patternProperties.

    llguidance needs patterns that overlap neither each other nor, if recursive, a named key.
    """
    if len(patterns) > MAX_KEY_PATTERNS or not all(map(is_maskable, patterns)):
        return False
    if any(_matches(pattern, name) for pattern in patterns for name in names):
        return False
    by_pattern = dict.fromkeys(map(mask_pattern, patterns), True)
    return is_enforceable({"type": "object", "patternProperties": by_pattern})


def _matches(pattern: str, name: str) -> bool:
    return _pattern_test(pattern)(name)


@lru_cache(1024)
def _pattern_test(pattern: str) -> Callable[[str], bool]:
    return new_validator({"pattern": pattern}).is_valid
