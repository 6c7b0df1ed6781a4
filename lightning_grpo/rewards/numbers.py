"""The usual spellings of a number."""

import re
from decimal import Decimal
from fractions import Fraction

import numpy as np

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|\\,|,\\!)\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"
_GAP = r"(?:\s|\\[,;:! ]|~){0,4}"
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_POWER = r"[-+−]?\d{1,15}(?!\.?\d)"
_TEN = rf"10(?:(?:\^|\*\*)(?:\{{ ?{_POWER} ?\}}|\({_POWER}\)|{_POWER})|[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]{{1,15}})"
_SCALED = (
    rf"[eE](?P<e>{_POWER})|{_GAP}(?:\\times|\\cdot|[×·*x]){_GAP}(?P<ten>{_TEN})"
    rf"|{_GAP}(?P<text>\\text\{{ ?)?(?P<word>(?i:{'|'.join(_SCALES)}))\b(?(text)[a-z ]{{0,20}}\}})"
)
# A number, perhaps in bold or in dollars, perhaps followed by a unit in plain words.
_PLAIN = re.compile(
    rf"[*$\s]*(?P<sign>[-+−]?)(?:\\?\$)?(?P<digits>{_DIGITS})(?:/(?P<denominator>[1-9]\d*)|{_SCALED})?"
    rf"\**(?:\s+(?!(?i:{'|'.join(_SCALES)}))[A-Za-z]{{3,}})*[.*$\s]*"
)
_IN_TEXT = re.compile(rf"(?<![\w.,^/}}])(?P<digits>{_DIGITS})(?:{_SCALED})")
_TO_ASCII = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻−", "0123456789+--")
_MAX_CHARACTERS = 500

# Any noun can be a unit, so these list the words that are none.
_ORDINAL = r"(?:third|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|[a-z]+teen|[a-z]+tie|hundred|thousand)th)"
_AMOUNT = (
    r"zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|(?:thir|four|fif|six|seven|eigh|nine)teen|(?:dozen|hundred|thousand|lakh|crore|[a-z]+illion(?:th)?)s?"
    rf"|half|halves|{_ORDINAL}s|quarters of|(?:{_ORDINAL}|quarter|gross|grand|score)(?! (?!of\b)[a-z])|itself"
)
_SYMBOL = r"pi|theta|alpha|beta|gamma|delta|epsilon|lambda|sigma|tau|phi|omega|infinity"
_OPERATION = (
    r"plus|minus|negative|twice|thrice|(?:square |cube )?root|sqrt|(?:arc)?(?:sin|cos|tan|cot|csc)h?|sech|(?:co)?sine"
    r"|(?:co)?tangent|(?:co)?secant|log|logarithm|ln|exp|mod|modulo|choose|factorial|squared|cubed|doubled|tripled"
    r"|halved|(?:divided|multiplied) by|raised to|to the (?:\w+ )?power"
)
_LINK = r"(?:[a-z]+ )?(?:and|or|plus|minus)|times|over|point|out of|to"
_WORDED = re.compile(
    rf"\d(?:[*$}}]{{0,2}} )?(?:-?(?:{_AMOUNT})|{_OPERATION}|(?:[a-z]+ )?(?:{_SYMBOL}|or (?:more|less|fewer))"
    rf"|(?:{_LINK}) (?:an? |the )?(?:{_AMOUNT}|{_SYMBOL})|(?:times|over) [b-z])\b"
    rf"|(?<![\\\w])(?:(?:{_OPERATION}|half|{_ORDINAL}s?|quarters?)(?: of)?|times|than|not) [*$]{{0,2}}-?{_DIGITS}",
    re.IGNORECASE,
)
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|textrm|mathrm|mbox)\{([^{}]*)\}")


def _decimal(match: re.Match[str], sign: str = "") -> Decimal:
    digits = re.sub(r"[^\d.]", "", match["digits"])
    power = match["e"] or (match["ten"] or "").removeprefix("10") or str(_SCALES.get((match["word"] or "").lower(), 0))
    exponent = re.sub(r"[^-\d]", "", power.translate(_TO_ASCII))
    return Decimal(f"{sign.translate(_TO_ASCII)}{digits}e{exponent}")


def plain_number(text: str) -> Decimal | Fraction | None:
    """The exact value of a text that is one number. A Decimal holds any exponent in a few bytes."""
    if len(text) > _MAX_CHARACTERS or not (match := _PLAIN.fullmatch(text)):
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


def in_plain_words(text: str) -> str:
    """The text without LaTeX's `\\text{}`, and with one space for each gap."""
    return re.sub(r"(?:[ \t]|\\[,;:! ]|~)+", " ", _LATEX_TEXT.sub(r" \1", text)).strip()


def has_worded_number(text: str, only_last: bool = False) -> bool:
    """Whether a word of mathematics stands beside a number, as in `3 dozen`, `2 sin theta` and `half of 8`."""
    text = in_plain_words(in_digits(text))
    last_digit = re.search(r"\d\D*\Z", text)
    if last_digit is None or not only_last:
        return _WORDED.search(text) is not None
    start = last_digit.start()
    matches = _WORDED.finditer(text, max(0, start - _MAX_CHARACTERS))
    return _WORDED.match(text, start) is not None or any(match.end() > start for match in matches)


def as_typed(value: float) -> str:
    """A float as it stood in a file, without the noise of its binary form, which may have been float32."""
    if value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    rounded = f"{value:.15g}"
    is_float32 = abs(value) < 1e38 and float(np.float32(value)) == value
    if is_float32 and float(rounded) != value:
        return str(np.float32(value))
    return rounded
