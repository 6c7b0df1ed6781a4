"""Calling and combining rewards, and the built-in ones."""

from lightning_grpo.rewards.answers import ExactMatch, MathEquivalence
from lightning_grpo.rewards.formats import JSONSchema, LengthPenalty, ReasoningFormat, RegexMatch
from lightning_grpo.rewards.model import RewardModel
from lightning_grpo.rewards.python_tests import PythonTests

__all__ = [
    "ExactMatch",
    "JSONSchema",
    "LengthPenalty",
    "MathEquivalence",
    "PythonTests",
    "ReasoningFormat",
    "RegexMatch",
    "RewardModel",
]
