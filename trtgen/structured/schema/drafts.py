"""Rewriting a schema of any draft in the standard form that the masks and the validator share.

The standard form is draft 2020-12 with no annotations, in which every reference has the form
"#/$defs/NAME". It refers to nothing outside itself.
"""

import json
import re
from collections import deque
from decimal import Decimal
from functools import lru_cache
from typing import Any

import jsonschema_rs
from jsonschema_specifications import REGISTRY as META_SCHEMAS
from referencing import Specification
from referencing import jsonschema as specifications

from trtgen.errors import ArgumentError
from trtgen.structured.schema.keywords import (
    ASSERTIONS,
    DEFS_PREFIX,
    MAX_EXACT_INTEGER,
    SUBSCHEMA_KEYWORDS,
    Schema,
    map_subschemas,
)
from trtgen.structured.schema.patterns import rust_pattern

MAX_SCHEMA_LENGTH = 2**21  # This counts characters of JSON.
NUM_CACHED = 256
REFERENCES = "$ref", "$dynamicRef", "$recursiveRef"
RUST_SYNTAX = jsonschema_rs.FancyRegexOptions(syntax="engine")


@lru_cache(NUM_CACHED)
def standard_schema(text: str) -> dict[str, Any]:
    """Return the standard form of a schema's JSON. Callers share it, and must not change it."""
    if len(text) > MAX_SCHEMA_LENGTH:
        raise ArgumentError(
            f"The schema has {len(text)} characters, and at most {MAX_SCHEMA_LENGTH} are allowed."
        )
    anchors = re.findall(r'"\$dynamicAnchor": "(.*?)"', text)
    if len(set(anchors)) < len(anchors):  # A reference's target would depend on the path to it.
        raise ArgumentError("A schema cannot have the same $dynamicAnchor twice. Use $ref.")
    try:
        schema = _Rewriter(json.loads(text, parse_float=_parse_float)).rewrite()
        json.dumps(schema, ensure_ascii=False).encode()  # A lone surrogate raises here.
        jsonschema_rs.meta.validate(schema)
    except RecursionError:
        raise ArgumentError("The schema is nested too deeply.") from None
    except jsonschema_rs.ValidationError as error:
        place = "/".join(map(str, error.instance_path))
        raise ArgumentError(f"The schema is not valid at {place}: {error.message:.200}.") from None
    except ArgumentError:
        raise
    except ValueError as error:
        raise ArgumentError(f"The schema cannot be used: {error}") from None
    return schema


def new_validator(schema: Schema) -> jsonschema_rs.Draft202012Validator:
    """Compile a validator for a schema in the standard form, or for a part of one."""

    def translate(part: Schema) -> Schema:
        if isinstance(part, bool):
            return part
        part = map_subschemas(part, translate)
        if "pattern" in part:
            part["pattern"] = rust_pattern(part["pattern"])
        if by_pattern := part.get("patternProperties"):
            part["patternProperties"] = {rust_pattern(p): own for p, own in by_pattern.items()}
        return part

    return jsonschema_rs.Draft202012Validator(
        translate(schema), validate_formats=True, pattern_options=RUST_SYNTAX, offline=True
    )


class _Rewriter:
    """Copies the root and whatever it refers to. A long chain of references needs no recursion."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._specification = _specification_of(root)
        self._names: dict[int, str] = {}  # The key is the `id()` of the schema that is referred to.
        self._unwritten: deque[tuple[str, Any, Any]] = deque()
        # The library fails on an id that is not a string.
        is_usable = isinstance(root.get("$id", ""), str) and isinstance(root.get("id", ""), str)
        specification = self._specification if is_usable else Specification.OPAQUE
        self._root_resolver: Any = META_SCHEMAS.resolver_with_root(
            specification.create_resource(root)
        )
        self._patterns: set[str] = set()
        self._distinct: dict[str, dict[str, Any]] = {}  # Each rewritten subschema, by its JSON.

    def rewrite(self) -> dict[str, Any]:
        schema = self._keywords(self._root, self._root_resolver)
        definitions = {}
        while self._unwritten:
            name, target, resolver = self._unwritten.popleft()
            if isinstance(target, dict):
                target = self._keywords(target, resolver)
            definitions[name] = target
        return schema | {"$defs": definitions} if definitions else schema

    def _subschema(self, schema: Any, resolver: Any) -> Any:
        if not isinstance(schema, dict):
            return schema  # The meta-schema refuses it, unless it is a boolean.
        id_keyword = "id" if self._specification is specifications.DRAFT4 else "$id"
        if isinstance(schema.get(id_keyword), str):
            resolver = resolver.in_subresource(self._specification.create_resource(schema))
        rewritten = self._keywords(schema, resolver)
        # Equal subschemas become one object, so that the grammar has each of them only once.
        return self._distinct.setdefault(json.dumps(rewritten), rewritten)

    def _keywords(self, schema: dict[str, Any], resolver: Any) -> dict[str, Any]:
        known = {}
        for keyword, value in _upgrade(schema).items():
            if keyword in REFERENCES:
                known["$ref"] = self._reference(value, resolver)
            elif keyword in ASSERTIONS or keyword in SUBSCHEMA_KEYWORDS:
                known[keyword] = value
        if isinstance(known.get("pattern"), str):
            self._check_pattern(known["pattern"])
        if isinstance(known.get("patternProperties"), dict):
            for pattern in known["patternProperties"]:
                self._check_pattern(pattern)
        return map_subschemas(known, lambda part: self._subschema(part, resolver))

    def _reference(self, reference: Any, resolver: Any) -> str:
        resolved = self._resolve(reference, resolver)
        key = id(resolved.contents)
        if key not in self._names:
            label = re.sub(r"\W", "", reference.rpartition("/")[2], flags=re.ASCII)[:40]
            self._names[key] = f"{label}_{len(self._names)}"
            self._unwritten.append((self._names[key], resolved.contents, resolved.resolver))
        return DEFS_PREFIX + self._names[key]

    def _resolve(self, reference: Any, resolver: Any) -> Any:
        """Find the schema that a reference points to.

        Many schemas give each part an id, and still mean their pointers to start at the root.
        """
        for scope in resolver, self._root_resolver:
            try:
                return scope.lookup(reference)
            except Exception:  # On a malformed schema, the library raises errors of many kinds.
                continue
        raise ArgumentError(
            f"The $ref {reference!r:.200} is not in the schema. Other documents are never fetched, "
            "so copy what it refers to into $defs."
        )

    def _check_pattern(self, pattern: str) -> None:
        if pattern in self._patterns:
            return
        self._patterns.add(pattern)
        try:
            new_validator({"pattern": pattern})
        except jsonschema_rs.ValidationError:
            raise ArgumentError(
                f'The "pattern" {pattern!r:.200} is not a regular expression, or is too large.'
            ) from None


def _specification_of(root: dict[str, Any]) -> Specification[Any]:
    dialect = str(root.get("$schema"))
    if re.search("draft-0[0-4]", dialect) or ("id" in root and "$id" not in root):
        return specifications.DRAFT4
    if re.search("draft-0[67]", dialect) or "definitions" in root:
        return specifications.DRAFT7
    return specifications.DRAFT202012


def _upgrade(schema: dict[str, Any]) -> dict[str, Any]:
    """Replace the keywords of older drafts, which often appear without a `$schema` to say so."""
    schema = {key: value for key, value in schema.items() if value is not None or key == "const"}
    if schema.get("type") == "any":
        del schema["type"]
    if isinstance(schema.get("items"), list):
        if prefix := schema.pop("items"):
            schema["prefixItems"] = prefix
        schema["items"] = schema.get("additionalItems", True)
    elif "prefixItems" in schema and "additionalItems" in schema:
        schema.setdefault("items", schema["additionalItems"])
    if schema.get("prefixItems") == []:
        del schema["prefixItems"]

    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)

    if isinstance(schema.get("dependencies"), dict):
        for name, dependency in schema["dependencies"].items():
            keyword = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
            if isinstance(schema.get(keyword, {}), dict):
                schema[keyword] = schema.get(keyword, {}) | {name: dependency}

    _upgrade_required(schema)
    return schema


def _upgrade_required(schema: dict[str, Any]) -> None:
    """Collect draft 3's required properties into the list that later drafts have.

    Draft 3 marks a required property with `"required": true` in the property's own schema.
    """
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    required = schema.get("required", [])
    if not (isinstance(required, list) and all(isinstance(name, str) for name in required)):
        return
    if isinstance(schema.get("properties"), dict):
        required = required + [
            name
            for name, own in schema["properties"].items()
            if isinstance(own, dict) and own.get("required") is True
        ]
    if required:
        schema["required"] = list(dict.fromkeys(required))


def _parse_float(text: str) -> float | int:
    """Parse a JSON float. A large one becomes the integer that its digits say, without rounding."""
    number = float(text)
    return int(Decimal(text)) if abs(number) > MAX_EXACT_INTEGER else number
