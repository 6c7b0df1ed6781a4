"""Calling and combining rewards, and the built-in ones."""

from lightning_grpo.rewards.answers import ExactMatch, MathEquivalence
from lightning_grpo.rewards.formats import JSONSchema, LengthPenalty, ReasoningFormat, RegexMatch
from lightning_grpo.rewards.model import RewardModel

__all__ = [
    "ExactMatch",
    "JSONSchema",
    "LengthPenalty",
    "MathEquivalence",
    "ReasoningFormat",
    "RegexMatch",
    "RewardModel",
]
