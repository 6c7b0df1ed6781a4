"""What a run asks of this package's callbacks, beyond Lightning's hooks."""

import lightning as L

from lightning_grpo.policy.policy import Policy
from lightning_grpo.settings import Sizes


class GRPOCallback(L.Callback):
    """The two remedies get the phase that failed. If one returns True, it has changed something, and work goes on."""

    float32_head = False

    def first_sizes(self, sizes: Sizes) -> Sizes:
        """The sizes that a run is to begin with, before any are tuned."""
        return sizes

    def before_checks(self, policy: Policy) -> None:
        """Once for each call of the Trainer, with the model on its device."""

    def on_out_of_memory(self, phase: str) -> bool:
        return False

    def on_overflow(self, phase: str) -> bool:
        return False
