"""The options of structured output as Lark text, in llguidance's dialect.

`SamplingParams.grammar` is what finally constrains a sequence. These parts let a larger grammar,
such as one of reasoning and tool calls, contain a schema.
"""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from trtgen.sampling_params import SamplingParams

# Between the parts of JSON. With no bound on it, a model may write blanks until it is cut off.
WHITESPACE = r"\x20|\x0A[\x20\x09]{0,40}"


def answer_rule(name: str, params: SamplingParams) -> str | None:
    """The rule `name`, which matches the answers that the options allow. None if they allow all."""
    if params.json_schema is not None:
        body = json_expression(json.loads(params.json_schema))
    elif params.regex is not None:
        body = f"/{regex_to_lark(params.regex, '')}/" if params.regex else literal("")
    elif params.choices:
        body = " | ".join(map(literal, params.choices))
    elif params.grammar is not None:
        if name == "start":
            return params.grammar
        body = f"%lark {{\n{params.grammar}\n}}"
    else:
        return None
    return f"{name}: {body}\n"


def json_expression(schema: Mapping[str, Any]) -> str:
    """It matches the JSON that a schema allows. The schema cannot ask for a looser reading."""
    return "%json " + json.dumps({**schema, "x-guidance": {"whitespace_pattern": WHITESPACE}})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
