"""A failed episode costs only itself. This stops a run in which they all fail."""

import warnings
from dataclasses import dataclass

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import RewardError, visible
from lightning_grpo.records import Group

MAX_FAILED_BATCHES = 3  # in a row


@dataclass
class FailureRun:
    _run: int = MAX_FAILED_BATCHES - 1  # what fails in the first batch has never worked
    _warned: bool = False

    def observe(self, groups: list[Group], ranks: Ranks) -> None:
        """All ranks must call it."""
        own = [completion.error for group in groups for completion in group.completions]
        outcomes = [error for some in ranks.gather(own) for error in some]
        errors = [error for error in outcomes if error is not None]
        if outcomes:
            self._run = self._run + 1 if len(errors) == len(outcomes) else 0
        if self._run >= MAX_FAILED_BATCHES:
            raise RewardError(f"Every episode fails. {errors[0]}")
        if errors and not self._warned and ranks.rank == 0:
            self._warned = True
            advice = "That episode is left out. Such episodes are counted in episode/failed."
            warnings.warn(f"{visible(errors[0], 1000)} {advice}", stacklevel=1)
