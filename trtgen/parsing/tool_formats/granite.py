"""The calls of Granite 3: <|tool_call|>[{"name": "f", "arguments": {"x": 1}}]"""

from trtgen.parsing.tool_formats.json_calls import JsonCallList


class Granite3(JsonCallList):
    name = "Granite 3"
    signs = "<|tool_call|>", "JSON list"
    opening = "<|tool_call|>"
