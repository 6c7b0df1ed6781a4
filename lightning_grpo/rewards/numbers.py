"""The usual spellings of a number."""

import re
from decimal import Decimal
from fractions import Fraction

import numpy as np

DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|\\,|,\\!)\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"
GAP = r"(?:\s|\\[,;:! ]|~){0,4}"
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_POWER = r"[-+−]?\d{1,15}(?!\.?\d)"
_TEN = rf"10(?:(?:\^|\*\*)(?:\{{ ?{_POWER} ?\}}|\({_POWER}\)|{_POWER})|[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]{{1,15}})"
_SCALED = (
    rf"[eE](?P<e>{_POWER})|{GAP}(?:\\times|\\cdot|[×·*x]){GAP}(?P<ten>{_TEN})"
    rf"|{GAP}(?P<text>\\text\{{ ?)?(?P<word>(?i:{'|'.join(SCALES)}))\b(?(text)[a-z ]{{0,20}}\}})"
)
# A number, perhaps in bold or in dollars, perhaps followed by a unit in plain words.
_PLAIN = re.compile(
    rf"[*$\s]*(?P<sign>[-+−]?)(?:\\?\$)?(?P<digits>{DIGITS})(?:/(?P<denominator>[1-9]\d*)|{_SCALED})?"
    rf"\**(?:\s+(?!(?i:{'|'.join(SCALES)}))[A-Za-z]{{3,}})*[.*$\s]*"
)
_IN_TEXT = re.compile(rf"(?<![\w.,^/}}])(?P<digits>{DIGITS})(?:{_SCALED})")
_TO_ASCII = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻−", "0123456789+--")
_MAX_CHARACTERS = 500


def _exponent(match: re.Match[str]) -> str:
    """The power of ten in a match of `_SCALED`, as it was written."""
    if match["e"]:
        return match["e"]
    if match["ten"]:
        return match["ten"].removeprefix("10")
    if match["word"]:
        return str(SCALES.get(match["word"].lower(), 0))
    return "0"


def _decimal(match: re.Match[str], sign: str = "") -> Decimal:
    digits = re.sub(r"[^\d.]", "", match["digits"])
    exponent = re.sub(r"[^-\d]", "", _exponent(match).translate(_TO_ASCII))
    return Decimal(f"{sign.translate(_TO_ASCII)}{digits}e{exponent}")


def plain_number(text: str) -> Decimal | Fraction | None:
    """The exact value of a text that is one number. A Decimal holds any exponent in a few bytes."""
    if len(text) > _MAX_CHARACTERS:
        return None
    match = _PLAIN.fullmatch(text)
    if match is None:
        return None
    value = _decimal(match, match["sign"])
    return Fraction(value) / int(match["denominator"]) if match["denominator"] else value


def _as_latex(value: Decimal) -> str:
    """The number with all its digits, or times a power of ten if those are too many."""
    if abs(value.adjusted()) < _MAX_CHARACTERS:
        return f"{value:f}"
    mantissa, exponent = f"{value:e}".split("e")
    return rf"{mantissa} \times 10^{{{exponent}}}"


def in_digits(text: str) -> str:
    """Writes out numbers such as `2.5e8` and `5 million`, which a LaTeX parser would take for products."""
    return _IN_TEXT.sub(lambda match: _as_latex(_decimal(match)), text)


def as_typed(value: float) -> str:
    """A float as it stood in a file, without the noise of its binary form, which may have been float32."""
    if value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    rounded = f"{value:.15g}"
    is_float32 = abs(value) < 1e38 and float(np.float32(value)) == value
    if is_float32 and float(rounded) != value:
        return str(np.float32(value))
    return rounded
