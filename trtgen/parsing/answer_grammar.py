"""The Lark grammar of a whole answer: free reasoning, and then tool calls or a structured text."""

from trtgen.parsing.answer_format import AnswerFormat
from trtgen.parsing.tool_formats.harmony import Harmony
from trtgen.parsing.tools import Tools
from trtgen.structured.lark_builder import ANY_TEXT, LarkBuilder

STRUCTURE = "structure"  # This names the rule that the caller's schema, regex or grammar becomes.
NOT_AN_OBJECT = r"/\s*[^{\s](?s:.*)/"


def answer_grammar(answer: AnswerFormat, tools: Tools | None, structure: str | None) -> str:
    """Return the grammar. `structure` defines the rule STRUCTURE, or else the text is free."""
    builder = LarkBuilder(answer.marker_tokens)
    text_rule = STRUCTURE if structure else None
    if answer.is_harmony:
        start = Harmony().answer_expression(builder, answer.prefix, tools, text_rule)
    else:
        start = _answer_expression(builder, answer, tools, text_rule)
    return f"start: {start}\n{builder}{structure or ''}"


def _answer_expression(
    builder: LarkBuilder, answer: AnswerFormat, tools: Tools | None, text_rule: str | None
) -> str:
    choices = [text_rule] if text_rule else []
    marked_calls = ""
    if tools and answer.tool_format:
        opening = answer.tool_format.opening
        calls = builder.rule(answer.tool_format.calls_expression(builder, tools))
        marked_calls = f"{builder.text(opening)} {calls}"
        if tools.required or text_rule:
            choices.append(marked_calls)
        elif opening:
            choices += f"{builder.text_through(opening)} {calls}", ANY_TEXT
        else:
            choices += calls, builder.terminal(NOT_AN_OBJECT) + "?"
    after_reasoning = builder.rule(" | ".join(choices))
    if not answer.reasoning_markers:
        return after_reasoning

    opening, closing = answer.reasoning_markers
    line_breaks = builder.terminal(r"/\n{1,2}/")
    reasoning = f"{builder.text_through(closing)} {line_breaks}? {after_reasoning}"
    if answer.allows_calls_in_reasoning:
        # Such calls are drafts if the reasoning goes on, and count if the answer ends with them.
        draft = builder.rule(f"{ANY_TEXT} {marked_calls}")
        reasoning = f"{draft}* ({draft} | {reasoning})"
    if answer.starts_in_reasoning:
        return reasoning
    return f"{builder.text(opening)} {reasoning} | {after_reasoning}"
