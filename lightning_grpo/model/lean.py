"""The commonest layers, computed with fewer launches and less saved for the backward pass. Dropout must be off."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from lightning_grpo.errors import REFUSALS
from lightning_grpo.model import experts
from lightning_grpo.model.anatomy import has_one_adapter, is_untouched
from lightning_grpo.ops.matmul import frozen_linear, suits_onednn, takes_onednn
from lightning_grpo.ops.shadow import shadow

_FOUR_BIT = ("peft.tuners.lora.bnb", "Linear4bit")  # by name: importing it needs bitsandbytes


class Adapter(NamedTuple):
    base: Any
    down: Any
    up: Any
    scale: float


def is_bare(module: nn.Module) -> bool:
    return type(module) is nn.Linear and is_untouched(module)


def _is_frozen(layer: Any) -> bool:
    return not (layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad))


def _plain(layer: Any, input: Tensor) -> Tensor:
    fast = takes_onednn(input, layer.weight) and _is_frozen(layer)
    return (frozen_linear if fast else linear)(input, layer.weight, layer.bias)


def _adapted(layer: Any, adapter: Adapter, bare: bool, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Plain LoRA in three matmuls. Peft also casts, scales and adds, and under autocast saves a copy of each input."""
    base = adapter.base
    a = adapter.down.weight
    b = adapter.up.weight
    scale = adapter.scale
    if args or kwargs or not (x.dtype == a.dtype or torch.is_autocast_enabled(x.device.type)):
        return type(layer).forward(layer, x, *args, **kwargs)  # it adds in float32
    rows = x.reshape(-1, x.shape[-1])
    low = linear(rows, a)
    if not bare:
        out = torch.addmm(base(rows), low, b.T, alpha=scale)
    elif takes_onednn(rows, base.weight) and _is_frozen(base):
        out = frozen_linear(rows, base.weight, base.bias, plus=linear(low * scale, b))
    elif torch.is_grad_enabled() and base.bias is None:
        # The large matmul comes last: a recomputation stops once all is saved, which is before that matmul runs.
        out = linear(low * scale, b)
        out.addmm_(rows.to(out.dtype), base.weight.to(out.dtype).T)
    else:
        out = linear(rows, base.weight, base.bias)
        out.addmm_(low, b.to(out.dtype).T, alpha=scale)
    return out.view(*x.shape[:-1], -1)


def adapted_forward(layer: Any, adapter: Adapter) -> Callable[..., Tensor]:
    return partial(_adapted, layer, adapter, is_bare(adapter.base))


def plain_adapter(layer: Any) -> Adapter | None:
    known = type(layer) is Linear or (type(layer).__module__, type(layer).__name__) == _FOUR_BIT
    if not known or layer.lora_variant or not has_one_adapter(layer):
        return None
    name = layer.active_adapters[0]
    base = layer.base_layer
    down = layer.lora_A[name]
    up = layer.lora_B[name]
    plain = is_bare(down) and is_bare(up) and up.bias is None
    return Adapter(base, down, up, layer.scaling[name]) if plain else None


def _gated(mlp: Any, x: Tensor) -> Tensor:
    """Saves two of the four wide tensors, and forms the other two again from them."""

    def product(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.act_fn(gate) * up

    def rest(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(product(gate, up))

    if torch.compiler.is_compiling():  # the compiler saves no result of a checkpoint either
        return mlp.down_proj(checkpoint(product, mlp.gate_proj(x), mlp.up_proj(x), use_reentrant=False))
    return checkpoint(rest, mlp.gate_proj(x), mlp.up_proj(x), use_reentrant=False, preserve_rng_state=False)


def is_gated(mlp: Any) -> bool:
    """Whether it computes `down_proj(act_fn(gate_proj(x)) * up_proj(x))`, up to values that would meet any clamp."""
    stand_ins = {"gate_proj": torch.clone, "up_proj": torch.fliplr, "act_fn": torch.asinh, "down_proj": torch.neg}
    own_state = [*mlp.parameters(recurse=False), *mlp.buffers(recurse=False)]
    one_input = len(inspect.signature(mlp.forward).parameters) == 1
    if dict(mlp.named_children()).keys() != stand_ins.keys() or own_state or not one_input:
        return False
    x = torch.linspace(-12, 13, 64, dtype=torch.float32, device="cpu").sinh().view(1, 8, 8)
    try:
        with shadow(mlp, **stand_ins):  # half precision shows one that computes in another dtype
            return all(torch.equal(type(mlp).forward(mlp, y), -y.asinh() * y.fliplr()) for y in (x, x.bfloat16()))
    except REFUSALS:
        return False


def forwards(layers: list[Any], gated: list[nn.Module]) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
    """Modules in these layers, each with a forward that gives the same result as its own."""
    yield from experts.forwards(layers)
    for module in (module for layer in layers for module in layer.modules() if "forward" not in vars(module)):
        if (adapter := plain_adapter(module)) is not None:
            yield module, adapted_forward(module, adapter)
        elif module in gated and is_bare(getattr(module.down_proj, "base_layer", module.down_proj)):
            yield module, partial(_gated, module)
        elif is_bare(module) and suits_onednn(module.weight):  # type: ignore[arg-type]
            yield module, partial(_plain, module)


def gated_or_own(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The forward of a norm, or of an MLP that `is_gated`."""
    forward = _gated if hasattr(module, "gate_proj") else type(module).forward
    return forward(module, *args, **kwargs)
