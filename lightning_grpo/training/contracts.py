"""What a step reads from `GRPOModule`, and what it asks of this package's callbacks."""

from typing import Any, Protocol

import lightning as L

from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.objective import GRPOLoss
from lightning_grpo.policy.policy import Policy
from lightning_grpo.rewards.scorer import Scorer
from lightning_grpo.rollout import Rollout, Sampling


class Arguments(Protocol):
    """They are read when they are used, so a callback may change one between two steps."""

    processor: Any
    loss: GRPOLoss
    sampling: Sampling
    val_sampling: Sampling
    rollout: Rollout
    scorer: Scorer
    episodes: Episodes | None
    num_iterations: int
    steps_per_generation: int
    dynamic_sampling_rounds: int


class GRPOCallback(L.Callback):
    """The two remedies get the phase that failed. If one returns True, it has changed something, and work goes on."""

    float32_head = False

    def before_checks(self, policy: Policy) -> None:
        """Once for each call of the Trainer, with the model on its device."""

    def on_out_of_memory(self, phase: str) -> bool:
        return False

    def on_overflow(self, phase: str) -> bool:
        return False
