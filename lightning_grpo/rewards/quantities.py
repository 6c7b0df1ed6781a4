"""Words after a number that change its value, as in `3 dozen`. A unit, as in `3 apples`, does not."""

import re
from fractions import Fraction

from lightning_grpo.rewards.numbers import DIGITS, GAP, SCALES

_COUNTS = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_PARTS = "half third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth".split()  # noqa: SIM905
_FRACTIONS = {word: Fraction(1, size) for size, word in enumerate(_PARTS, 2)}
_FRACTIONS |= {f"{word}th": Fraction(1, 10**power) for word, power in SCALES.items()}
_FRACTIONS |= {"halve": Fraction(1, 2), "quarter": Fraction(1, 4)}
_FACTORS = {word: 10**power for word, power in SCALES.items()}
_FACTORS |= {"dozen": 12, "gross": 144, "lakh": 10**5, "crore": 10**7, "quadrillion": 10**15}
_POWERS = {"squared": 2, "cubed": 3}

_FRACTION = f"(?:{'|'.join(_FRACTIONS)})"
_FACTOR = f"(?:{'|'.join(_FACTORS)})"
_LENGTH = r"(?:units?|(?:centi|milli|kilo)?met(?:er|re)s?|[cmk]?m|f[eo]{2}t|ft|inch(?:es)?|yards?|miles?)\b"
_COINS = r"(?:(?<=[4-9] )|(?<=\d\d ))quarters"  # four or more
_STEP = (
    rf"[ -](?!{_COINS})(?:and[ -](?P<count>an?|{'|'.join(_COUNTS)})[ -](?P<added>{_FRACTION})s?"
    rf"|(?P<fraction>{_FRACTION})(?:s|(?![ -][a-z]))"  # in `3 fifth graders` it is no fraction
    rf"|(?P<factor>{_FACTOR})s?"
    rf"|(?P<power>squared|cubed)(?! {_LENGTH}))\b"
)
_ANY_STEP = re.sub(r"\?P<\w+>", "?:", _STEP)
_QUANTITY = re.compile(
    rf"(?<![\w.,^/}}])(?=[\d.][^ -]{{0,40}}[ -])(?P<digits>{DIGITS})(?P<closing>[*$]{{0,2}})"
    rf"(?P<steps>(?:{_ANY_STEP}){{1,3}})",
    re.IGNORECASE,
)

_NUMBER_WORD = (
    rf"(?:zero|{'|'.join(_COUNTS)}|[a-z]{{3,5}}teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    rf"|{_FRACTION}s?|{_FACTOR}s?|pi|itself)"
)
_OPERAND = rf"(?:an? |the )?{_NUMBER_WORD}\b"
_CHANGES = (
    _ANY_STEP,
    r" (?:factorial|doubled|tripled|halved|raised to|to the (?:\w+ )?power)\b",
    rf"(?: [a-z]+)? (?:and|plus|minus|point|(?:divided|multiplied) by) {_OPERAND}",
    rf"(?: [a-z]+)? or (?:(?:more|less|fewer)\b|{_OPERAND})",
    rf" (?:times|over|out of|to) {_OPERAND}(?! [a-z])",  # `18 over two weeks` is still 18
)
_CHANGE = f"(?:{'|'.join(_CHANGES)})"
_CHANGED_LAST_NUMBER = re.compile(rf"\d[*$}}]{{0,2}}{_CHANGE}", re.IGNORECASE)
_IN_LATEX_TEXT = re.compile(rf"(?<=\d){GAP}\\(?:text|textbf|textrm|mathrm|mbox)\{{ ?([A-Za-z -]{{1,60}})\}}")


def _unwrapped(latex: re.Match[str]) -> str:
    """The words of a `\\text{}` after a number, without the LaTeX, if they change that number."""
    words = f" {latex[1].strip()}"
    return words if re.match(_CHANGE, words, re.IGNORECASE) else latex[0]


def _value_of(quantity: re.Match[str]) -> str:
    """A match of `_QUANTITY` as one number."""
    value = Fraction(re.sub(r"[^\d.]", "", quantity["digits"]))
    for step in re.finditer(_STEP, quantity["steps"].casefold()):
        if step["added"]:
            count = _COUNTS.index(step["count"]) + 1 if step["count"] in _COUNTS else 1
            value += count * _FRACTIONS[step["added"]]
        elif step["fraction"]:
            value *= _FRACTIONS[step["fraction"]]
        elif step["factor"]:
            value *= _FACTORS[step["factor"]]
        else:
            value **= _POWERS[step["power"]]
    return f"{value}{quantity['closing']}"


def worked_out(text: str) -> str:
    """The text with `3 dozen` as 36, `7 and a half` as 15/2, `negative 4` as -4, and so on."""
    text = _IN_LATEX_TEXT.sub(_unwrapped, text)
    text = re.sub(r"\b[Nn]egative (?=\d)", "-", text)
    return _QUANTITY.sub(_value_of, text)


def ends_in_changed_number(text: str) -> bool:
    """Whether words change the text's last number, as in `5 or more` and `5 times two`."""
    last_digit = re.search(r"\d\D*\Z", text)
    return last_digit is not None and _CHANGED_LAST_NUMBER.match(text, last_digit.start()) is not None
