"""Chooses, among the kernels for a mixture of experts, one that a graph can hold."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from lightning_grpo.model.experts import AdaptedParameters, Factors, adapted_parameters, mixture
from lightning_grpo.ops.routing import GatheredPairs, SortedPairs

_INTERCHANGEABLE = ("auto", "eager", "grouped_mm", "batched_mm")


def groups_on_device(weight: Tensor) -> bool:
    """Whether `grouped_mm` has a kernel here. Without one it reads the group sizes back, and loops on the host."""
    if weight.is_cuda:
        return weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
    return weight.is_cpu


def experts_of(layers: list[Any]) -> Iterator[Any]:
    for module in (module for layer in layers for module in layer.modules()):
        if "is_transposed" in vars(module) and module.config._experts_implementation in _INTERCHANGEABLE:
            yield module


def _kernel(experts: Any, chosen: Tensor) -> str:
    if groups_on_device(experts.down_proj):
        return "grouped_mm"
    if chosen.numel() < len(experts.down_proj):  # it copies an expert's weights for every token
        return "batched_mm"
    return experts.config._experts_implementation


def _forward(experts: Any, states: Tensor, chosen: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    name = _kernel(experts, chosen)
    if name not in ("grouped_mm", "batched_mm"):
        return type(experts).forward(experts, states, chosen, *args, **kwargs)
    return ALL_EXPERTS_FUNCTIONS[name](experts, states, chosen, *args, **kwargs)


def low_rank_experts(layers: list[nn.Module]) -> list[AdaptedParameters]:
    """The experts whose adapter stays apart from their weights."""
    return [adapted for adapted in adapted_parameters(layers) if adapted.why_summed is None]


@dataclass(frozen=True)
class DecodingExperts:
    """Its `forward` stands in for that of the outermost wrapper around adapted experts."""

    adapted: AdaptedParameters
    copies: dict[str, Factors] | None  # without them, the adapter is cast and reordered for every token

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts = self.adapted.module
        is_batched = _kernel(experts, top_k_index) == "batched_mm"
        pairs = GatheredPairs(top_k_index) if is_batched else SortedPairs(top_k_index, experts.num_experts)
        factors = self.adapted.factors() if self.copies is None else self.copies
        return mixture(experts, factors, hidden_states, pairs, top_k_weights)


def forwards(layers: list[nn.Module]) -> dict[nn.Module, Callable[..., Tensor]]:
    """For the experts whose own forward runs. `weights.forwards` serves the low-rank ones."""
    low_rank = {adapted.module for adapted in low_rank_experts(layers)}
    own = [found for found in experts_of(layers) if found not in low_rank and "forward" not in vars(found)]
    return {found: MethodType(_forward, found) for found in own}
