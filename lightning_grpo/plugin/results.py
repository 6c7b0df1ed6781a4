"""The latest results of a run, and whether a validation can be compared with others."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from lightning_grpo.records import Group

MOST_UNSCORED = 0.2  # the share of a validation that may be missing before the rest misleads


def count_scored(groups: Iterable[Group]) -> Counter[str]:
    """How many completions have a score: by each function's name, and under "reward" for the weighted sum."""
    counts: Counter[str] = Counter()
    for group in groups:
        for name, values in (group.scores | {"reward": group.rewards}).items():
            counts[name] += sum(not math.isnan(value) for value in values)
    return counts


@dataclass(frozen=True)
class Validation:
    """A checkpoint keeps the latest, so that a resume can finish what was to follow it."""

    step: int
    values: dict[str, float]
    scored: dict[str, int]  # as `count_scored` gives it, over all ranks

    def coverage(self, name: str) -> int:
        """The completions behind a logged value."""
        return self.scored.get(name.rpartition("/")[2], self.scored.get("reward", 0))

    def flaw(self, name: str) -> str | None:
        """Why a logged value says nothing of the model."""
        if name not in self.values:
            return "it has no such score"
        if not math.isfinite(self.values[name]):
            return f"the score is {self.values[name]}"
        if (failed := self.values.get("failed_share", 0.0)) > MOST_UNSCORED:
            return f"scoring failed for {failed:.0%} of the completions"
        return None

    @property
    def has_gaps(self) -> bool:
        return bool(self.values.get("missing_rewards") or self.values.get("failed_share"))


@dataclass
class Results:
    """The module writes these, and callbacks read them."""

    groups: list[Group] = field(default_factory=list)  # this rank's, from the latest batch
    logged: dict[str, float] = field(default_factory=dict)  # the metrics of the latest step or validation
    validation: Validation | None = None  # the latest that covered all held-out rows
