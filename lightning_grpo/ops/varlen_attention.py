"""Attention over a whole pack in one call, on devices that have flash attention for sequences of many lengths."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_grpo.ops.packed_attention import Kernel, MaskRule, PackedAttention
from lightning_grpo.ops.prefix_tree import Node
from lightning_grpo.ops.transfer import send

VARLEN_DEVICES = ("cuda",)
VARLEN_DTYPES = (torch.bfloat16, torch.float16)
_BEYOND_THE_KERNEL = ("softcap", "s_aux", "position_bias")


@cache
def _kernel() -> tuple[Any, dict[str, bool]]:
    from torch.nn.attention.varlen import varlen_attn

    # Torch 2.11 takes grouped heads unasked.
    return varlen_attn, {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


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
    query_ends: Tensor  # [nodes + 1], int32, from 0
    key_ends: Tensor
    longest: tuple[int, int]  # queries, keys


def _plan(nodes: Sequence[Node], window: int | None, device: torch.device) -> _Plan:
    keys = [np.concatenate([np.arange(n.start, n.start + n.length) for n in (*node.ancestors, node)]) for node in nodes]
    if window is not None:  # its first token sees no further back
        keys = [places[-(node.length + window - 1) :] for node, places in zip(nodes, keys, strict=True)]
    lengths = np.array([[0, *(node.length for node in nodes)], [0, *map(len, keys)]])
    ends = send(torch.from_numpy(lengths.cumsum(1).astype(np.int32)), device)
    shares = any(node.ancestors for node in nodes)
    places = send(torch.from_numpy(np.concatenate(keys)), device) if shares else None
    return _Plan(places, ends[0], ends[1], (int(lengths[0].max()), int(lengths[1].max())))


def _gathered_again(sources: dict[int, Tensor], places: Tensor) -> Any:
    """Saves the pack's keys in place of their gathered copy, which has a prompt's once for every completion."""

    def save(tensor: Tensor) -> tuple[Tensor, bool]:
        source = sources.get(tensor.data_ptr())
        return (tensor if source is None else source).detach(), source is not None

    return torch.autograd.graph.saved_tensors_hooks(save, lambda s: s[0].index_select(0, places) if s[1] else s[0])


class VarlenAttention:
    """The handler for a pack with these nodes. A layer that the kernel cannot serve goes to `fallback`."""

    def __init__(self, nodes: Sequence[Node], fallback: PackedAttention, recomputed: bool) -> None:
        self.nodes = nodes
        self.fallback = fallback
        self.recomputed = recomputed  # the layers save nothing anyway, by hooks that ours would displace
        self._plans: dict[int | None, _Plan] = {}  # by window

    @property
    def copied_keys(self) -> int:
        shares = any(node.ancestors for node in self.nodes)
        return sum(node.prefix + node.length for node in self.nodes) if shares else 0

    def __call__(self, kernel: Kernel, rule: MaskRule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if obstacle(kernel, rule, query, value):
            return self.fallback(kernel, rule, query, key, value)
        if rule.window not in self._plans:
            self._plans[rule.window] = _plan(self.nodes, rule.window, query.device)
        plan = self._plans[rule.window]
        attention, options = _kernel()
        # Autocast does not reach this kernel, and rotary embeddings may have widened the queries and keys.
        query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
        saving = nullcontext()
        if plan.keys is not None:
            sources = key.detach(), value.detach()
            key = key.index_select(0, plan.keys)
            value = value.index_select(0, plan.keys)
            if torch.is_grad_enabled() and not self.recomputed:
                saving = _gathered_again({key.data_ptr(): sources[0], value.data_ptr(): sources[1]}, plan.keys)
        pattern = {"scale": kernel.options.get("scaling"), "window_size": (rule.window - 1 if rule.window else -1, 0)}
        with saving:
            output = attention(query, key, value, plan.query_ends, plan.key_ends, *plan.longest, **pattern, **options)
        return output[None]
