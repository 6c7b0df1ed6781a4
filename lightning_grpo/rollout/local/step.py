"""One pass for every row, as a function of device tensors whose shapes and addresses are fixed.

A row brings its last token, and may bring guesses of the next ones. Each is sampled as usual, and the row keeps what
was drawn up to and including the first that differs from its guess. So it gets the tokens that it would get without.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_grpo.model.network import Network
from lightning_grpo.ops.devices import Download, upload
from lightning_grpo.rollout.local import drafts
from lightning_grpo.rollout.local.attention import FusedLayers, StepAttention, by_rows, never_called
from lightning_grpo.rollout.local.cache import Cache
from lightning_grpo.rollout.local.drafts import CONTEXT, Drafter
from lightning_grpo.rollout.local.prefill import position_ids
from lightning_grpo.rollout.local.sampler import DRAWN_FIELDS, Sampler
from lightning_grpo.rollout.local.scheduler import Slot

# Of `DecodingStep.state`. A row's length is the index of its last token, which has no keys yet.
TOKEN, TOKENS_LEFT, PASSES, LENGTH, POSITIONS = range(5)


class Shape(NamedTuple):
    rows: int
    width: int  # tokens a row
    axes: int  # of its positions


@dataclass(frozen=True)
class StepParts:
    """What the steps of every shape have in common."""

    network: Network
    cache: Cache
    sampler: Sampler
    drafter: Drafter | None
    attention: type[StepAttention]
    fused: FusedLayers | None
    configs: list[Any]  # from which the model reads its attention implementation


class DecodingStep:
    """The host calls `load` once, and then for each look `prepare`, the step a few times, and `look`.

    Rows advance by different amounts. So numbers and results lie in rings, in which a token's index decides its place.
    """

    def __init__(self, parts: StepParts, shape: Shape) -> None:
        self.parts = parts
        self.network = parts.network
        self.shape = shape
        rows = shape.rows
        self.ring = parts.cache.scheduler.limits.reach + shape.width
        with self.network.device:
            self.state = torch.zeros(POSITIONS + shape.axes, rows, dtype=torch.long)
            self.text = torch.zeros(rows, CONTEXT, dtype=torch.long)  # each row's last tokens
            self.salts = torch.zeros(rows, len(drafts.ORDERS), dtype=torch.long)
            self.numbers = torch.zeros(rows, self.ring, dtype=torch.float32)
            self.drawn = torch.zeros(rows, self.ring, DRAWN_FIELDS, dtype=torch.float32)
            self.outputs = [self.state, self.drawn]
            if (routing := self.network.routing) is not None:
                self.outputs.append(torch.zeros(rows, self.ring, *routing.shape, dtype=torch.int16))
            self._rows = torch.arange(rows)[:, None]
            self._offsets = torch.arange(shape.width)
            self._context = torch.arange(CONTEXT)
        self.tables: list[list[Tensor]] = []
        # Not views, whose base the compiler would specialise on.
        self._recurrent_states = [state[:rows].detach() for state in parts.cache.states]
        if parts.fused is not None:
            for state in self._recurrent_states:
                torch._dynamo.maybe_mark_dynamic(state, 0)

    @property
    def changes(self) -> list[Tensor]:
        """All that must be put back to run a step again. The keys that it stores would only be stored again."""
        drafter = self.parts.drafter
        return self.outputs + self._recurrent_states + ([self.text, drafter.table, drafter.clock] if drafter else [])

    def __call__(self, fused: bool = True) -> None:
        state = self.state
        sampler = self.parts.sampler
        drafter = self.parts.drafter
        rows, width, _ = self.shape
        inputs = state[TOKEN, :, None]
        if drafter is not None:
            inputs = drafter.extended(self.salts, self.text, width - 1)[:, -width:]
        logits = self.network.head.logits(self._forward(inputs, fused), 1.0)

        places = self._rows, (state[LENGTH, :, None] + self._offsets) % self.ring
        drawn = sampler.draw(logits, self.numbers[places].flatten()).view(rows, width, DRAWN_FIELDS)
        self.drawn[places] = drawn
        if self.network.routing is not None:
            self.outputs[2][places] = self.network.routing.latest().unflatten(0, (rows, width))
        tokens = drawn[..., 0].long()
        stops = sampler.stops(tokens)

        # A row that has ended stays in place, and overwrites only what lies after its last keys.
        is_kept = self._offsets < state[TOKENS_LEFT, :, None]
        if width > 1:
            is_kept[:, 1:] &= ((tokens[:, :-1] != inputs[:, 1:]) | stops[:, :-1]).cumsum(1) == 0
        kept = is_kept.sum(1)
        state[PASSES] += is_kept[:, 0]
        state[LENGTH:] += kept
        state[TOKENS_LEFT].sub_(kept).masked_fill_((stops & is_kept).any(1), 0)
        if drafter is None:
            state[TOKEN] = tokens[:, 0]
        else:
            text = torch.cat([self.text, tokens], 1)
            drafter.note(self.salts, text, is_kept)
            self.text.copy_(text.gather(1, kept[:, None] + self._context))

    def _forward(self, inputs: Tensor, fused: bool) -> Tensor:
        """To the model, each token is a row of its own."""
        parts = self.parts
        positions = self.state[POSITIONS:, :, None]
        if self.shape.width > 1:  # a guess past the row's limit must not take a position that the model lacks
            positions = positions + self._offsets.minimum(self.state[TOKENS_LEFT, :, None])
        attention = parts.attention(parts.cache, self.tables, self.state[LENGTH], self._offsets)
        recurrent = parts.cache.recurrent and parts.cache.recurrent.over(self._recurrent_states)
        with by_rows(attention, parts.configs, parts.fused if fused else None), ExitStack() as stack:
            if recurrent is not None and self.network.mixers is not None:
                stack.enter_context(self.network.mixers.decoding(recurrent))
                if fused and parts.fused is not None:  # or each layer would be compiled for its own number
                    recurrent = None
            places = position_ids(positions.reshape(self.shape.axes, -1, 1))
            states, _ = self.network.states(inputs.reshape(-1, 1), None, never_called, recurrent, position_ids=places)
        return states[:, 0]

    def load(self, slots: list[Slot]) -> None:
        """Takes over rows of which the host knows every token."""
        state = np.zeros(self.state.shape, np.int64)
        for slot in slots:
            sequence = slot.sequence
            length = sequence.length - 1
            state[:POSITIONS, slot.index] = sequence.ids[-1], sequence.tokens_left, 0, length
            # Beside a prompt with images, a text prompt needs its position on every axis.
            state[POSITIONS:, slot.index] = np.add(slot.position_offsets, length)
        upload(self.state, state)
        if self.parts.drafter is not None:
            text = np.zeros(self.text.shape, np.int64)
            salts = np.zeros(self.salts.shape, np.int64)
            for slot in slots:
                request = slot.sequence.request
                text[slot.index] = drafts.context_of(request.ids[-CONTEXT:] + slot.sequence.ids[-CONTEXT:])
                salts[slot.index] = drafts.salts_of(request.prompt)
            upload(self.text, text)
            upload(self.salts, salts)

    def _places(self, slots: list[Slot], count: int) -> tuple[np.ndarray, np.ndarray]:
        """In a ring, those of each slot's next tokens."""
        rows, lengths = np.array([(slot.index, slot.sequence.length - 1) for slot in slots]).T
        return rows[:, None], (lengths[:, None] + np.arange(count)) % self.ring

    def prepare(self, slots: list[Slot], tables: list[list[np.ndarray]]) -> None:
        """Gives these slots their numbers and pages, and empties the other rows. The device may be a look ahead."""
        numbers = np.zeros(self.numbers.shape, np.float32)
        numbers[self._places(slots, self.ring)] = [slot.sequence.upcoming(self.ring) for slot in slots]
        upload(self.numbers, numbers)
        stays = np.zeros(self.state.shape, np.int64)
        stays[:, [slot.index for slot in slots]] = 1
        stays[PASSES] = 0
        self.state *= upload(torch.empty_like(self.state), stays)
        if self.tables and self.parts.cache.stays_put:
            for tensors, arrays in zip(self.tables, tables, strict=True):
                for tensor, array in zip(tensors, arrays, strict=True):
                    upload(tensor, array)
        else:
            self.tables = [[torch.from_numpy(array).to(self.state.device) for array in arrays] for arrays in tables]

    def look(self) -> Download:
        return Download(self.outputs)

    def read(self, look: Download, slots: list[Slot]) -> int:
        """Waits for a look, and extends these slots' sequences. Returns the passes in which they ran, summed."""
        state, drawn, *experts = look.result()
        if not slots:
            return 0
        sequences = [slot.sequence for slot in slots]
        lengths = [sequence.length for sequence in sequences]
        own = state.numpy()[:, [slot.index for slot in slots]]
        gained = (own[LENGTH] + 1 - lengths).tolist()
        places = self._places(slots, max(gained))
        fields = drawn.numpy()[places].tolist()
        self.parts.sampler.extend(sequences, [row[:count] for row, count in zip(fields, gained, strict=True)])
        for chosen in experts:
            for sequence, length, row in zip(sequences, lengths, chosen.numpy()[places], strict=True):
                sequence.experts.append(torch.tensor(row[: sequence.length - length]))
        return int(own[PASSES].sum())
