"""Splitting an answer into reasoning, text and tool calls as it arrives."""

from typing import NamedTuple

from trtgen.outputs import ToolCallDelta
from trtgen.parsing import response_template
from trtgen.parsing.answer_format import AnswerFormat
from trtgen.parsing.calls import Call, CallStream
from trtgen.parsing.response_template import ResponseTemplate
from trtgen.parsing.text_reader import Reading, TextReader
from trtgen.parsing.tool_formats import harmony
from trtgen.parsing.tool_formats.base import ToolFormat

MALFORMED = ValueError, RecursionError  # Reading a text that is no valid call raises these.


class Parts(NamedTuple):
    """What one token has added to each part of the answer."""

    text: str
    reasoning: str
    calls: tuple[ToolCallDelta, ...]


class AnswerParser:
    """Splits one answer into its parts, token by token.

    The parser never takes back what it has given out, so the parts are the same however the answer
    is split up. A call is therefore held until it has parsed, unless a grammar ensures that it
    will.
    """

    def __init__(self, answer: AnswerFormat) -> None:
        self.idle = False  # All that follows is text.
        self.ended = False  # The answer has had the only call that it may have.
        self._answer = answer
        self._reader = TextReader(answer.marker_tokens)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls = CallStream(answer.parallel_calls)
        self._reading = self._read_answer()

    def push(self, token: int | None, text: str, last: bool) -> Parts:
        """Read a token and its text, which is empty for a special token. An end token is None."""
        self._reader.feed(token, text, last)
        next(self._reading, None)
        parts = Parts(self._drain(self._text), self._drain(self._reasoning), (*self._calls.deltas,))
        self._calls.deltas.clear()
        return parts

    def _drain(self, pieces: list[str]) -> str:
        if not pieces:
            return ""
        text = "".join(pieces)
        pieces.clear()
        return self._reader.spelled(text)

    def _read_answer(self) -> Reading[None]:
        answer = self._answer
        if answer.is_harmony:
            yield from self._read_harmony()
        else:
            if answer.reasoning_markers:
                yield from self._read_reasoning(*map(self._reader.marked, answer.reasoning_markers))
            if answer.declared:
                yield from self._read_declared(answer.declared)
            elif answer.tool_format:
                yield from self._read_text_and_calls(answer.tool_format)
        self.idle = True
        self.ended = self._calls.is_full
        if not self.ended:
            yield from self._reader.read_rest(self._text)

    def _read_reasoning(self, opening: str, closing: str) -> Reading[None]:
        reader = self._reader
        answer = self._answer
        if not ((yield from reader.skip(opening)) or answer.starts_in_reasoning):
            return
        yield from reader.skip_whitespace()
        if answer.tool_format and answer.allows_calls_in_reasoning:
            call_opening = reader.marked(answer.tool_format.opening)
            markers = closing, call_opening
            while (yield from reader.read_until(markers, self._reasoning)) == call_opening:
                if (yield from self._try_calls(self._final_calls(answer.tool_format, closing))):
                    break
                yield from reader.skip_into(call_opening, self._reasoning)
        else:
            yield from reader.read_until((closing,), self._reasoning)
        yield from reader.skip(closing)
        # A structured text may start with spaces that belong to it.
        yield from reader.skip_whitespace("\n" if answer.has_structure else None)

    def _try_calls(
        self, reading: Reading[None], rejected: list[str] | None = None
    ) -> Reading[bool]:
        """Run a `reading` that passes calls on or raises, and return whether it found calls.

        If it found none, the text that it has read goes to `rejected`, or else is unread again.
        """
        reader = self._reader
        reader.start_recording()
        try:
            yield from reading
        except MALFORMED:
            if rejected is None:
                reader.rewind()
            else:
                rejected.append(reader.stop_recording())
            return False
        reader.stop_recording()
        return True

    def _final_calls(self, tool_format: ToolFormat, reasoning_end: str) -> Reading[None]:
        """Read calls inside the reasoning. They count only if the answer ends with them."""
        reader = self._reader
        calls: list[Call] = []
        while (yield from reader.skip(reader.marked(tool_format.opening))):
            calls += yield from tool_format.read_calls(reader, self._answer.tools)
            yield from self._skip_closing(tool_format)
        if reasoning_end in reader.recorded():
            raise ValueError("The reasoning ends inside the call.")
        yield from reader.skip(reasoning_end)
        if not (yield from reader.sees_end()):
            raise ValueError("The answer goes on after the call.")
        self._calls.add(*calls)

    def _read_text_and_calls(self, tool_format: ToolFormat) -> Reading[None]:
        reader = self._reader
        opening = reader.marked(tool_format.opening)
        if not opening:  # A call of this format is the whole answer.
            if (yield from reader.sees(tool_format.unmarked_start)):
                yield from self._try_calls(self._marked_calls(tool_format))
            return

        # A structured text is never a call, whatever it looks like.
        unmarked_start = "" if self._answer.has_structure else tool_format.unmarked_start
        in_text = unmarked_start and tool_format.finds_unmarked_calls_in_text
        starts = (opening, unmarked_start) if in_text else (opening,)
        has_text = False
        while not self._calls.is_full:
            if (yield from reader.sees(opening)):
                if not (yield from self._try_calls(self._marked_calls(tool_format), self._text)):
                    has_text = True
            elif unmarked_start and (yield from reader.sees(unmarked_start)):
                if not (yield from self._try_calls(self._unmarked_calls(tool_format, has_text))):
                    yield from reader.skip_into(unmarked_start, self._text)
                    has_text = True
            else:
                has_text = True
                if not (yield from reader.read_until(starts, self._text)):
                    break
            if not (has_text or self._calls.is_full):
                yield from reader.skip_whitespace()
        if self._calls.num_calls:
            reader.unread = ""  # Only whitespace after the last call is left.

    def _marked_calls(self, tool_format: ToolFormat) -> Reading[None]:
        """Read the format's opening, if it has one, and the calls after it."""
        reader = self._reader
        if tool_format.opening:
            yield from reader.expect(reader.marked(tool_format.opening))
        if self._answer.streams_calls:
            yield from tool_format.stream_calls(reader, self._answer.tools, self._calls)
        else:
            self._calls.add(*(yield from tool_format.read_calls(reader, self._answer.tools)))
        yield from self._skip_closing(tool_format)

    def _unmarked_calls(self, tool_format: ToolFormat, after_text: bool) -> Reading[None]:
        """Read calls that lack their opening.

        The model may only be quoting a call. So it counts only if it has its closing, or is all
        that the answer holds.
        """
        calls = yield from tool_format.read_calls(self._reader, self._answer.tools)
        is_closed = yield from self._skip_closing(tool_format)
        if not (is_closed or (not after_text and (yield from self._reader.sees_end()))):
            raise ValueError("The call is only quoted.")
        self._calls.add(*calls)

    def _skip_closing(self, tool_format: ToolFormat) -> Reading[bool]:
        if not tool_format.closing:
            return False
        return (yield from self._reader.skip(self._reader.marked(tool_format.closing)))

    def _read_declared(self, template: ResponseTemplate) -> Reading[None]:
        """Stream the text up to the first call, and let transformers parse the rest at the end."""
        reader = self._reader
        answer = self._answer
        can_stream = response_template.can_stream(template)
        opening = response_template.call_opening(template) if can_stream else ""
        if opening and not (yield from reader.read_until((reader.marked(opening),), self._text)):
            return
        pieces: list[str] = []
        yield from reader.read_rest(pieces)
        rest = self._drain(pieces)
        try:
            text, reasoning, calls = response_template.parse(
                template, rest, answer.prefix, answer.tools
            )
        except MALFORMED:
            self._text.append(rest)
            return
        self._text.append(text if text or reasoning or calls else rest)
        self._reasoning.append(reasoning)
        self._calls.add(*calls)

    def _read_harmony(self) -> Reading[None]:
        """Put each message in the part that its header names. With no first header, all is text."""
        reader = self._reader
        tool_format = self._answer.tool_format
        start, channel, message, end = map(
            reader.marked, (harmony.START, harmony.CHANNEL, harmony.MESSAGE, harmony.END)
        )
        reader.unread = reader.marked(self._answer.prefix) + reader.unread
        yield from reader.skip(start)
        if not ((yield from reader.sees(channel)) or (yield from reader.sees(harmony.RECIPIENT))):
            return

        begun = {"reasoning": False, "text": False}
        while True:
            reader.start_recording()
            yield from reader.read_until((message,), [])
            is_whole = yield from reader.skip(message)
            header_text = reader.spelled(reader.recorded())
            if not is_whole and harmony.is_only_markup(header_text):
                reader.unread = ""
                return
            header = harmony.Header.parse(header_text)
            rejected: list[str] = []
            if is_whole and tool_format and header.recipient in self._answer.tools:
                reader.rewind()
                if (yield from self._try_calls(self._marked_calls(tool_format), rejected)):
                    return
            else:
                rejected.append(reader.stop_recording())

            # A broken header or call comes back as text, just as the model wrote it.
            is_plain = is_whole and header.recipient is None
            name = "reasoning" if is_plain and header.is_analysis else "text"
            part = self._reasoning if name == "reasoning" else self._text
            if begun[name]:
                part.append("\n\n")
            begun[name] = True
            if not is_plain:
                part += rejected
            if name == "reasoning":
                yield from reader.skip_whitespace()
            if not (yield from reader.read_until((end,), part)):
                if name == "reasoning" or not is_whole:
                    reader.unread = ""  # Only the text keeps the whitespace at its end.
                return
            yield from reader.skip(end)
            yield from reader.skip(start)
