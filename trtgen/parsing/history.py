"""Rewriting earlier turns for the templates that would get them wrong in OpenAI's form."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

Message = dict[str, Any]


def with_one_system(messages: list[Message]) -> list[Message]:
    """Clients open with a system's and a developer's message, where a template takes only one."""
    opening = list(takewhile(lambda m: m["role"] in ("system", "developer"), messages))
    joined = {"role": "system", "content": "\n\n".join(m["content"] for m in opening)}
    return [opening[0] | joined, *messages[len(opening) :]] if opening else messages


def for_harmony(messages: list[Message]) -> Iterator[Message]:
    """Its template reads `thinking`, and takes one call in a message, with no content beside that.
    It credits a result to the call just before it.
    """
    waiting = with_one_system(messages)[::-1]
    while waiting:
        message = dict(waiting.pop())
        if reasoning := message.pop("reasoning_content", None):
            message.setdefault("thinking", reasoning)
        if not (calls := message.get("tool_calls")):
            yield message
            continue
        if message.get("thinking") and message["content"]:
            message |= {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}
        results = list(takewhile(lambda m: m["role"] == "tool", reversed(waiting)))
        del waiting[len(waiting) - len(results) :]
        places = {str(call["id"]): n for n, call in enumerate(calls) if "id" in call}
        answers: list[list[Message]] = [[] for _ in calls]
        for n, result in enumerate(results):
            answers[places.get(str(result.get("tool_call_id")), min(n, len(calls) - 1))] += [result]
        for call, own in zip(calls, answers, strict=True):
            yield message | {"tool_calls": [call]}
            yield from own
            message = {"role": message["role"], "content": ""}


def for_gemma(messages: list[Message]) -> Iterator[Message]:
    """Its template puts a message's content after the results of its calls, and ends the turn."""
    for message in messages:
        if "tool_calls" in message and message["content"] and "tool_responses" not in message:
            yield {key: value for key, value in message.items() if key != "tool_calls"}
            yield {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
        else:
            yield message


def is_early_gemma(template: str) -> bool:
    """Between two messages of the model, these revisions end its turn and open no other."""
    return "continue_same_model_turn" in template and "continues_into_next" not in template


def for_early_gemma(messages: list[Message]) -> Iterator[Message]:
    """Only reasoning can stand before a turn's calls, so text joins that."""
    for message in messages:
        if "tool_calls" in message and "tool_responses" not in message:
            parts = message.get("reasoning") or message.get("reasoning_content"), message["content"]
            thought = "\n\n".join(str(part) for part in parts if part)
            yield message | {"reasoning": thought, "content": ""}
        else:
            yield message
