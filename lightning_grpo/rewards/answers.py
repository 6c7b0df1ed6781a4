"""Rewards that compare a completion with the right answer."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from lightning_grpo.data.reasoning import after_reasoning
from lightning_grpo.errors import require, require_flag, require_text
from lightning_grpo.rewards import bounded
from lightning_grpo.rewards.final_answer import final_answer, marked_answer
from lightning_grpo.rewards.numbers import as_typed, in_digits, plain_number
from lightning_grpo.rewards.quantities import ends_in_changed_number, worked_out

_ANSWER_KEYS = ("ground_truth", "answer")
_WORDS = re.compile(r"[^\W\d_]+(?:['’, ]+[^\W\d_]+)*")
_VARIABLES = re.compile(r"[b-df-hj-np-tv-z, ]+|[a-c, ]{1,3}|a?.a?|.(?:[, ]+.)*")  # letters that are no word: xy, abc
_EULER = re.compile(r"(?<![\d.])\d+e[-+]\d(?!\d)")  # 2e-1 may mean 2e − 1


def _words(text: str) -> list[str] | None:
    """The items of a text that is only words, in which LaTeX would see products of letters."""
    bare = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", text).strip(" \n*$.").casefold()
    is_words = _WORDS.fullmatch(bare) and not _VARIABLES.fullmatch(bare)
    return sorted(" ".join(item.split()) for item in re.split(r",|\band\b", bare) if item.strip()) if is_words else None


def _readings(text: str, number: Decimal | Fraction | None) -> list[str]:
    exact = in_digits(text if number is None else str(number))
    return [
        f"\\boxed{{{one.strip().strip('$')}}}"
        for one in [exact, *[text.replace("e", " e ")] * bool(_EULER.search(text))]
    ]


class _AgainstColumn:
    def __init__(self, column: str = "answer") -> None:
        require_text("column", column)
        self.needs_columns = (column,)

    def expected(self, columns: Mapping[str, Any]) -> str | float | None:
        (name,) = self.needs_columns
        value = columns[name if name in columns else name.lower()]
        while isinstance(value := value.tolist() if hasattr(value, "tolist") else value, list | tuple | Mapping):
            items = list(value)
            if isinstance(value, Mapping):
                items = [value[key] for key in [key for key in _ANSWER_KEYS if key in value][:1] or value]
            several = f"The column {name} holds {value!r:.80}, which is not one answer. Put one answer in a column."
            require(len(items) < 2, several)
            value = items[0] if items else None
        if isinstance(value, float):
            return None if math.isnan(value) else value
        return None if value is None or not str(value).strip() else str(value)

    def check_row(self, columns: Mapping[str, Any]) -> None:
        self.expected(columns)


class MathEquivalence(_AgainstColumn):
    """1 if the completion's final answer equals the column's in value, else 0; None where the column is empty.

    Args:
        column: Holds the answer, alone or at the end of a worked solution after `####` or in `\\boxed{}`.
    """

    def __call__(self, completion: str, prefill: str = "", **columns: Any) -> float | None:
        if (expected := self.expected(columns)) is None:
            return None
        gold = as_typed(expected) if isinstance(expected, float) else worked_out(marked_answer(expected) or expected)
        completion = after_reasoning(completion, prefill)
        marked = final_answer(completion)
        guess = worked_out(completion if marked is None else marked)
        if ends_in_changed_number(gold) or ends_in_changed_number(guess):  # such a value is known only by its words
            return float(gold.strip(" \n*$.").casefold() == guess.strip(" \n*$.").casefold())
        numbers = plain_number(gold), plain_number(guess)
        if None not in numbers:  # only a decimal can stand for a fraction that it does not equal, as 0.333333 does
            if numbers[0] == numbers[1] or type(numbers[0]) is type(numbers[1]):
                return float(numbers[0] == numbers[1])
        elif (words := _words(gold)) and (said := _words(guess)):
            return float(words == said)
        guesses = [in_digits(guess)] if marked is None and numbers[1] is None else _readings(guess, numbers[1])
        return float(bool(guess.strip()) and bounded.holds("equivalent", _readings(gold, numbers[0]), guesses))


class ExactMatch(_AgainstColumn):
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
        if (expected := self.expected(columns)) is None:
            return None
        spellings = [str(expected), as_typed(expected)] if isinstance(expected, float) else [expected.strip()]
        fold = str.casefold if self.ignore_case else str
        return float(fold(after_reasoning(completion, prefill).strip()) in map(fold, spellings))
