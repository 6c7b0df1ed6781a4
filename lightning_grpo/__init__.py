"""GRPO fine-tuning for Hugging Face language and vision-language models, on PyTorch Lightning."""

import gc

# Torch, Lightning and transformers make a million lasting objects, which the collector would scan again and again.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from lightning_grpo.command.check import check
    from lightning_grpo.command.compare import compare
    from lightning_grpo.command.trainer import make_trainer
    from lightning_grpo.data.module import PromptDataModule
    from lightning_grpo.episodes.episodes import Environment, Episodes
    from lightning_grpo.errors import DataError, EngineError, NonFiniteError, RewardError, UnsupportedModelError
    from lightning_grpo.module import GRPOModule
    from lightning_grpo.objective.loss import GRPOLoss
    from lightning_grpo.objective.surrogates import Tokens
    from lightning_grpo.ops.tiles import token_logprobs
    from lightning_grpo.records import Group
    from lightning_grpo.rollout.base import Sampling
    from lightning_grpo.settings import Memory, Paths
    from lightning_grpo.sft import SFTModule
finally:
    if not gc.get_freeze_count():  # this pair moves them to the oldest generation, without a scan
        gc.freeze()
        gc.unfreeze()
    if _was_collecting:
        gc.enable()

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
    "SFTModule",
    "Sampling",
    "Tokens",
    "UnsupportedModelError",
    "check",
    "compare",
    "make_trainer",
    "token_logprobs",
]
