"""Attention over a whole pack in one call, on devices that have flash attention for sequences of many lengths."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_grpo.ops.devices import send
from lightning_grpo.ops.packed_attention import Kernel, MaskRule, PackedAttention
from lightning_grpo.ops.prefix_tree import Node

VARLEN_DEVICES = ("cuda",)
VARLEN_DTYPES = (torch.bfloat16, torch.float16)
_BEYOND_THE_KERNEL = ("softcap", "s_aux", "position_bias")


@cache
def _kernel() -> Callable[..., tuple[Tensor, Tensor]]:
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    options: dict[str, Any] = {"return_aux": AuxRequest(lse=True)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 takes grouped heads unasked
        options["enable_gqa"] = True
    return partial(varlen_attn, **options)  # type: ignore[return-value]


def obstacle(kernel: Kernel, rule: MaskRule, query: Tensor, value: Tensor) -> str | None:
    """Why the kernel cannot do this layer's work."""
    if kernel.eager or any(kernel.options.get(name) is not None for name in _BEYOND_THE_KERNEL):
        return "the kernel has no softcap, sinks or bias, and cannot stand in for eager attention"
    if value.dtype not in VARLEN_DTYPES:
        return "the kernel needs half precision"
    if query.shape[3] != value.shape[3] or query.shape[3] % 8 or query.shape[3] > 256:
        return "the kernel needs one head size, a multiple of 8 up to 256"
    return None if rule.causal else "its mask is not causal"


@dataclass(frozen=True, slots=True)
class _Plan:
    """Each node is a sequence to the kernel, whose keys are its ancestors' and then its own."""

    keys: Tensor | None  # places in the pack; None where no node has an ancestor
    extents: tuple[Tensor, Tensor, int, int]  # of queries and of keys: their ends from 0, in int32, and their longest


def _plan(nodes: Sequence[Node], window: int | None, device: torch.device) -> _Plan:
    keys = [np.concatenate([np.arange(n.start, n.start + n.length) for n in (*node.ancestors, node)]) for node in nodes]
    if window is not None:  # its first token sees no further back
        keys = [places[-(node.length + window - 1) :] for node, places in zip(nodes, keys, strict=True)]
    lengths = np.array([[0, *(node.length for node in nodes)], [0, *map(len, keys)]])
    ends = send(torch.from_numpy(lengths.cumsum(1).astype(np.int32)), device)
    shares = any(node.ancestors for node in nodes)
    places = send(torch.from_numpy(np.concatenate(keys)), device) if shares else None
    return _Plan(places, (ends[0], ends[1], int(lengths[0].max()), int(lengths[1].max())))


@dataclass(frozen=True, slots=True)
class Flash:
    """One layer's call of the kernel, on [tokens, heads, size].

    A gathered copy of the keys has a prompt's once for every completion, so each direction makes its own.
    """

    plan: _Plan
    scale: float | None
    window: tuple[int, int]  # how far a query sees to the left and to the right; -1 for no limit

    def _gathered(self, x: Tensor) -> Tensor:
        return x if self.plan.keys is None else x.index_select(0, self.plan.keys)

    def _summed(self, gradient: Tensor, like: Tensor) -> Tensor:
        return gradient if self.plan.keys is None else torch.zeros_like(like).index_add_(0, self.plan.keys, gradient)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the log of each softmax's sum as [heads, tokens]."""
        inputs = query, self._gathered(key), self._gathered(value)
        return _kernel()(*inputs, *self.plan.extents, scale=self.scale, window_size=self.window)

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        inputs = query, self._gathered(key), self._gathered(value)
        is_causal = self.window == (-1, 0)
        dropout_state = torch.zeros(2, dtype=torch.uint64, device=query.device)
        options = is_causal, dropout_state, self.scale, list(self.window)
        to_query, to_key, to_value = torch.ops.torch_attn._varlen_attn_backward(
            gradient, *inputs, output, log_sums, *self.plan.extents, *options
        )
        del inputs
        return to_query, self._summed(to_key, key), self._summed(to_value, value)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flash: Flash, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, log_sums = flash.forward(query, key, value)
        ctx.flash = flash
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.flash.backward(gradient, *ctx.saved_tensors)


class VarlenAttention:
    """The handler for a pack with these nodes. A layer that the kernel cannot serve goes to `fallback`."""

    def __init__(self, nodes: Sequence[Node], fallback: PackedAttention) -> None:
        self.nodes = nodes
        self.fallback = fallback
        self._plans: dict[int | None, _Plan] = {}  # by window

    @property
    def copied_keys(self) -> int:
        shares = any(node.ancestors for node in self.nodes)
        return sum(node.prefix + node.length for node in self.nodes) if shares else 0

    def flash(self, kernel: Kernel, rule: MaskRule, query: Tensor, value: Tensor) -> Flash | None:
        """None for a layer that the kernel cannot serve."""
        if obstacle(kernel, rule, query, value):
            return None
        if rule.window not in self._plans:
            self._plans[rule.window] = _plan(self.nodes, rule.window, query.device)
        left = rule.window - 1 if rule.window else -1
        return Flash(self._plans[rule.window], kernel.options.get("scaling"), (left, 0))

    def __call__(self, kernel: Kernel, rule: MaskRule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        flash = self.flash(kernel, rule, query, value)
        if flash is None:
            return self.fallback(kernel, rule, query, key, value)
        return _Differentiable.apply(flash, *tokens_first(query, key, value))[None]


def tokens_first(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """From [1, heads, tokens, size] to [tokens, heads, size], in the value's dtype."""
    # Autocast does not reach the kernel, and rotary embeddings may have widened the queries and keys.
    return [x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value)]
