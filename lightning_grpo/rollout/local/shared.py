"""Decoding in fixed shapes, with one copy of each prompt's keys. A completion that ends gives up its slot."""

from collections import Counter, deque
from dataclasses import dataclass

import torch

from lightning_grpo.model.attention import ROUTED
from lightning_grpo.model.network import Network
from lightning_grpo.rollout.local import prefill
from lightning_grpo.rollout.local.cache import Cache, aligned
from lightning_grpo.rollout.local.decoders import Decoder
from lightning_grpo.rollout.local.graphs import Capture, Replayed
from lightning_grpo.rollout.local.recurrent import RecurrentState
from lightning_grpo.rollout.local.sampler import Sampler, Sequence
from lightning_grpo.rollout.local.step import DecodingStep, Shape


@dataclass(frozen=True)
class Pace:
    """How often the host looks, and how coarse the shapes are."""

    ticks: int  # tokens between two looks
    least_batch: int
    least_width: int
    fine_batch: bool


# A CPU pays for every idle slot and nothing for a look. An accelerator pays for every look and every capture.
ON_CPU = Pace(ticks=1, least_batch=1, least_width=32, fine_batch=True)
ON_ACCELERATOR = Pace(ticks=16, least_batch=64, least_width=128, fine_batch=False)


def bucket(count: int, least: int = 1, fine: bool = False) -> int:
    """The next power of two, or with `fine` and from 24 up, the size half-way to it."""
    power = 1 << (max(count, least) - 1).bit_length()
    return power * 3 // 4 if fine and power > 16 and max(count, least) <= power * 3 // 4 else power


class Batch:
    """Sequences that decode together, and their cache. `submit` may be called between any two calls of `advance`."""

    def __init__(self, network: Network, sampler: Sampler, capture: Capture) -> None:
        self.network, self.sampler, self.capture = network, sampler, capture
        self.pace = ON_CPU if network.device.type == "cpu" else ON_ACCELERATOR
        self.cache = Cache()
        self._blank = RecurrentState.if_needed(network.base.config)
        self._waiting: deque[Sequence] = deque()
        self._steps: dict[Shape, Replayed] = {}
        self._shape: Shape | None = None
        self._capacity = self.cache.capacity

    def submit(self, sequences: list[Sequence]) -> None:
        """Those that go on from a slot come first, before another request can take it."""
        self._waiting += sorted(sequences, key=lambda sequence: not self.cache.holds_part_of(sequence.request))

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self.cache.live())

    def advance(self) -> None:
        """Fills the idle slots, decodes for a few tokens, and looks at the result."""
        while self._admit():
            self.cache.retire()  # a first token may be the last
        if live := self.cache.live():
            replayed = self._step_for(self._fitting_shape())
            replayed.step.load()
            for _ in range(min(self.pace.ticks, max(sequence.tokens_left for *_, sequence in live))):
                replayed()
            replayed.step.read()
            self.cache.retire()

    def _admit(self) -> bool:
        network, cache, running = self.network, self.cache, len(self.cache.live())
        count = min(len(self._waiting), network.sizes.generation_batch - running)
        if count <= 0:
            return False
        sequences = [self._waiting.popleft() for _ in range(count)]
        chats = max(sequence.request.chats for sequence in sequences)  # each keeps its slot between its turns
        cache.reserve_slots(max(running + count, min(chats, network.sizes.generation_batch)))
        cache.own.reserve(width=max(len(sequence.request.prefix) for sequence in sequences) + 1)
        prompts = {sequence.request.prompt: None for sequence in sequences}
        prefill.read_prompts(network, cache, cache.enter(list(prompts), keep=chats > 0), self._blank)
        held = {prompt: cache.find(prompt) for prompt in prompts}
        seats = [cache.seat(sequence, held[sequence.request.prompt]) for sequence in sequences]
        states = prefill.read_prefixes(network, cache, seats)
        self.sampler(sequences, network.head.logits(torch.stack(states), 1.0))
        return True

    def _fitting_shape(self) -> Shape:
        """The shape in use is kept unless it is outgrown, or a smaller bucket of slots or tokens would do."""
        cache, pace, live = self.cache, self.pace, self.cache.live()
        limit = max(len(s.request.prefix) + s.request.max_new_tokens for *_, s in live)
        tokens = max(len(s.request.prefix) + len(s.ids) + min(pace.ticks, s.tokens_left) for *_, s in live)
        wanted = Shape(
            batch=min(len(cache.slots), bucket(len(live), pace.least_batch, pace.fine_batch)),
            width=min(aligned(limit), bucket(tokens, pace.least_width, fine=True)),
            prompts=min(len(cache.prompts), bucket(len({held for _, held, _ in live}))),
            prompt_width=min(cache.table.width, bucket(max(len(held.prompt.ids) for _, held, _ in live), 32, True)),
            members=bucket(max(Counter(held for _, held, _ in live).values())),
            axes=max(len(held.next_position) for _, held, _ in live),
        )
        old = self._shape
        fits = old is not None and old[:2] == wanted[:2] and all(a >= b for a, b in zip(old, wanted, strict=True))
        shape = old if old is not None and fits else wanted
        if any(index >= shape.batch or held.entry >= shape.prompts for index, held, _ in live):
            cache.compact()
        cache.own.reserve(width=shape.width)
        self._shape = shape
        return shape

    def _step_for(self, shape: Shape) -> Replayed:
        if self._capacity != self.cache.capacity:  # the tensors have moved
            self._steps, self._capacity = {}, self.cache.capacity
        if shape not in self._steps:
            step = DecodingStep(self.network, self.cache, self.sampler, shape, self.pace.ticks)
            self._steps[shape] = Replayed(step, self.capture, list(self._steps.values()))
        return self._steps[shape]


class SharedDecoder(Decoder):
    """Its cache and its graphs last from one run to the next, until `drop`."""

    attention = ROUTED

    def __init__(self) -> None:
        self.capture = Capture()
        self._batch: Batch | None = None

    def run(self, network: Network, groups: list[list[Sequence]], sampler: Sampler) -> None:
        batch, self._batch = self._batch, None  # one that fails half-way is not kept
        if batch is None or batch.sampler is not sampler:
            batch = Batch(network, sampler, self.capture)
        batch.submit([sequence for group in groups for sequence in group])
        while batch.busy:
            batch.advance()
        self._batch = batch

    def drop(self) -> None:
        self._batch = None
