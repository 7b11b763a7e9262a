"""A pattern for each string format that masks enforce.

llguidance has formats of its own, but only inside JSON's quotes, which Qwen's XML and Gemma 4 lack.
They also allow February 29 in any year, and rule out an IPv6 address such as ::ffff:1.2.3.4.
"""

_MONTH_AND_DAY = (
    "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
)
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"[0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00"
_DATE = f"(({_YEAR})-({_MONTH_AND_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"

# In RFC 3339, a duration has no fractions, and skips no unit between two others.
_DAYS = r"(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_LABEL = "[0-9a-zA-Z]([0-9a-zA-Z-]{0,61}[0-9a-zA-Z])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_EMAIL_WORD = r"[\w!#$%&'*+/=?`{|}~^-]+"


def _ipv6() -> str:
    """Return the pattern for eight groups, of which "::" stands for one or more zero ones."""
    group = f"{_HEX}{{1,4}}"
    last_two = f"({group}:{group}|{_IPV4})"
    endings = [f"({group}:){{{count}}}{last_two}" for count in range(5, -1, -1)] + [group, ""]
    branches = [f"({group}:){{6}}{last_two}", f"::{endings[0]}"]
    for most_before, ending in enumerate(endings[1:]):
        branches.append(f"(({group}:){{0,{most_before}}}{group})?::{ending}")
    return "|".join(branches)


def _uri_character(others: str) -> str:
    return rf"([\w.~!$&'()*+,;={others}-]|%{_HEX}{{2}})"


def _uri_without_scheme(first_segment_character: str) -> str:
    """Return the pattern for RFC 3986's authority, path, query and fragment."""
    host = rf"\[[0-9a-fA-F:.]+\]|{_uri_character('')}*"
    authority = f"({_uri_character(':')}*@)?({host})(:[0-9]*)?"
    start = f"//{authority}|/{_uri_character(':@')}+|{first_segment_character}+"
    path = f"({start})(/{_uri_character(':@/')}*)?|/?"
    rest = f"{_uri_character(':@/?')}*"
    return rf"({path})(\?{rest})?(#{rest})?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_URI = "[a-zA-Z][0-9a-zA-Z+.-]*:" + _uri_without_scheme(_uri_character(":@"))
_WHOLE_TEXTS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|\d+W)",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "hostname": _HOSTNAME,
    "email": rf"{_EMAIL_WORD}(\.{_EMAIL_WORD})*@({_HOSTNAME}|\[{_IPV4}\])",
    "uri": _URI,
    "uri-reference": f"{_URI}|{_uri_without_scheme(_uri_character('@'))}",
    "json-pointer": "(/([^/~]|~[01])*)*",
    "uuid": _uuid(_HEX, _HEX),
    # These are pydantic's names for the versions of a UUID.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "12345678"},
}
FORMAT_PATTERNS = {name: f"^({pattern})$" for name, pattern in _WHOLE_TEXTS.items()}
