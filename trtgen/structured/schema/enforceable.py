"""Reducing a schema to the part of it that token masks can enforce."""

import json
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any

from trtgen.errors import ArgumentError
from trtgen.structured.limits import MAX_COMPILE_SECONDS, MAX_GRAMMAR_LENGTH
from trtgen.structured.schema.drafts import NUM_CACHED, standard_schema
from trtgen.structured.schema.keywords import DEFS_PREFIX, Schema, map_subschemas, subschemas
from trtgen.structured.schema.merging import TYPES, merge
from trtgen.structured.schema.scalars import Unsatisfiable

COMBINATORS = {"$ref", "$defs", "allOf", "anyOf", "oneOf"}
# Several anyOf on one value multiply into one. Those that would exceed this size are left out.
MAX_BRANCHES = 64
MAX_NODES = 20_000
MAX_INLINED_DEPTH = 16  # llguidance cannot read deeply nested JSON.
MAX_REPEATED_LENGTH = 64  # A shared schema up to this size is repeated rather than referred to.

# A condition on a value is a schema's own keywords, or the branches of an anyOf or a oneOf.
Condition = dict[str, Any] | list[Schema]


def enforceable_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return what masks can enforce of a schema. Refuse one that is malformed or allows nothing.

    The result may allow more than the schema does, so finished answers still need validation.
    Each of its subschemas is a boolean, a lone $ref, a lone anyOf, an enum with its type, or a
    type with its keywords. Every $ref has the form "#/$defs/NAME".
    """
    enforceable: dict[str, Any] = json.loads(_enforceable_json(json.dumps(dict(schema))))
    return enforceable


@lru_cache(NUM_CACHED)
def _enforceable_json(text: str) -> str:
    schema = standard_schema(text)
    deadline = time.monotonic() + MAX_COMPILE_SECONDS
    for max_branches in MAX_BRANCHES, 1:
        reducer = _Reducer(schema, max_branches, deadline)
        reduced = json.dumps(reducer.reduce(), ensure_ascii=False, separators=(",", ":"))
        if len(reduced) < MAX_GRAMMAR_LENGTH // 2:
            break
    return reduced


@dataclass(eq=False)
class _Node:
    """The merged schema of a set of conditions. Its subschemas are nodes or booleans."""

    conditions: list[Condition]
    schema: dict[str, Any] = field(default_factory=dict)
    conflict: str | None = None  # Why no value fits, if none does.


class _Reducer:
    """Makes one node for each set of conditions, so that recursive schemas stay finite."""

    def __init__(self, root: dict[str, Any], max_branches: int, deadline: float) -> None:
        self._root = root
        self._max_branches = max_branches
        self._deadline = deadline
        # The keys are the ids of each node's conditions.
        self._nodes: dict[frozenset[int], _Node] = {}
        self._unmerged: deque[_Node] = deque()

    def reduce(self) -> dict[str, Any]:
        root = self._combine([self._root])
        if isinstance(root, bool):
            if root:
                return {}
            raise ArgumentError("The schema allows no text.")
        while self._unmerged:
            self._check_time()
            node = self._unmerged.popleft()
            try:
                node.schema = self._merge(node.conditions)
            except Unsatisfiable as error:
                node.conflict = str(error)

        # llguidance refuses a reference to a schema that nothing fits, even an optional one.
        while any([_spread_conflicts(node) for node in reversed(self._nodes.values())]):  # noqa: C419
            self._check_time()
        if root.conflict:
            raise ArgumentError(f"The schema allows no text, as {root.conflict}.")
        return _write(root)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise ArgumentError(f"The schema takes over {MAX_COMPILE_SECONDS} s to compile.")

    def _combine(self, schemas: list[Schema], inherited: list[Condition] = []) -> _Node | bool:  # noqa: B006
        """Return the node for a value that must fit `schemas` and the `inherited` conditions."""
        own = self._conditions(schemas)
        if own is None:
            return False
        distinct = {id(condition): condition for condition in inherited + own}
        conditions = self._limit_branches(list(distinct.values()))
        if len(self._nodes) > MAX_NODES:
            conditions = conditions[:1]  # Single conditions are only as many as the subschemas.
        if not conditions:
            return True
        key = frozenset(map(id, conditions))
        if key not in self._nodes:
            self._nodes[key] = _Node(conditions)
            self._unmerged.append(self._nodes[key])
        return self._nodes[key]

    def _conditions(self, schemas: list[Schema]) -> list[Condition] | None:
        """Follow $ref and allOf, in the order of the keywords. Return None if nothing can fit."""
        conditions: list[Condition] = []
        followed: set[str] = set()
        has_cycle = False
        stack: list[tuple[str, Any]] = [("schema", schema) for schema in reversed(schemas)]
        while stack:
            match stack.pop():
                case "schema", False:
                    return None
                case "schema", {"not": negated} if negated in (True, {}):  # This is zod's `never`.
                    return None
                case "schema", dict(schema):
                    stack += reversed(_steps(schema))
                case "allOf", parts:
                    stack += [("schema", part) for part in reversed(parts)]
                case "$ref", reference if reference not in followed:
                    followed.add(reference)
                    target = self._root["$defs"][reference.removeprefix(DEFS_PREFIX)]
                    has_cycle |= target == {"$ref": reference}
                    stack.append(("schema", target))
                case "own" | "anyOf" | "oneOf", condition:
                    conditions.append(condition)
        return None if has_cycle else conditions

    def _limit_branches(self, conditions: list[Condition]) -> list[Condition]:
        """Leave out the anyOf that would multiply the other conditions too often."""
        says_little = all(
            isinstance(c, list) or c.keys() <= {"type", *COMBINATORS} for c in conditions
        )
        keeps_first = says_little or self._max_branches > 1
        kept = []
        num_branches = 1
        for condition in conditions:
            if isinstance(condition, list):
                is_first = keeps_first and num_branches == 1
                if not is_first and num_branches * len(condition) > self._max_branches:
                    continue
                num_branches *= len(condition)
            kept.append(condition)
        return kept

    def _merge(self, conditions: list[Condition]) -> dict[str, Any]:
        branches = next((each for each in conditions if isinstance(each, list)), None)
        if branches is None:
            return merge(_parts(conditions), self._combine, self._flatten)
        others = [each for each in conditions if each is not branches]
        return {"anyOf": list(dict.fromkeys(self._combine([each], others) for each in branches))}

    def _flatten(self, schema: Schema) -> list[dict[str, Any]]:
        return _parts(self._conditions([schema]) or [])


def _parts(conditions: list[Condition]) -> list[dict[str, Any]]:
    return [condition for condition in conditions if isinstance(condition, dict)]


def _steps(schema: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return a schema's combinators, and its own keywords where its properties stand among them."""
    steps = [
        ("own", schema) if keyword == "properties" else (keyword, value)
        for keyword, value in schema.items()
        if keyword == "properties" or keyword in COMBINATORS
    ]
    if "properties" not in schema and schema.keys() - COMBINATORS:
        steps.append(("own", schema))
    return steps


def _conflict_in(subschema: Any) -> str | None:
    if isinstance(subschema, _Node):
        return subschema.conflict
    return "it is not allowed" if subschema is False else None


def _spread_conflicts(node: _Node) -> bool:
    """Take from a node the types that need an impossible subschema. Return whether it changed."""
    schema = node.schema
    if node.conflict:
        return False
    if "anyOf" in schema:
        conflicts = [_conflict_in(branch) for branch in schema["anyOf"]]
        node.conflict = conflicts[0] if all(conflicts) else None
        return node.conflict is not None

    conflicts_by_type = {}
    for name in schema.get("required", []):
        if conflict := _conflict_in(schema["properties"][name]):
            conflicts_by_type["object"] = (
                f"the property {name!r:.80} is required and {conflict:.400}"
            )
    items = [*schema.get("prefixItems", []), schema.get("items", True)]
    for item in items[: schema.get("minItems", 0)]:
        if conflict := _conflict_in(item):
            conflicts_by_type["array"] = f"an item is required and {conflict:.400}"

    declared = schema.get("type", TYPES)
    types = [declared] if isinstance(declared, str) else declared
    remaining = [kind for kind in types if kind not in conflicts_by_type]
    if remaining == types:
        return False
    schema["type"] = remaining
    if not remaining:
        node.conflict = conflicts_by_type[types[0]]
    return True


def _write(root: _Node) -> dict[str, Any]:
    """Write the nodes as one schema. Those that are used in several places go into $defs."""
    num_uses = Counter([root])
    reached = [root]
    for node in reached:
        for child in subschemas(node.schema):
            if isinstance(child, _Node) and not child.conflict:
                num_uses[child] += 1
                if num_uses[child] == 1:
                    reached.append(child)

    numbers = count()
    names: dict[_Node, str] = {}
    unwritten: deque[_Node] = deque()

    def body(node: _Node, depth: int) -> dict[str, Any]:
        schema = map_subschemas(node.schema, lambda child: subschema(child, depth + 1))
        if "anyOf" in schema:
            schema["anyOf"] = [branch for branch in schema["anyOf"] if branch is not False]
        return schema

    def subschema(node: Any, depth: int) -> Any:
        if not isinstance(node, _Node):
            return node
        if node.conflict:
            return False
        is_small = not subschemas(node.schema) and len(str(node.schema)) <= MAX_REPEATED_LENGTH
        if is_small or (num_uses[node] == 1 and depth < MAX_INLINED_DEPTH):
            return body(node, depth)
        if node not in names:
            names[node] = str(next(numbers))
            unwritten.append(node)
        return {"$ref": DEFS_PREFIX + names[node]}

    schema = body(root, 0)
    definitions = {}
    while unwritten:
        node = unwritten.popleft()
        definitions[names[node]] = body(node, 0)
    return schema | {"$defs": definitions} if definitions else schema
