"""How sure a held-out score is. A prompt's completions resemble each other, so every figure here counts prompts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

from lightning_grpo.records import Row, stable_hash

PromptScores = dict[int, tuple[float, int]]  # by a prompt's key: its mean score, and the completions behind that
Interval = tuple[float, float]

STDERR = "_stderr"  # ends the name of a logged value's standard error
_FEWEST_CHANGES = 6  # by chance alone, five prompts all change the same way more often than 1 time in 20
_Z = NormalDist().inv_cdf(0.975)


def prompt_key(row: Row) -> int:
    """Equal for the same held-out row in two validations, and different for another row in its place."""
    cells = sorted((name, cell) for name, cell in row.columns.items() if isinstance(cell, str | int | float))
    text = row.prompt if isinstance(row.prompt, str) else None  # an episode's chat may open differently each time
    return stable_hash(row.row_id, cells, text)


def t_quantile(degrees: int) -> float:
    """Student's t at 97.5%, by Fisher's expansion around the normal quantile. It is within 0.2% of the exact value."""
    if degrees < 3:
        return {1: 12.706, 2: 4.303}[degrees]
    z = _Z
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def mean_of(scores: PromptScores) -> float:
    """The mean over all completions."""
    means, counts = zip(*scores.values(), strict=True)
    return fmean(means, counts)


def standard_error(scores: PromptScores) -> float | None:
    """The standard error of `mean_of`, with each prompt as one cluster. None for fewer than two prompts."""
    prompts = len(scores)
    if prompts < 2:
        return None
    overall = mean_of(scores)
    completions = sum(count for _, count in scores.values())
    squares = math.fsum((count * (mean - overall)) ** 2 for mean, count in scores.values())
    return math.sqrt(squares * prompts / (prompts - 1)) / completions


def standard_errors(by_name: Mapping[str, PromptScores]) -> dict[str, float]:
    """The standard error of each value that has one, under the name by which it is logged."""
    errors = {name + STDERR: standard_error(scores) for name, scores in by_name.items()}
    return {name: error for name, error in errors.items() if error is not None}


def _wilson(share: float, trials: float) -> Interval:
    pseudo = _Z**2
    centre = (share * trials + pseudo / 2) / (trials + pseudo)
    margin = _Z * math.sqrt(share * (1 - share) * trials + pseudo / 4) / (trials + pseudo)
    return max(0.0, min(share, centre - margin)), min(1.0, max(share, centre + margin))


def interval_of(scores: PromptScores) -> Interval | None:
    """The 95% interval of `mean_of`. None for fewer than two prompts.

    Scores from 0 to 1 get Wilson's interval, since Student's is too short near either end, and empty at it.
    """
    error = standard_error(scores)
    if error is None:
        return None
    mean = mean_of(scores)
    margin = t_quantile(len(scores) - 1) * error
    is_share = all(0 <= value <= 1 for value, _ in scores.values())
    if is_share and mean in (0, 1):
        return _wilson(mean, len(scores))
    if is_share and margin > 0:
        independent_trials = mean * (1 - mean) * (_Z / margin) ** 2  # that would give this margin
        return _wilson(mean, independent_trials)
    return mean - margin, mean + margin


def changes(before: PromptScores, after: PromptScores) -> dict[int, float]:
    """How far the score moved on each prompt that has one on both sides."""
    return {key: mean - before[key][0] for key, (mean, _) in after.items() if key in before}


@dataclass(frozen=True)
class Gain:
    """A paired difference: each prompt is compared with itself, so its own difficulty cancels."""

    difference: float
    interval: Interval | None  # None for a single prompt
    prompts: int
    won: int
    lost: int

    @classmethod
    def between(cls, before: PromptScores, after: PromptScores) -> "Gain | None":
        """None if the two share no prompt."""
        moves = list(changes(before, after).values())
        if not moves:
            return None
        difference = fmean(moves)
        interval = None
        if len(moves) > 1 and math.isfinite(difference):
            margin = t_quantile(len(moves) - 1) * stdev(moves) / math.sqrt(len(moves))
            interval = (difference - margin, difference + margin)
        won = sum(move > 0 for move in moves)
        lost = sum(move < 0 for move in moves)
        return cls(difference, interval, len(moves), won, lost)

    @property
    def verdict(self) -> str:
        if self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return "within noise"
        if self.won + self.lost < _FEWEST_CHANGES:
            return "from too few prompts to be sure"
        return "beyond noise"

    def __str__(self) -> str:
        interval = "" if self.interval is None else " (95% interval {:+.3g} to {:+.3g})".format(*self.interval)
        return f"{self.difference:+.3g}{interval}, which is {self.verdict}"
