"""Small chat templates that write calls as the published ones do, with their markers."""

import re

from tokenizers import AddedToken

from tests.inputs.kinds import make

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
GEMMA_VALUE = """{% macro spell(v) %}{% if v is string %}<|"|>{{ v }}<|"|>\
{% elif v is mapping %}{{ '{' }}{% for key, item in v | dictsort %}\
{{ key }}:{{ spell(item) }}{{ '' if loop.last else ',' }}{% endfor %}}\
{% elif v is sequence %}[{% for item in v %}{{ spell(item) }}{{ '' if loop.last else ',' }}\
{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
CALLS = {
    "Gemma 4": GEMMA_VALUE + "<|tool_call>call:{{ f.name }}{{ spell(f.arguments) }}<tool_call|>",
    "Hermes": f"{BREAK}<tool_call>\n{JSON}\n</tool_call>",
    "Qwen XML": f"{BREAK}<tool_call>\n{XML}\n</tool_call>",
    "Llama 3": "{# <|start_header_id|> #}" + JSON.replace('"arguments"', '"parameters"'),
    "Mistral": "[TOOL_CALLS]{{ f.name }}[ARGS]" + ARGUMENTS,
    "Mistral with ids": "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]" + ARGUMENTS,
    "Mistral list": "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
    + JSON
    + "{{ ']' * loop.last }}",
    "Granite 3": "{# JSON list #}{{ '<|tool_call|>[' if loop.first else ', ' }}"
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
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_call|>",
    '<|"|>',
]
KINDS_OF_MARKER = "special", "added", "text"

# These three have the structure of the published ones in all that a turn's parts depend on.
HARMONY = """<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}\
{% for t in tools or [] %}{{ ' // ' + t.function.description + t.function.name }}{% endfor %}\
<|end|>{% set last = namespace() %}{% for m in messages %}\
{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}\
{{ raise_exception('Not both') if m.content and m.thinking }}{% if m.content or m.thinking %}\
<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}\
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>\
{{ f.arguments | tojson }}<|call|>\
{% elif m.role == 'tool' %}<|start|>functions.{{ last.name }} to=assistant<|channel|>commentary\
<|message|>{{ m.content }}<|end|>\
{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>\
{{ m.content }}<|end|>{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
GEMMA = f"""{{{{ '<|think|>' if enable_thinking }}}}{{{{ tools | length if tools }}}}\
{{% for m in messages if m.role != 'tool' %}}\
{{{{ '<|turn>' + m.role if loop.first or loop.previtem.role != m.role }}}}\
{{{{ '<|channel>thought\\n' + m.reasoning_content + '<channel|>' if m.reasoning_content }}}}\
{EACH.replace("CALL", CALLS["Gemma 4"])}"""
GEMMA += """{% for r in messages if r.role == 'tool' and m.tool_calls %}\
<|tool_response>{{ r.content }}<tool_response|>{% endfor %}\
{{ m.content }}{{ '<turn|>' if m.role == 'user' or m.tool_calls and m.content }}{% endfor %}\
{% if messages[-1].role != 'tool' %}<|turn>assistant\
{{ '<|channel>thought\\n<channel|>' if enable_thinking is false }}\
{% elif enable_thinking %}<|channel>thought
{% endif %}"""
EARLY_GEMMA = f"""{{% for m in messages if m.role != 'tool' %}}\
{{% set continue_same_model_turn = not loop.first and loop.previtem.role == m.role %}}\
{{{{ '<|turn>' + m.role if not continue_same_model_turn }}}}\
{{% set thought = m.tool_calls and (m.reasoning or m.reasoning_content) %}}\
{{{{ '<|channel>thought\\n' + thought + '<channel|>' if thought }}}}\
{EACH.replace("CALL", CALLS["Gemma 4"])}"""
EARLY_GEMMA += """{% for r in messages if r.role == 'tool' and m.tool_calls %}\
<|tool_response>{{ r.content }}<tool_response|>{% endfor %}\
{{ m.content }}{{ '<turn|>' if m.content }}{% endfor %}"""
QWEN_3_5 = FRAME.replace("CALLS", EACH.replace("CALL", CALLS["Qwen XML"])).replace(
    "<think></think>{% elif enable_thinking %}", "<think>\n\n</think>\n\n{% else %}"
)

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


def tokenizer_of(template, markers="special", **settings):
    """With all that looks like a marker in the template, and those that only a model writes."""
    names = {*re.findall(r"<[|/\w\"]+>", template), "<|constrain|>", "<|return|>"}
    added = [AddedToken(name, special=markers == "special") for name in sorted(names)]
    added = [] if markers == "text" else added
    return make("byte level", template, added, eos_token="<|im_end|>", **settings)


def spelled(tokenizer, *calls):
    """As the template writes these calls, each a name and arguments."""
    calls = [{"id": "a23456789", "function": {"name": n, "arguments": a}} for n, a in calls]
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    text = tokenizer.apply_chat_template([message], tokenize=False)
    return text.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>")
