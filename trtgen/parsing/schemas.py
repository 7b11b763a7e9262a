"""Taking a tool's schema apart into cases, each of which has one type.

The functions here work on the result of `enforceable_schema`, whose only combinators are $ref and
anyOf. The cases may allow more than the tool's schema does, because finished calls are validated.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trtgen.errors import ArgumentError
from trtgen.structured.schema import enforceable_schema
from trtgen.structured.schema.keywords import DEFS_PREFIX, Schema, subschemas
from trtgen.structured.schema.merging import TYPES

Case = dict[str, Any]

TYPE_NAMES = {
    str: "string",
    float: "number",
    int: "integer",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(TYPE_NAMES.values())


class ParameterTypes(NamedTuple):
    """The JSON types that each parameter of a tool may have."""

    by_name: Mapping[str, frozenset[str]] = {}
    of_others: frozenset[str] = ALL_TYPES
    enum_strings: frozenset[tuple[str, str]] = frozenset()  # Pairs of a name and a listed string.

    def of(self, name: str) -> frozenset[str]:
        return self.by_name.get(name, self.of_others)


def parameter_types(parameters: dict[str, Any], is_enforced: bool) -> ParameterTypes:
    """Read the types of its parameters from a tool's own schema."""
    try:
        types = _parameter_types(enforceable_schema(parameters))
    except ArgumentError:  # A tool that is not enforced may have a malformed schema.
        types = ParameterTypes()
    if is_enforced:
        return types

    by_name = dict(types.by_name)
    for name, schema in parameters.get("properties", {}).items():
        match schema:
            case {"type": str(kind)} if not by_name.get(name) and kind in ALL_TYPES:
                by_name[name] = frozenset([kind])
        if isinstance(schema, dict) and schema.get("nullable"):  # OpenAPI allows null this way.
            by_name[name] = by_name.get(name, ALL_TYPES) | {"null"}
    return types._replace(by_name=by_name, of_others=types.of_others or ALL_TYPES)


def split_cases(schema: Schema, root: dict[str, Any]) -> list[Case]:
    """Return the cases of a part of `root`. There are none if no value fits that part."""
    cases = []
    followed = set()
    alternatives = [schema]
    for alternative in alternatives:
        match alternative:
            case True:
                cases += _split_by_type({})
            case {"$ref": reference}:
                if reference not in followed:
                    followed.add(reference)
                    alternatives.append(root["$defs"][reference.removeprefix(DEFS_PREFIX)])
            case {"anyOf": branches}:
                alternatives += branches
            case dict():
                cases += _split_by_type(alternative)
    return cases


def other_properties(case: Case) -> Schema:
    """Return a schema for the values of the keys that an object's `properties` do not list."""
    additional: Schema = case.get("additionalProperties", True)
    by_pattern = list(case.get("patternProperties", {}).values())
    return {"anyOf": [additional, *by_pattern]} if by_pattern else additional


def has_rival_containers(root: dict[str, Any]) -> bool:
    """Return whether some value may be any of several objects, or any of several arrays."""
    parts = [root]
    for part in parts:
        parts += [child for child in subschemas(part) if isinstance(child, dict)]
        if "anyOf" in part:
            types = [case["type"] for case in split_cases(part, root)]
            if types.count("object") > 1 or types.count("array") > 1:
                return True
    return False


def _parameter_types(root: dict[str, Any]) -> ParameterTypes:
    def types_of(schema: Schema) -> frozenset[str]:
        return frozenset(case["type"] for case in split_cases(schema, root))

    by_name: dict[str, frozenset[str]] = {}
    of_others: frozenset[str] = frozenset()
    enum_strings: set[tuple[str, str]] = set()
    for case in split_cases(root, root):
        for name, schema in case.get("properties", {}).items():
            by_name[name] = by_name.get(name, frozenset()) | types_of(schema)
            for own in split_cases(schema, root):
                if own["type"] == "string":
                    enum_strings.update((name, text) for text in own.get("enum", ()))
        of_others |= types_of(other_properties(case))
    return ParameterTypes(by_name, of_others, frozenset(enum_strings))


def _split_by_type(schema: dict[str, Any]) -> list[Case]:
    keywords = {key: value for key, value in schema.items() if key != "$defs"}
    if "enum" not in schema:
        types = schema.get("type", TYPES)
        types = [types] if isinstance(types, str) else types
        return [keywords | {"type": kind} for kind in types]

    values_by_type: dict[str, list[Any]] = {}
    cases = []
    for value in schema["enum"]:
        if isinstance(value, list | dict):
            cases.append(_constant_container(value))
        else:
            values_by_type.setdefault(TYPE_NAMES[type(value)], []).append(value)
    return cases + [{"type": kind, "enum": values} for kind, values in values_by_type.items()]


def _constant_container(value: list[Any] | dict[str, Any]) -> Case:
    """Return the case that allows only this array or object."""
    if isinstance(value, list):
        items = [{"enum": [item]} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    return {
        "type": "object",
        "properties": {key: {"enum": [item]} for key, item in value.items()},
        "required": list(value),
        "additionalProperties": False,
    }
