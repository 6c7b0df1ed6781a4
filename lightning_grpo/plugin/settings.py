"""The settings that hold for a whole run, and the refusal of those that cannot work together."""

import warnings
from dataclasses import dataclass
from typing import Any

from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.errors import require, require_counts
from lightning_grpo.rollout import Rollout, TransformersRollout
from lightning_grpo.settings import Paths
from lightning_grpo.step import StepSettings

NEEDS_DATA_MODULE = (
    "max_staleness draws prompts ahead, which needs a PromptDataModule. Pass one to fit, or set it to 0."
)


@dataclass(frozen=True)
class RunSettings:
    """The start-up checks, the engine and the threads are made for these, so no callback may replace them."""

    processor: Any  # transformers' tokenizer or processor
    rollout: Rollout
    episodes: Episodes | None
    paths: Paths
    max_staleness: int
    teacher_hint: str | None
    has_teacher: bool
    replay_routing: bool

    @property
    def has_agent(self) -> bool:
        return self.episodes is not None and self.episodes.agent is not None

    def check_unchanged(self, now: "RunSettings") -> None:
        for name, value in vars(now).items():
            require(value is vars(self)[name], f"module.{name} cannot be replaced during a run. Set it before fit.")

    def check(self, step: StepSettings, training: bool) -> None:
        require_counts(num_iterations=step.num_iterations, steps_per_generation=step.steps_per_generation)
        if training:
            self._check_groups(step)
        if training and self.max_staleness:
            self._check_lag(step)
        require(
            not self.replay_routing or isinstance(self.rollout, TransformersRollout),
            "replay_routing needs the default engine, which alone says what experts it chose. Unset one of the two.",
        )
        self.rollout.check(step.val_sampling, False)
        self.rollout.check(step.sampling, training and step.loss.vllm_importance_sampling_correction)

    def _check_groups(self, step: StepSettings) -> None:
        require(
            step.sampling.num_generations > 1 or self.has_teacher,
            "GRPO compares the completions of a prompt, so sampling.num_generations must be at least 2.",
        )
        require(
            step.compares_rewards or not step.dynamic_sampling_rounds,
            "Dynamic sampling compares a group's rewards. Give a reward, and num_generations of at least 2.",
        )
        if step.scorer.weights and not step.compares_rewards:
            warnings.warn(
                "With one generation a prompt, the rewards are only logged. Raise num_generations.", stacklevel=1
            )
        require(step.sampling.temperature > 0, "sampling.temperature must be above 0. Greedy is for val_sampling.")

    def _check_lag(self, step: StepSettings) -> None:
        require(
            not (self.rollout.concurrent and isinstance(self.rollout, TransformersRollout)),
            "TransformersRollout samples from the weights in training, so it cannot be concurrent. Unset that.",
        )
        if not step.loss.vllm_importance_sampling_correction:
            warnings.warn(
                f"With max_staleness={self.max_staleness}, older weights draw each rollout, and without "
                "loss.vllm_importance_sampling_correction the gradient is biased. Turn that on.",
                stacklevel=1,
            )
