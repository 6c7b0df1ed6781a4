"""The commonest layers, computed with fewer launches and less saved for the backward pass. Dropout must be off."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaMLP

_FOUR_BIT = ("peft.tuners.lora.bnb", "Linear4bit")  # by name: importing it needs bitsandbytes


class Adapter(NamedTuple):
    base: Any
    down: Any
    up: Any
    scale: float


def _untouched(module: nn.Module) -> bool:
    return not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or "forward" in vars(module)
    )


def is_bare(module: nn.Module) -> bool:
    return type(module) is nn.Linear and _untouched(module)


def _adapted(layer: Any, adapter: Adapter, bare: bool, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Plain LoRA in three products. Peft also casts, scales and adds, and under autocast saves a copy of each input."""
    base, a, b, scale = adapter.base, adapter.down.weight, adapter.up.weight, adapter.scale
    if args or kwargs or not (x.dtype == a.dtype or torch.is_autocast_enabled(x.device.type)):
        return type(layer).forward(layer, x, *args, **kwargs)  # it adds in float32
    rows = x.reshape(-1, x.shape[-1])
    low = linear(rows, a)
    if not bare:
        out = torch.addmm(base(rows), low, b.T, alpha=scale)
    elif torch.is_grad_enabled() and base.bias is None:
        # The large product comes last: a recomputation stops once all is saved, which is before that product runs.
        out = linear(low * scale, b)
        out.addmm_(rows.to(out.dtype), base.weight.to(out.dtype).T)
    else:
        out = linear(rows, base.weight, base.bias)
        out.addmm_(low, b.to(out.dtype).T, alpha=scale)
    return out.view(*x.shape[:-1], -1)


def plain_adapter(layer: Any) -> Adapter | None:
    known = type(layer) is Linear or (type(layer).__module__, type(layer).__name__) == _FOUR_BIT
    if not known or layer.merged or layer.disable_adapters or layer.lora_variant or len(layer.active_adapters) != 1:
        return None
    if (name := layer.active_adapters[0]) not in layer.lora_A:
        return None
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    plain = is_bare(down) and is_bare(up) and up.bias is None
    return Adapter(base, down, up, layer.scaling[name]) if plain else None


def _gated(mlp: Any, x: Tensor) -> Tensor:
    """Saves two of the four wide tensors, and forms the other two again from them."""

    def rest(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    return checkpoint(rest, mlp.gate_proj(x), mlp.up_proj(x), use_reentrant=False, preserve_rng_state=False)


def _is_gated(module: Any) -> bool:
    """Whether it has the very code of Llama's MLP. A probe could miss a clamp that only large values reach."""
    own, llama = getattr(type(module).forward, "__code__", None), LlamaMLP.forward.__code__
    if own is None or (own.co_code, own.co_names, own.co_varnames) != (
        llama.co_code,
        llama.co_names,
        llama.co_varnames,
    ):
        return False
    return is_bare(getattr(module.down_proj, "base_layer", module.down_proj))


def forwards(layers: list[nn.Module], halve_mlps: bool) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
    """Modules in these layers, each with a forward that gives the same result as its own."""
    for module in (module for layer in layers for module in layer.modules() if "forward" not in vars(module)):
        if (adapter := plain_adapter(module)) is not None:
            yield module, partial(_adapted, module, adapter, is_bare(adapter.base))
        elif halve_mlps and _is_gated(module):
            yield module, partial(_gated, module)
