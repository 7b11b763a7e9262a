"""The calls of Hermes, Qwen 2.5 and 3, and SmolLM3.

<tool_call>
{"name": "f", "arguments": {"x": 1}}
</tool_call>
"""

from trtgen.parsing.tool_formats.json_calls import JsonCalls


class Hermes(JsonCalls):
    name = "Hermes"
    signs = "<tool_call>", '"arguments'
    opening = "<tool_call>"
    closing = "</tool_call>"
    separator = "\n"
    before_name = '\n{"name": "'
    after_arguments = "}\n"
