"""Turning an enforceable schema into an expression in llguidance's Lark dialect.

llguidance's `%json` does nearly all of the work. It rounds integers past 2**53, and between bounds
it rules out some numbers, such as 5e-05, or 0.9 if the maximum is 0.95. So these two kinds of
number get rules of our own, as do objects that must not be empty, and all that holds any of them.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from trtgen.structured.lark_builder import LarkBuilder, literal
from trtgen.structured.schema.keywords import (
    DEFS_PREFIX,
    LOWER_BOUNDS,
    MAX_EXACT_INTEGER,
    NOT_EMPTY,
    NUMBER_KEYWORDS,
    STRING_KEYWORDS,
    UPPER_BOUNDS,
    Schema,
    map_subschemas,
    subschemas,
)
from trtgen.structured.schema.merging import TYPES
from trtgen.structured.schema.patterns import pattern_excluding
from trtgen.structured.schema.ranges import integer_pattern, number_terminal
from trtgen.structured.schema.scalars import has_only_large_values, integer_range

# What may stand between two parts of JSON. With no bound, a model may write blanks forever.
WHITESPACE = r"\x20|\x0A[\x20\x09]{0,40}"
OPTIONS = {"whitespace_pattern": WHITESPACE, "json_allow_general_unicode_escapes": True}
MAX_EXCLUDED_NAME_LENGTH = 60  # The pattern that excludes a name nests a group for each character.
# Our own rules are several times as long as the schema, and do not enforce these keywords. So only
# a short schema without them gets such rules for anything but large integers.
MAX_SIMPLE_LENGTH = 4096
LLGUIDANCE_ONLY_KEYWORDS = {"minProperties", "maxProperties", "patternProperties"}


def json_expression(schema: Mapping[str, Any]) -> str:
    """Return an expression for the JSON that fits an `enforceable_schema`, or a part of one.

    A part must come with the `$defs` of the whole.
    """
    root = dict(schema)
    definitions = root.pop("$defs", {})
    parts = _reachable(root, definitions)[0]
    is_short = len(json.dumps(schema)) <= MAX_SIMPLE_LENGTH
    is_simple = is_short and all(map(_suits_exact_rules, parts))
    needs_rules = _gains_from_exact_rules if is_simple else _has_large_number
    if any(map(needs_rules, parts)):
        rules = _ExactRules(definitions, needs_rules)
        start = rules.value(root)
        return f"%lark {{\nstart: {start}\n{rules}BLANKS: /{WHITESPACE}/\n}}"
    return _llguidance_expression(root, definitions)


def _llguidance_expression(schema: Schema, definitions: dict[str, Schema]) -> str:
    root = schema if isinstance(schema, dict) else {"allOf": [schema]}
    names = _reachable(root, definitions)[1]
    if names:
        root = root | {"$defs": {name: definitions[name] for name in names}}
    root = _with_plain_keys(root) | {"x-guidance": OPTIONS}
    return "%json " + json.dumps(root, ensure_ascii=False, separators=(",", ":"))


def _with_plain_keys(schema: Any) -> Any:
    r"""Keep an additional property from repeating a named one in escapes, such as "\u0061ge".

    llguidance allows such escapes in the keys of additionalProperties, but not in the keys of
    patternProperties.
    """
    if not isinstance(schema, dict):
        return schema
    schema = map_subschemas(schema, _with_plain_keys)
    names = schema.get("properties")
    others = schema.get("additionalProperties", True)
    if not names or others is False or "patternProperties" in schema:
        return schema
    if others is True:
        pattern = ""
    elif max(map(len, names)) <= MAX_EXCLUDED_NAME_LENGTH:
        pattern = pattern_excluding(names)  # A pattern's schema applies to named properties too.
    else:
        return schema
    return schema | {"patternProperties": {pattern: others}, "additionalProperties": False}


def _reachable(
    schema: Schema, definitions: dict[str, Schema]
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return all schemas that a schema holds or refers to, and the names of the latter."""
    schemas = [schema]
    names: dict[str, None] = {}
    for part in schemas:
        if not isinstance(part, dict):
            continue
        schemas += subschemas(part)
        name = part.get("$ref", "").removeprefix(DEFS_PREFIX)
        if name in definitions and name not in names:
            names[name] = None
            schemas.append(definitions[name])
    return [part for part in schemas if isinstance(part, dict)], list(names)


def _suits_exact_rules(part: dict[str, Any]) -> bool:
    has_short_names = all(len(n) <= MAX_EXCLUDED_NAME_LENGTH for n in part.get("properties", ()))
    return has_short_names and LLGUIDANCE_ONLY_KEYWORDS.isdisjoint(part)


def _gains_from_exact_rules(part: dict[str, Any]) -> bool:
    return _has_large_number(part) or _is_bounded_number(part) or NOT_EMPTY in part


def _is_bounded_number(part: dict[str, Any]) -> bool:
    """Return whether a schema allows a range of numbers that need not be whole or multiples."""
    has_bound = any(keyword in part for keyword in (*LOWER_BOUNDS, *UPPER_BOUNDS))
    return has_bound and "number" in part.get("type", TYPES) and "multipleOf" not in part


def _has_large_number(part: dict[str, Any]) -> bool:
    return has_only_large_values(part) or _has_large_integer(part.get("enum"))


def _has_large_integer(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_has_large_integer, value))
    return isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER


class _ExactRules(LarkBuilder):
    """The rules for the parts of a schema that `needs_rules` picks, and for all that holds them.

    Counts of properties and patterns of keys are left to validation.
    """

    def __init__(
        self, definitions: dict[str, Schema], needs_rules: Callable[[dict[str, Any]], bool]
    ) -> None:
        super().__init__({})
        self._needs_rules = needs_rules
        self._definitions = definitions
        self._names: dict[str, str] = {}  # The rule for each schema, by its JSON.

    def value(self, schema: Schema) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self.declare()
            parts = _reachable(schema, self._definitions)[0]
            if isinstance(schema, dict) and any(map(self._needs_rules, parts)):
                body = self._body(schema)
            else:
                body = _llguidance_expression(schema, self._definitions)
            self.define(self._names[key], body)
        return self._names[key]

    def _body(self, schema: dict[str, Any]) -> str:
        if "$ref" in schema:
            return self.value(self._definitions[schema["$ref"].removeprefix(DEFS_PREFIX)])
        if "anyOf" in schema:
            return " | ".join(map(self.value, schema["anyOf"]))
        if "enum" in schema:
            return " | ".join(map(self._constant, schema["enum"]))
        declared = schema.get("type", TYPES)
        types = [declared] if isinstance(declared, str) else declared
        return " | ".join(self._of_type(kind, schema) for kind in types)

    def _of_type(self, kind: str, schema: dict[str, Any]) -> str:
        if kind == "array":
            return self._array(schema)
        if kind == "object":
            return self._object(schema)
        if kind in ("integer", "number") and has_only_large_values(schema):
            return f"/{integer_pattern(*integer_range(schema))}/"
        if kind == "number" and _is_bounded_number(schema):
            return self.terminal(number_terminal(schema))
        is_number = kind in ("integer", "number")
        keywords = NUMBER_KEYWORDS if is_number else (*STRING_KEYWORDS, "allOf")
        return self.value({"type": kind} | {key: schema[key] for key in keywords if key in schema})

    def _constant(self, value: Any) -> str:
        if not _has_large_integer(value):
            return self.value({"enum": [value]})
        if isinstance(value, int):
            return literal(str(value))
        if isinstance(value, list):
            items = [{"enum": [item]} for item in value]
            return self._array({"prefixItems": items, "items": False, "minItems": len(items)})
        properties = {name: {"enum": [own]} for name, own in value.items()}
        return self._object(
            {"properties": properties, "required": list(value), "additionalProperties": False}
        )

    def _array(self, schema: dict[str, Any]) -> str:
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        others = schema.get("items", True)
        items = [*schema.get("prefixItems", [others]), others][:most]
        if False in items:
            items = items[: items.index(False)]
            most = len(items)

        # The last item repeats. `rest` matches all items from some index on.
        rest = ""
        for index, item in reversed(list(enumerate(items))):
            comma = '"," BLANKS?' if index else ""
            entry = f"{comma} {self.value(item)} BLANKS?"
            if index == len(items) - 1:
                most_repeats = "" if most is None else most - index
                rest = self.rule(f"({entry}){{{max(least - index, 0)},{most_repeats}}}")
            else:
                rest = self.rule(f"{entry} {rest}" if index < least else f"({entry} {rest})?")
        return f'"[" BLANKS? {rest} "]"'

    def _object(self, schema: dict[str, Any]) -> str:
        properties = schema.get("properties", {})
        others = [schema.get("additionalProperties", True)]
        others += schema.get("patternProperties", {}).values()
        others = [other for other in others if other is not False]

        # Both match the rest of the object: `first` if no member came before, else `later`.
        later = self.rule('"}"')
        first = [] if NOT_EMPTY in schema else [later]
        if others:
            key = self.value({"type": "string", "pattern": pattern_excluding(properties)})
            member = self._member(key, {"anyOf": others})
            later = self.rule(f'("," BLANKS? {member})* "}}"')
            first.append(f"{member} {later}")
        for name, own in reversed(properties.items()):
            if own is False:
                continue
            key = literal(json.dumps(name, ensure_ascii=False))
            rest = f"{self._member(key, own)} {later}"
            is_required = name in schema.get("required", [])
            first = [rest] if is_required else [rest, *first]
            rest = f'"," BLANKS? {rest}'
            later = self.rule(rest if is_required else f"{rest} | {later}")
        return f'"{{" BLANKS? ({" | ".join(first or [later])})'

    def _member(self, key: str, schema: Schema) -> str:
        return f'{key} BLANKS? ":" BLANKS? {self.value(schema)} BLANKS?'
