"""Validating a finished answer against its schemas, as masks cannot enforce every keyword."""

import json
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import jsonschema_rs

from trtgen.errors import ArgumentError
from trtgen.outputs import ToolCall
from trtgen.structured.schema.drafts import NUM_CACHED, new_validator, standard_schema
from trtgen.structured.schema.keywords import ASSERTIONS, SUBSCHEMA_KEYWORDS
from trtgen.structured.stack import start_with_deep_stack

KEYWORDS = ASSERTIONS | SUBSCHEMA_KEYWORDS


class InvalidAnswer(ArgumentError):
    """The model finished an answer that does not fit its schema."""


class AnswerSchemas(NamedTuple):
    """The schemas that an answer must fit, as JSON in the standard form of schema/drafts.py."""

    text: str | None  # The schema of an answer that calls no tool.
    tools: dict[str, str]  # The schemas of the enforced tools' arguments, by the tool's name.


def answer_schemas(
    json_schema: str | None, tools: Mapping[str, Mapping[str, Any]]
) -> AnswerSchemas | None:
    """Prepare a request's `json_schema` and its enforced tools. Return None if it has neither."""
    if json_schema is None and not tools:
        return None
    return AnswerSchemas(
        text=None if json_schema is None else _standard_json(json_schema),
        tools={name: _standard_json(json.dumps(schema)) for name, schema in tools.items()},
    )


def validate_answer(schemas: AnswerSchemas, text: str, tool_calls: Sequence[ToolCall]) -> None:
    """Raise InvalidAnswer unless a complete answer fits its schemas.

    Some schemas take exponential time, so only a process that can be killed should call this.
    """

    def validate() -> None:
        if schemas.text is not None and not tool_calls:
            _validate("The answer", text, schemas.text)
        for call in tool_calls:
            if call.name in schemas.tools:
                _validate(f"The call of {call.name}", call.arguments, schemas.tools[call.name])

    start_with_deep_stack(validate).result()


@lru_cache(NUM_CACHED)
def _standard_json(schema: str) -> str:
    return json.dumps(standard_schema(schema))


@lru_cache(NUM_CACHED)
def _validator(schema: str) -> jsonschema_rs.Draft202012Validator:
    return new_validator(json.loads(schema))


def _validate(subject: str, text: str, schema: str) -> None:
    try:
        # Decimal keeps every digit of a number, and holds one such as 1e999.
        value = json.loads(text, parse_float=Decimal, object_pairs_hook=_without_repeated_keys)
        _validator(schema).validate(value)
    except jsonschema_rs.ValidationError as error:
        raise InvalidAnswer(f"{subject} {_describe(error)}. It is {text!r:.400}") from None
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise InvalidAnswer(f"{subject} is not valid JSON: {error}. It is {text!r:.400}") from None


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"an object has the key {key!r:.80} twice")
        members[key] = value
    return members


def _describe(error: jsonschema_rs.ValidationError) -> str:
    keyword = error.kind.name
    if keyword in ("required", "falseSchema", "contains"):  # Other keywords share these kinds.
        keyword = next((p for p in reversed(error.schema_path) if p in KEYWORDS), keyword)
    place = "".join(f"/{step}" for step in error.instance_path)
    where = f" at {place:.200}" if place else ""
    return f'breaks the keyword "{keyword}" of its schema{where}: {error.message:.200}'
