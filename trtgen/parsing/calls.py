"""Tool calls as they are parsed. A text that is no valid call raises ValueError."""

import json
import random
import string
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, NoReturn

import msgspec

from trtgen.outputs import ToolCallDelta
from trtgen.parsing.tools import function_of

CALL_ID_LENGTH = 9  # Mistral's templates take ids of no other length.
CALL_ID_CHARACTERS = string.ascii_letters + string.digits
# Templates print these values as Python does, so models write them that way too.
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_id_source = random.Random()  # Asking the system for random bytes would release the GIL.


class Call(NamedTuple):
    name: str
    arguments: str  # This is the text of a JSON object.


class RepeatedKey:
    """A key that an object already has. It equals no other key, so a dict keeps both values."""

    def __init__(self, name: str) -> None:
        self.name = name


class CallStream:
    """Numbers the calls of one answer, gives them ids, and collects their deltas."""

    def __init__(self, parallel: bool) -> None:
        self.num_calls = 0
        self.deltas: list[ToolCallDelta] = []
        self._parallel = parallel

    @property
    def is_full(self) -> bool:
        return self.num_calls > 0 and not self._parallel

    def add(self, *calls: Call) -> None:
        for call in calls:
            if self.is_full:
                break
            call_id = "".join(_id_source.choices(CALL_ID_CHARACTERS, k=CALL_ID_LENGTH))
            self.deltas.append(ToolCallDelta(self.num_calls, call_id, call.name, call.arguments))
            self.num_calls += 1

    def extend_arguments(self, piece: str) -> None:
        """Add a piece to the arguments of the latest call."""
        self.deltas.append(ToolCallDelta(self.num_calls - 1, None, None, piece))


def load_json(text: str) -> Any:
    """Parse JSON, but keep each number as its text in a `msgspec.Raw`.

    A Python float would change the model's digits, and cannot hold 1e999 at all.
    """
    return json.loads(
        text,
        strict=False,
        parse_float=msgspec.Raw,
        parse_int=msgspec.Raw,
        parse_constant=_refuse_constant,
        object_pairs_hook=make_object,
    )


def make_object(pairs: Iterable[tuple[str, Any]]) -> dict[Any, Any]:
    """Collect an object's members. A key that comes with two different values keeps both.

    Choosing one would drop an argument, and hide the repetition from an enforced call's validation.
    """
    members: dict[Any, Any] = {}
    for key, value in pairs:
        if members.setdefault(key, value) != value:
            members[RepeatedKey(key)] = value
    return members


def make_call(name: Any, arguments: Any, tool_names: Collection[str]) -> Call:
    """Check a call. Its arguments are a dict, or the JSON text of one."""
    if isinstance(arguments, str):
        arguments = load_json(arguments)
    if not (isinstance(name, str) and name in tool_names):
        raise ValueError("The call names no offered tool.")
    if not isinstance(arguments, dict):
        raise ValueError("The arguments are not an object.")
    encoded = msgspec.json.encode(arguments, enc_hook=_encode_key)
    return Call(name, msgspec.json.format(encoded, indent=0).decode())


def call_from_object(value: Any, tool_names: Collection[str]) -> Call:
    """Read {"name": ..., "arguments": ...}, or one of the variants of it that models write."""
    function = function_of(value)
    arguments = function.get("arguments", function.get("parameters"))
    if arguments is None and function.keys() <= {"type", "name", "arguments", "id"}:
        arguments = {}
    return make_call(function.get("name"), arguments, tool_names)


def _encode_key(key: object) -> str:
    if not isinstance(key, RepeatedKey):
        raise ValueError(f"A {type(key).__name__} is not JSON.")
    return key.name


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON.")
