"""The module's settings as a run and one call of the collector read them, and the refusal of those that clash."""

from dataclasses import dataclass
from typing import Any, Literal

from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.errors import require, require_counts, warn
from lightning_grpo.metrics import Metrics
from lightning_grpo.objective.advantages import has_signal
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.records import Group, RowId, stable_hash
from lightning_grpo.rewards.scorer import Scorer, TrainerState
from lightning_grpo.rollout.base import Rollout, Sampling
from lightning_grpo.rollout.local.engine import TransformersRollout
from lightning_grpo.settings import Paths

_FIXED = ("processor", "rollout", "episodes", "paths", "max_staleness", "teacher_hint", "has_teacher", "replay_routing")
Split = Literal["train", "val"]


@dataclass(frozen=True)
class StepSettings:
    """A callback may replace those up to `processor` between two steps. The run is built for the rest."""

    loss: GRPOLoss
    sampling: Sampling
    val_sampling: Sampling
    scorer: Scorer
    num_iterations: int
    steps_per_generation: int
    dynamic_sampling_rounds: int
    processor: Any  # transformers' tokenizer or processor
    rollout: Rollout
    episodes: Episodes | None
    paths: Paths
    max_staleness: int
    teacher_hint: str | None
    has_teacher: bool
    replay_routing: bool

    @property
    def compares_rewards(self) -> bool:
        return bool(self.scorer.weights) and self.sampling.num_generations > 1

    @property
    def has_agent(self) -> bool:
        return self.episodes is not None and self.episodes.agent is not None

    def check_can_become(self, new: "StepSettings") -> None:
        for name in _FIXED:
            is_same = vars(new)[name] is vars(self)[name]
            require(is_same, f"module.{name} cannot be replaced during a run. Set it before fit.")
        if new != self:
            new.check(training=True)

    def check(self, training: bool) -> None:
        require_counts(num_iterations=self.num_iterations, steps_per_generation=self.steps_per_generation)
        is_default_engine = isinstance(self.rollout, TransformersRollout)
        corrects = self.loss.vllm_importance_sampling_correction
        if training:
            self._check_groups()
        if training and self.max_staleness:
            require(
                not (self.rollout.concurrent and is_default_engine),
                "TransformersRollout samples from the weights in training, so it cannot be concurrent. Unset that.",
            )
            if not corrects:
                warn(
                    f"With max_staleness={self.max_staleness}, older weights draw each rollout, and without "
                    "loss.vllm_importance_sampling_correction the gradient is biased. Turn that on."
                )
        require(
            not self.replay_routing or is_default_engine,
            "replay_routing needs the default engine, which alone says what experts it chose. Unset one of the two.",
        )
        self.rollout.check(self.val_sampling, False)
        self.rollout.check(self.sampling, training and corrects)

    def _check_groups(self) -> None:
        require(
            self.sampling.num_generations > 1 or self.has_teacher,
            "GRPO compares the completions of a prompt, so sampling.num_generations must be at least 2.",
        )
        require(
            self.compares_rewards or not self.dynamic_sampling_rounds,
            "Dynamic sampling compares a group's rewards. Give a reward, and num_generations of at least 2.",
        )
        if self.scorer.weights and not self.compares_rewards:
            warn("With one generation a prompt, the rewards are only logged. Raise num_generations.")
        require(self.sampling.temperature > 0, "sampling.temperature must be above 0. Greedy is for val_sampling.")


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
