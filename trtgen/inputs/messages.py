"""Checking a conversation and its options, and putting them into the form that templates expect."""

import json
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, Self, TypedDict

import jiter

from trtgen.errors import ArgumentError
from trtgen.inputs.content_parts import IMAGE
from trtgen.inputs.images import PART_TYPES
from trtgen.parsing.tools import Tools, checked_tools, function_of

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
MEDIA_FIELDS = "image", "images", "audio", "video", "videos"


class ChatOptions(TypedDict, total=False):
    """The options that only messages take. None stands for the default."""

    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


class Chat(NamedTuple):
    """The checked `ChatOptions`."""

    tools: Tools | None = None
    variables: Mapping[str, Any] = {}  # The chat template gets these.
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        parallel = _checked_flag(given, "parallel_tool_calls")
        opens_turn = _checked_flag(given, "add_generation_prompt")
        continues = _checked_flag(given, "continue_final_message")
        if opens_turn and continues:
            raise ArgumentError("Set only one of add_generation_prompt and continue_final_message.")
        return cls(
            variables=_template_variables(given),
            tools=checked_tools(given.get("tools"), given.get("tool_choice"), parallel),
            add_generation_prompt=opens_turn is not False and not continues,
            continue_final_message=bool(continues),
        )


def check_conversation(messages: Any) -> None:
    """Refuse anything but a list of messages, as it would run without the chat template."""
    if not (isinstance(messages, list | tuple) and messages and isinstance(messages[0], Mapping)):
        raise ArgumentError(
            '"messages" must be a list such as [{"role": "user", "content": "Hi"}], '
            f"not {messages!r:.80}."
        )


def normalize_message(message: Any, images: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Return a message with its content as one text, and the arguments of its calls as dicts.

    Its image parts are appended to `images`, and leave `IMAGE` in the text.
    Fields that are None are dropped, because templates test whether a field is there.
    """
    given = message if isinstance(message, Mapping) else {}
    fields = {key: value for key, value in given.items() if value is not None}
    refuse_media(fields, MEDIA_FIELDS, "A message")
    if isinstance(fields.get("content"), list | tuple):
        fields["content"] = _joined(fields["content"], images)
        if IMAGE in fields["content"] and fields.get("role") not in ("user", "tool"):
            raise ArgumentError(
                f"A message with the role {fields.get('role')!r:.80} has an image. "
                "Only a user's message and a tool's result may have one."
            )
    calls = fields.pop("tool_calls", None)
    if calls:
        if not isinstance(calls, list | tuple):
            raise ArgumentError(f"A message's tool_calls must be a list, not {calls!r:.80}.")
        fields["tool_calls"] = [_normalize_call(call) for call in calls]
    # An answer may have only calls, or may have been cut off in its reasoning.
    if calls or (fields.get("role") == "assistant" and ("content" in given or len(fields) > 1)):
        fields.setdefault("content", "")
    if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
        raise ArgumentError(f"A message needs a role and a content as text: {message!r:.80}")
    return fields


def refuse_media(fields: Mapping[str, Any], names: Sequence[str], owner: str) -> None:
    for name in names:
        value = fields.get(name)
        is_empty = value is None or (isinstance(value, Sized) and len(value) == 0)
        if not is_empty:
            raise _not_text(f"the field {name}", owner)


def _joined(parts: Sequence[Any], images: list[Mapping[str, Any]]) -> str:
    """Join the parts, with a line end only between two texts."""
    runs = []
    for is_image, run in groupby(parts, key=_is_image):
        if is_image:
            own = list(run)
            images += own
            runs.append(IMAGE * len(own))
        else:
            runs.append("\n".join(map(_text_of_part, run)))
    return "".join(runs)


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in PART_TYPES


def _text_of_part(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": kind} if kind != "text":
            raise _not_text(f"a part of the type {kind!r:.80}")
    raise _not_text(f"the part {part!r:.80}")


def _not_text(what: str, owner: str = "A message") -> ArgumentError:
    return ArgumentError(
        f"{owner} has {what}, and trtgen takes only text and images, with no video or audio. "
        'An image is a part of a message\'s content, such as {"type": "image", "image": ...}.'
    )


def _normalize_call(call: Any) -> dict[str, Any]:
    function = function_of(call)
    name = function.get("name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parse_arguments(name, arguments)
    if not (isinstance(name, str) and isinstance(arguments, Mapping)):
        raise ArgumentError(f"A tool call needs a name, and an object as arguments: {call!r:.80}")
    normalized = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return normalized if call.get("id") is None else {"id": call["id"]} | normalized


def _parse_arguments(name: Any, text: str) -> Any:
    """Parse a call's arguments. Of those that were cut off, keep as much as there is."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        is_cut_off = getattr(error, "msg", None) != "Extra data"
        if is_cut_off:
            with suppress(ValueError):
                return jiter.from_json(text.encode(), partial_mode="trailing-strings")
        raise ArgumentError(f"The arguments of a call of {name} are not JSON: {error}.") from error


def _template_variables(given: Mapping[str, Any]) -> Mapping[str, Any]:
    variables = given.get("chat_template_kwargs")
    if variables is None:
        variables = {}
    if not (isinstance(variables, Mapping) and all(isinstance(name, str) for name in variables)):
        raise ArgumentError(f"chat_template_kwargs must be a dict, not {variables!r:.80}.")
    effort = given.get("reasoning_effort")
    if effort is None:
        return variables
    if not isinstance(effort, str) or effort not in EFFORTS:
        raise ArgumentError(
            f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.80}."
        )
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", **variables}


def _checked_flag(given: Mapping[str, Any], name: str) -> bool | None:
    value = given.get(name)
    if value is None or isinstance(value, bool):
        return value
    raise ArgumentError(f"{name} must be True or False, not {value!r:.80}.")
