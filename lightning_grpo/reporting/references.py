"""A row's reference answer: where it is, whether a completion ends on it, and whether a reward can read it."""

import math
import re
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from lightning_grpo.records import Completion, Group, Prompt, Row
from lightning_grpo.rewards.answers import ExactMatch, MathEquivalence
from lightning_grpo.rewards.final_answer import marked_answer
from lightning_grpo.rewards.function import RewardFunction
from lightning_grpo.rewards.scorer import Scorer, Scoring, TrainerState

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ANSWER_COLUMN = re.compile(
    r"(\w+_)?(answer|solution|truth|target|label|gold|expected|reference|result|output|reply|response|sql)(_\w+)?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")
_CLOSING_WORDS = 60  # characters that may follow a final answer
_PROBED_ROWS = 4
NONSENSE = "Purple, sideways."
# The usual ways to give a final answer. X stands for it.
_FORMS = (
    "X",
    "The answer is X.",
    "Answer: X",
    "\\boxed{X}",
    "#### X",
    "<answer>X</answer>",
    "<think>Let me see.</think>\n<answer>X</answer>",
    "```\nX\n```",
    '{"answer": "X"}',
)


def reference_of(row: Row, reward: RewardFunction) -> str | None:
    """The answer with which a reward compares: from a column that it reads, and whose name says that it is one."""
    if isinstance(reward.function, MathEquivalence | ExactMatch):
        cells = [reward.function.expected(row.columns)]
    else:
        names = [*reward.columns, *row.columns] if reward.takes_all else reward.columns
        cells = [row.columns.get(name.lower()) for name in names if _ANSWER_COLUMN.fullmatch(name)]
    texts = [str(cell).strip() for cell in cells if isinstance(cell, str | int | float)]
    return next(filter(None, texts), None)


def _final(reference: str) -> str:
    """The answer at the end of a worked solution, or else all of it."""
    return (marked_answer(reference) or reference).strip()


def ends_on(text: str, reference: str) -> bool:
    """Whether a reader would find the reference answer at the end of the text, in whatever form."""
    answer = " ".join(_final(reference).split())
    ending = " ".join(text[-2 * (len(answer) + _CLOSING_WORDS) :].split())[-len(answer) - _CLOSING_WORDS :]
    if _NUMBER.fullmatch(answer):
        last = _NUMBER.findall(ending)[-1:]
        return any(float(number.replace(",", "")) == float(answer.replace(",", "")) for number in last)
    flags = re.IGNORECASE if len(answer) > 1 else re.NOFLAG  # the choice "A" is not the article
    return bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", ending, flags))


def completion_of(text: str, tokenizer: "PreTrainedTokenizerBase", truncated: bool = False) -> Completion:
    """A completion that no engine of ours has sampled, with the ids that a reward may ask for."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    if not truncated and tokenizer.eos_token_id is not None:
        ids.append(tokenizer.eos_token_id)
    return Completion(ids, [0.0] * len(ids), truncated, text=text)


def mean_scores(reward: str, groups: list[Group], scorer: Scorer) -> list[float]:
    """Scores made-up groups. Returns one reward's mean for each place in a group, or minus infinity for no score."""
    Scoring(scorer, TrainerState(max_steps=1), with_metrics=False).finish(groups, check=lambda: None)
    means = []
    for scores in zip(*(group.scores[reward] for group in groups), strict=True):
        known = [score for score in scores if not math.isnan(score)]
        means.append(fmean(known) if known else -math.inf)
    return means


@dataclass(frozen=True)
class Probe:
    """What a reward gives to completions that are made up. A missing score is minus infinity."""

    nonsense: float
    by_form: dict[str, float]  # the reference answer in each form; empty if the rows have none

    @property
    def best(self) -> float:
        return max(self.by_form.values(), default=-math.inf)

    @property
    def read_forms(self) -> list[str]:
        """The forms in which the reference earns the most, if that is more than nonsense does."""
        return [form for form, score in self.by_form.items() if score == self.best and score > self.nonsense]


def probe(name: str, prompts: list[Prompt], scorer: Scorer, tokenizer: "PreTrainedTokenizerBase") -> Probe:
    """Has the reward of this name score nonsense for a few prompts, and their reference answers in the usual forms."""
    reward = next(function for function in scorer.functions if function.name == name)
    with_reference = [prompt for prompt in prompts if reference_of(prompt.row, reward)]
    groups = []
    for prompt in (with_reference or prompts)[:_PROBED_ROWS]:
        texts = [NONSENSE]
        reference = reference_of(prompt.row, reward)
        if reference is not None:
            texts += [form.replace("X", _final(reference)) for form in _FORMS]
            texts.append(reference)
        groups.append(Group(prompt, [completion_of(text, tokenizer) for text in texts]))
    means = mean_scores(name, groups, scorer)
    forms = [*_FORMS, "the whole cell"] if with_reference else []
    return Probe(means[0], dict(zip(forms, means[1:], strict=True)))
