"""Rewards that compare a completion with the right answer."""

import re
from fractions import Fraction
from typing import Any

_NUMBER = r"[-−]?\$?(?:\d{1,3}(?:(?:,|\{,\}|\\,)\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/[1-9]\d*)?"
# A number, perhaps in bold, perhaps followed by a unit in plain words.
_PLAIN = re.compile(rf"[*\s]*\\?({_NUMBER})\**(?:\s+[A-Za-z]{{3,}})*[.*$\s]*")
_MAX_ANSWER = 500


def _after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2]


def _last_boxed(text: str) -> tuple[int, str] | None:
    start = text.rfind("\\boxed{")
    depth = 0
    for end in range(start + 6, len(text)) if start >= 0 else ():
        depth += {"{": 1, "}": -1}.get(text[end], 0)
        if depth == 0:
            return start, text[start + 7 : end]
    return None


def _marked_answer(text: str) -> str | None:
    """What the last `####`, `\\boxed{}` or `<answer>` holds. A `####` without a digit is a Markdown heading."""
    hashes = [(m.start(), m[1]) for m in re.finditer(r"####\s*([^\n#]*)", text) if re.match(r"[^A-Za-z]*[\d\\]", m[1])]
    tags = [(m.start(), m[1]) for m in re.finditer(r"<answer>([^<]*)</answer>", text)]
    boxed = _last_boxed(text)
    return max([*hashes, *tags, *([boxed] if boxed else [])], default=(0, None))[1]


def _plain_number(text: str) -> Fraction | None:
    match = _PLAIN.fullmatch(text) if len(text) <= _MAX_ANSWER else None
    if match is None:
        return None
    top, _, bottom = re.sub(r"[^-\d./]", "", match[1].replace("−", "-")).partition("/")
    return Fraction(top) / int(bottom or 1)


class _AgainstColumn:
    def __init__(self, column: str = "answer") -> None:
        self.needs_columns = (column,)

    def expected(self, columns: dict[str, Any]) -> str | None:
        (name,) = self.needs_columns
        value = columns[name if name in columns else name.lower()]
        return None if value is None or not str(value).strip() else str(value)


class MathEquivalence(_AgainstColumn):
    """1 if the completion's final answer equals the column's in value, else 0; None where the column is empty.

    Args:
        column: Holds the answer, alone or at the end of a worked solution after `####` or in `\\boxed{}`.
    """

    def __call__(self, completion: str, **columns: Any) -> float | None:
        if (expected := self.expected(columns)) is None:
            return None
        completion = _after_reasoning(completion)
        gold, marked = _marked_answer(expected) or expected, _marked_answer(completion)
        numbers = _plain_number(gold), _plain_number(completion if marked is None else marked)
        if None not in numbers and numbers[0] == numbers[1]:
            return 1.0
        if all(number is not None and number.denominator == 1 for number in numbers):
            return 0.0

        from math_verify import parse, verify  # slow to import

        def expression(text: str, number: Fraction | None) -> list[Any]:
            exact = text if number is None or "." in text else str(number)
            return parse(f"\\boxed{{{exact.strip().strip('$')[:_MAX_ANSWER]}}}")

        guess = parse(completion) if marked is None else expression(marked, numbers[1])
        return float(verify(expression(gold, numbers[0]), guess))


class ExactMatch(_AgainstColumn):
    """1 if the completion, after any reasoning and without surrounding space, is the column's text.

    Args:
        column: Holds the answer.
        ignore_case: Compare without letter case.
    """

    def __init__(self, column: str = "answer", ignore_case: bool = False) -> None:
        super().__init__(column)
        self.ignore_case = ignore_case

    def __call__(self, completion: str, **columns: Any) -> float | None:
        if (expected := self.expected(columns)) is None:
            return None
        given, expected = _after_reasoning(completion).strip(), expected.strip()
        return float(given.casefold() == expected.casefold() if self.ignore_case else given == expected)
