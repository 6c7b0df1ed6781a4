"""One token for every slot, as a function of device tensors whose shapes and addresses are fixed."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_grpo.model.network import Network
from lightning_grpo.rollout.local.attention import StepAttention
from lightning_grpo.rollout.local.cache import Cache
from lightning_grpo.rollout.local.prefill import position_ids
from lightning_grpo.rollout.local.sampler import Sampler

_FIELDS = 5  # of `DecodingStep.slots` before the positions


class Shape(NamedTuple):
    batch: int  # slots
    width: int  # tokens of a slot
    prompts: int  # entries of the table
    prompt_width: int
    members: int  # slots of one prompt
    axes: int  # of a position


class DecodingStep:
    """The host calls `load`, then the step up to `ticks` times, then `read`. In between it needs nothing back."""

    def __init__(self, network: Network, cache: Cache, sampler: Sampler, shape: Shape, ticks: int) -> None:
        self.network, self.cache, self.sampler, self.shape = network, cache, sampler, shape
        with network.device:
            self.slots = torch.zeros(_FIELDS + shape.axes, shape.batch, dtype=torch.long)
            self.grid = torch.zeros(shape.prompts, shape.members, dtype=torch.long)
            self.numbers = torch.zeros(ticks, shape.batch)
            self.tick = torch.zeros(1, dtype=torch.long)
            self.drawn = torch.zeros(ticks, 2, shape.batch)  # tokens and log-probs; float32 holds any id below 2**24
        self._states = [state[: shape.batch] for state in cache.states]
        self._recurrent = next((slot.recurrent for slot in cache.slots if slot.recurrent), None)

    @property
    def outputs(self) -> list[Tensor]:
        return [self.slots, self.tick, self.drawn]

    @property
    def changes(self) -> list[Tensor]:
        """All that must be put back to run a step again. The keys that it stores would only be stored again."""
        return self.outputs + self._states

    def __call__(self) -> None:
        network, shape = self.network, self.shape
        (token, tokens_left, own_length, prompt_length, cell), positions = self.slots[:_FIELDS], self.slots[_FIELDS:]
        widths = shape.prompt_width, shape.width
        handler = StepAttention(self.cache, widths, prompt_length, own_length, self.grid, cell)
        recurrent = self._recurrent and self._recurrent.over(self._states)
        place = position_ids(positions[..., None])
        states, _ = network.states(token[:, None], None, handler, recurrent, position_ids=place)
        logits = network.head.logits(states[:, 0], 1.0)
        drawn, logprobs = self.sampler.draw(logits, self.numbers.index_select(0, self.tick)[0])
        self.drawn.index_copy_(0, self.tick, torch.stack([drawn.float(), logprobs])[None])
        # A slot that has ended stays in place, and overwrites only the position after its last.
        live = tokens_left.clamp(max=1)
        own_length += live
        positions += live
        tokens_left.sub_(live).masked_fill_(self.sampler.stops(drawn), 0)
        token.copy_(drawn)
        self.tick += 1

    def load(self) -> None:
        shape, ticks = self.shape, len(self.numbers)
        slots = [[0, 0, len(slot.ids), 0, 0, *[0] * shape.axes] for slot in self.cache.slots[: shape.batch]]
        numbers = [[0.0] * ticks] * shape.batch
        grid: list[list[int]] = [[] for _ in range(shape.prompts)]
        for index, held, sequence in self.cache.live():
            own_length = len(sequence.request.prefix) + len(sequence.ids) - 1
            cell = held.entry * shape.members + len(grid[held.entry])
            grid[held.entry].append(index)
            # Beside a prompt with images, a text prompt needs its position on every axis.
            position = [first + own_length for first in held.next_position] * (shape.axes // len(held.next_position))
            slots[index] = [sequence.ids[-1], sequence.tokens_left, own_length, len(held.prompt.ids), cell, *position]
            numbers[index] = [sequence.next_number() for _ in range(ticks)]
        self.slots.copy_(torch.tensor(slots).T)
        self.numbers.copy_(torch.tensor(numbers).T)
        self.grid.copy_(torch.tensor([batch + [0] * (shape.members - len(batch)) for batch in grid]))
        self.tick.zero_()

    def read(self) -> None:
        """Waits for the device."""
        tokens, logprobs = self.drawn.permute(1, 2, 0).tolist()
        batch, _, sequences = zip(*self.cache.live(), strict=True)
        self.sampler.extend(list(sequences), [tokens[index] for index in batch], [logprobs[index] for index in batch])
