"""How a checkpoint writes its reasoning and its tool calls, and what that means for one answer."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from trtgen.errors import ArgumentError
from trtgen.models.conventions import Conventions
from trtgen.parsing import response_template
from trtgen.parsing.response_template import ResponseTemplate
from trtgen.parsing.schemas import ParameterTypes, parameter_types
from trtgen.parsing.tool_formats import TOOL_FORMATS, detect_tool_format, harmony
from trtgen.parsing.tool_formats.base import ToolFormat, ToolTypes
from trtgen.parsing.tool_formats.gemma4 import Gemma4
from trtgen.parsing.tool_formats.harmony import Harmony
from trtgen.parsing.tools import Tools

# The markers that open and close the reasoning.
REASONING_FORMATS = (
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),  # Mistral
)


class AnswerFormat(NamedTuple):
    """All that the parser and the grammar of one answer need. It travels with the prompt."""

    # The names of the markers that are single tokens. Spelled out, such a name is only text.
    marker_tokens: Mapping[int, str]
    prefix: str = ""  # The prompt ends with this part of a Harmony or declared answer.
    is_harmony: bool = False
    declared: ResponseTemplate | None = None  # If set, transformers parses the calls by it.

    reasoning_markers: tuple[str, str] | None = None
    starts_in_reasoning: bool = False  # The prompt has opened the reasoning.
    thinking_is_off: bool = False  # The model has been told to answer without reasoning.

    tool_format: ToolFormat | None = None
    tools: Mapping[str, ParameterTypes] = {}
    parallel_calls: bool = True

    has_grammar: bool = False
    streams_calls: bool = False  # The grammar ensures that a call which starts is valid.
    has_structure: bool = False  # The text follows a schema, a regex or the like.

    @property
    def allows_calls_in_reasoning(self) -> bool:
        """Whether a call that ends the answer counts even if it stands inside the reasoning.

        A grammar can enforce such a call only if it can tell the call's opening from free text.
        """
        if not (self.tool_format and self.tool_format.opening and self.reasoning_markers):
            return False
        markers = {self.tool_format.opening, self.reasoning_markers[1]}
        return not self.has_grammar or markers <= set(self.marker_tokens.values())


class ModelFormats:
    """The formats of one checkpoint, as told from its chat template and its added tokens."""

    def __init__(self, conventions: Conventions, added_tokens: Mapping[int, str]) -> None:
        generation = conventions.generation
        template = generation.get("tool_use_template") or conventions.chat_template or ""
        self._source = conventions.source
        self.tool_format = detect_tool_format(template)
        self.is_harmony = isinstance(self.tool_format, Harmony)

        # A declared template would not stream Harmony, and Gemma 4's reads no name with a hyphen.
        is_overruled = isinstance(self.tool_format, Harmony | Gemma4)
        self._declared = None if is_overruled else generation.get("response_template")
        self._can_stream = not self._declared or response_template.can_stream(self._declared)
        declared_markers = self._declared and response_template.reasoning_markers(self._declared)
        self._reasoning_markers = declared_markers or _find_reasoning_markers(
            template, set(added_tokens.values())
        )
        self.marker_tokens = self._find_marker_tokens(added_tokens)

    def after_prompt(
        self, prompt: str, continued: str | None, thinking_is_off: bool
    ) -> AnswerFormat | None:
        """Return the format of the answer to a rendered prompt, or None if that is plain text.

        `continued` is the content of the last message, if the answer continues that message.
        """
        answer = AnswerFormat(self.marker_tokens)
        if self.is_harmony:
            prefix = harmony.answer_prefix(prompt, continues_message=continued is not None)
            return answer._replace(prefix=prefix, is_harmony=True)
        if self._declared and not self._can_stream:
            prefix = "" if continued else response_template.answer_prefix(self._declared, prompt)
            return answer._replace(prefix=prefix, declared=self._declared)
        if not self._reasoning_markers:
            return None

        opening, closing = self._reasoning_markers
        answer = answer._replace(reasoning_markers=self._reasoning_markers)
        continues_reasoning = continued and continued.rfind(opening) > continued.rfind(closing)
        if continues_reasoning or prompt.rstrip().endswith(opening):
            return answer._replace(starts_in_reasoning=True)
        if continued or prompt.rstrip().endswith(closing):
            return None
        return answer._replace(thinking_is_off=thinking_is_off)

    def complete(
        self, answer: AnswerFormat | None, tools: Tools | None, has_structure: bool
    ) -> AnswerFormat:
        """Add a request's tools and structured output to the result of `after_prompt`."""
        answer = answer or AnswerFormat(self.marker_tokens)
        if has_structure or (tools and tools.enforced):
            answer = answer._replace(has_grammar=True, has_structure=has_structure, declared=None)
            if answer.thinking_is_off:
                # Under a mask, the opening could be the likeliest of the few allowed tokens.
                answer = answer._replace(reasoning_markers=None)
        return self._with_tools(answer, tools) if tools else answer

    def _with_tools(self, answer: AnswerFormat, tools: Tools) -> AnswerFormat:
        if self._declared and "tool_calls" in self._declared["fields"] and not answer.has_grammar:
            types = _tool_types(tools)
            return answer._replace(
                declared=self._declared, tools=types, parallel_calls=tools.parallel
            )
        tool_format = self.tool_format
        if not tool_format or not self._can_stream:
            task = "enforce a required, named or strict call" if self._declared else "read a call"
            names = ", ".join(known.name for known in TOOL_FORMATS)
            raise ArgumentError(
                f"trtgen cannot {task} of {self._source}, as its chat template writes none of "
                f"these formats: {names}."
            )
        untyped = {tool.name: ParameterTypes() for tool in tools.allowed}
        # Without a marker, only the end of a JSON object tells a call from other JSON.
        has_marker = self.is_harmony or bool(tool_format.opening)
        return answer._replace(
            tool_format=tool_format,
            tools=_tool_types(tools) if tool_format.needs_parameter_types else untyped,
            parallel_calls=tools.parallel and tool_format.allows_parallel_calls,
            streams_calls=answer.has_grammar and (has_marker or tools.required),
        )

    def _find_marker_tokens(self, added_tokens: Mapping[int, str]) -> dict[int, str]:
        markers = [*(self._reasoning_markers or ()), repr(self._declared).replace("\\", "")]
        if self.tool_format:
            markers += self.tool_format.markers
        all_markers = " ".join(markers)
        return {
            token: name
            for token, name in added_tokens.items()
            if name in all_markers and re.fullmatch(r"[<\[].+[>\]]", name)
        }


def _find_reasoning_markers(template: str, added_names: set[str]) -> tuple[str, str] | None:
    for markers in REASONING_FORMATS:
        if any(marker in template for marker in markers) or added_names.issuperset(markers):
            return markers
    return None


def _tool_types(tools: Tools) -> ToolTypes:
    return {
        tool.name: parameter_types(tool.parameters, tools.enforces_schema(tool))
        for tool in tools.allowed
    }
