"""The arguments of Gemma 4's calls: JSON with bare keys, and with strings between two markers.

Those strings have no escapes. Plain JSON may stand for any value, so the grammar falls back on it
for the parts of a schema that only llguidance can enforce.
"""

import json
import re
from typing import Any

from trtgen.parsing.calls import ANNOTATIONS, DEFINITIONS, PYTHON_WORDS, is_bare
from trtgen.structured.grammar import json_expression, literal
from trtgen.structured.rules import Rules

QUOTE = '<|"|>'
KEY = r'[^{}\[\],:"<]+'
TYPES = ["string", "number", "boolean", "null", "array", "object"]
KEYWORDS = {
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
IGNORED = {*ANNOTATIONS, *DEFINITIONS, "nullable"}
OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/[\w.-]+")')
MAX_DEPTH, MAX_ITEMS = 32, 2**16


def as_json(text: str, quote: str) -> str:
    """`quote` is what stands for the marker in the text."""

    def respelled(found: re.Match[str]) -> str:
        if found.lastgroup is None:
            return PYTHON_WORDS.get(found[0], found[0])
        piece = found[found.lastgroup]
        return json.dumps(piece.strip() if found["key"] else piece, ensure_ascii=False)

    string = f"{re.escape(quote)}(?P<string>.*?){re.escape(quote)}"
    key = rf"(?<=[{{,])(?!\s*{re.escape(quote)})(?P<key>{KEY})(?=:)"
    return re.sub(rf'{string}|{key}|"(?:\\.|[^"\\])*"?|None', respelled, text, flags=re.S)


class ArgumentRules:
    """Adds those for one tool's schema to `rules`. The first of them is `start`."""

    def __init__(self, root: dict[str, Any], rules: Rules) -> None:
        self._rules, self._quote = rules, rules.text(QUOTE)
        self._string = f"{self._quote} {rules.through(QUOTE)}"
        self._shared = {key: root[key] for key in DEFINITIONS if key in root}
        self._names: dict[str, str] = {}
        portable = not OTHER_REFERENCE.search(json.dumps(root))
        self.start = self._value(root, 0) if portable else rules.add(json_expression(root))

    def _value(self, schema: Any, depth: int) -> str:
        if not isinstance(schema, dict):
            schema = {} if schema is True else {"allOf": [schema]}
        own = {key: value for key, value in schema.items() if key not in IGNORED}
        if (text := json.dumps(own)) not in self._names:
            self._names[text] = self._rules.add("")
            body = self._native(own, depth + 1) if depth < MAX_DEPTH else None
            body = body or json_expression(own | self._shared if '"$ref"' in text else own)
            self._rules.replace(self._names[text], body)
        return self._names[text]

    def _native(self, schema: dict[str, Any], depth: int) -> str | None:
        others = schema.keys() - {"type"}
        if is_bare({"type": "string"} | schema if "enum" in schema else schema):
            choices = " | ".join(map(literal, schema.get("enum", ())))
            return f"{self._quote} ({choices}) {self._quote}" if choices else self._string
        match schema or {"type": TYPES}:
            case {"$ref": str(path)} if len(schema) == 1:
                _, group, name = path.split("/")
                known = isinstance(shared := self._shared.get(group), dict) and name in shared
                return self._value(self._shared[group][name], depth) if known else None
            case {"anyOf": [_, *_] as cases} if len(schema) == 1:
                return " | ".join(self._value(case, depth) for case in cases)
            case {"type": [_, *_] as kinds} if not others & {"enum", "const"}:
                return " | ".join(self._value(schema | {"type": k}, depth) for k in kinds)
            case {"type": "array"} if others <= KEYWORDS["array"]:
                return self._array(schema, depth)
            case {"type": "object"} if others <= KEYWORDS["object"]:
                return self._object(schema, depth)
        return None

    def _array(self, schema: dict[str, Any], depth: int) -> str | None:
        least, most = schema.get("minItems", 0), schema.get("maxItems", MAX_ITEMS)
        if not (type(least) is type(most) is int and 0 <= least <= most and 0 < most <= MAX_ITEMS):
            return None
        item = self._value(schema.get("items", True), depth)
        counts = f"{max(least - 1, 0)},{most - 1 if 'maxItems' in schema else ''}"
        more = f'("," {item}){{{counts}}}' * (most > 1)
        return f'"[" ({item} {more}){"?" * (not least)} "]"'

    def _object(self, schema: dict[str, Any], depth: int) -> str | None:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (
            isinstance(properties, dict)
            and isinstance(required, list)
            and all(isinstance(key, str) and key in properties for key in required)
            and all(re.fullmatch(KEY, key) and key == key.strip() for key in properties)
        ):
            return None
        if not properties and (others := schema.get("additionalProperties", True)) is not False:
            member = f'/{KEY}/ ":" {self._value(others, depth)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # From the last property back: all from it on, as the first ones and as later ones.
        first = later = self._rules.add('"}"')
        needed = {*required}
        for key in sorted(properties, key=str.lower)[::-1]:  # as the template sorts them
            member = f"{literal(key + ':')} {self._value(properties[key], depth)} {later}"
            first = self._rules.add(member + f" | {first}" * (key not in needed))
            later = self._rules.add(f'"," {member}' + f" | {later}" * (key not in needed))
        return f'"{{" {first}'
