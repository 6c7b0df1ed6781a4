"""Gives each sequence the experts of its context, including the part that came from the cache and was not read."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_grpo.records import UNKNOWN_EXPERT
from lightning_grpo.rollout.local.scheduler import Read
from lightning_grpo.rollout.local.sequence import Sequence


@dataclass(eq=False)
class _Page:
    experts: Tensor | None = None
    children: dict[Hashable, "_Page"] = field(default_factory=dict)


class PageRoutes:
    """The experts of the full pages of tokens that a batch has seen, on the host, as a tree of prefixes."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._root = _Page()

    def _pages(self, sequence: Sequence, tokens: int) -> Iterator[tuple[slice, _Page]]:
        prompt = sequence.request.prompt
        ids = sequence.request.ids + sequence.ids
        page = self._root.children.setdefault(None if prompt.images is None else prompt, _Page())
        for end in range(self._page_size, tokens + 1, self._page_size):
            span = slice(end - self._page_size, end)
            page = page.children.setdefault(tuple(ids[span]), _Page())
            yield span, page

    def after_read(self, read: Read, fresh: Tensor) -> None:
        """`fresh` are the experts of the tokens from `read.start` on. A paused row keeps those that it has."""
        cached = fresh.new_full((read.start, *fresh.shape[1:]), UNKNOWN_EXPERT)
        experts = torch.cat([cached, fresh])
        for span, page in self._pages(read.slots[0].sequence, len(experts)):
            if span.stop > read.start:
                page.experts = experts[span]
            elif page.experts is not None:
                experts[span] = page.experts
        for slot in read.slots:
            slot.sequence.experts.append(experts[sum(map(len, slot.sequence.experts)) :])

    def after_end(self, sequence: Sequence) -> None:
        """For a later turn, which goes on from this sequence's pages."""
        experts = torch.cat(sequence.experts)
        for span, page in self._pages(sequence, len(experts)):
            if page.experts is None:
                page.experts = experts[span].clone()
