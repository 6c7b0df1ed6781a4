"""Decoding with one copy of each prompt's keys and values, for models whose tokens meet only in attention."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_grpo.policy.attention import ROUTED, Kernel, Rule, additive
from lightning_grpo.policy.network import Network
from lightning_grpo.policy.tree import Branches, attend
from lightning_grpo.rollout.local.decoders import Decoder, prefill_spans
from lightning_grpo.rollout.local.sampler import Draft, Pick

Pair = tuple[Tensor, Tensor]  # keys and values

GROWTH = 128  # tokens of room added to the completions' cache at a time


@dataclass(eq=False)
class _Trunk:
    """A prompt that has been read."""

    length: int
    next_position: Tensor  # [axes]
    layers: list[Pair]  # each [1, heads, length, size]


class _Prefill:
    """The attention handler for one slice of a prompt. Layers are told apart by the order of their calls."""

    def __init__(self, trunk: _Trunk, span: slice) -> None:
        self.trunk, self.span, self.layer = trunk, span, 0

    def __call__(self, kernel: Kernel, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        start, end = self.span.start, self.span.stop
        if start == 0:
            room = (0, 0, 0, self.trunk.length - end)
            self.trunk.layers.append((pad(key.to(value.dtype), room), pad(value, room)))
        keys, values = self.trunk.layers[self.layer]
        if start > 0:
            keys[:, :, self.span], values[:, :, self.span] = key, value
        self.layer += 1
        return attend(kernel, rule, query, keys[:, :, :end], values[:, :, :end], Branches(start, (end - start,)))


class _Batch:
    """The rows being decoded, their caches, and the attention handler for one step of them."""

    def __init__(self, slots: int, longest: int, device: torch.device) -> None:
        self.slots, self.longest, self.device = slots, longest, device
        self.rows: list[tuple[Draft, _Trunk]] = []
        self.trunks: list[_Trunk] = []
        self.shared: list[Pair] = []  # each [prompts, heads, longest prompt, size]
        self.own: list[Pair] = []  # each [slots, heads, room, size]

    def drop_finished(self) -> None:
        """Rows from the end fill the holes, so only their keys are copied."""
        count = sum(not draft.done for draft, _ in self.rows)
        holes = [i for i in range(count) if self.rows[i][0].done]
        movers = [i for i in range(count, len(self.rows)) if not self.rows[i][0].done]
        if holes:
            to, source = torch.tensor([holes, movers], device=self.device)
            for cache in (cache for pair in self.own for cache in pair):
                cache[to, :, : self.width] = cache[source, :, : self.width]
        for hole, mover in zip(holes, movers, strict=True):
            self.rows[hole] = self.rows[mover]
        del self.rows[count:]

    def _stack_trunks(self, trunks: list[_Trunk]) -> None:
        width = max(trunk.length for trunk in trunks)
        self.trunks, self.shared = trunks, []
        for layer in range(len(trunks[0].layers)):
            keys, values = (
                torch.cat([pad(trunk.layers[layer][side], (0, 0, 0, width - trunk.length)) for trunk in trunks])
                for side in (0, 1)
            )
            self.shared.append((keys, values))
            for i, trunk in enumerate(trunks):  # views, so that each layer's older copy is freed at once
                trunk.layers[layer] = keys[i : i + 1, :, : trunk.length], values[i : i + 1, :, : trunk.length]

    def begin_step(self) -> tuple[Tensor, Tensor]:
        """Lays the rows out on a grid of prompts × members. Returns their last tokens and those tokens' positions."""
        live = list(dict.fromkeys(trunk for _, trunk in self.rows))
        if not set(live) <= set(self.trunks) or 2 * len(live) <= len(self.trunks):
            self._stack_trunks(live)
        members: dict[_Trunk, list[int]] = {trunk: [] for trunk in self.trunks}
        number = {trunk: i for i, trunk in enumerate(self.trunks)}
        facts = []
        for row, (draft, trunk) in enumerate(self.rows):
            facts.append((row, draft.ids[-1], len(draft.ids) - 1, trunk.length, number[trunk], len(members[trunk])))
            members[trunk].append(row)
        most = max(map(len, members.values()))
        self.grid = torch.tensor([rows + [0] * (most - len(rows)) for rows in members.values()], device=self.device)
        self.row, tokens, self.age, self.trunk_length, self.trunk, self.member = torch.tensor(
            facts, device=self.device
        ).T
        self.width, self.layer = max(len(draft.ids) for draft, _ in self.rows), 0
        positions = torch.stack([trunk.next_position for _, trunk in self.rows], -1).to(self.device) + self.age
        return tokens[:, None], positions[..., None]

    def _store(self, key: Tensor, value: Tensor) -> Pair:
        if self.layer == len(self.own):
            self.own.append(tuple(value.new_zeros(self.slots, x.shape[1], 0, x.shape[3]) for x in (key, value)))  # type: ignore[arg-type]
        keys, values = self.own[self.layer]
        if (room := keys.shape[2]) < self.width:
            more = (0, 0, 0, min(max(GROWTH, room // 4), self.longest - room))
            self.own[self.layer] = keys, values = pad(keys, more), pad(values, more)
        keys[self.row, :, self.age], values[self.row, :, self.age] = key[:, :, 0].to(keys.dtype), value[:, :, 0]
        return keys[: len(key), :, : self.width], values[: len(key), :, : self.width]

    def _bias(self, rule: Rule, prompt_width: int) -> Tensor:
        if not rule.masks:
            start, now = self.trunk_length[:, None], (self.trunk_length + self.age)[:, None]
            in_prompt = torch.arange(prompt_width, device=self.device).expand(len(now), -1)
            after = start + torch.arange(self.width, device=self.device)
            exists = torch.cat([in_prompt < start, after <= now], 1)
            allowed = exists & rule.allows(now, torch.cat([in_prompt, after], 1))
            rule.masks["step"] = additive(allowed, torch.float32)[:, None, None]
        return rule.masks["step"]

    def _by_prompt(self, rows: Tensor, shared: Tensor) -> Tensor:
        """Multiplies each row [heads, queries, n] by its prompt's [heads, n, m], which a group reads only once."""
        grouped = rows[self.grid].transpose(1, 2)
        return (grouped.flatten(2, 3) @ shared).unflatten(2, grouped.shape[2:4])[self.trunk, :, self.member]

    def __call__(self, kernel: Kernel, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (prompt_keys, prompt_values), (keys, values) = self.shared[self.layer], self._store(key, value)
        self.layer += 1
        rows, heads, _, size = query.shape
        options: dict[str, Any] = kernel.options
        query = (query * (options.get("scaling") or size**-0.5)).to(keys.dtype).reshape(rows, key.shape[1], -1, size)
        scores = torch.cat([self._by_prompt(query, prompt_keys.mT), query @ keys.mT], -1).float()
        if kernel.eager and (softcap := options.get("softcap")):
            scores = torch.tanh(scores / softcap) * softcap
        split = prompt_keys.shape[2]
        scores += self._bias(rule, split)
        if (sinks := options.get("s_aux")) is not None:
            scores = torch.cat([scores, sinks.view(1, key.shape[1], -1, 1).expand(rows, -1, -1, -1)], -1)
        weights = scores.softmax(-1).to(values.dtype)
        mixed = self._by_prompt(weights[..., :split], prompt_values) + weights[..., split : split + self.width] @ values
        return mixed.reshape(rows, 1, heads, -1)


class SharedDecoder(Decoder):
    """A row that finishes gives its slot to one that waits."""

    attention = ROUTED

    def _read(self, network: Network, drafts: list[Draft], pick: Pick) -> _Trunk:
        request = drafts[0].request
        ids = torch.tensor([request.ids], device=network.device)
        positions = network.positions(request.prompt, len(request.prefix) + 1)
        trunk = _Trunk(ids.shape[1], positions[..., 0, -1], [])
        for span in prefill_spans(network, request):
            inputs = {"handler": _Prefill(trunk, span), "position_ids": positions[..., span].to(ids.device)}
            states, _ = network.states(ids[:, span], pictures_of=request.prompt, **inputs)  # type: ignore[arg-type]
        self.pick_first(network, drafts, states[0, -1:], pick)
        return trunk

    def run(self, network: Network, groups: list[list[Draft]], pick: Pick) -> None:
        slots = min(network.sizes.generation_batch, sum(map(len, groups)))
        batch = _Batch(slots, max(group[0].request.max_new_tokens for group in groups), network.device)
        unread = deque(groups)
        waiting: deque[tuple[Draft, _Trunk]] = deque()
        while True:
            batch.drop_finished()
            while len(batch.rows) < slots and (waiting or unread):
                if waiting:
                    batch.rows.append(waiting.popleft())
                else:
                    trunk = self._read(network, drafts := unread.popleft(), pick)
                    waiting += [(draft, trunk) for draft in drafts if not draft.done]
            if not batch.rows:
                return
            axes = max((trunk.next_position.shape for _, trunk in batch.rows), key=len)
            for _, trunk in batch.rows:  # beside an image prompt, a text prompt needs its position on every axis
                trunk.next_position = trunk.next_position.expand(axes)
            tokens, positions = batch.begin_step()
            states, _ = network.states(tokens, handler=batch, position_ids=positions)
            pick([draft for draft, _ in batch.rows], network.head.logits(states[:, 0], 1.0))
