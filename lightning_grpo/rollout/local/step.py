"""One token for every row, as a function of device tensors whose shapes and addresses are fixed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_grpo.model.network import Network
from lightning_grpo.rollout.local.attention import StepAttention, by_rows, never_called
from lightning_grpo.rollout.local.cache import Cache
from lightning_grpo.rollout.local.fusion import FusedLayers
from lightning_grpo.rollout.local.prefill import position_ids
from lightning_grpo.rollout.local.sampler import DRAWN_FIELDS, Sampler
from lightning_grpo.rollout.local.scheduler import Slot

_FIELDS = 3  # of `DecodingStep.state` before the positions


@dataclass(frozen=True)
class StepParts:
    """What the steps of every size have in common."""

    network: Network
    cache: Cache
    sampler: Sampler
    attention: type[StepAttention]
    fused: FusedLayers | None
    configs: list[Any]  # from which the model reads its attention implementation


class DecodingStep:
    """The host calls `load`, then the step up to `ticks` times, then `read`. In between it needs nothing back."""

    def __init__(self, parts: StepParts, rows: int, axes: int) -> None:
        self.parts = parts
        self.network = parts.network
        self.rows = rows
        ticks = parts.cache.scheduler.limits.ticks
        with self.network.device:
            self.state = torch.zeros(_FIELDS + axes, rows, dtype=torch.long)
            self.numbers = torch.zeros(ticks, rows)
            self.tick = torch.zeros(1, dtype=torch.long)
            self.drawn = torch.zeros(ticks, DRAWN_FIELDS, rows)
            routing = self.network.routing
            self.experts = None if routing is None else torch.zeros(ticks, rows, *routing.shape, dtype=torch.int16)
        self.tables: list[list[Tensor]] = []
        self._recurrent_states = [state[:rows] for state in parts.cache.states]

    @property
    def outputs(self) -> list[Tensor]:
        return [self.state, self.tick, self.drawn] + ([] if self.experts is None else [self.experts])

    @property
    def changes(self) -> list[Tensor]:
        """All that must be put back to run a step again. The keys that it stores would only be stored again."""
        return self.outputs + self._recurrent_states

    def __call__(self, fused: bool = True) -> None:
        token, tokens_left, length = self.state[:_FIELDS]
        positions = self.state[_FIELDS:]
        logits = self.network.head.logits(self._forward(token, length, positions, fused), 1.0)
        fields = self.parts.sampler.draw(logits, self.numbers.index_select(0, self.tick)[0])
        self.drawn.index_copy_(0, self.tick, fields[None])
        if self.experts is not None and self.network.routing is not None:
            self.experts.index_copy_(0, self.tick, self.network.routing.latest()[None])
        drawn = fields[0].long()
        # A row that has ended stays in place, and overwrites only the position after its last.
        live = tokens_left.clamp(max=1)
        length += live
        positions += live
        tokens_left.sub_(live).masked_fill_(self.parts.sampler.stops(drawn), 0)
        token.copy_(drawn)
        self.tick += 1

    def _forward(self, token: Tensor, length: Tensor, positions: Tensor, fused: bool) -> Tensor:
        parts = self.parts
        attention = parts.attention(parts.cache, self.tables, length)
        recurrent = parts.cache.recurrent and parts.cache.recurrent.over(self._recurrent_states)
        with by_rows(attention, parts.configs, parts.fused if fused else None):
            places = position_ids(positions[..., None])
            states, _ = self.network.states(token[:, None], None, never_called, recurrent, position_ids=places)
        return states[:, 0]

    def load(self, slots: list[Slot], tables: list[list[np.ndarray]]) -> None:
        axes = len(self.state) - _FIELDS
        ticks = len(self.numbers)
        state = [[0] * len(self.state)] * self.rows
        numbers = [[0.0] * ticks] * self.rows
        for slot in slots:
            sequence = slot.sequence
            length = slot.sequence.length - 1
            # Beside a prompt with images, a text prompt needs its position on every axis.
            position = [length + offset for offset in slot.position_offsets] * (axes // len(slot.position_offsets))
            state[slot.index] = [sequence.ids[-1], sequence.tokens_left, length, *position]
            numbers[slot.index] = [sequence.next_number() for _ in range(ticks)]
        self.state.copy_(torch.tensor(state).T)
        self.numbers.copy_(torch.tensor(numbers).T)
        self.tick.zero_()
        if self.tables and self.parts.cache.stays_put:
            for tensors, arrays in zip(self.tables, tables, strict=True):
                for tensor, array in zip(tensors, arrays, strict=True):
                    tensor.copy_(torch.from_numpy(array))
        else:
            self.tables = [[torch.from_numpy(array).to(self.state.device) for array in arrays] for arrays in tables]

    def read(self, slots: list[Slot]) -> None:
        """Waits for the device."""
        drawn = self.drawn.permute(2, 1, 0).tolist()
        lengths = [slot.sequence.length for slot in slots]
        self.parts.sampler.extend([slot.sequence for slot in slots], [drawn[slot.index] for slot in slots])
        if self.experts is not None:
            experts = self.experts.cpu()
            for slot, length in zip(slots, lengths, strict=True):
                slot.sequence.experts.append(experts[: slot.sequence.length - length, slot.index].clone())
