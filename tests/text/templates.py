"""Small chat templates that write calls as the published ones do, with their markers."""

from tokenizers import AddedToken

from tests.text.kinds import make

FRAME = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}\
<|im_start|>{{ m.role }}{{ m.tool_call_id }}
{{ m.content }}CALLS<|im_end|>{% endfor %}\
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>
{% endif %}{% endif %}"""
EACH = "{% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}"
ARGUMENTS = "{{ f.arguments | tojson }}"
JSON = '{"name": "{{ f.name }}", "arguments": ' + ARGUMENTS + "}"
BREAK = "{{ '' if loop.first else '\\n' }}"
XML = """<function={{ f.name }}>
{% for key, value in f.arguments | items %}<parameter={{ key }}>
{{ value | tojson if value is iterable and value is not string else value }}
</parameter>
{% endfor %}</function>"""
CALLS = {
    "Hermes": f"{BREAK}<tool_call>\n{JSON}\n</tool_call>",
    "Qwen XML": f"{BREAK}<tool_call>\n{XML}\n</tool_call>",
    "Llama 3": "{# <|start_header_id|> #}" + JSON.replace('"arguments"', '"parameters"'),
    "Mistral": "[TOOL_CALLS]{{ f.name }}[ARGS]" + ARGUMENTS,
    "Mistral with ids": "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]" + ARGUMENTS,
    "Mistral list": "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
    + JSON
    + "{{ ']' * loop.last }}",
}
MARKERS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
]
KINDS_OF_MARKER = "special", "added", "text"

SHIP = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "masts": {"type": "integer", "minimum": 0, "maximum": 9},
        "afloat": {"type": "boolean"},
        "rig": {"type": "string", "enum": ["7", "gaff"]},
        "crew": {"type": "array", "items": {"$ref": "#/$defs/rank"}, "maxItems": 2},
        "flag": {"type": ["string", "null"], "maxLength": 3},
    },
    "required": ["name", "masts"],
    "additionalProperties": False,
    "$defs": {"rank": {"enum": ["mate", "cook"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "launch", "parameters": SHIP}},
    {"type": "function", "function": {"name": "launch_all"}},
]


def tokenizer_for(form, markers="special", **settings):
    template = FRAME.replace("CALLS", EACH.replace("CALL", CALLS[form]))
    added = [AddedToken(name, special=markers == "special") for name in MARKERS]
    added = [] if markers == "text" else added
    return make("byte level", template, added, eos_token="<|im_end|>", **settings)


def spelled(tokenizer, *calls):
    """As the template writes these calls, each a name and arguments."""
    calls = [{"id": "a23456789", "function": {"name": n, "arguments": a}} for n, a in calls]
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    text = tokenizer.apply_chat_template([message], tokenize=False)
    return text.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>")
