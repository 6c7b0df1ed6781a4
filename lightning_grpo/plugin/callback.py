"""What a step reads from `GRPOModule`, and what it asks of this package's callbacks."""

import warnings
from dataclasses import dataclass, fields
from typing import Any, Self

import lightning as L

from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.errors import require, require_counts
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.policy.policy import Policy
from lightning_grpo.rewards.scorer import Scorer
from lightning_grpo.rollout import Rollout, TransformersRollout
from lightning_grpo.rollout.sampling import Sampling
from lightning_grpo.settings import Paths

# The start-up checks, the engine and the threads were made for these.
_FIXED = ("processor", "rollout", "episodes", "paths", "max_staleness")


@dataclass
class Arguments:
    """The module's attributes as the step began, so that a callback's change cannot split a step between two values."""

    processor: Any
    loss: GRPOLoss
    sampling: Sampling
    val_sampling: Sampling
    rollout: Rollout
    scorer: Scorer
    episodes: Episodes | None
    paths: Paths
    num_iterations: int
    steps_per_generation: int
    dynamic_sampling_rounds: int
    max_staleness: int
    has_teacher: bool

    @classmethod
    def of(cls, module: Any) -> Self:
        return cls(**{item.name: getattr(module, item.name) for item in fields(cls)})

    @property
    def has_agent(self) -> bool:
        return self.episodes is not None and self.episodes.agent is not None

    @property
    def compares_rewards(self) -> bool:
        return bool(self.scorer.weights) and self.sampling.num_generations > 1

    @property
    def reads_sampler(self) -> bool:
        """Whether the sampler's log-probs may differ from the trainer's, so that the loss needs them."""
        return self.rollout.separate_weights or self.max_staleness > 0

    def check(self, training: bool) -> None:
        require_counts(num_iterations=self.num_iterations, steps_per_generation=self.steps_per_generation)
        if training:
            pair = "GRPO compares the completions of a prompt, so sampling.num_generations must be at least 2."
            require(self.sampling.num_generations > 1 or self.has_teacher, pair)
            alone = "Dynamic sampling compares a group's rewards. Give a reward, and num_generations of at least 2."
            require(self.compares_rewards or not self.dynamic_sampling_rounds, alone)
            if self.scorer.weights and not self.compares_rewards:
                warnings.warn(
                    "With one generation a prompt, the rewards are only logged. Raise num_generations.", stacklevel=1
                )
            require(self.sampling.temperature > 0, "sampling.temperature must be above 0. Greedy is for val_sampling.")
        if training and self.max_staleness:
            own = "TransformersRollout samples from the weights in training, so it cannot be concurrent. Unset that."
            require(not (self.rollout.concurrent and isinstance(self.rollout, TransformersRollout)), own)
            if not self.loss.vllm_importance_sampling_correction:
                warnings.warn(
                    f"With max_staleness={self.max_staleness}, older weights draw each rollout, and without "
                    "loss.vllm_importance_sampling_correction the gradient is biased. Turn that on.",
                    stacklevel=1,
                )
        self.rollout.check(self.val_sampling, False)
        self.rollout.check(self.sampling, training and self.loss.vllm_importance_sampling_correction)

    def check_vocabulary(self, size: int) -> None:
        self.sampling.check_vocabulary(size)
        self.val_sampling.check_vocabulary(size)

    def follow(self, module: Any) -> None:
        """Takes over what a callback has changed since the last step, or refuses it."""
        now = self.of(module)
        changed = [name for name, value in vars(now).items() if value is not getattr(self, name)]
        for name in changed:
            require(name not in _FIXED, f"module.{name} cannot be replaced during a run. Set it before fit.")
        if any(getattr(now, name) != getattr(self, name) for name in changed):
            now.check(training=True)
        vars(self).update(vars(now))


class GRPOCallback(L.Callback):
    """The two remedies get the phase that failed. If one returns True, it has changed something, and work goes on."""

    float32_head = False

    def before_checks(self, policy: Policy) -> None:
        """Once for each call of the Trainer, with the model on its device."""

    def on_out_of_memory(self, phase: str) -> bool:
        return False

    def on_overflow(self, phase: str) -> bool:
        return False
