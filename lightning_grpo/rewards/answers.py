"""Rewards that find the answer that a completion settles on, and compare it with the right one."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from lightning_grpo.data.messages import after_reasoning
from lightning_grpo.errors import require, require_flag, require_text
from lightning_grpo.rewards import checks
from lightning_grpo.rewards.numbers import as_typed, has_worded_number, in_digits, in_plain_words, plain_number
from lightning_grpo.rewards.pool import run_check

_HEADING = re.compile(r"[*\s]*(?:[A-Za-z]|\d+(?:\.\d+)*[.):][*\s]+[A-Za-z])")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_STATEMENT = re.compile(
    r"(?:(?:^|(?<=[.!?,:] )|(?<=\bso ))[*# ]{0,8}(?:(?:final|correct) )?answer\*{0,2} ?(?P<colon>[:=])"
    r"|\b(?:the|my|our|final|correct|right|actual) answer (?:is|should be|must be)(?: actually)?\b:?)"
    r"(?![* ]{0,8}\n\s{0,8}\d+[.)] )"  # a numbered list
    r"[*\s]{0,8}(?=(?P<value>[^\n]{1,200}))",
    re.IGNORECASE | re.MULTILINE,
)
_END_OF_VALUE = re.compile(r"[.?]\**(?:\s|$)|[,;] [a-z]{2}| \(?(?:because|since|as|which)\b")
_PROSE = re.compile(r"(?<![\\A-Za-z])(?:[A-Za-z]{3}|[A-Za-z]{1,2} [A-Za-z]{2})")
_LATEX_WORDS = re.compile(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}")
_SHORT = 6  # words; a longer statement is a remark
_ANSWER_KEYS = ("ground_truth", "answer")
_WORDS = re.compile(r"[^\W\d_]+(?:['’, ]+[^\W\d_]+)*")
_VARIABLES = re.compile(r"[b-df-hj-np-tv-z, ]+|[a-c, ]{1,3}|a?.a?|.(?:[, ]+.)*")  # letters that are no word: xy, abc
_EULER = re.compile(r"(?<![\d.])\d+e[-+]\d(?!\d)")  # 2e-1 may mean 2e − 1


class _Mark(NamedTuple):
    """An answer that a text marks, and the span of that mark."""

    start: int
    end: int
    value: str


def _last_boxed(text: str) -> _Mark | None:
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    box = boxes[-1]
    depth = 1
    for end in range(box.end(), len(text)):
        depth += {"{": 1, "}": -1}.get(text[end], 0)
        if depth == 0:
            return _Mark(box.start(), end + 1, text[box.end() : end])
    return None


def _last_tagged(text: str) -> _Mark | None:
    until_closed = text.rpartition("</answer>")[0]
    before, found, inside = until_closed.rpartition("<answer>")
    return _Mark(len(before), len(until_closed), inside) if found else None


def _last_mark(text: str) -> _Mark | None:
    marks = [mark for mark in (_last_boxed(text), _last_tagged(text)) if mark]
    value_pattern = r"[^A-Za-z]*" if marks else r".*"  # beside a surer mark, `#### 2.1 Check` is a heading too
    for hashes in re.finditer(r"####\s*([^\n#]*)", text):
        value = hashes[1]
        if not _HEADING.match(value) and re.search(r"[\d\\]", value) and re.fullmatch(value_pattern, value):
            marks.append(_Mark(hashes.start(), hashes.end(), value))
    return max(marks, default=None)


def marked_answer(text: str) -> str | None:
    """What the last `\\boxed{}`, `<answer>` or `####` holds, unless that `####` is a Markdown heading."""
    mark = _last_mark(text)
    return None if mark is None else mark.value


def _stated_answers(text: str, may_be_word: bool) -> list[str]:
    """The values in `Answer: 34` and `the answer is 34`. In `the answer is correct` there is none."""
    values = []
    for statement in _STATEMENT.finditer(text):
        value = _END_OF_VALUE.split(statement["value"])[0]
        value = re.sub(r"\\[()\[\]]", "", value).strip("*$! ")
        is_number = plain_number(value) is not None or (len(value.split()) <= _SHORT and has_worded_number(value))
        is_maths = re.search(r"\w", value) and not _PROSE.search(_LATEX_WORDS.sub("", value))
        is_word = may_be_word and statement["colon"] and value.isalpha()
        if is_number or is_maths or is_word:
            values.append(value)
    return values


def final_answer(text: str) -> str | None:
    """The last answer that a completion marks or states, or None to read the completion as a whole."""
    mark = _last_mark(text)
    if mark is None:
        stated = _stated_answers(text, may_be_word=False)
        return stated[-1] if len(stated) > 1 or any(map(has_worded_number, stated)) else None
    marks_a_word = in_plain_words(mark.value).isalpha()
    stated_later = _stated_answers(text[mark.end :], may_be_word=marks_a_word)
    return stated_later[-1] if stated_later else mark.value


def _word_items(text: str) -> list[str] | None:
    """The sorted items of a list in plain words, or None for any other text. LaTeX would read words as products."""
    bare = _normalized(text)
    if not _WORDS.fullmatch(bare) or _VARIABLES.fullmatch(bare):
        return None
    items = re.split(r",|\band\b", bare)
    return sorted(" ".join(item.split()) for item in items if item.strip())


def _normalized(text: str) -> str:
    return in_plain_words(text).strip(" \n*$.").casefold()


def _readings(text: str, number: Decimal | Fraction | None) -> list[str]:
    """Each way to read an answer, boxed for math-verify. `number` is its value, if it is a plain number."""
    readings = [in_digits(text if number is None else str(number))]
    if _EULER.search(text):
        readings.append(text.replace("e", " e "))
    return [f"\\boxed{{{reading.strip().strip('$')}}}" for reading in readings]


def _single_value(cell: Any, column: str) -> object:
    """The one answer in a cell, taken out of any arrays, lists and mappings around it. None if they are empty."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        answers = [cell[key] for key in _ANSWER_KEYS if key in cell]
        items = answers[:1] or list(cell.values())
    elif isinstance(cell, list | tuple):
        items = list(cell)
    else:
        return cell
    several = f"The column {column} holds {cell!r:.80}, which is not one answer. Put one answer in a column."
    require(len(items) < 2, several)
    return _single_value(items[0], column) if items else None


class ColumnReward:
    """A reward that reads the right answer from a column."""

    def __init__(self, column: str = "answer") -> None:
        require_text("column", column)
        self.needs_columns = (column,)

    def expected(self, columns: Mapping[str, Any]) -> str | float | None:
        """The row's answer, or None if its cell is empty."""
        (name,) = self.needs_columns
        cell = columns[name] if name in columns else columns[name.lower()]
        value = _single_value(cell, name)
        if isinstance(value, float):
            return None if math.isnan(value) else value
        if value is None or not str(value).strip():
            return None
        return str(value)

    def check_row(self, columns: Mapping[str, Any]) -> None:
        self.expected(columns)


class MathEquivalence(ColumnReward):
    """1 if the completion's final answer equals the column's in value, else 0; None where the column is empty.

    Args:
        column: Holds the answer, alone or at the end of a worked solution after `####` or in `\\boxed{}`.
    """

    def __call__(self, completion: str, prefill: str = "", **columns: Any) -> float | None:
        expected = self.expected(columns)
        if expected is None:
            return None
        gold = as_typed(expected) if isinstance(expected, float) else marked_answer(expected) or expected
        completion = after_reasoning(completion, prefill)
        marked = final_answer(completion)
        guess = completion if marked is None else marked
        return float(_is_equivalent(gold, guess, is_marked=marked is not None))


def _is_equivalent(gold: str, guess: str, is_marked: bool) -> bool:
    """Compares two answers as numbers or words where it can, and else symbolically. An unmarked guess is prose."""
    if has_worded_number(gold) or has_worded_number(guess, only_last=not is_marked):  # words are not computed with
        return _normalized(gold) == _normalized(guess)

    gold_number = plain_number(gold)
    guess_number = plain_number(guess)
    if gold_number is not None and guess_number is not None:
        if gold_number == guess_number:
            return True
        # Only a decimal can stand for a fraction that it does not equal, as 0.333333 does.
        if type(gold_number) is type(guess_number):
            return False
    else:
        gold_words = _word_items(gold)
        guess_words = _word_items(guess) if gold_words else None
        if guess_words:
            return gold_words == guess_words

    if not guess.strip():
        return False
    is_prose = not is_marked and guess_number is None
    guesses = [in_digits(guess)] if is_prose else _readings(guess, guess_number)
    return run_check(checks.equivalent, "math_verify", _readings(gold, gold_number), guesses)


class ExactMatch(ColumnReward):
    """1 if the completion, after any reasoning and without surrounding space, is the column's text.

    Args:
        column: Holds the answer.
        ignore_case: Compare without letter case.
    """

    def __init__(self, column: str = "answer", ignore_case: bool = False) -> None:
        super().__init__(column)
        require_flag("ignore_case", ignore_case)
        self.ignore_case = ignore_case

    def __call__(self, completion: str, prefill: str = "", **columns: Any) -> float | None:
        expected = self.expected(columns)
        if expected is None:
            return None
        spellings = [str(expected), as_typed(expected)] if isinstance(expected, float) else [expected.strip()]
        answer = after_reasoning(completion, prefill).strip()
        if self.ignore_case:
            answer = answer.casefold()
            spellings = [spelling.casefold() for spelling in spellings]
        return float(answer in spellings)
