"""Giving a chat template a message's content as a list of parts, where it needs one.

Within trtgen a content is always one text, in which `IMAGE` stands for each image.
"""

import secrets
from collections.abc import Callable
from functools import cached_property
from typing import Any

from trtgen.parsing.tool_formats.base import Message

# No user can spell these random characters for private use, and no template changes them.
IMAGE = "".join(chr(0xF0000 + secrets.randbelow(0xFFFE)) for _ in range(8))
PROBE = "908170"
# For each role, this is a conversation that has it. The probe goes into its first such message.
CONVERSATIONS = {
    "user": ("user",),
    "assistant": ("user", "assistant", "user"),
    "system": ("system", "user"),
}
PROBE_CALL = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": {}}}


class ContentParts:
    """Finds the roles whose content a template needs as parts, and converts their messages.

    `try_render` renders messages as they are, and returns None if the template refuses them.
    """

    def __init__(
        self, template: str, try_render: Callable[[list[Message]], str | None], marker: str | None
    ) -> None:
        self._template = template
        self._try_render = try_render
        self._marker = marker

    def fit(self, messages: list[Message]) -> list[Message]:
        """Return the messages with each content in the form that the template needs.

        Images become parts if the template knows those in that role. Others stay in the text.
        """
        fitted = []
        for message in messages:
            content = message.get("content")
            if isinstance(content, str):
                if IMAGE in content and message["role"] in self._roles_with_image_parts:
                    message = message | {"content": _parts(content)}
                elif self._needs_parts(message["role"], self._roles_with_parts):
                    message = message | {"content": [_text_part(content)]}
            fitted.append(message)
        return fitted

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        """Find the roles whose content the template would lose or refuse as a plain text."""
        if "<end_of_utterance>" in self._template:  # Idefics puts a space only before parts.
            return set(CONVERSATIONS)
        roles: set[str] = set()
        for role in CONVERSATIONS:
            if not self._shows(role, roles) and self._shows(role, roles | {role}):
                roles.add(role)
        return roles

    @cached_property
    def _roles_with_image_parts(self) -> set[str]:
        """Find the roles in which the template writes the marker for an image part."""
        content = _parts(IMAGE + PROBE)
        question: Message = {"role": "user", "content": "text"}
        call: Message = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
        result: Message = {"role": "tool", "tool_call_id": PROBE_CALL["id"], "content": content}
        conversations: dict[str, list[Message]] = {
            "user": [{"role": "user", "content": content}],
            "tool": [*self.fit([question, call]), result],
        }
        roles = set()
        for role, messages in conversations.items():
            text = self._try_render(messages) or ""
            if PROBE in text and self._marker and self._marker in text:
                roles.add(role)
        return roles

    def _shows(self, role: str, roles_with_parts: set[str]) -> bool:
        messages = []
        for each in CONVERSATIONS[role]:
            text = PROBE if each == role else "text"
            content = [_text_part(text)] if each in roles_with_parts else text
            messages.append({"role": each, "content": content})
        return PROBE in (self._try_render(messages) or "")

    @staticmethod
    def _needs_parts(role: str, roles_with_parts: set[str]) -> bool:
        """Tell whether a role's content must be parts. An unprobed role is like the user's."""
        return (role if role in CONVERSATIONS else "user") in roles_with_parts


def _parts(content: str) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for index, text in enumerate(content.split(IMAGE)):
        if index:
            parts.append({"type": "image"})
        if text:
            parts.append(_text_part(text))
    return parts


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
