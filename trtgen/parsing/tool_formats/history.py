"""Rearrangements of earlier turns that several formats need."""

from itertools import takewhile

from trtgen.parsing.tool_formats.base import Message

INSTRUCTION_ROLES = "system", "developer"


def join_leading_instructions(messages: list[Message]) -> list[Message]:
    """Turn the system and developer messages that open a chat into one system message."""
    leading = list(takewhile(lambda message: message["role"] in INSTRUCTION_ROLES, messages))
    if not leading:
        return messages
    content = "\n\n".join(message["content"] for message in leading)
    return [leading[0] | {"role": "system", "content": content}, *messages[len(leading) :]]


def one_call_per_message(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, and put its results right after that message."""
    rearranged = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if "tool_calls" not in message:
            rearranged.append(message)
            continue
        calls = message["tool_calls"]
        results = list(takewhile(lambda later: later["role"] == "tool", messages[index:]))
        index += len(results)
        for call, own_results in zip(calls, _results_by_call(calls, results), strict=True):
            rearranged += [message | {"tool_calls": [call]}, *own_results]
            message = {"role": message["role"], "content": ""}
    return rearranged


def _results_by_call(calls: list[Message], results: list[Message]) -> list[list[Message]]:
    """Match results to calls by their ids, or else by their order."""
    index_of_id = {str(call["id"]): index for index, call in enumerate(calls) if "id" in call}
    by_call: list[list[Message]] = [[] for _ in calls]
    for position, result in enumerate(results):
        by_order = min(position, len(calls) - 1)
        by_call[index_of_id.get(str(result.get("tool_call_id")), by_order)].append(result)
    return by_call
