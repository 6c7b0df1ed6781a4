"""Attention over a pack, node by node, through the layer's own kernel. It is right for any rule, on any device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.utils.checkpoint import checkpoint

from lightning_grpo.ops.prefix_tree import Node

# No mask, and no head's scores, has more entries than this, so memory stays linear in length.
BLOCK_ENTRIES = 1 << 21
MIN_BLOCK_QUERIES = 128
# Where SDPA has a kernel for a causal pattern with fewer queries than keys.
LOWER_RIGHT_DEVICES = ("cuda",)


@dataclass(frozen=True, slots=True)
class Kernel:
    """One layer's own attention function, with the arguments that the layer passed."""

    function: Callable[..., tuple[Tensor, Any]]
    eager: bool
    options: dict[str, Any]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """[batch, heads, tokens, size] in, [batch, tokens, heads, size] out."""
        return self.function(query, key, value, mask, **self.options)[0]


@dataclass(eq=False)
class MaskRule:
    """The model's own rule for who attends to whom, for one kind of layer in one forward pass."""

    function: Callable[..., Tensor]
    causal: bool  # nothing is laid over causality and the window
    window: int | None
    masks: dict[Any, Tensor] = field(default_factory=dict)  # shared by the layers of this kind

    def is_plain(self, length: int) -> bool:
        return self.causal and (self.window is None or length < self.window)

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Evaluates the rule on two index tensors of two axes that broadcast together."""
        zero = queries.new_zeros((1, 1, 1, 1))
        return self.function(zero, zero, queries[None, None], keys[None, None])[0, 0]

    def slides(self, device: torch.device) -> bool:
        """Whether it is causal with at most a sliding window. Transformers gives chunked attention a window too."""
        window = self.window or 8
        places = torch.tensor([0, 1, window - 1, window, window + 1, 2 * window], device=device)
        distance = places[:, None] - places[None]
        expected = (distance >= 0) & (distance < (self.window or math.inf))
        return bool((self.allows(places[:, None], places[None]) == expected).all())


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)


@dataclass(frozen=True, slots=True)
class Segment:
    """Completions side by side that each continue the same `prefix` tokens."""

    prefix: int
    lengths: tuple[int, ...]
    start: int = field(default=0, compare=False)  # of that prefix in the pass, by which a rule finds its images

    def mask(self, rule: MaskRule, queries: slice, keys: slice, like: Tensor) -> Tensor:
        """The model's rule at the positions that the tokens would have alone, cut between siblings."""
        counts = (self.prefix, *self.lengths)
        steps = [torch.arange(n, device=like.device) for n in counts]
        position = torch.cat([step + (self.prefix if i else 0) for i, step in enumerate(steps)])
        position += 0 if rule.causal else self.start
        owner = torch.cat([torch.full_like(step, i) for i, step in enumerate(steps)])
        related = (owner[None, keys] == 0) | (owner[None, keys] == owner[queries, None])
        return additive(related & rule.allows(position[queries, None], position[None, keys]), like.dtype)[None, None]


def _lower_right(queries: int, keys: int) -> CausalBias:
    """Torch's `causal_lower_right` allocates queries × keys floats on the host, and fails under a dispatch mode."""
    bias = Tensor._make_subclass(CausalBias, torch.empty(0))
    CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, queries, keys)
    return bias


def attend(kernel: Kernel, rule: MaskRule, query: Tensor, key: Tensor, value: Tensor, segment: Segment) -> Tensor:
    """`key` and `value` cover the prefix and the segment, `query` only the segment."""
    prefix = segment.prefix
    total = key.shape[2]
    single = len(segment.lengths) == 1
    if single and not kernel.eager and rule.is_plain(total):
        if prefix == 0 or query.shape[2] == 1:  # a lone last token sees every key
            return kernel(query, key, value, None)
        if query.device.type in LOWER_RIGHT_DEVICES:
            # Autocast does not reach this kernel, and rotary embeddings may have widened the queries and keys.
            query = query.to(value.dtype)
            key = key.to(value.dtype)
            return kernel(query, key, value, _lower_right(total - prefix, total))

    step = max(MIN_BLOCK_QUERIES, BLOCK_ENTRIES // total)
    if (total - prefix) * total <= BLOCK_ENTRIES:
        if (kind := (segment, rule.causal or segment.start, query.dtype)) not in rule.masks:
            rule.masks[kind] = segment.mask(rule, slice(prefix, total), slice(total), query)
        return kernel(query, key, value, rule.masks[kind])

    def block(start: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        end = start + query.shape[2]
        first = max(0, start - rule.window) if single and rule.causal and rule.window else 0
        keys = slice(first, end if rule.causal else total)
        return kernel(query, key[:, :, keys], value[:, :, keys], segment.mask(rule, slice(start, end), keys, query))

    run = partial(checkpoint, block, use_reentrant=False) if torch.is_grad_enabled() else block
    return torch.cat([run(prefix + i * step, part, key, value) for i, part in enumerate(query.split(step, 2))], 1)


class PackedAttention:
    """The handler for a pack with these nodes."""

    def __init__(self, nodes: Sequence[Node], merge: bool) -> None:
        parents = {node.ancestors[-1] for node in nodes if node.ancestors}
        self.runs: list[list[Node]] = []
        for node in nodes:
            # Short completions go together: that wastes a few scores, and saves copies of the prefix's keys.
            run = self.runs[-1] if self.runs else []
            prefix = node.prefix
            siblings = run and prefix and run[0].ancestors == node.ancestors and not parents & {run[0], node}
            room = max(MIN_BLOCK_QUERIES, min(prefix // 2, BLOCK_ENTRIES // (2 * prefix))) if merge and siblings else 0
            if sum(other.length for other in run) + node.length > room:
                self.runs.append([])
            self.runs[-1].append(node)
        self.segments = [
            Segment(run[0].prefix, tuple(node.length for node in run), (*run[0].ancestors, run[0])[0].start)
            for run in self.runs
        ]

    @property
    def copied_keys(self) -> int:
        return sum(part.prefix + sum(part.lengths) for part in self.segments if part.prefix)

    def stored_scores(self, eager: bool) -> int:
        """How many scores each head stores, if the kernel stores them. Only SDPA takes a whole prompt in one call."""
        total = 0
        for segment in self.segments:
            queries = sum(segment.lengths)
            scores = queries * (segment.prefix + queries)
            total += min(scores, BLOCK_ENTRIES) if eager or segment.prefix else scores
        return total

    def __call__(self, kernel: Kernel, rule: MaskRule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if len(self.segments) == 1:
            return attend(kernel, rule, query, key, value, self.segments[0])
        sizes = [sum(segment.lengths) for segment in self.segments]
        parts = zip(*(x.split(sizes, 2) for x in (query, key, value)), strict=True)
        own = dict(zip((run[0] for run in self.runs), parts, strict=True))
        outputs = []
        for (node, (q, k, v)), segment in zip(own.items(), self.segments, strict=True):
            if node.ancestors:
                k, v = (torch.cat([own[one][which] for one in (*node.ancestors, node)], 2) for which in (1, 2))
            outputs.append(attend(kernel, rule, q, k, v, segment))
        return torch.cat(outputs, 1)
