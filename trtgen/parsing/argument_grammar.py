"""The grammar of a call's arguments, for a tool's JSON schema.

llguidance's own grammar for a schema takes an object's keys only in the order of the schema. A
model that writes them in another order would lose the optional keys that it has passed. So objects
and arrays get our own rules, which take keys in any order, and llguidance gets the values in them.
"""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from trtgen.parsing.schemas import Case, has_rival_containers, other_properties, split_cases
from trtgen.structured.lark_builder import LarkBuilder, literal
from trtgen.structured.schema.keywords import NOT_EMPTY, NUMBER_KEYWORDS, STRING_KEYWORDS, Schema
from trtgen.structured.schema.lark import WHITESPACE, json_expression

NUM_TRACKED_KEYS = 64  # The parameter of a rule has this many bits, one for each key that was seen.
MAX_COUNTED_ITEMS = 2**16
# The keywords that restrict a value of each type that holds no other values.
SCALAR_KEYWORDS = {
    "string": (*STRING_KEYWORDS, "allOf"),
    "number": NUMBER_KEYWORDS,
    "integer": NUMBER_KEYWORDS,
    "boolean": (),
    "null": (),
}
JSON_KEY = r'/"([^"\\\x00-\x1F]|\\["\\bfnrt])*"/'  # Each key has only one such spelling.


class Punctuation(NamedTuple):
    """Expressions for what stands around and between the members of an object or an array."""

    opening: str
    separator: str
    closing: str


class ArgumentGrammar:
    """Adds the rules for arguments in JSON. Subclasses change how keys and values are written."""

    def __init__(self, builder: LarkBuilder, root: dict[str, Any]) -> None:
        self.builder = builder
        self.root = root
        # llguidance skips the blanks in its own containers, while our rules match them. Its lexer
        # cannot do both for one text, so containers that compete for a text all get our rules.
        self._builds_all_containers = has_rival_containers(root)
        self._unshared_rules: dict[tuple[type, str], str] = {}
        self._undefined: list[tuple[str, Schema]] = []

    def build(self) -> str:
        """Add all rules, and return the expression for the arguments."""
        start = self.arguments()
        while self._undefined:  # This is a queue, since references may chain to any length.
            name, schema = self._undefined.pop()
            self.builder.define(name, self.value_body(schema))
        return start

    def arguments(self) -> str:
        return self.value(self.root)

    def value(self, schema: Schema) -> str:
        """Return the name of the rule for a value, which `build` defines later."""
        text = json.dumps(schema)
        # Tools share a rule, unless it depends on the rest of their schemas.
        depends_on_root = '"$ref"' in text or self._builds_all_containers
        rules = self._unshared_rules if depends_on_root else self.builder.value_rules
        key = type(self), text
        if key not in rules:
            rules[key] = self.builder.declare()
            self._undefined.append((rules[key], schema))
        return rules[key]

    def value_body(self, schema: Schema) -> str:
        text = json.dumps(schema)
        may_name_keys = '"properties"' in text or '"$ref"' in text
        if may_name_keys or self._builds_all_containers or schema is False:
            return self.any_of([self.case(case) for case in split_cases(schema, self.root)])
        return self.builder.rule(json_expression(schema if isinstance(schema, dict) else {}))

    def any_of(self, expressions: list[str | None]) -> str:
        possible = dict.fromkeys(filter(None, expressions))
        return " | ".join(possible) or self.builder.terminal("/a/ & /b/")  # That matches nothing.

    def case(self, case: Case) -> str | None:
        """Return the expression for one case of a schema, or None if no value fits it."""
        if case["type"] == "object":
            return self.members(case, self.punctuation("{", "}"))
        if case["type"] == "array":
            return self._items(case, self.punctuation("[", "]"))
        return self.scalar(case)

    def scalar(self, case: Case) -> str:
        keywords = "type", "enum", *SCALAR_KEYWORDS[case["type"]]
        schema = {key: case[key] for key in keywords if key in case}
        return self.builder.rule(json_expression(schema))

    def punctuation(self, opening: str, closing: str) -> Punctuation:
        space = self._optional_space()
        return Punctuation(
            opening=self.builder.rule(f"{literal(opening)} {space}"),
            separator=self.builder.rule(f'{space} "," {space}'),
            closing=self.builder.rule(f"{space} {literal(closing)}"),
        )

    def key(self, name: str) -> str | None:
        """Return the expression for a key and what follows it, or None if it cannot be written."""
        return f"{literal(json.dumps(name, ensure_ascii=False))} {self._colon()}"

    def other_key(self, names: Collection[str]) -> str:
        """Return the expression for any key except `names`."""
        quoted = [json.dumps(name, ensure_ascii=False) for name in names]
        return f"{self.terminal_except(JSON_KEY, quoted)} {self._colon()}"

    def member_value(self, schema: Schema) -> str:
        return self.value(schema)

    def terminal_except(self, regex: str, texts: Collection[str]) -> str:
        exclusion = f" & ~({' | '.join(map(literal, texts))})" if texts else ""
        return self.builder.terminal(regex + exclusion)

    def members(self, case: Case, punctuation: Punctuation) -> str | None:
        """Return the expression for an object whose keys come in any order, each at most once.

        It uses two of llguidance's parametric rules, whose parameter has a bit for each key that
        was seen. The required keys have the lowest bits, and the object can end once those are set.
        """
        others = other_properties(case)
        required = list(dict.fromkeys(case.get("required", ())))
        schemas = dict.fromkeys(required, others) | case.get("properties", {})
        members = []
        for name, schema in schemas.items():
            key = self.key(name)
            if key and split_cases(schema, self.root):
                members.append(f"{key} {self.member_value(schema)}")
            elif name in required:
                return None
        other_member = None
        if split_cases(others, self.root):
            other_member = f"{self.other_key(schemas)} {self.member_value(others)}"
        if not (members or other_member):
            return f"{punctuation.opening} {punctuation.closing}"

        next_member = self.builder.declare(parametric=True)
        after_member = self.builder.declare(parametric=True)
        if_complete = _if_all_seen(len(required))
        choices = [
            f"{member} {after_member}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members[:NUM_TRACKED_KEYS])
        ]
        choices += [f"{member} {after_member}::_" for member in members[NUM_TRACKED_KEYS:]]
        if other_member:
            # Most schemas allow other keys only by saying nothing of them. Those keys wait for the
            # required ones, or a weak model would invent keys instead of making the call.
            condition = if_complete if others is True else ""
            choices.append(f"{other_member} {after_member}::_{condition}")
        self.builder.define(next_member, " | ".join(choices))

        go_on = f"{punctuation.separator} {next_member}::_"
        if not other_member and len(members) <= NUM_TRACKED_KEYS:
            go_on += f" %if not(is_ones([0:{len(members)}]))"
        self.builder.define(after_member, f"{go_on} | {punctuation.closing}{if_complete}")

        with_members = f"{punctuation.opening} {next_member}::0x0"
        if required or case.get("minProperties") or NOT_EMPTY in case:
            return self.builder.rule(with_members)
        return self.builder.rule(f"{with_members} | {punctuation.opening} {punctuation.closing}")

    def _items(self, case: Case, punctuation: Punctuation) -> str | None:
        least = min(int(case.get("minItems", 0)), MAX_COUNTED_ITEMS)
        most = int(case.get("maxItems", MAX_COUNTED_ITEMS))
        leading = case.get("prefixItems", [])[:most]
        rest = case.get("items", True)
        if not split_cases(rest, self.root):
            most = len(leading)
        if least > most:
            return None
        if most > 0 and not leading:
            leading = [rest]

        # The expression is built from the last item back to the first.
        items = ""
        if most > len(leading):
            upper = most - len(leading) if most < MAX_COUNTED_ITEMS else ""
            lower = max(least - len(leading), 0)
            items = f"({punctuation.separator} {self.value(rest)}){{{lower},{upper}}}"
        for index in reversed(range(len(leading))):
            separator = punctuation.separator if index > 0 else ""
            items = self.builder.rule(f"{separator} {self.value(leading[index])} {items}")
            if index >= least:
                items += "?"
        return f"{punctuation.opening} {items} {punctuation.closing}"

    def _optional_space(self) -> str:
        return self.builder.rule(self.builder.terminal(f"/{WHITESPACE}/") + "?")

    def _colon(self) -> str:
        return self.builder.rule(f'{self._optional_space()} ":" {self._optional_space()}')


def _if_all_seen(num_keys: int) -> str:
    """Return the condition that an object has had its first `num_keys` keys."""
    return f" %if is_ones([0:{min(num_keys, NUM_TRACKED_KEYS)}])" if num_keys else ""
