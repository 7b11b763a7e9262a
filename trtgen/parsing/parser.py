"""Splitting an answer into reasoning, text and tool calls as it arrives."""

import random
import re
import string
from collections.abc import Generator
from typing import NamedTuple, TypeVar

from trtgen.outputs import ToolCallDelta
from trtgen.parsing import declared, harmony
from trtgen.parsing.calls import Call, checked_call, gemma_call, json_calls, xml_call
from trtgen.parsing.formats import ID_LENGTH, AnswerFormat, CallFormat
from trtgen.parsing.gemma_arguments import QUOTE, as_json
from trtgen.parsing.tools import NAME

STAND_INS = 0xD800  # a marker that is a token becomes a surrogate, which no decoded text holds
STRUCTURE = re.compile(r'\\.?|["{}\[\]<\ud800-\udfff]', re.S)
CHANCE = random.Random()  # for ids: asking the system would release the GIL

T = TypeVar("T")
Reading = Generator[None, None, T]  # it yields to wait for more of the answer


class Parts(NamedTuple):
    text: str
    reasoning: str
    calls: tuple[ToolCallDelta, ...]


class AnswerParser:
    """What it gives out is final, so the parts are the same however the answer is split.

    A call is therefore held until it has parsed, unless a grammar makes sure that it will.
    """

    def __init__(self, form: AnswerFormat) -> None:
        self.calls = 0
        self.idle = False  # all that follows is text
        self.ended = False  # it has had the one call that is allowed
        self._form = form
        self._stand_ins = {token: chr(STAND_INS + n) for n, token in enumerate(form.tokens)}
        self._names = {ord(self._stand_ins[token]): name for token, name in form.tokens.items()}
        self._rest, self._last = self._marked(form.prefix) if form.channels else "", False
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._deltas: list[ToolCallDelta] = []
        self._held: list[str] = []  # of the call that is being read
        self._reading = self._answer()

    def push(self, token: int | None, text: str, last: bool) -> Parts:
        """`text` is what the token decodes to, which is nothing for a special one."""
        if token in self._stand_ins:
            text = text.removesuffix(self._form.tokens[token]) + self._stand_ins[token]
        self._rest, self._last = self._rest + text, last
        next(self._reading, None)
        parts = Parts(self._spent(self._text), self._spent(self._reasoning), tuple(self._deltas))
        self._deltas.clear()
        return parts

    def _answer(self) -> Reading[None]:
        if self._form.channels:
            yield from self._messages()
        else:
            yield from self._parts()
        self.idle = True
        if not self.ended:
            yield from self._all(self._text)

    def _parts(self) -> Reading[None]:
        if self._form.reasoning:
            opening, closing = map(self._marked, self._form.reasoning)
            if (yield from self._skip(opening)) or self._form.thinking:
                yield from self._strip()
                yield from self._until(closing, self._reasoning)
                yield from self._skip(closing)
                yield from self._strip("\n" if self._form.structured else None)
        if self._form.calls:
            yield from self._text_and_calls(self._form.calls)

    def _messages(self) -> Reading[None]:
        """Each header says which part its message belongs to. Without a first one, all is text."""
        start, channel, _, message, end = map(self._marked, harmony.MARKERS)
        yield from self._skip(start)
        if not ((yield from self._sees(channel)) or (yield from self._sees(harmony.RECIPIENT))):
            return
        begun: set[bool] = set()  # for each part that has had a message, whether it is reasoning
        while True:
            self._held.clear()
            yield from self._until(message, self._held)
            whole = yield from self._skip(message)
            header = harmony.Header.of(spelled := self._spent(self._held[:]))
            if not whole and harmony.is_markup(spelled):
                break
            if whole and (yield from self._addressed_call(header.recipient)):
                return
            plain = whole and header.recipient is None
            part = self._reasoning if (thinks := plain and header.reasoning) else self._text
            part += ["\n\n"] * (thinks in begun) + self._held * (not plain)
            begun.add(thinks)
            if thinks:
                yield from self._strip()
            if not (yield from self._until(end, part)):
                break
            yield from self._skip(end)
            yield from self._skip(start)
        if not whole or thinks:
            self._rest = ""  # the spaces that end the text are kept

    def _addressed_call(self, recipient: str | None) -> Reading[bool]:
        """Read the message to a tool, which ends the answer, and say whether it parsed."""
        if not self._form.calls or recipient is None or recipient not in self._form.tools:
            return False
        try:
            yield from self._arguments(recipient)
        except (ValueError, RecursionError):
            return False
        yield from self._skip(self._marked(self._form.calls.closing))
        self.ended = True
        return True

    def _text_and_calls(self, form: CallFormat) -> Reading[None]:
        opening, wrote = self._marked(form.opening), False
        while not self.ended:
            if opening:
                wrote |= not (yield from self._sees(opening))
                if not (yield from self._until(opening, self._text)):
                    break
            self._held.clear()
            if form.body == "declared":
                return (yield from self._declared_calls())
            yield from self._skip(opening)
            if (yield from self._calls(form)):
                if form.closing:
                    yield from self._skip(self._marked(form.closing))
                self.ended = not self._form.parallel
                if not (wrote or self.ended):
                    yield from self._strip()
            else:
                self._text += self._held
                wrote = True
            if not opening:
                return
        if self.calls:
            self._rest = ""  # the spaces after the last call

    def _calls(self, form: CallFormat) -> Reading[bool]:
        """Read what follows an opening, and say whether it parsed."""
        body: list[str] = []
        tools = self._form.tools
        try:
            if form.body in ("xml", "gemma"):
                yield from self._until(self._marked(form.closing), body)
                self._held += body
                if form.body == "gemma":
                    body = [as_json("".join(body), self._marked(QUOTE))]
                read = gemma_call if form.body == "gemma" else xml_call
                self._give([read(self._spent(body), tools)])
            elif form.body == "named" or self._form.enforced:
                listed = form.listed and (yield from self._skip("["))
                yield from self._spelled_call(form)
                while listed and not (yield from self._skip("]")) and self._rest:
                    yield from self._skip(",")
                    yield from self._spelled_call(form)
            else:
                self._give(json_calls((yield from self._json(bool(form.opening))), tools))
        except (ValueError, RecursionError):
            return False
        return True

    def _spelled_call(self, form: CallFormat) -> Reading[None]:
        """One whose name and arguments stand exactly where the template puts them."""
        before, _, after = re.split("NAME|ARGUMENTS", form.call)
        head: list[str] = []
        yield from self._skip(before.strip())
        found = yield from self._until("{", head)
        self._held += head
        name = NAME.match(self._spent(head))
        if not (found and name and name[0] in self._form.tools):
            raise ValueError("It names no tool.")
        yield from self._arguments(name[0])
        if after:
            yield from self._skip(after.strip())

    def _arguments(self, name: str) -> Reading[None]:
        if self._form.enforced:
            self._give([Call(name, "")])
            yield from self._json(streamed=True)
            self._held.clear()
        else:
            call = {"name": name, "arguments": (yield from self._json())}
            self._give([checked_call(call, self._form.tools)])

    def _declared_calls(self) -> Reading[None]:
        form = self._form
        assert form.declared
        yield from self._all(self._held)
        whole = self._spent(self._held)
        try:
            text, reasoning, calls = declared.parse(form.declared, whole, form.prefix, form.tools)
        except (ValueError, RecursionError):
            text, reasoning, calls = whole, "", []
        self._text.append(text if text or reasoning or calls else whole)
        self._reasoning.append(reasoning)
        self._give(calls)

    def _give(self, calls: list[Call]) -> None:
        for name, arguments in calls if self._form.parallel else calls[:1]:
            id = "".join(CHANCE.choices(string.ascii_letters + string.digits, k=ID_LENGTH))
            self._deltas.append(ToolCallDelta(self.calls, id, name, arguments))
            self.calls += 1

    def _json(self, arrays: bool = False, streamed: bool = False) -> Reading[str]:
        """Read to the end of an object, or to a marker outside its strings."""
        if not ((yield from self._sees("{")) or (arrays and (yield from self._sees("[")))):
            raise ValueError("It is no JSON object.")
        yield from self._skip("")
        start, depth, quoted, done = len(self._held), 0, False, False
        while True:
            end = len(self._rest)
            for found in STRUCTURE.finditer(self._rest):
                if (sign := found[0]) == "\\" and not self._last:
                    end = found.start()
                elif sign == '"':
                    quoted = not quoted
                elif not quoted:
                    depth += (sign in "{[") - (sign in "}]")
                    if done := not depth or sign not in "{[]}":
                        end = found.start() if depth else found.end()
                        break
            self._move(end, self._held)
            if streamed and end:
                text = self._held[-1].translate(self._names)
                self._deltas.append(ToolCallDelta(self.calls - 1, None, None, text))
            if done or self._last:
                return self._spent(self._held[start:])
            yield

    def _sees(self, marker: str) -> Reading[bool]:
        """Whether the marker comes next, after any spaces."""
        while marker.startswith(ahead := self._rest.lstrip()) and not self._last:
            if ahead and ahead == marker:
                break
            yield
        return ahead.startswith(marker)

    def _skip(self, marker: str) -> Reading[bool]:
        if found := (yield from self._sees(marker)):
            self._move(len(self._rest) - len(self._rest.lstrip()) + len(marker), self._held)
        return found

    def _strip(self, spaces: str | None = None) -> Reading[None]:
        while not (rest := self._rest.lstrip(spaces)) and not self._last:
            self._rest = ""
            yield
        self._rest = rest

    def _until(self, marker: str, part: list[str]) -> Reading[bool]:
        """Move all that comes before the marker or the end, but for the spaces just before it."""
        while (at := self._rest.find(marker)) < 0 and not self._last:
            sizes = range(len(marker) - 1, 0, -1)
            begun = next((n for n in sizes if self._rest.endswith(marker[:n])), 0) if sizes else 0
            self._move(len(self._rest[: len(self._rest) - begun].rstrip()), part)
            yield
        self._move(len((self._rest if at < 0 else self._rest[:at]).rstrip()), part)
        return at >= 0

    def _all(self, part: list[str]) -> Reading[None]:
        while True:
            self._move(len(self._rest), part)
            if self._last:
                return
            yield

    def _move(self, count: int, part: list[str]) -> None:
        part.append(self._rest[:count])
        self._rest = self._rest[count:]

    def _marked(self, marker: str) -> str:
        for code, name in self._names.items():
            marker = marker.replace(name, chr(code))
        return marker

    def _spent(self, part: list[str]) -> str:
        """Empty a part, and return its text with the markers' names in it."""
        text = "".join(part)
        part.clear()
        return text if text.isascii() else text.translate(self._names)
