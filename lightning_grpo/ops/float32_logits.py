"""Float32 logits from half-precision factors. Rounded to bf16, a logit near 20 is up to 0.06 off."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from lightning_grpo.ops import matmul
from lightning_grpo.ops.precision import bfloat16_cpu_matmuls

_WIDENED_ENTRIES = 1 << 19  # of a weight at one time, which then stay in a CPU's cache


def tile_product(hidden: Tensor, weight: Tensor, out: Tensor, may_switch_precision: bool) -> Tensor:
    """`hidden @ weight.T` into the float32 tensor `out`. Autocast must be off."""
    if matmul.has_wide_mm(hidden.device, hidden.dtype):
        return torch.mm(hidden, weight.T, out_dtype=torch.float32, out=out)
    is_lossless = hidden.is_cpu and hidden.dtype == torch.bfloat16
    with bfloat16_cpu_matmuls() if is_lossless and may_switch_precision else nullcontext():
        return torch.mm(hidden.float(), weight.float().T, out=out)


class _WideLinear(torch.autograd.Function):
    """`hidden @ weight.T` in float32. The gradients are products in half precision, as a plain layer's are."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        if matmul.has_wide_mm(hidden.device, hidden.dtype):
            return torch.mm(hidden, weight.T, out_dtype=torch.float32)
        wide = hidden.float()
        logits = wide.new_empty(len(hidden), len(weight))
        step = max(1, _WIDENED_ENTRIES // weight.shape[1])
        for part, out in zip(weight.split(step), logits.split(step, 1), strict=True):
            out.copy_(wide @ part.float().T)
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        gradient = gradient.to(hidden.dtype)
        to_hidden = gradient @ weight if ctx.needs_input_grad[0] else None
        to_weight = gradient.T @ hidden if ctx.needs_input_grad[1] else None
        return to_hidden, to_weight


class Float32Logits(TorchFunctionMode):
    """Around a head of any kind: a half-precision `linear` onto the vocabulary gives float32."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is linear else func)(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        device = input.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype
        is_plain = type(weight) in (Tensor, torch.nn.Parameter)  # a quantised one has a `linear` of its own
        if dtype.itemsize > 2 or len(weight) < self.vocabulary or not is_plain:
            return linear(input, weight, bias)
        with torch.autocast(device, enabled=False):
            logits = _WideLinear.apply(input.flatten(0, -2).to(dtype), weight.to(dtype))
        logits = logits.unflatten(0, input.shape[:-1])
        return logits if bias is None else logits + bias.float()
