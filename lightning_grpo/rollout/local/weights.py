"""The linear layers as decoding wants them: cast once, with the adapter folded in, and packed for a CPU.

All of that is done to copies, which last for one rollout. The training weights are never changed.
"""

from collections.abc import Callable, Iterator
from functools import partial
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


def _with_adapter(base: Forward, down: Tensor, up: Tensor, scale: float, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return base(rows).addmm_(linear(rows, down), up, alpha=scale).view(*x.shape[:-1], up.shape[1])


def _linear(base: Any, adapter: lean.Adapter | None, dtype: torch.dtype, copied: bool) -> Forward:
    forward: Forward = base
    if lean.is_bare(base):
        weight, bias = base.weight, base.bias
        if copied and adapter is not None and dtype == torch.float32:
            weight, adapter = torch.addmm(weight, adapter.up.weight, adapter.down.weight, alpha=adapter.scale), None
        elif copied:
            weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        if dtype == torch.float32 and matmul.suits_onednn(weight):
            forward = partial(matmul.onednn_linear, weight=matmul.pack(weight) if copied else weight, bias=bias)
        else:
            forward = partial(linear, weight=weight, bias=bias)
    if adapter is None:
        return forward
    down, up = adapter.down.weight.to(dtype), adapter.up.weight.to(dtype).T
    return partial(_with_adapter, forward, down, up, adapter.scale)


def _forward(module: nn.Module, dtype: torch.dtype, forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Steps aside where the model runs this layer in another dtype, as in a block that overflows in fp16."""
    device = x.device.type
    if args or kwargs or dtype != (torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype):
        return type(module).forward(module, x, *args, **kwargs)
    return forward(x if x.dtype == dtype else x.to(dtype))


def forwards(network: Network, new_tokens: int, may_copy: bool) -> dict[nn.Module, Forward]:
    """For a rollout of up to `new_tokens` a completion. They hold the weights as they are now."""
    dtype, found = network.compute_dtype, dict[nn.Module, Forward]()
    with torch.autocast(network.device.type, enabled=False):
        for module, base, adapter in _linears(network):
            copied = may_copy and _is_copied(base, adapter is not None, dtype, new_tokens)
            found[module] = partial(_forward, module, dtype, _linear(base, adapter, dtype, copied))
    return found
