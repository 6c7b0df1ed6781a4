"""Advantages and losses: functions of rewards and log-probs, with no model in sight."""

from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.objective.tokens import Tokens

__all__ = ["GRPOLoss", "Tokens"]
