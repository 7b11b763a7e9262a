"""Regular expressions for the numbers within a schema's bounds."""

import re
from decimal import Decimal
from typing import Any

from trtgen.structured.schema.keywords import LOWER_BOUNDS, UPPER_BOUNDS

FRACTION = r"(\.[0-9]+)?"
MANTISSA = rf"[1-9]{FRACTION}"
EXPONENT = "[eE][+-]?[0-9]{1,3}"
ANY_EXPONENT = "([eE].*)?"


def number_terminal(schema: dict[str, Any]) -> str:
    """Return the body of a Lark terminal for the numbers within a schema's bounds.

    An exponent may only follow a number that is itself within the bounds. Otherwise a model that
    starts to write 8.5 where the maximum is 1 could no longer end that number without an exponent.
    """
    conditions = [f"/-?((0|[1-9][0-9]*){FRACTION}|{MANTISSA}{EXPONENT})/"]
    for keyword in *LOWER_BOUNDS, *UPPER_BOUNDS:
        if keyword not in schema:
            continue
        bound = Decimal(str(schema[keyword]))
        sign, other_sign = "", "-"
        if keyword in UPPER_BOUNDS:  # An upper bound is a lower bound on the negated number.
            bound = bound.copy_negate()
            sign, other_sign = other_sign, sign
        is_exclusive = keyword.startswith("exclusive")
        if bound > 0 or (bound == 0 and is_exclusive):
            above = _patterns_above(bound.copy_abs(), or_equal=not is_exclusive)
            conditions += [f"/{sign}({pattern})/" for pattern in above]
        else:
            beyond = _patterns_above(bound.copy_abs(), or_equal=is_exclusive)
            conditions += [f"~/{other_sign}({pattern})/" for pattern in beyond]
    return " & ".join(conditions)


def integer_pattern(lowest: int | None, highest: int | None) -> str:
    """Return a regular expression for a range of integers that lies on one side of zero."""
    if lowest is None or lowest < 0:
        assert highest is not None
        return f"-({integer_pattern(-highest, None if lowest is None else -lowest)})"

    # Cover the range with the largest aligned decimal blocks, such as 12300 to 12399.
    blocks = []
    num_digits = len(str(lowest))
    last = 10**num_digits - 1 if highest is None else highest
    while lowest <= last:
        num_free = 0
        while lowest % 10 ** (num_free + 1) == 0 and lowest + 10 ** (num_free + 1) - 1 <= last:
            num_free += 1
        blocks.append(f"{lowest // 10**num_free}[0-9]{{{num_free}}}")
        lowest += 10**num_free
    if highest is None:
        blocks.append(f"[1-9][0-9]{{{num_digits},}}")
    return "|".join(blocks)


def _patterns_above(bound: Decimal, or_equal: bool) -> tuple[str, str]:
    """Return two patterns for unsigned numbers that exceed a bound of at least zero.

    The first looks at a number without its exponent, and the second at the whole number.
    """
    plain = _plain_above(bound, or_equal)
    if bound == 0:
        scientific = MANTISSA + EXPONENT
    else:
        exponent = bound.adjusted()
        mantissa = _plain_above(bound.scaleb(-exponent), or_equal)
        same = f"-0*{-exponent}" if exponent < 0 else rf"\+?0*{exponent}"
        if exponent == 0:
            same += "|-0+"
        scientific = f"{MANTISSA}[eE]({_exponents_above(exponent)})|({mantissa})[eE]({same})"
    return f"({plain}){ANY_EXPONENT}", f"{plain}|{scientific}"


def _plain_above(bound: Decimal, or_equal: bool) -> str:
    """Return a pattern for the unsigned numbers without an exponent that exceed a bound."""
    whole, _, digits = format(bound, "f").partition(".")
    digits = digits.rstrip("0")
    branches = [f"({integer_pattern(int(whole) + 1, None)}){FRACTION}"]
    # A greater fraction starts as the bound's does, and then has a greater digit.
    fractions = [f"{digits}0*[1-9]"]
    for run in re.finditer("0+|[1-8]", digits):
        before = digits[: run.start()]
        digit = int(run[0])
        zeros = f"0{{0,{len(run[0]) - 1}}}" if digit == 0 else ""
        fractions.append(f"{before}{zeros}[{digit + 1}-9]")
    branches.append(rf"{whole}\.({'|'.join(fractions)})[0-9]*")
    if or_equal:
        branches.append(rf"{whole}\.{digits}0*" if digits else rf"{whole}(\.0+)?")
    return "|".join(branches)


def _exponents_above(exponent: int) -> str:
    if exponent >= 0:
        return rf"\+?0*({integer_pattern(exponent + 1, None)})"
    branches = [r"\+?[0-9]+", "-0+"]
    if exponent < -1:
        branches.append(f"-0*({integer_pattern(1, -exponent - 1)})")
    return "|".join(branches)
