"""Let a model call a function. Usage: python examples/tool_loop.py [ENGINE [CHAT_TEMPLATE]]"""

import json
import sys

from trtgen import Generator


def high_tide(harbour: str) -> str:
    """Look up the time of today's high tide.

    Args:
        harbour: The name of the harbour.
    """
    return "17:42"


engine = sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen3-0.6B"
template = sys.argv[2] if len(sys.argv) > 2 else None
messages = [{"role": "user", "content": "When is high tide in Dover?"}]

with Generator(engine, chat_template=template) as generator:
    # The model must call the tool in its first turn, and must answer by its fourth.
    for choice in "high_tide", "auto", "auto", "none":
        result = generator.chat(
            messages,
            tools=[high_tide],
            tool_choice=choice,
            reasoning_effort="none",
            max_new_tokens=60,
        )
        if result.finish_reason != "tool_calls":
            break
        messages.append(result.message)
        for call in result.tool_calls:
            found = high_tide(**json.loads(call.arguments))
            print(f"{call.name}({call.arguments}) gave {found}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": found})
    print(result.text)
