"""The calls of Llama 3, each of which is a whole answer: {"name": "f", "parameters": {"x": 1}}"""

from trtgen.parsing.tool_formats.base import Message
from trtgen.parsing.tool_formats.history import one_call_per_message
from trtgen.parsing.tool_formats.json_calls import JsonCalls


class Llama3(JsonCalls):
    name = "Llama 3"
    signs = "<|start_header_id|>", '"parameters"'
    allows_parallel_calls = False
    before_arguments = '", "parameters": '
    unmarked_start = "{"

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        return one_call_per_message(messages)
