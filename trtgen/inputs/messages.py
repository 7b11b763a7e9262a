"""Checking a conversation and its options, and putting them as chat templates expect them."""

import json
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, NamedTuple, Self, TypedDict

from trtgen.errors import ArgumentError
from trtgen.parsing.tools import Tools, checked_tools, function_of

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
MEDIA = "image", "images", "audio", "video", "videos"  # as fields of a message
ENCODED_MEDIA = "pixel_values", "pixel_values_videos", "input_features"  # from a processor


class ChatOptions(TypedDict, total=False):
    """The options that only messages take. None is the default."""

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
    variables: Mapping[str, Any] = {}  # of the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        parallel, adds, continues = (
            _flag(name, given.get(name))
            for name in ("parallel_tool_calls", "add_generation_prompt", "continue_final_message")
        )
        if adds and continues:
            raise ArgumentError("Set only one of add_generation_prompt and continue_final_message.")
        if (variables := given.get("chat_template_kwargs")) is None:
            variables = {}
        if not (isinstance(variables, Mapping) and all(isinstance(k, str) for k in variables)):
            raise ArgumentError(f"chat_template_kwargs must be a dict, not {variables!r:.80}.")
        if (effort := given.get("reasoning_effort")) is not None:
            if not isinstance(effort, str) or effort not in EFFORTS:
                raise ArgumentError(
                    f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.80}."
                )
            variables = {
                "reasoning_effort": effort,
                "enable_thinking": effort != "none",
                **variables,
            }
        tools = checked_tools(given.get("tools"), given.get("tool_choice"), parallel)
        return cls(tools, variables, adds is not False and not continues, bool(continues))


def check_conversation(messages: Any) -> None:
    """Any other kind of prompt would run without the chat template."""
    if not (isinstance(messages, list | tuple) and messages and isinstance(messages[0], Mapping)):
        raise ArgumentError(
            '"messages" must be a list such as [{"role": "user", "content": "Hi"}], '
            f"not {messages!r:.80}."
        )


def for_template(message: Any, call_id: Callable[[Any], Any]) -> dict[str, Any]:
    """Templates take a field that is there for one that is set, and a call's arguments parsed."""
    given = message if isinstance(message, Mapping) else {}
    fields = {key: value for key, value in given.items() if value is not None}
    refuse_media(fields, MEDIA, "A message")
    if isinstance(parts := fields.get("content"), list | tuple):
        fields["content"] = "\n".join(map(_text, parts))
    if calls := fields.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ArgumentError(f"A message's tool_calls must be a list, not {calls!r:.80}.")
        fields["tool_calls"] = [_call(call, call_id) for call in calls]
        fields.setdefault("content", "")
    if "tool_call_id" in fields:
        fields["tool_call_id"] = call_id(fields["tool_call_id"])
    if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
        raise ArgumentError(f"A message needs a role and a content as text: {message!r:.80}")
    return fields


def refuse_media(fields: Mapping[str, Any], names: Sequence[str], owner: str) -> None:
    for name in names:
        value = fields.get(name)
        if value is not None and not (isinstance(value, Sized) and len(value) == 0):
            raise _not_text(f"the field {name}", owner)


def _text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": kind} if kind != "text":
            raise _not_text(f"a part of the type {kind!r:.80}")
    raise _not_text(f"the part {part!r:.80}")


def _not_text(what: str, owner: str = "A message") -> ArgumentError:
    return ArgumentError(
        f"{owner} has {what}, and trtgen takes only text, also for a model with vision or audio."
    )


def _call(call: Any, call_id: Callable[[Any], Any]) -> dict[str, Any]:
    function = function_of(call)
    name, arguments = function.get("name"), function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"The arguments of a call of {name} are not JSON: {error}.") from error
    if not (isinstance(name, str) and isinstance(arguments, Mapping)):
        raise ArgumentError(f"A tool call needs a name, and an object as arguments: {call!r:.80}")
    named = {} if call.get("id") is None else {"id": call_id(call["id"])}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _flag(name: str, value: Any) -> bool | None:
    if value is None or isinstance(value, bool):
        return value
    raise ArgumentError(f"{name} must be True or False, not {value!r:.80}.")
