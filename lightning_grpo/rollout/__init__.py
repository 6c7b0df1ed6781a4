"""From prompts to groups of completions."""

from lightning_grpo.records import Completion
from lightning_grpo.rollout.base import Request, Rollout, RolloutContext
from lightning_grpo.rollout.episodes import Environment, Episodes
from lightning_grpo.rollout.local.engine import TransformersRollout
from lightning_grpo.rollout.sampling import Sampling
from lightning_grpo.rollout.vllm.engine import VLLMRollout
from lightning_grpo.rollout.vllm.server import VLLMServerRollout

__all__ = [
    "Completion",
    "Environment",
    "Episodes",
    "Request",
    "Rollout",
    "RolloutContext",
    "Sampling",
    "TransformersRollout",
    "VLLMRollout",
    "VLLMServerRollout",
]
