"""Matmuls by other kernels than torch's default. A fixed rule chooses them, not timing, so that a run repeats."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from lightning_grpo.log import log
from lightning_grpo.ops.precision import bfloat16_cpu_matmuls, matmul_dtype

# Below these, the 50 µs that a call into oneDNN costs are not won back.
MIN_ROWS = 4
MIN_WEIGHTS = 1 << 16
_PACKED_FOR_ROWS = 16
# Once it has found no memory for a kernel's code, it builds no other, and a further try may crash the process.
_onednn_failed = threading.Event()
# Where `mm` and `bmm` can return float32 from half-precision factors.
WIDE_BMM_DEVICES = ("cuda",)
_WIDENED_ENTRIES = 1 << 19  # of a weight at one time, which then stay in a CPU's cache


def _holds(kernel: str, matmul: Callable[[Tensor, Tensor], Tensor], like: Tensor) -> bool:
    """Compares `matmul(x, weight)` with `x @ weight.T` in float32."""
    x, weight = torch.arange(80 * 64, device=like.device).cos().view(80, 64).to(like.dtype).split([16, 64])
    exact = (x.float()[:, None] * weight.float()).sum(-1)
    try:
        fault = None if torch.allclose(matmul(x, weight), exact, atol=1e-3) else "its result is wrong"
    except (RuntimeError, AttributeError, TypeError) as error:
        fault = str(error).split("\n")[0]
    if fault is not None:
        log.warning("Matmuls do without %s, and are slower: %s", kernel, fault)
    return fault is None


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, plus: Tensor | None = None) -> Tensor:
    if not _onednn_failed.is_set():
        try:
            if plus is not None:
                return torch.ops.mkldnn._linear_pointwise.binary(x, plus, weight, bias, "add")
            return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        except RuntimeError as error:
            if "could not create a primitive" not in str(error):
                raise
        _onednn_failed.set()
        log.warning("oneDNN found no memory for a kernel, so from now on matmuls use torch's slower default.")
    product = linear(x, weight.to_dense(), bias)
    return product if plus is None else product + plus


def reorder_for_onednn(weight: Tensor) -> Tensor:
    """A copy in the order in which oneDNN reads it, for a weight that `suits_onednn`."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _PACKED_FOR_ROWS)


@cache
def _has_onednn() -> bool:
    def every_form(x: Tensor, weight: Tensor) -> Tensor:
        twice = _onednn_linear(x, weight, plus=_onednn_linear(x, weight.T.contiguous().T))
        return (twice + _onednn_linear(x, reorder_for_onednn(weight))) / 3

    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    like = torch.empty(0, dtype=torch.float32)
    return x86 and torch.backends.mkldnn.is_available() and _holds("oneDNN", every_form, like)


@cache
def onednn_beats_mkl() -> bool:
    """Whether oneDNN is the faster on weights that are not reordered for it.

    MKL leaves AVX-512 unused on AMD's processors, and there oneDNN is twice as fast. On Intel's, and with AVX2 alone,
    it is level or up to half again as slow.
    """
    is_amd = torch.cpu.get_capabilities().get("sse4a", False)  # no Intel processor has these instructions
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_onednn(weight: Tensor) -> bool:
    """Whether oneDNN can multiply by this weight. On a reordered copy and few rows, it beats MKL on Intel's too."""
    plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.dtype == torch.float32
    return plain and weight.numel() >= MIN_WEIGHTS and _has_onednn() and not _onednn_failed.is_set()


def takes_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether oneDNN can stand in for `linear(x, weight)` here, and is faster."""
    if not x.is_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    is_large = x.numel() >= MIN_ROWS * x.shape[-1]
    return x.dtype == torch.float32 and is_large and onednn_beats_mkl() and suits_onednn(weight)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plus: Tensor | None) -> Tensor:
        ctx.weight = weight  # not saved: a recomputation stops once all is saved, and so can skip its last matmul
        return _onednn_linear(x, weight, bias, plus)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        to_x = _onednn_linear(gradient, ctx.weight.T) if ctx.needs_input_grad[0] else None
        return to_x, None, None, gradient if ctx.needs_input_grad[3] else None


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None, plus: Tensor | None = None) -> Tensor:
    """`linear(x, weight, bias) + plus` where `takes_onednn`. The weight and the bias get no gradient."""
    return _FrozenLinear.apply(x, weight, bias, plus)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` with no gradient, for a weight that is reordered or where `onednn_beats_mkl`."""
    rows = x.numel() // x.shape[-1]
    if not rows:
        return x.new_empty(*x.shape[:-1], weight.shape[0])
    return _onednn_linear(x, weight, bias) if weight.is_mkldnn or rows >= MIN_ROWS else linear(x, weight, bias)


@cache
def _has_wide_bmm(device: torch.device, dtype: torch.dtype) -> bool:
    def matmul(x: Tensor, weight: Tensor) -> Tensor:
        return torch.bmm(x[None], weight.T[None], out_dtype=torch.float32)[0]

    return _holds("a float32 result from bmm", matmul, torch.empty(0, device=device, dtype=dtype))


@cache
def _has_wide_mm(device: torch.device, dtype: torch.dtype) -> bool:
    def both_forms(x: Tensor, weight: Tensor) -> Tensor:
        product = torch.mm(x, weight.T, out_dtype=torch.float32)
        return (product + torch.mm(x, weight.T, out_dtype=torch.float32, out=torch.empty_like(product))) / 2

    return _holds("a float32 result from mm", both_forms, torch.empty(0, device=device, dtype=dtype))


def has_wide_mm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `mm` takes `out_dtype=torch.float32` for half-precision factors here. Autocast must be off."""
    return device.type in WIDE_BMM_DEVICES and _has_wide_mm(device, dtype)


def float32_bmm(a: Tensor, b: Tensor) -> Tensor:
    """`bmm` whose result is not rounded to its factors' half precision. Autocast must be off."""
    if a.dtype != torch.float32 and a.device.type in WIDE_BMM_DEVICES and _has_wide_bmm(a.device, a.dtype):
        return torch.bmm(a, b, out_dtype=torch.float32)
    return torch.bmm(a.float(), b.float())


class TileProducts:
    """Float32 products of some hidden states with one part of a weight after another. Autocast must be off."""

    def __init__(self, hidden: Tensor, columns: int, may_switch_precision: bool) -> None:
        self._widens = hidden.dtype != torch.float32 and not has_wide_mm(hidden.device, hidden.dtype)
        self._switches = may_switch_precision and hidden.is_cpu and hidden.dtype == torch.bfloat16
        self._hidden = hidden.float() if self._widens else hidden
        self._widened = self._hidden.new_empty(columns * self._widens, hidden.shape[1])

    def __call__(self, weight: Tensor, bias: Tensor | None, space: Tensor) -> Tensor:
        """`linear(hidden, weight, bias)`, which may be written into the flat float32 tensor `space`."""
        hidden = self._hidden
        if not self._widens and takes_onednn(hidden, weight):
            return onednn_linear(hidden, weight, bias)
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
        if has_wide_mm(hidden.device, hidden.dtype):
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
    """Around any head: its half-precision `linear` gives float32. Rounded to bf16, a logit of 20 is up to 0.06 off."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is linear else func)(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        dtype = matmul_dtype(input)
        is_plain = type(weight) in (Tensor, torch.nn.Parameter)  # a quantised one has a `linear` of its own
        if dtype.itemsize > 2 or len(weight) < self.vocabulary or not is_plain:
            return linear(input, weight, bias)
        with torch.autocast(input.device.type, enabled=False):
            logits = _WideLinear.apply(input.flatten(0, -2).to(dtype), weight.to(dtype))
        logits = logits.unflatten(0, input.shape[:-1])
        return logits if bias is None else logits + bias.to(dtype)
