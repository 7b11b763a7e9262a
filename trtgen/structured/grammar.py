"""The options of structured output as Lark text, in llguidance's dialect.

`SamplingParams.grammar` is what finally constrains a sequence. The parts here let a larger grammar,
such as one for reasoning and tool calls, contain a schema.
"""

import json
from functools import lru_cache

from llguidance import regex_to_lark

from trtgen.sampling_params import SamplingParams
from trtgen.structured.lark_builder import literal
from trtgen.structured.schema.drafts import NUM_CACHED
from trtgen.structured.schema.enforceable import enforceable_schema
from trtgen.structured.schema.lark import json_expression

__all__ = ["answer_rule", "json_expression", "literal"]


def answer_rule(name: str, params: SamplingParams) -> str | None:
    """Return a rule for the answers that the options allow, or None if they allow any answer."""
    if params.json_schema is not None:
        body = _schema_expression(params.json_schema)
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


@lru_cache(NUM_CACHED)
def _schema_expression(schema: str) -> str:
    return json_expression(enforceable_schema(json.loads(schema)))
