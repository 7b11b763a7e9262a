"""How models write their reasoning and their tool calls, and telling that from a checkpoint."""

import re
from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256
from typing import Any, Literal, NamedTuple

from trtgen.errors import ArgumentError
from trtgen.models.conventions import Conventions
from trtgen.parsing import declared, harmony, history
from trtgen.parsing.calls import Types, parameter_types
from trtgen.parsing.gemma_arguments import QUOTE
from trtgen.parsing.tools import Tools

ID_LENGTH = 9  # of a call. Mistral's templates take no other.


class CallFormat(NamedTuple):
    signs: tuple[str, ...]  # a template that has all of these writes this format
    body: Literal["json", "named", "xml", "gemma", "channel", "declared"]  # between the markers
    opening: str  # without one, a call is the whole answer
    call: str = ""  # as the template spells it
    closing: str = ""
    between: str | None = ""  # two calls, or None if an answer has only one
    listed: bool = False  # one opening is followed by a JSON array of all calls
    markers: tuple[str, ...] = ()  # any others that an answer has
    history: Callable[[list[Any]], Iterable[Any]] = list  # fits messages to the template


JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
CALL_FORMATS = {
    "Harmony": CallFormat(
        ("<|start|>", harmony.CHANNEL, harmony.MESSAGE),
        "channel",
        "to=functions.",
        closing="<|call|>",
        between=None,
        markers=harmony.MARKERS,
        history=history.for_harmony,
    ),
    "Gemma 4": CallFormat(
        ("<|tool_call>", "call:", QUOTE),
        "gemma",
        "<|tool_call>",
        "call:NAMEARGUMENTS",
        "<tool_call|>",
        history=history.for_gemma,
    ),
    "Qwen XML": CallFormat(
        ("<tool_call>", "<function=", "<parameter="),
        "xml",
        "<tool_call>",
        "\n<function=NAME>\nARGUMENTS</function>\n",
        "</tool_call>",
        between="\n",
        markers=("</parameter>",),
        history=history.with_one_system,
    ),
    "Hermes": CallFormat(
        ("<tool_call>", '"arguments'),
        "json",
        "<tool_call>",
        f"\n{JSON_CALL}\n",
        "</tool_call>",
        between="\n",
    ),
    "Mistral with ids": CallFormat(
        ("[TOOL_CALLS]", "[CALL_ID]"), "named", "[TOOL_CALLS]", "NAME[CALL_ID]NUMBER[ARGS]ARGUMENTS"
    ),
    "Mistral": CallFormat(
        ("[TOOL_CALLS]", "[ARGS]"), "named", "[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS"
    ),
    "Mistral list": CallFormat(
        ("[TOOL_CALLS]",), "json", "[TOOL_CALLS]", JSON_CALL, between=", ", listed=True
    ),
    "Granite 3": CallFormat(
        ("<|tool_call|>", "JSON list"),
        "json",
        "<|tool_call|>",
        JSON_CALL,
        between=", ",
        listed=True,
    ),
    "Llama 3": CallFormat(
        ("<|start_header_id|>", '"parameters"'),
        "json",
        "",
        '{"name": "NAME", "parameters": ARGUMENTS}',
        between=None,
    ),
}
REASONING_FORMATS = (
    ("<|channel>thought", "<channel|>"),
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
)
# Put before a template, this moves each message's calls into its content. Its markers are thus
# the template's own, and become control tokens.
CALLS_AS_CONTENT = """
{%- set opening, head, middle, tail, between, closing = PIECES -%}
{%- set rewritten = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set content -%}
    {{- message.content -}}
    {%- for call in message.tool_calls -%}
      {{- ("\\n" if message.content else "") ~ opening if loop.first else between -}}
      {{- head ~ call.function.name ~ middle ~ (call.function.arguments | tojson) ~ tail -}}
      {{- closing if loop.last -}}
    {%- endfor -%}
  {%- endset -%}
  {%- set rewritten.messages = rewritten.messages + [dict(message, content=content)] -%}
{%- endfor -%}
{%- set messages = rewritten.messages %}
"""


class AnswerFormat(NamedTuple):
    """All that parsing one answer takes. It is plain data, which travels with the prompt."""

    tokens: Mapping[int, str]  # the markers that are tokens. Spelled out, they are only text.
    reasoning: tuple[str, str] | None = None  # its markers
    thinking: bool = False  # the prompt has opened the reasoning
    calls: CallFormat | None = None
    tools: Mapping[str, Types] = {}
    parallel: bool = True
    enforced: bool = False  # a grammar sees to it that a call which starts is valid
    structured: bool = False  # a grammar may count on the spaces that start the text
    declared: Mapping[str, Any] | None = None  # the checkpoint's response template
    prefix: str = ""  # what the prompt has of the answer, for that template or the channels
    channels: bool = False  # it is messages with headers, as in Harmony


class Formats:
    """Those of one checkpoint. `added` are its tokenizer's added tokens."""

    def __init__(self, conventions: Conventions, added: Mapping[int, str]) -> None:
        self._source, generation = conventions.source, conventions.generation
        template = generation.get("tool_use_template") or conventions.chat_template or ""
        known = (form for form in CALL_FORMATS.values() if all(s in template for s in form.signs))
        self._calls = next(known, None)
        if self._calls and history.is_early_gemma(template):
            self._calls = self._calls._replace(history=history.for_early_gemma)
        names = {*added.values()}
        pairs = (p for p in REASONING_FORMATS if any(m in template for m in p) or names >= {*p})
        self._reasoning = next(pairs, None)

        # A declared template would not stream Harmony. That of Gemma 4 reads no name with a hyphen.
        body = self._calls and self._calls.body
        self._channels, overruled = body == "channel", body in ("channel", "gemma")
        self._declared = None if overruled else generation.get("response_template")
        self._streams = not self._declared or declared.is_plain(self._declared)
        if self._declared:
            self._reasoning = declared.reasoning_markers(self._declared) or self._reasoning
        spelled = repr((self._calls, self._reasoning, self._declared)).replace("\\", "")
        self._tokens = {
            token: name
            for token, name in added.items()
            if name in spelled and re.fullmatch(r"[<\[].+[>\]]", name)
        }

    def after(self, prompt: str, begun: str | None) -> AnswerFormat | None:
        """For a rendered prompt, with any message that it continues. None is plain text."""
        if self._channels:
            header = harmony.prefix(prompt, continued=begun is not None)
            return AnswerFormat(self._tokens, prefix=header, channels=True)
        if self._declared and not self._streams:
            prefix = "" if begun else declared.prefix(self._declared, prompt)
            whole = CallFormat((), "declared", "")
            return AnswerFormat(self._tokens, calls=whole, declared=self._declared, prefix=prefix)
        if not self._reasoning:
            return None
        (opening, closing), end = self._reasoning, prompt.rstrip()
        if end.endswith(opening) or (begun and begun.rfind(opening) > begun.rfind(closing)):
            return AnswerFormat(self._tokens, self._reasoning, thinking=True)
        return (
            None if begun or end.endswith(closing) else AnswerFormat(self._tokens, self._reasoning)
        )

    def answer(
        self, answer: AnswerFormat | None, tools: Tools | None, enforced: bool
    ) -> AnswerFormat:
        """What `after` gave, completed by the tools and by whether a grammar holds the answer."""
        calls, answer = self._calls, answer or AnswerFormat(self._tokens)
        answer = answer._replace(structured=enforced)
        if not tools:
            return answer._replace(calls=None) if enforced else answer
        if self._declared and "tool_calls" in self._declared["fields"] and not enforced:
            opening = declared.call_opening(self._declared) if self._streams else ""
            calls = CallFormat((), "declared", opening)
            answer = answer._replace(declared=self._declared)
        elif not calls or not self._streams:
            task = "enforce a required, named or strict call" if self._declared else "read a call"
            raise ArgumentError(
                f"trtgen cannot {task} of {self._source}, as its chat template writes none of "
                f"these formats: {', '.join(CALL_FORMATS)}."
            )
        types = {
            tool.name: parameter_types(tool, exact=tool.strict or tools.required)
            for tool in tools.allowed
        }
        return answer._replace(
            calls=calls,
            tools=types if calls.body in ("xml", "declared") else {name: {} for name in types},
            parallel=tools.parallel and calls.between is not None,
            enforced=enforced and bool(calls.opening or tools.required),
        )

    def fitted(
        self, messages: list[Any], variables: Mapping[str, Any]
    ) -> tuple[list[Any], Mapping[str, Any]]:
        """Both as the template needs them."""
        variables = harmony.fitted(variables) if self._channels else variables
        return list(self._calls.history(messages)) if self._calls else messages, variables

    def with_calls(self, template: str) -> str | None:
        """The template, made to write earlier calls, or None if it cannot be.

        Some tell the model how to call, and expect its calls back as a message's content.
        """
        if "tool_calls" in template:
            return template
        if not (form := self._calls) or form.body != "json":
            return None
        left, right = ("[", "]") if form.listed else ("", form.closing)
        between = form.between if form.listed else f"{right}{form.between}{form.opening}"
        pieces = [form.opening + left, *re.split("NAME|ARGUMENTS", form.call), between, right]
        return CALLS_AS_CONTENT.replace("PIECES", repr(pieces)) + template

    def call_id(self, given: Any) -> Any:
        """An id that the template takes, for one that may come from another model."""
        if self._calls and "[TOOL_CALLS]" in self._calls.signs and len(str(given)) != ID_LENGTH:
            return sha256(ascii(given).encode()).hexdigest()[:ID_LENGTH]
        return given
