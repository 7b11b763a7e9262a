"""Fitting a conversation to a chat template that takes less than our API does.

Templates differ in the roles, the orders of turns and the efforts that they accept. Each limit is
found once, by rendering a tiny conversation. So a given history is always fitted the same way, and
a later turn still finds the earlier ones in the prefix cache.
"""

import json
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any

from trtgen.inputs.messages import EFFORTS
from trtgen.parsing.tool_formats.base import Message
from trtgen.parsing.tool_formats.history import INSTRUCTION_ROLES, join_leading_instructions

THINKING_SWITCHES = "enable_thinking", "thinking"  # Templates turn reasoning on by these variables.
FILLERS = "", " ", "..."  # An empty message gets the first of these that the template takes.

# This renders messages with some variables, and returns None if the template refuses them.
TryRender = Callable[[list[Message], Mapping[str, Any]], str | None]


class TemplateQuirks:
    def __init__(self, template: str, try_render: TryRender) -> None:
        self._template = template
        self._try_render = try_render
        self._takes_later = cache(self._probe_later)
        self._nearest_effort = cache(self._probe_effort)

    def fit_messages(self, messages: list[Message]) -> list[Message]:
        if self._plain_prompt is None:
            return messages  # The template needs more than a probe has, so nothing can be learned.
        if any(message["role"] in INSTRUCTION_ROLES for message in messages):
            messages = self._fit_instructions(messages)
        if self._needs_alternation:
            messages = _alternating(messages)
        if self._filler:
            messages = [_filled(message, self._filler) for message in messages]
        return messages

    def fit_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        effort = variables.get("reasoning_effort")
        if isinstance(effort, str) and effort in EFFORTS and "reasoning_effort" in self._template:
            return {**variables, "reasoning_effort": self._nearest_effort(effort)}
        return dict(variables)

    def thinking_is_off(self, variables: Mapping[str, Any]) -> bool:
        """Return whether the variables, or the template's default, tell the model not to reason."""
        if any(variables.get(name) is False for name in THINKING_SWITCHES):
            return True
        switches = self._switches_off_by_default
        return bool(switches) and not any(variables.get(name) for name in switches)

    def _fit_instructions(self, messages: list[Message]) -> list[Message]:
        """Give each system or developer message a role that the template takes at its place."""
        if not self._takes_later("system"):
            messages = join_leading_instructions(messages)
        fitted = []
        for index, message in enumerate(_after_tool_results(messages)):
            role = message["role"]
            if role == "developer" and not self._knows_developer(is_first=index == 0):
                role = "system"
            if role == "system":
                is_taken = self._takes_first_system if index == 0 else self._takes_later(role)
                role = role if is_taken else "user"
            fitted.append(message | {"role": role})
        return fitted

    def _knows_developer(self, is_first: bool) -> bool:
        # Many templates print any role, though their models have never seen this one.
        return "developer" in self._template and (is_first or self._takes_later("developer"))

    def _probe_later(self, role: str) -> bool:
        """Return whether the template shows a message of this role anywhere after the first."""
        conversations = (
            ("system", role, "user"),
            ("user", role, "user"),
            ("system", "user", "assistant", role, "user", role),
        )
        return all(map(self._shows_instructions, conversations))

    def _probe_effort(self, effort: str) -> str:
        """Return the nearest effort that the template takes. Turning reasoning off comes last."""

        def distance(other: str) -> tuple[bool, int]:
            return other == "none" != effort, abs(EFFORTS.index(other) - EFFORTS.index(effort))

        for candidate in sorted(EFFORTS, key=distance):
            variables = {"reasoning_effort": candidate, "enable_thinking": effort != "none"}
            if self._try_render(_conversation("user"), variables) is not None:
                return candidate
        return effort

    def _shows_instructions(self, roles: tuple[str, ...]) -> bool:
        messages = _conversation(*roles)
        prompt = self._try_render(messages, {}) or ""
        return all(m["content"] in prompt for m in messages if m["role"] in INSTRUCTION_ROLES)

    @cached_property
    def _plain_prompt(self) -> str | None:
        return self._try_render(_conversation("user"), {})

    @cached_property
    def _takes_first_system(self) -> bool:
        return self._shows_instructions(("system", "user"))

    @cached_property
    def _needs_alternation(self) -> bool:
        return self._try_render(_conversation("user", "user"), {}) is None

    @cached_property
    def _filler(self) -> str:
        question, answer, follow_up = _conversation("user", "assistant", "user")
        for filler in FILLERS:
            messages = [question, answer | {"content": filler}, follow_up]
            if self._try_render(messages, {}) is not None:
                return filler
        return ""

    @cached_property
    def _switches_off_by_default(self) -> list[str]:
        def prompt(name: str, value: bool) -> str | None:
            return self._try_render(_conversation("user"), {name: value})

        return [
            name
            for name in THINKING_SWITCHES
            if name in self._template
            and prompt(name, False) == self._plain_prompt != prompt(name, True)
        ]


def simplified_tool(function: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a tool with only the fields that every template knows.

    Each parameter gets one plain type. The rest of its schema moves into its description.
    """
    parameters = function.get("parameters") or {}
    properties = {}
    for name, schema in parameters.get("properties", {}).items():
        rest = dict(schema) if isinstance(schema, dict) else {}
        description = str(rest.pop("description", ""))
        is_plain = rest.get("type") in ("string", "number", "integer", "boolean")
        kind = rest.pop("type") if is_plain else "any"
        if rest:
            description = f"{description} {json.dumps(rest, ensure_ascii=False)}".lstrip()
        properties[name] = {"type": kind, "description": description}

    description = str(function.get("description", ""))
    simple = {"type": "object", "properties": properties}
    simple["required"] = parameters.get("required", [])
    if rest := {key: value for key, value in parameters.items() if key not in simple}:
        description = f"{description} {json.dumps(rest, ensure_ascii=False)}".lstrip()
    return {"name": function["name"], "description": description, "parameters": simple}


def _conversation(*roles: str) -> list[Message]:
    """Return messages whose contents are numbers, which no change of case can hide."""
    return [{"role": role, "content": f"90817{index}"} for index, role in enumerate(roles)]


def _after_tool_results(messages: list[Message]) -> list[Message]:
    """Move the instructions that stand between calls and their results behind those results."""
    ordered: list[Message] = []
    instructions: list[Message] = []
    for message in messages:
        if message["role"] in INSTRUCTION_ROLES:
            instructions.append(message)
            continue
        if message["role"] != "tool" or not ordered:
            ordered += instructions
            instructions = []
        ordered.append(message)
    return ordered + instructions


def _alternating(messages: list[Message]) -> list[Message]:
    """Make user and assistant take turns. Calls and their results do not count as turns."""
    fitted: list[Message] = []
    last_speaker = "assistant"
    for message in messages:
        role = message["role"]
        if not _is_turn(message):
            fitted.append(message)
        elif fitted and fitted[-1]["role"] == role and _is_turn(fitted[-1]):
            fitted[-1] = message | {"content": f"{fitted[-1]['content']}\n\n{message['content']}"}
        else:
            if role == last_speaker:
                fitted.append({"role": "assistant" if role == "user" else "user", "content": ""})
            fitted.append(message)
            last_speaker = role
    return fitted


def _is_turn(message: Message) -> bool:
    return message["role"] in ("user", "assistant") and "tool_calls" not in message


def _filled(message: Message, filler: str) -> Message:
    return (
        message | {"content": filler} if _is_turn(message) and not message["content"] else message
    )
