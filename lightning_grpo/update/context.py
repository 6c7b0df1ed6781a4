"""What one step's update works with."""

from dataclasses import dataclass, field

from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.ops.tiles import TokenScores
from lightning_grpo.records import Filter, Sample

MiniBatch = list[list[Sample]]  # for one optimizer step: each trajectory's branches, of which a single turn has one


@dataclass(frozen=True)
class UpdateSettings:
    loss: GRPOLoss
    temperature: float
    max_new_tokens: int
    steps_per_generation: int
    corrects_sampler: bool  # the sampler's log-probs may differ from the trainer's, so the loss gets both
    filter: Filter = field(default_factory=Filter)


def note_old_logprobs(sample: Sample, scores: TokenScores) -> None:
    """Keeps the first scores that a sample gets in a step, which are from before the weights moved."""
    if sample.old_logprobs is None:
        sample.old_logprobs = scores.logprobs.detach()
        if scores.unfiltered_logprobs is not None:
            sample.old_unfiltered_logprobs = scores.unfiltered_logprobs.detach()


def samples_in(episodes: MiniBatch) -> list[Sample]:
    return [sample for episode in episodes for sample in episode]
