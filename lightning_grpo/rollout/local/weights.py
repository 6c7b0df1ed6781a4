"""The linear layers as decoding wants them: cast once, with the adapter folded in, and packed for a CPU.

All of that is done to copies, which last for one rollout. The training weights are never changed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from lightning_grpo.model import lean
from lightning_grpo.model.network import Network
from lightning_grpo.ops import matmul

Forward = Callable[..., Tensor]
# Folding and packing cost about what they save in 30 tokens, and many completions end before their limit.
MIN_TOKENS_TO_FOLD = 64
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # a wrong guess costs only time


def _linears(network: Network) -> Iterator[tuple[nn.Module, Any, lean.Adapter | None]]:
    """Each plain or adapted linear layer, with the module that does its large matmul."""
    inside: set[nn.Module] = set()
    owners = [*network.layers, network.base.get_output_embeddings()]
    for module in dict.fromkeys(m for owner in owners if isinstance(owner, nn.Module) for m in owner.modules()):
        if module in inside or "forward" in vars(module):
            continue
        if (adapter := lean.plain_adapter(module)) is not None:
            inside.update(module.modules())
            yield module, adapter.base, adapter
        elif lean.is_bare(module):
            yield module, module, None


def _is_copied(base: Any, adapted: bool, dtype: torch.dtype, new_tokens: int) -> bool:
    if not lean.is_bare(base):
        return False
    if base.weight.dtype != dtype:  # autocast would cast it again for every token, since a graph cannot use its cache
        return dtype != torch.float32
    # In half precision a small update would round away as it is folded in.
    return dtype == torch.float32 and new_tokens >= MIN_TOKENS_TO_FOLD and (adapted or matmul.suits_onednn(base.weight))


def copied_bytes(network: Network, new_tokens: int) -> int:
    dtype = network.compute_dtype
    copied = (base for _, base, lora in _linears(network) if _is_copied(base, lora is not None, dtype, new_tokens))
    return sum(base.weight.numel() for base in copied) * dtype.itemsize


class _Adapters:
    """The adapters of projections that read the same input, as two matmuls for all of them."""

    def __init__(self, adapters: list[lean.Adapter], dtype: torch.dtype) -> None:
        self.down = torch.cat([adapter.down.weight for adapter in adapters]).to(dtype)
        self.up = torch.block_diag(*(adapter.up.weight * adapter.scale for adapter in adapters)).to(dtype)
        self.widths = [len(adapter.up.weight) for adapter in adapters]
        self.input: Tensor | None = None
        self.unclaimed: dict[int, Tensor] = {}  # by projection: what each adds for that input

    def delta(self, index: int, x: Tensor) -> Tensor:
        if self.input is not x or index not in self.unclaimed:
            self.input = x
            deltas = linear(linear(x.to(self.down.dtype), self.down), self.up)
            self.unclaimed = dict(enumerate(deltas.split(self.widths, -1)))
        delta = self.unclaimed.pop(index)
        if not self.unclaimed:
            self.input = None
        return delta


@dataclass(frozen=True)
class _Product:
    multiply: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.weight, self.bias)


@dataclass(frozen=True)
class _Projection:
    """Its `forward` stands in for a linear layer's.

    The compiler looks into a bound method. It would know a closure or a `partial` by identity, and compile each layer.
    """

    module: nn.Module
    base: Forward
    dtype: torch.dtype
    adapters: _Adapters | None = None
    index: int = 0  # among those adapters

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        if args or kwargs or dtype != self.dtype:  # as in a block that overflows in fp16, and so runs in float32
            return type(self.module).forward(self.module, x, *args, **kwargs)
        output = self.base(x if x.dtype == dtype else x.to(dtype))
        return output if self.adapters is None else output.add_(self.adapters.delta(self.index, x))


def _base(base: Any, folded: lean.Adapter | None, dtype: torch.dtype, copied: bool, onednn: bool) -> Forward:
    if not lean.is_bare(base):
        return base
    weight, bias = base.weight, base.bias
    if folded is not None:
        weight = torch.addmm(weight, folded.up.weight, folded.down.weight, alpha=folded.scale)
    elif copied:
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if onednn and dtype == torch.float32 and matmul.suits_onednn(weight):
        return _Product(matmul.onednn_linear, matmul.pack(weight) if copied else weight, bias).forward
    return _Product(linear, weight, bias).forward


def _stacked(
    network: Network, adapters: dict[nn.Module, lean.Adapter], dtype: torch.dtype
) -> dict[nn.Module, tuple[_Adapters, int]]:
    """For each adapted module, its adapter among those of its siblings."""
    groups = {module: [module] for module in adapters}
    for parent in (module for layer in network.layers for module in layer.modules()):
        children = dict(parent.named_children())
        for names in _SAME_INPUT:
            siblings = [children[name] for name in names if children.get(name) in adapters]
            if len({adapters[sibling].down.weight.shape[1] for sibling in siblings}) == 1:
                groups |= dict.fromkeys(siblings, siblings)
    found = {}
    for module, group in groups.items():
        if module not in found:
            stack = _Adapters([adapters[member] for member in group], dtype)
            found |= {member: (stack, index) for index, member in enumerate(group)}
    return found


def forwards(network: Network, new_tokens: int, may_copy: bool, onednn: bool) -> dict[nn.Module, Forward]:
    """For a rollout of up to `new_tokens` a completion. They hold the weights as they are now."""
    dtype, bases, unfolded = network.compute_dtype, dict[nn.Module, Forward](), dict[nn.Module, lean.Adapter]()
    with torch.autocast(network.device.type, enabled=False):
        for module, base, adapter in _linears(network):
            copied = may_copy and _is_copied(base, adapter is not None, dtype, new_tokens)
            folded = adapter if copied and dtype == torch.float32 else None
            bases[module] = _base(base, folded, dtype, copied, onednn)
            if adapter is not None and folded is None:
                unfolded[module] = adapter
        stacked = _stacked(network, unfolded, dtype)
    projections = [_Projection(module, base, dtype, *stacked.get(module, ())) for module, base in bases.items()]
    return {projection.module: projection.forward for projection in projections}
