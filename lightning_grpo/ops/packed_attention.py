"""Attention over one row in which each prompt is followed by all of its completions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.utils.checkpoint import checkpoint

from lightning_grpo.model.attention import Kernel, Rule, additive

# No mask, and no head's scores, has more entries than this, so memory stays linear in length.
BLOCK_ENTRIES = 1 << 21
MIN_BLOCK_QUERIES = 128
# Where SDPA has a kernel for a causal pattern with fewer queries than keys.
LOWER_RIGHT_DEVICES = ("cuda",)


@dataclass(frozen=True, slots=True)
class Branches:
    """Sequences side by side that each continue the same `trunk` tokens."""

    trunk: int
    lengths: tuple[int, ...]

    def mask(self, rule: Rule, queries: slice, keys: slice, like: Tensor) -> Tensor:
        """The model's rule at the positions that the tokens would have alone, cut between siblings."""
        counts = (self.trunk, *self.lengths)
        steps = [torch.arange(n, device=like.device) for n in counts]
        position = torch.cat([step + (self.trunk if i else 0) for i, step in enumerate(steps)])
        owner = torch.cat([torch.full_like(step, i) for i, step in enumerate(steps)])
        related = (owner[None, keys] == 0) | (owner[None, keys] == owner[queries, None])
        return additive(related & rule.allows(position[queries, None], position[None, keys]), like.dtype)[None, None]


def _lower_right(queries: int, keys: int) -> CausalBias:
    """Torch's `causal_lower_right` allocates queries × keys floats on the host, and fails under a dispatch mode."""
    bias = Tensor._make_subclass(CausalBias, torch.empty(0))
    CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, queries, keys)
    return bias


def attend(kernel: Kernel, rule: Rule, query: Tensor, key: Tensor, value: Tensor, branches: Branches) -> Tensor:
    """`key` and `value` cover the trunk and the branches, `query` only the branches."""
    trunk, total = branches.trunk, key.shape[2]
    single = len(branches.lengths) == 1
    if single and not kernel.eager and rule.is_plain(total):
        if trunk == 0 or query.shape[2] == 1:  # a lone last token sees every key
            return kernel(query, key, value, None)
        if query.device.type in LOWER_RIGHT_DEVICES:
            # Autocast does not reach this kernel, and rotary embeddings may have widened the queries and keys.
            query, key = query.to(value.dtype), key.to(value.dtype)
            return kernel(query, key, value, _lower_right(total - trunk, total))

    step = max(MIN_BLOCK_QUERIES, BLOCK_ENTRIES // total)
    if (total - trunk) * total <= BLOCK_ENTRIES:
        if branches not in rule.masks:
            rule.masks[branches] = branches.mask(rule, slice(trunk, total), slice(total), query)
        return kernel(query, key, value, rule.masks[branches])

    def block(start: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        end = start + query.shape[2]
        first = max(0, start - rule.window) if single and rule.causal and rule.window else 0
        keys = slice(first, end if rule.causal else total)
        return kernel(query, key[:, :, keys], value[:, :, keys], branches.mask(rule, slice(start, end), keys, query))

    run = partial(checkpoint, block, use_reentrant=False) if torch.is_grad_enabled() else block
    return torch.cat([run(trunk + i * step, part, key, value) for i, part in enumerate(query.split(step, 2))], 1)


class TreeAttention:
    """The handler for a row of groups, each given as its prompt's length and its completions' lengths."""

    def __init__(self, groups: Sequence[tuple[int, Sequence[int]]], merge: bool) -> None:
        self.segments: list[Branches] = []
        for prompt, completions in groups:
            if len(completions) == 1:  # nothing to share: one ordinary sequence
                self.segments.append(Branches(0, (prompt + completions[0],)))
                continue
            self.segments.append(Branches(0, (prompt,)))
            # Short completions go together: that wastes a few scores, and saves copies of the prompt's keys.
            room = max(MIN_BLOCK_QUERIES, min(prompt // 2, BLOCK_ENTRIES // (2 * prompt))) if merge else 0
            runs: list[list[int]] = []
            for length in completions:
                if not runs or sum(runs[-1]) + length > room:
                    runs.append([])
                runs[-1].append(length)
            self.segments += [Branches(prompt, tuple(run)) for run in runs]

    def __call__(self, kernel: Kernel, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if len(self.segments) == 1:
            return attend(kernel, rule, query, key, value, self.segments[0])
        sizes = [sum(segment.lengths) for segment in self.segments]
        outputs = []
        for segment, q, k, v in zip(self.segments, *(x.split(sizes, 2) for x in (query, key, value)), strict=True):
            if segment.trunk == 0:
                prompt_key, prompt_value = k, v
            else:
                k, v = torch.cat([prompt_key, k], 2), torch.cat([prompt_value, v], 2)
            outputs.append(attend(kernel, rule, q, k, v, segment))
        return torch.cat(outputs, 1)
