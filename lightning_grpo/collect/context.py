"""What one call of the collector works with."""

from dataclasses import dataclass
from typing import Literal

from lightning_grpo.metrics import Metrics
from lightning_grpo.objective.advantages import has_signal
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.records import Group, RowId, stable_hash
from lightning_grpo.rewards.scorer import Scorer, TrainerState
from lightning_grpo.rollout.sampling import Sampling

Split = Literal["train", "val"]


@dataclass(frozen=True)
class CollectContext:
    split: Split
    sampling: Sampling
    scorer: Scorer
    loss: GRPOLoss  # it decides which groups have signal
    dynamic_sampling_rounds: int
    seed: int
    state: TrainerState  # of the step under way
    metrics: Metrics  # likewise

    def seeds(self, row_id: RowId) -> list[int]:
        """For a row's completions. They come from its place in the data, not from its rank."""
        return [stable_hash(self.seed, self.split, row_id, index) for index in range(self.sampling.num_generations)]

    def has_signal(self, group: Group) -> bool:
        return has_signal(group, self.loss, self.scorer.weights)
