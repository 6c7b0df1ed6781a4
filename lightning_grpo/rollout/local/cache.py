"""What the shared decoder keeps on the device, and the host's record of it.

A sequence's keys are in two places: its prompt's in a table with one entry a prompt, and all that follows in a slot of
its own. Both stay after the sequence ends, until their room is needed, so that a later request can go on from them.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_grpo.ops.prefix_tree import common_length
from lightning_grpo.records import Prompt, Request
from lightning_grpo.rollout.local.recurrent import RecurrentState
from lightning_grpo.rollout.local.sampler import Sequence

ALIGNMENT = 8  # tensor cores want the sides of a matmul in multiples of this


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def _grown(tensor: Tensor, *shape: int) -> Tensor:
    """Zeros, not empty memory: a masked key must still be finite."""
    larger = tensor.new_zeros(shape)
    larger[tuple(map(slice, tensor.shape))] = tensor
    return larger


class KeysAndValues:
    """Two tensors of [batch, heads, width, size] for each attention layer, made when that layer first asks."""

    def __init__(self) -> None:
        self.batch = self.width = 0
        self.tensors: list[Tensor] = []

    def of_layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if 2 * index == len(self.tensors):
            self.tensors += [value.new_zeros(self.batch, x.shape[1], self.width, x.shape[3]) for x in (key, value)]
        return self.tensors[2 * index : 2 * index + 2]

    def reserve(self, batch: int = 0, width: int = 0) -> None:
        if batch > self.batch or width > self.width:
            self.batch, self.width = max(batch, self.batch), max(aligned(width), self.width)
            for i, tensor in enumerate(self.tensors):  # one at a time, so that only one exists twice
                self.tensors[i] = _grown(tensor, self.batch, tensor.shape[1], self.width, tensor.shape[3])

    def copy(self, source: int, to: int, tokens: int) -> None:
        for tensor in self.tensors if source != to and tokens else ():
            tensor[to, :, :tokens] = tensor[source, :, :tokens]


@dataclass(eq=False)
class HeldPrompt:
    """An entry of the table."""

    prompt: Prompt
    entry: int
    next_position: list[int] = field(default_factory=list)  # one for each axis, once it has been read
    last_state: Tensor | None = None  # [size], from which the head predicts the first token
    recurrent: RecurrentState | None = None
    last_use: int = 0


@dataclass(eq=False)
class Slot:
    prompt: HeldPrompt | None = None
    ids: list[int] = field(default_factory=list)  # the tokens after the prompt that a request can go on from
    recurrent: RecurrentState | None = None  # after `ids`
    sequence: Sequence | None = None  # None while it is idle
    last_use: int = 0

    def reusable(self, prefix: list[int]) -> int:
        """A request's last token is always read, for its logits. A recurrent state cannot be cut back."""
        common = common_length(self.ids, prefix[:-1])
        return common if self.recurrent is None or common == len(self.ids) else 0

    def worth(self, prefix: list[int]) -> int:
        """The tokens that it saves this request, less those that another one would lose. No less than -1."""
        return max(-1, 2 * self.reusable(prefix) - len(self.ids))


def _key(prompt: Prompt) -> Hashable:
    return tuple(prompt.ids) if prompt.images is None else prompt


def _swap_forward(items: list, is_live: list[bool], tensors: list[Tensor]) -> None:
    """Exchanges live entries at the back with idle ones at the front."""
    count = sum(is_live)
    holes = [i for i in range(count) if not is_live[i]]
    movers = [i for i in range(count, len(items)) if is_live[i]]
    for hole, mover in zip(holes, movers, strict=True):
        items[hole], items[mover] = items[mover], items[hole]
    if holes and tensors:
        to, source = torch.tensor([holes + movers, movers + holes], device=tensors[0].device)
        for tensor in tensors:
            tensor.index_copy_(0, to, tensor.index_select(0, source))


class Cache:
    def __init__(self) -> None:
        self.table, self.own = KeysAndValues(), KeysAndValues()
        self.states: list[Tensor] = []  # of recurrent layers, each [slots, ...]
        self.prompts: list[HeldPrompt] = []  # by entry
        self.slots: list[Slot] = []
        self._by_key: dict[Hashable, HeldPrompt] = {}
        self._clock = 0

    @property
    def capacity(self) -> tuple[int, ...]:
        """The tensors stay where they are for as long as this stays the same."""
        return self.table.batch, self.table.width, self.own.batch, self.own.width

    def live(self) -> list[tuple[int, HeldPrompt, Sequence]]:
        return [(index, s.prompt, s.sequence) for index, s in enumerate(self.slots) if s.sequence and s.prompt]

    def reserve_slots(self, count: int) -> None:
        if count > len(self.slots):
            self.slots += [Slot() for _ in range(count - len(self.slots))]
            self.own.reserve(batch=count)
            self.states = [_grown(state, count, *state.shape[1:]) for state in self.states]

    def find(self, prompt: Prompt) -> HeldPrompt:
        return self._by_key[_key(prompt)]

    def enter(self, prompts: list[Prompt], keep: bool) -> list[HeldPrompt]:
        """Gives each of these an entry, and returns those that are new. The entries longest unused make room.

        With `keep`, an entry stays for as long as a slot goes on from it.
        """
        self._clock += 1
        wanted = {_key(prompt): prompt for prompt in prompts}
        seated = [slot.prompt for slot in self.slots if slot.prompt and (keep or slot.sequence)]
        for held in [*seated, *filter(None, map(self._by_key.get, wanted))]:
            held.last_use = self._clock
        unused = sorted((held for held in self.prompts if held.last_use < self._clock), key=lambda h: -h.last_use)
        new = []
        for key, prompt in wanted.items():
            if key not in self._by_key:
                entry = self._evict(unused.pop()) if unused else len(self.prompts)
                new.append(HeldPrompt(prompt, entry, last_use=self._clock))
                self.prompts[entry : entry + 1], self._by_key[key] = new[-1:], new[-1]
        self.table.reserve(len(self.prompts), max(len(prompt.ids) for prompt in wanted.values()))
        return new

    def _evict(self, held: HeldPrompt) -> int:
        del self._by_key[_key(held.prompt)]
        self.slots = [Slot() if slot.prompt is held else slot for slot in self.slots]
        return held.entry

    def holds_part_of(self, request: Request) -> bool:
        held = self._by_key.get(_key(request.prompt)) if request.prefix else None
        return held is not None and any(s.prompt is held and s.worth(request.prefix) > 0 for s in self.slots)

    def seat(self, sequence: Sequence, held: HeldPrompt) -> tuple[int, int]:
        """Takes the idle slot that is worth most to the request, or else the longest unused. Also says how much."""
        prefix = sequence.request.prefix
        _, _, back = max(
            (slot.worth(prefix) if slot.prompt is held else -bool(slot.ids), -slot.last_use, -index)
            for index, slot in enumerate(self.slots)
            if slot.sequence is None
        )
        reused = self.slots[-back].reusable(prefix) if self.slots[-back].prompt is held else 0
        recurrent = self.slots[-back].recurrent if reused else held.recurrent
        self.slots[-back] = Slot(held, list(prefix), recurrent and recurrent.clone() if prefix else recurrent, sequence)
        return -back, reused

    def load_state(self, index: int) -> None:
        """Sets a slot's recurrent layers to their state after its request."""
        if (recurrent := self.slots[index].recurrent) is not None:
            values = list(recurrent.recurrent_tensors())
            self.states = self.states or [value.new_zeros(len(self.slots), *value.shape[1:]) for value in values]
            for state, value in zip(self.states, values, strict=True):
                state[index : index + 1] = value

    def retire(self) -> None:
        """Frees the slots of sequences that have ended."""
        self._clock += 1
        for slot in self.slots:
            if slot.sequence is not None and slot.sequence.done:
                if slot.recurrent is None:  # a recurrent state has gone on past the sequence's end
                    slot.ids += slot.sequence.ids[:-1]
                slot.sequence, slot.last_use = None, self._clock

    def compact(self) -> None:
        """Brings what is live to the front, so that a smaller shape covers it."""
        _swap_forward(self.slots, [slot.sequence is not None for slot in self.slots], self.own.tensors + self.states)
        in_use = {held for _, held, _ in self.live()}
        _swap_forward(self.prompts, [held in in_use for held in self.prompts], self.table.tensors)
        for entry, held in enumerate(self.prompts):
            held.entry = entry
