"""Chooses, among transformers' kernels for a mixture of experts, one that a graph can hold."""

from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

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


def _forward(experts: Any, states: Tensor, chosen: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    name = experts.config._experts_implementation
    if groups_on_device(experts.down_proj):
        name = "grouped_mm"
    elif chosen.numel() < len(experts.down_proj):  # it copies an expert's weights for every token
        name = "batched_mm"
    if name not in ("grouped_mm", "batched_mm"):
        return type(experts).forward(experts, states, chosen, *args, **kwargs)
    return ALL_EXPERTS_FUNCTIONS[name](experts, states, chosen, *args, **kwargs)


def forwards(layers: list[nn.Module]) -> dict[nn.Module, Callable[..., Tensor]]:
    return {found: MethodType(_forward, found) for found in experts_of(layers) if "forward" not in vars(found)}
