"""Low-rank adapters: folded into a copy of their weight, or for a compiled graph beside frozen layers with one input.

The host pays for each call, so all those products are one operator in each direction, and that of the plainest kind.
"""

from typing import Any

import torch
from torch import Tensor

_CHUNK = 1 << 24  # entries that exist in float32 at one time
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32's fraction
Tensors = list[Tensor]
_library = torch.library.Library("lightning_grpo", "FRAGMENT")
_operators = torch.ops.lightning_grpo
_FACTORS = "Tensor x, Tensor down, Tensor[] ups, Tensor[] weights, float[] scales"
_library.define(f"adapted_products({_FACTORS}) -> Tensor[]")
_library.define(f"adapted_products_backward(Tensor[] gradients, Tensor low, {_FACTORS}) -> Tensor[]")


def round_at_random(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> None:
    """Moves each float32 value to one of its two neighbours in `dtype`, the likelier the nearer. The mean is kept."""
    step = 1 << _DROPPED_BITS[dtype]
    bits = exact.view(torch.int32)
    bits += torch.empty_like(bits).random_(step, generator=generator)
    bits &= -step


def fold(target: Tensor, weight: Tensor, up: Tensor, down: Tensor, generator: torch.Generator | None) -> None:
    """Writes `weight + up @ down`, for one matrix or a stack of them.

    In half precision, rounding to the nearest would lose most of a small update. So that takes a `generator`.
    """
    rows = max(1, _CHUNK // weight[0].numel())
    for start in range(0, len(weight), rows):
        part = slice(start, start + rows)
        exact = up[part].float() @ (down if down.ndim == 2 else down[part]).float()
        exact += weight[part]
        if generator is not None and target.dtype in _DROPPED_BITS:
            round_at_random(exact, target.dtype, generator)
        target[part] = exact


def _scaled(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1]).addmm_(a, b, beta=0, alpha=scale)


def _forward(x: Tensor, down: Tensor, ups: Tensors, weights: Tensors, scales: list[float]) -> list[Tensor]:
    """The adapters' first product, and then each output. The large matmul adds onto the thin one."""
    low = x @ down.T
    parts = zip(low.split([up.shape[1] for up in ups], 1), ups, weights, scales, strict=True)
    return [low, *(_scaled(own, up.T, scale).addmm_(x, weight.T) for own, up, weight, scale in parts)]


def _backward(
    gradients: Tensors, low: Tensor, x: Tensor, down: Tensor, ups: Tensors, weights: Tensors, scales: list[float]
) -> Tensors:
    """The gradients of `x`, of `down` and of each of `ups`."""
    ranks = [up.shape[1] for up in ups]
    to_low = torch.empty_like(low)
    for own, gradient, up, scale in zip(to_low.split(ranks, 1), gradients, ups, scales, strict=True):
        own.addmm_(gradient, up, beta=0, alpha=scale)
    to_x = to_low @ down
    for gradient, weight in zip(gradients, weights, strict=True):
        to_x.addmm_(gradient, weight)
    parts = zip(gradients, low.split(ranks, 1), scales, strict=True)
    return [to_x, to_low.T @ x, *(_scaled(gradient.T, own, scale) for gradient, own, scale in parts)]


_library.impl("adapted_products", _forward, "CompositeExplicitAutograd")
_library.impl("adapted_products_backward", _backward, "CompositeExplicitAutograd")


class _AdaptedProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scales: list[float], x: Tensor, down: Tensor, *ups_and_weights: Tensor) -> tuple[Tensor, ...]:
        ups, weights = list(ups_and_weights[: len(scales)]), list(ups_and_weights[len(scales) :])
        low, *outputs = _operators.adapted_products(x, down, ups, weights, scales)
        ctx.scales = scales
        ctx.save_for_backward(low, x, down, *ups_and_weights)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        low, x, down, *ups_and_weights = ctx.saved_tensors
        ups, weights = ups_and_weights[: len(gradients)], ups_and_weights[len(gradients) :]
        found = _operators.adapted_products_backward(list(gradients), low, x, down, ups, weights, ctx.scales)
        return None, *found, *[None] * len(weights)


def adapted_products(
    x: Tensor, down: Tensor, ups: Tensors, weights: Tensors, scales: list[float]
) -> tuple[Tensor, ...]:
    """For each layer, `x @ (weight + scale * up @ its rows of down).T`. All are of one dtype, and `x` has two axes.

    The weights get no gradient.
    """
    if not (torch.is_grad_enabled() and (x.requires_grad or down.requires_grad)):
        return tuple(_operators.adapted_products(x, down, ups, weights, scales)[1:])
    return _AdaptedProducts.apply(scales, x, down, *ups, *weights)
