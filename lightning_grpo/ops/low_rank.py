"""A frozen linear layer with a low-rank adapter, for a compiled graph."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("lightning_grpo::sum_of_products", mutates_args=())
def sum_of_products(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """`a @ b + c @ d`. The second matmul adds onto the first, where the compiler would store both and read both."""
    return torch.mm(a, b).addmm_(c, d)


@sum_of_products.register_fake
def _(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        low = x @ down.T
        ctx.save_for_backward(x, weight, down, up, low)
        return sum_of_products(low, up.T, x, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, low = ctx.saved_tensors
        to_low = gradient @ up
        return sum_of_products(to_low, down, gradient, weight), None, to_low.T @ x, gradient.T @ low


def adapted_linear(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """`x @ (weight + up @ down).T` for [tokens, size]. `weight` gets no gradient.

    In each direction the adapter reads its input once and writes its output once, and each of its two gradients reads
    one activation.
    """
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    return _AdaptedLinear.apply(x.to(dtype), weight.to(dtype), down.to(dtype), up.to(dtype))
