"""The regular expressions of a schema, translated for Rust's regex syntax.

Schemas come with expressions written for JavaScript or Python. The masks and the validator get
the same translation, so that they agree on what a pattern means.
"""

import re
from collections.abc import Collection
from itertools import groupby

_ESCAPE = r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u[0-9a-fA-F]{4}|\\[pPux]\{[^}]*\}|\\[pP]\w|\\."
_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
_ANY_CHARACTER = r"\[\^\](?![^\[]*\])"  # Python would read the bracket as a member of the class.
_CLASS = rf"\[\^?+\]?+(?:{_POSIX_CLASS}|\\.|[^\]\\])*+\]"
_QUANTIFIER = r"\{(?:\d+,?\d*|,\d+)\}"
_LOOK_AROUND = r"\(\?<?[=!]"
TOKEN = re.compile(
    "|".join([_ESCAPE, _ANY_CHARACTER, _CLASS, _QUANTIFIER, _LOOK_AROUND, "."]), re.DOTALL
)
CLASS_MEMBER = re.compile("|".join([_ESCAPE, _POSIX_CLASS, "."]), re.DOTALL)
SET_ESCAPE = re.compile(r"\\[dDsSwWpP]")

ESCAPES = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\w": "[0-9A-Za-z_]",
    r"\W": "[^0-9A-Za-z_]",
    r"\Z": r"\z",
    r"\0": r"\x00",
}


def rust_pattern(pattern: str) -> str:
    """Translate a pattern without changing the strings that it matches."""
    return "".join(map(_translate, TOKEN.findall(pattern)))


def mask_pattern(pattern: str) -> str:
    """Translate a pattern for llguidance, leaving out its look-arounds and word boundaries."""
    kept = []
    skipped_depth = 0  # The number of open groups within a look-around.
    for token in TOKEN.findall(pattern):
        if re.fullmatch(_LOOK_AROUND, token) or (skipped_depth and token == "("):
            skipped_depth += 1
        elif skipped_depth:
            skipped_depth -= token == ")"
        elif token not in (r"\b", r"\B"):
            kept.append(_translate_for_masks(token))
    return "".join(kept)


def is_maskable(pattern: str) -> bool:
    """Return whether `mask_pattern` leaves nothing out of a pattern."""
    return not any(re.fullmatch(rf"{_LOOK_AROUND}|\\[bB]", t) for t in TOKEN.findall(pattern))


def pattern_excluding(names: Collection[str]) -> str:
    """Return a pattern that matches every string but the given ones."""
    return f"^(?s:{_other_suffixes(sorted(names))})$"


def _other_suffixes(suffixes: list[str]) -> str:
    branches = [] if "" in suffixes else [""]
    initials = ""
    for initial, group in groupby(filter(None, suffixes), key=lambda suffix: suffix[0]):
        escaped = initial if initial.isalnum() else rf"\x{{{ord(initial):x}}}"
        initials += escaped
        branches.append(f"{escaped}(?:{_other_suffixes([suffix[1:] for suffix in group])})")
    branches.append(f"[^{initials}].*" if initials else ".+")
    return "|".join(branches)


def _translate_for_masks(token: str) -> str:
    """Translate one piece of a pattern for llguidance.

    When llguidance 1.9 adds JSON's escapes to a class that has every control character, it also
    lets in the quote and the backslash. Taking NUL out of such a class avoids that.
    """
    translated = _translate(token)
    if token.startswith(("[", r"\p", r"\P")) and re.search(r"\^|\\[pPSWDux0]|\[:|\x00", token):
        return rf"[{translated}&&[^\x00]]"
    return translated


def _translate(token: str) -> str:
    if token == "[^]":
        return r"[\s\S]"
    if token.startswith("[") and len(token) > 1:
        return _translate_class(token)
    if token.startswith("\\"):
        return _translate_escape(token)
    if token == "{":
        return r"\{"
    return token.replace("{,", "{0,")


def _translate_class(token: str) -> str:
    opening = "[^" if token.startswith("[^") else "["
    members = CLASS_MEMBER.findall(token[len(opening) : -1])
    translated = []
    index = 0
    while index < len(members):
        match members[index : index + 3]:
            case [first, "-", last] if not (SET_ESCAPE.match(first) or SET_ESCAPE.match(last)):
                translated.append(f"{_translate_member(first)}-{_translate_member(last)}")
                index += 3
            case _:
                translated.append(_translate_member(members[index]))
                index += 1
    return f"{opening}{''.join(translated)}]"


def _translate_member(member: str) -> str:
    if member in ("[", "]", "&", "~", "-", "^"):  # Rust has nested classes and set operations.
        return "\\" + member
    if member == r"\b":
        return r"\x08"
    return _translate_escape(member) if member.startswith("\\") else member


def _translate_escape(escape: str) -> str:
    if re.match(r"\\u[dD][89a-fA-F]", escape):
        # Valid text has no lone surrogates, so the character before them stands in for one.
        units = bytes.fromhex(escape.replace(r"\u", ""))
        return units.decode("utf-16-be", errors="ignore") or "\ud7ff"
    if escape[1:] in ("<", ">") or not escape.isascii():  # Rust would not take these literally.
        return escape[1:]
    return ESCAPES.get(escape, escape)
