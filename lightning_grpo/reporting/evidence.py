"""What scored groups show about whether a job can learn. It is plain data, which ranks exchange."""

import math
import re
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.objective.advantages import has_signal
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.records import Group, Prompt, Row
from lightning_grpo.rewards.answers import ExactMatch, MathEquivalence, marked_answer
from lightning_grpo.rewards.function import RewardFunction
from lightning_grpo.rewards.scorer import Scorer

_ANSWER_COLUMN = re.compile(
    r"(\w+_)?(answer|solution|truth|target|label|gold|expected|reference|result|output|reply|response|sql)(_\w+)?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")
_CLOSING_WORDS = 60  # characters that may follow a final answer
_OWN_REWARDS = ("agent", "environment")  # which may leave the scoring to the others
_PAYS_FOR_LENGTH = 0.7  # a correlation
_ENDING = 60  # characters


def reference_of(row: Row, reward: RewardFunction) -> str | None:
    """The answer with which a reward compares: from a column that it reads, and whose name says that it is one."""
    if isinstance(reward.function, MathEquivalence | ExactMatch):
        cells = [reward.function.expected(row.columns)]
    else:
        names = [*reward.columns, *row.columns] if reward.takes_all else reward.columns
        cells = [row.columns.get(name.lower()) for name in names if _ANSWER_COLUMN.fullmatch(name)]
    texts = [str(cell).strip() for cell in cells if isinstance(cell, str | int | float)]
    return next(filter(None, texts), None)


def ends_on(text: str, reference: str) -> bool:
    """Whether a reader would find the reference answer at the end of the text, in whatever form."""
    answer = " ".join((marked_answer(reference) or reference).split())  # it may be a worked solution
    ending = " ".join(text[-2 * (len(answer) + _CLOSING_WORDS) :].split())[-len(answer) - _CLOSING_WORDS :]
    if _NUMBER.fullmatch(answer):
        last = _NUMBER.findall(ending)[-1:]
        return any(float(number.replace(",", "")) == float(answer.replace(",", "")) for number in last)
    flags = re.IGNORECASE if len(answer) > 1 else re.NOFLAG  # the choice "A" is not the article
    return bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", ending, flags))


@dataclass(frozen=True)
class Attempt:
    """One completion."""

    scores: dict[str, float]  # by reward, where it gave one
    truncated: bool
    characters: int
    ending: str
    on_reference: list[str]  # the rewards on whose reference answer it ends


@dataclass(frozen=True)
class GroupFacts:
    attempts: list[Attempt]
    has_signal: bool
    is_masked: bool  # mask_truncated_completions leaves it no token to train on
    is_uniform: bool  # its completions are all the same
    lacks_template: bool  # a chat model was given plain text
    has_reference: list[str]  # the rewards for which its row has a reference answer

    def scores(self, reward: str) -> list[float]:
        return [attempt.scores[reward] for attempt in self.attempts if reward in attempt.scores]


def _is_chat_model(encoder: PromptEncoder) -> bool:
    """Whether the chat template ends a turn with a token at which the model stops. A base model's does not."""
    template = str(encoder.template.owner.chat_template or "")
    ends = [encoder.tokenizer.convert_ids_to_tokens(token) for token in encoder.stop_ids]
    return any(end and end in template for end in ["eos_token", *ends])


def _is_plain_text(prompt: Prompt, encoder: PromptEncoder) -> bool:
    chat_is_off = isinstance(prompt.row.prompt, str) and not prompt.row.format.template_strings
    return chat_is_off and encoder.stop_ids.isdisjoint(prompt.ids)


def facts_of(group: Group, scorer: Scorer, loss: GRPOLoss, encoder: PromptEncoder) -> GroupFacts:
    found = {reward.name: reference_of(group.prompt.row, reward) for reward in scorer.active(with_metrics=False)}
    references = {name: reference for name, reference in found.items() if reference is not None}
    attempts = []
    for index, completion in enumerate(group.completions):
        if completion.error is None:
            scores = {name: values[index] for name, values in group.scores.items() if not math.isnan(values[index])}
            reached = [name for name, reference in references.items() if ends_on(completion.text, reference)]
            text = completion.text
            attempts.append(Attempt(scores, completion.truncated, len(text), text[-_ENDING:], reached))
    is_masked = loss.mask_truncated_completions and all(attempt.truncated for attempt in attempts)
    rewards_differ = has_signal(group, loss, scorer.weights) or any(group.advantages)
    return GroupFacts(
        attempts=attempts,
        has_signal=rewards_differ and not is_masked,
        is_masked=is_masked,
        is_uniform=all(completion.ids == group.completions[0].ids for completion in group.completions),
        lacks_template=_is_plain_text(group.prompt, encoder) and _is_chat_model(encoder),
        has_reference=list(references),
    )


def within_groups(pairs: list[list[tuple[float, float]]]) -> float:
    """The correlation of two values about each group's means. It is 0 where either never varies."""
    centred = [np.array(group) - np.mean(group, 0) for group in pairs if group]
    products = sum((values.T @ values for values in centred), np.zeros((2, 2)))
    return float(products[0, 1] / max(math.sqrt(products[0, 0] * products[1, 1]), 1e-12))


def share(flags: list[bool]) -> float:
    return fmean(flags) if flags else 0.0


@dataclass(frozen=True)
class Evidence:
    groups: list[GroupFacts]  # of all ranks
    weights: dict[str, float]  # of the rewards by which groups are compared
    max_new_tokens: int
    has_teacher: bool

    def __add__(self, later: "Evidence") -> "Evidence":
        return replace(later, groups=self.groups + later.groups)

    @property
    def attempts(self) -> list[Attempt]:
        return [attempt for group in self.groups for attempt in group.attempts]

    @property
    def signal_share(self) -> float:
        return share([group.has_signal for group in self.groups])

    @property
    def truncated_share(self) -> float:
        return share([attempt.truncated for attempt in self.attempts])

    @property
    def rewards(self) -> list[str]:
        """The names of those that count."""
        weighted = [name for name, weight in self.weights.items() if weight]
        others_score = any(attempt.scores for attempt in self.attempts)
        return [name for name in weighted if self.scores(name) or not (name in _OWN_REWARDS and others_score)]

    @property
    def main_reward(self) -> str | None:
        """The reward that stands for the task: the first with reference answers, or else the first that scores."""

        def rank(name: str) -> tuple[bool, bool, bool]:
            has_reference = any(name in group.has_reference for group in self.groups)
            return has_reference, bool(self.scores(name)), self.weights[name] > 0

        return max(self.rewards, key=rank, default=None)

    @property
    def length_reward(self) -> str | None:
        """A reward that mostly pays for longer completions."""
        for name in self.rewards:
            weight = self.weights[name]
            scored = ([own for own in group.attempts if name in own.scores] for group in self.groups)
            pairs = [[(weight * own.scores[name], float(own.characters)) for own in group] for group in scored]
            if within_groups(pairs) > _PAYS_FOR_LENGTH:
                return name
        return None

    def scores(self, reward: str) -> list[float]:
        return [score for group in self.groups for score in group.scores(reward)]

    def varying_share(self, reward: str) -> float:
        """Of the groups that this reward scores, the share in which it tells two completions apart."""
        by_group = [group.scores(reward) for group in self.groups]
        return share([len(set(scores)) > 1 for scores in by_group if scores])
