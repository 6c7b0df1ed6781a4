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


class TileProducts:
    """Float32 products of some hidden states with one part of a weight after another. Autocast must be off."""

    def __init__(self, hidden: Tensor, columns: int, may_switch_precision: bool) -> None:
        self._widens = hidden.dtype != torch.float32 and not matmul.has_wide_mm(hidden.device, hidden.dtype)
        self._switches = may_switch_precision and hidden.is_cpu and hidden.dtype == torch.bfloat16
        self._hidden = hidden.float() if self._widens else hidden
        self._widened = self._hidden.new_empty(columns * self._widens, hidden.shape[1])

    def __call__(self, weight: Tensor, bias: Tensor | None, space: Tensor) -> Tensor:
        """`linear(hidden, weight, bias)`, which may be written into the flat float32 tensor `space`."""
        hidden = self._hidden
        if not self._widens and matmul.takes_onednn(hidden, weight):
            return matmul.onednn_linear(hidden, weight, bias)
        out = space[: len(hidden) * len(weight)].view(len(hidden), len(weight))
        if hidden.dtype != torch.float32:
            torch.mm(hidden, weight.T, out_dtype=torch.float32, out=out)
        else:
            wide = self._widened[: len(weight)].copy_(weight) if self._widens else weight
            with bfloat16_cpu_matmuls() if self._switches else nullcontext():  # which rounds such factors no further
                torch.mm(hidden, wide.T, out=out)
        return (out if bias is None else out.add_(bias)).detach()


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
        return logits if bias is None else logits + bias.to(dtype)
