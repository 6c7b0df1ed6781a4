"""From prompts to groups of completions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_grpo.records import Completion, Request
from lightning_grpo.rollout.base import Arrival, Rollout, Stream
from lightning_grpo.rollout.local.engine import TransformersRollout

if TYPE_CHECKING:
    from lightning_grpo.rollout.vllm.engine import VLLMRollout
    from lightning_grpo.rollout.vllm.server import VLLMServerRollout

_ON_FIRST_USE = {"VLLMRollout": "engine", "VLLMServerRollout": "server"}

__all__ = [
    "Arrival",
    "Completion",
    "Request",
    "Rollout",
    "Stream",
    "TransformersRollout",
    "VLLMRollout",
    "VLLMServerRollout",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.vllm.{_ON_FIRST_USE[name]}"), name)
