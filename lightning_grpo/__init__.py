"""GRPO fine-tuning for Hugging Face language and vision-language models, on PyTorch Lightning."""

from lightning_grpo.data import PromptDataModule
from lightning_grpo.errors import DataError, EngineError, NonFiniteError, RewardError, UnsupportedModelError
from lightning_grpo.module import GRPOModule
from lightning_grpo.objective import GRPOLoss, Tokens
from lightning_grpo.ops.tiles import TokenScores, token_logprobs
from lightning_grpo.records import Group
from lightning_grpo.rollout import Environment, Episodes, Sampling
from lightning_grpo.settings import Memory, Paths

__all__ = [
    "DataError",
    "EngineError",
    "Environment",
    "Episodes",
    "GRPOLoss",
    "GRPOModule",
    "Group",
    "Memory",
    "NonFiniteError",
    "Paths",
    "PromptDataModule",
    "RewardError",
    "Sampling",
    "TokenScores",
    "Tokens",
    "UnsupportedModelError",
    "token_logprobs",
]
