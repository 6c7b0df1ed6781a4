"""What one step's update works with."""

from dataclasses import dataclass

from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.records import Sample

Episode = list[Sample]  # a trajectory's branches; a completion of one turn has one
MiniBatch = list[Episode]  # for one optimizer step


@dataclass(frozen=True)
class UpdateSettings:
    loss: GRPOLoss
    temperature: float
    max_new_tokens: int
    steps_per_generation: int
    corrects_sampler: bool  # the sampler's log-probs may differ from the trainer's, so the loss gets both


def samples_in(episodes: MiniBatch) -> list[Sample]:
    return [sample for episode in episodes for sample in episode]
