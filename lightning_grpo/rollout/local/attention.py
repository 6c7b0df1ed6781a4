"""Attention over the cache: for a run of tokens as a request is read, and for one token a slot in a step."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_grpo.ops.matmul import float32_bmm
from lightning_grpo.ops.packed_attention import Kernel, Rule, Segment, additive, attend
from lightning_grpo.rollout.local.cache import Cache


class LayerCounter:
    """Numbers the layers of one forward pass. One that borrows an earlier layer's keys and values gets its number."""

    def __init__(self) -> None:
        self._numbers, self._count = WeakIdKeyDictionary(), 0

    def __call__(self, key: Tensor, value: Tensor) -> tuple[int, bool]:
        """The number, and whether it is new."""
        if (number := self._numbers.get(key)) is not None and self._numbers.get(value) == number:
            return number, False
        self._numbers[key] = self._numbers[value] = self._count
        self._count += 1
        return self._count - 1, True


@dataclass
class PromptAttention:
    """For the same span of several prompts."""

    cache: Cache
    entries: Tensor  # [batch]
    span: slice
    layers: LayerCounter = field(default_factory=LayerCounter)

    def __call__(self, kernel: Kernel, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        start, end = self.span.start, self.span.stop
        keys, values = self.cache.table.of_layer(self.layers(key, value)[0], key, value)
        key = key.to(keys.dtype)
        keys[self.entries, :, self.span], values[self.entries, :, self.span] = key, value
        if start:
            key, value = keys[self.entries, :, :end], values[self.entries, :, :end]
        return attend(kernel, rule, query, key, value, Segment(start, (end - start,)))


@dataclass
class PrefixAttention:
    """For what follows the prompt in some requests, such as an episode's last results. Rows are padded on the right."""

    cache: Cache
    spans: dict[int, slice]  # by slot, one for each row
    layers: LayerCounter = field(default_factory=LayerCounter)

    def __call__(self, kernel: Kernel, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layer, (batch, heads, width, _) = self.layers(key, value)[0], query.shape
        stores = self.cache.table.of_layer(layer, key, value), self.cache.own.of_layer(layer, key, value)
        output = value.new_zeros(batch, width, heads, value.shape[3])
        for row, (index, span) in enumerate(self.spans.items()):
            held, count, joined = self.cache.slots[index].prompt, span.stop - span.start, []
            assert held is not None
            for new, table, own in zip((key, value), *stores, strict=True):
                own[index, :, span] = new[row, :, :count]
                joined.append(torch.cat([table[held.entry, :, : len(held.prompt.ids)], own[index, :, : span.stop]], 1))
            segment = Segment(len(held.prompt.ids) + span.start, (count,))
            queries = query[row : row + 1, :, :count]
            output[row, :count] = attend(kernel, rule, queries, joined[0][None], joined[1][None], segment)[0]
        return output


@dataclass
class StepAttention:
    """The slots of a prompt are gathered on a grid of prompts × members, so that a group reads its keys only once."""

    cache: Cache
    widths: tuple[int, int]  # how many tokens of the table and of the slots are looked at
    prompt_length: Tensor  # [slots]
    own_length: Tensor  # [slots]: where the new token goes
    grid: Tensor  # [prompts, members]: a slot, or 0 in an empty cell
    cell: Tensor  # [slots]: prompt × members + member
    layers: LayerCounter = field(default_factory=LayerCounter)
    _indices: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def _bias(self, rule: Rule) -> Tensor:
        if "step" not in rule.masks:
            start = self.prompt_length[:, None]
            now = start + self.own_length[:, None]
            in_prompt, after = (torch.arange(width, device=now.device) for width in self.widths)
            in_prompt, after = in_prompt.expand(len(now), -1), start + after
            exists = torch.cat([in_prompt < start, after <= now], 1)
            allowed = exists & rule.allows(now, torch.cat([in_prompt, after], 1))
            rule.masks["step"] = additive(allowed, torch.float32)[:, None, None]
        return rule.masks["step"]

    def _to_grid_and_back(self, heads: int) -> tuple[Tensor, Tensor]:
        """Indices from slots × heads to prompts × heads × members, and the other way."""
        if heads not in self._indices:
            head, members, cell = torch.arange(heads, device=self.cell.device), self.grid.shape[1], self.cell[:, None]
            there = self.grid[:, None] * heads + head[:, None]
            back = (cell // members * heads + head) * members + cell % members
            self._indices[heads] = there.flatten(), back.flatten()
        return self._indices[heads]

    def __call__(self, kernel: Kernel, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (layer, is_new), (split, width) = self.layers(key, value), self.widths
        (batch, heads, _, size), options = key.shape, kernel.options
        own = [x[:batch] for x in self.cache.own.of_layer(layer, key, value)]
        for stored, new in zip(own, (key, value), strict=True) if is_new else ():
            stored.scatter_(2, self.own_length.view(-1, 1, 1, 1).expand_as(new), new.to(stored.dtype))
        keys, values = (x[:, :, :width].flatten(0, 1) for x in own)
        prompt_keys, prompt_values = (
            x[: len(self.grid), :, :split].flatten(0, 1) for x in self.cache.table.of_layer(layer, key, value)
        )
        query = query.to(keys.dtype).reshape(batch * heads, -1, size)
        there, back = self._to_grid_and_back(heads)

        def on_grid(x: Tensor) -> Tensor:
            return x.index_select(0, there).view(len(prompt_keys), -1, x.shape[2])

        def by_slot(x: Tensor) -> Tensor:
            return x.view(len(there), -1, x.shape[2]).index_select(0, back)

        with torch.autocast(query.device.type, enabled=False):
            scores = [by_slot(float32_bmm(on_grid(query), prompt_keys.mT)), float32_bmm(query, keys.mT)]
            logits, scale = torch.cat(scores, -1).unflatten(0, (batch, heads)), options.get("scaling") or size**-0.5
            del scores
            if kernel.eager and (softcap := options.get("softcap")):
                logits, scale = logits.mul_(scale / softcap).tanh_(), softcap
            logits = torch.add(self._bias(rule), logits, alpha=scale)
            if (sinks := options.get("s_aux")) is not None:
                logits = torch.cat([logits, sinks.view(1, heads, -1, 1).expand(batch, -1, -1, -1)], -1)
            weights = logits.softmax(-1).to(values.dtype).flatten(0, 1)
            mixed = by_slot(torch.bmm(on_grid(weights[..., :split]), prompt_values))
            return mixed.baddbmm_(weights[..., split : split + width], values).view(batch, 1, -1, values.shape[2])
