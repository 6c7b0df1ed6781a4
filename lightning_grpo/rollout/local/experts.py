"""A mixture's experts as decoding wants them: by a kernel that a graph can hold, and folded where there is room."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from lightning_grpo.model.experts import AdaptedParameters, Factors, adapted_parameters, mixture
from lightning_grpo.model.network import Network
from lightning_grpo.ops.compiling import Opaque
from lightning_grpo.ops.low_rank import fold
from lightning_grpo.ops.routing import GatheredPairs, SortedPairs
from lightning_grpo.rollout.local.projections import written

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


class PlainExperts:
    """Experts without an adapter. Its `forward` stands in for theirs."""

    def __init__(self, experts: Any, network: Network) -> None:
        self.experts = experts
        self._replaced: nn.Module = experts
        width = experts.down_proj.shape[2 if experts.is_transposed else 1]
        self._opaque = Opaque(self._compute, width, network.autocast)

    def forwards(self) -> dict[nn.Module, Any]:
        return {self._replaced: self.forward}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self._opaque(hidden_states, top_k_index, top_k_weights)

    def _compute(self, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        name = _kernel(self.experts, chosen)
        kernel = ALL_EXPERTS_FUNCTIONS[name] if name in ("grouped_mm", "batched_mm") else type(self.experts).forward
        return kernel(self.experts, states, chosen, shares)


class AdaptedExperts(PlainExperts):
    """Its `forward` stands in for that of the outermost wrapper around them."""

    def __init__(self, adapted: AdaptedParameters, network: Network) -> None:
        super().__init__(adapted.module, network)
        self.adapted = adapted
        self._replaced = adapted.wrappers[0]
        self._factors: dict[str, Factors] | None = None  # without them, the adapter is cast anew for every token

    def copy_bytes(self, is_long: bool, folds: bool) -> int:
        return (is_long and folds) * sum(wrapper.get_param().nbytes for wrapper in self.adapted.wrappers)

    def standing_bytes(self) -> int:
        return self.adapted.factor_bytes

    def load(self, copies: bool, folds: bool, generator: torch.Generator | None) -> None:
        fresh = self.adapted.factors()
        if copies:
            self._fold(fresh, generator)
            self._factors = {}
        elif self._factors is None:
            self._factors = fresh
        else:
            for name, held in self._factors.items():
                written(held.down, fresh[name].down)
                written(held.up, fresh[name].up)

    def _fold(self, factors: dict[str, Factors], generator: torch.Generator | None) -> None:
        own = self.adapted.module
        if self.experts is own:
            self.experts = copy.copy(own)
            vars(self.experts).update({name: torch.empty_like(getattr(own, name)) for name in factors})
        for name, adapter in factors.items():
            left, right = (adapter.down, adapter.up) if own.is_transposed else (adapter.up, adapter.down)
            fold(getattr(self.experts, name), getattr(own, name), left.mT.float() * adapter.scale, right, generator)

    def _compute(self, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        is_batched = _kernel(self.experts, chosen) == "batched_mm"
        pairs = GatheredPairs(chosen) if is_batched else SortedPairs(chosen, self.experts.num_experts)
        factors = self.adapted.factors() if self._factors is None else self._factors
        return mixture(self.experts, factors, states, pairs, shares)


def adapted_experts(layer: nn.Module, network: Network) -> list[AdaptedExperts]:
    """Those whose adapter stays apart from their weights."""
    return [AdaptedExperts(adapted, network) for adapted in adapted_parameters([layer]) if adapted.why_summed is None]
