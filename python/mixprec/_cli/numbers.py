"""Numbers as people type them, read exactly: a detour through float64 would round twice."""

import math
import re
from fractions import Fraction

_SPELLINGS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{MULTIPLICATION SIGN}": "*",
    "·": "*",
    "**": "^",
    "∞": "inf",
}
_SUPERSCRIPTS = "⁺⁻⁰¹²³⁴⁵⁶⁷⁸⁹"
_DIGITS = r"\d+(?:_\d+)*"
_DECIMAL = rf"(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[+-]?\d+)?"
_POWER = rf"(?:({_DECIMAL}) ?[*x] ?)?([1-9]\d*) ?\^ ?([+-]?\d+|\([+-]?\d+\))"
_HEXADECIMAL = r"0x(?=\.?[0-9a-f])([0-9a-f]*)(?:\.([0-9a-f]*))?(?:p([+-]?\d+)f?)?"
# Far past float64, and small enough for exact arithmetic to be instant.
_MOST_BITS = 20_000
# Every float64 can be written in full, and int() takes that many digits.
_LONGEST = 4000


def parse(text: str) -> Fraction | float:
    """A float stands for what a Fraction cannot: a signed zero, an infinity or NaN."""
    plain = " ".join(text.lower().split())
    for spelling, usual in _SPELLINGS.items():
        plain = plain.replace(spelling, usual)
    plain = re.sub(f"[{_SUPERSCRIPTS}]+", r"^\g<0>", plain).translate(str.maketrans(_SUPERSCRIPTS, "+-0123456789"))
    sign, body = -1 if plain.startswith("-") else 1, re.sub(r"^[+-] ?", "", plain)
    if body in ("inf", "infinity", "nan"):
        return sign * float(body)
    if len(body) > _LONGEST:
        raise ValueError(f"the value has {len(body):,} characters; pass at most {_LONGEST:,}")
    if re.fullmatch(r"[\d.,]*\d,\d[\d.,]*(e[+-]?\d+)?", body):
        raise ValueError(f"a comma in {text!r} could mean two things; write a decimal point, and no other separator")
    try:
        value = _signed(sign, body)
        if value and not float(value):  # float() itself raises for one that is too large.
            raise OverflowError
    except OverflowError:
        raise ValueError(f"{text!r} is outside the range of float64, and so of every format") from None
    except ZeroDivisionError:
        raise ValueError(f"{text!r} divides by zero; pass inf or nan for those") from None
    if value is None:
        raise ValueError(f"{text!r} is not a number; write it like -0.1, 1e-8, 2^-25, 1+2^-8, 1/3, inf or 0x1.8p3")
    return value


def _signed(sign: int, body: str) -> Fraction | float | None:
    if (whole := _term(body)) is not None:
        return sign * whole or math.copysign(0.0, sign)
    # A value beside a tie is easiest to write as a sum. A sign after e, p, ^ or a bracket is an exponent's.
    match re.split(r"(?<![ep^( ]) ?([+-]) ?", body):
        case [left, operator, right] if (first := _term(left)) is not None and (second := _term(right)) is not None:
            return sign * first + (second if operator == "+" else -second)
    return None


def _term(text: str) -> Fraction | None:
    if re.fullmatch(r"0x[0-9a-f]+", text):
        raise ValueError(f"{text!r} could be bits or an integer; pass a value, such as {text}p0 for the integer")
    if match := re.fullmatch(_HEXADECIMAL, text):
        whole, fraction, exponent = match.groups("")
        return int(whole + fraction, 16) * _power(2, int(exponent or 0) - 4 * len(fraction))
    if match := re.fullmatch(rf"({_DECIMAL})f?(?: ?/ ?({_DECIMAL}))?", text):
        return _decimal(match[1]) / _decimal(match[2] or "1")
    if match := re.fullmatch(_POWER, text):
        return _decimal(match[1] or "1") * _power(int(match[2]), int(match[3].strip("()")))
    return None


def _decimal(text: str) -> Fraction:
    digits, _, exponent = text.replace("_", "").partition("e")
    return Fraction(digits) * _power(10, int(exponent or 0))


def _power(base: int, exponent: int) -> Fraction:
    if abs(exponent) * math.log2(base) > _MOST_BITS:
        raise OverflowError
    return Fraction(base) ** exponent
