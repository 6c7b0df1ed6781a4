"""The latest results of a run, and whether a validation can be compared with others."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_grpo.records import Group
from lightning_grpo.reporting.scores import ScoreTable, verdict_lines
from lightning_grpo.reporting.settings import Settings

MOST_UNSCORED = 0.2  # the share of a validation that may be missing before the rest misleads
_VALIDATIONS = ("base", "first_validation", "validation")


@dataclass(frozen=True)
class Validation:
    """A checkpoint keeps the latest, so that a resume can finish what was to follow it."""

    step: int
    values: dict[str, float]
    table: ScoreTable

    def coverage(self, name: str) -> int:
        """The completions behind a logged value."""
        cells = self.table.cells.get(name.rpartition("/")[2])
        return int(sum(cell[1] for cell in cells.values())) if cells else sum(self.table.scored.values())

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
    first_validation: Validation | None = None  # from which gains are counted
    base: Validation | None = None  # from before a warm start
    weights: Mapping[str, float] = field(default_factory=dict)  # of the rewards, as they are now
    is_chosen: bool = False  # the model is being exported as the best of the validations
    settings: Settings = field(default_factory=dict)  # of the run, for its report and its model card
    checkpoint: str = ""  # the path of the run's last

    def stages(self) -> dict[str, ScoreTable]:
        """The tables that a verdict compares, in order, by their labels."""
        first = self.first_validation
        found = {} if self.base is None else {"the base": self.base.table}
        if first is not None:
            found["the warm start" if found and first.step == 0 else f"step {first.step}"] = first.table
        if self.validation is not None and (first is None or self.validation.step > first.step):
            found[f"step {self.validation.step}"] = self.validation.table
        return found

    def verdict(self, quotes: bool = True) -> list[str]:
        return verdict_lines(self.stages(), self.weights, quotes)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps."""
        validations = {name: vars(self)[name] for name in _VALIDATIONS}
        state = {name: validation and asdict(validation) for name, validation in validations.items()}
        return state | {"settings": self.settings, "weights": dict(self.weights)}

    def load_validations(self, saved: Mapping[str, Any]) -> None:
        for name in _VALIDATIONS:
            state = saved[name]
            setattr(self, name, state and Validation(state["step"], state["values"], ScoreTable(**state["table"])))
        self.weights = self.weights or saved["weights"]
