"""Decoding over a paged cache, in which sequences share the pages of their common prefix."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import torch

from lightning_grpo.model import anatomy
from lightning_grpo.model.attention import ROUTED
from lightning_grpo.model.network import Network
from lightning_grpo.ops.devices import Download
from lightning_grpo.ops.paged_attention import power_of_two
from lightning_grpo.records import Request
from lightning_grpo.rollout.base import Arrival, Stream, Usage
from lightning_grpo.rollout.local import experts, graphs, prefill
from lightning_grpo.rollout.local.attention import FusedLayers, KernelAttention, PlainAttention
from lightning_grpo.rollout.local.cache import Attention, Cache
from lightning_grpo.rollout.local.decoders import Decoder
from lightning_grpo.rollout.local.drafts import Drafter
from lightning_grpo.rollout.local.graphs import Capture, Replayed
from lightning_grpo.rollout.local.sampler import Sampler, Sequence
from lightning_grpo.rollout.local.scheduler import Limits, Read, Scheduler, Slot
from lightning_grpo.rollout.local.step import DecodingStep, Shape, StepParts

PAGE = 32  # tokens
TAIL = 0.25  # of the rows


@dataclass(frozen=True)
class Granularity:
    ticks: int  # passes between two looks of the host
    least_tokens: int  # in a pass
    half_sizes: bool  # batches also come in sizes between two powers of two
    looks_ahead: bool  # the next passes are queued before the host reads the last ones


# A CPU pays for every idle row and nothing for a look. An accelerator pays for every look and every capture, and
# multiplies 16 rows as fast as one.
ON_CPU = Granularity(ticks=1, least_tokens=1, half_sizes=True, looks_ahead=False)
ON_ACCELERATOR = Granularity(ticks=8, least_tokens=16, half_sizes=False, looks_ahead=True)


def granularity(network: Network) -> Granularity:
    return ON_CPU if network.device.type == "cpu" else ON_ACCELERATOR


def batch_size(count: int, half_sizes: bool) -> int:
    """The rows of the step that decodes so many sequences."""
    power = power_of_two(count)
    return power * 3 // 4 if half_sizes and power > 16 and count <= power * 3 // 4 else power


@dataclass(frozen=True)
class Drafts:
    most: int = 0  # for a row in one pass
    pass_tokens: int | None = None  # up to which a pass costs little more than one of a few tokens

    def width(self, rows: int) -> int:
        """The tokens that each of so many rows brings to a pass."""
        return 1 + self.most if self.pass_tokens is None else max(1, min(1 + self.most, self.pass_tokens // rows))


@dataclass(frozen=True)
class SharedDecoder(Decoder):
    kernel: bool = False  # attention takes the Triton kernel
    drafts: Drafts = field(default_factory=Drafts)
    fused: FusedLayers | None = None
    capture: Capture | None = None
    page_size: int = PAGE
    known_layers: dict[int, Attention] = field(default_factory=dict)  # by their count, since checks run on few
    attention = ROUTED
    records_experts = True

    def layers(self, network: Network) -> Attention:
        if len(network.layers) not in self.known_layers:
            self.known_layers[len(network.layers)] = Attention.of(network)
        return self.known_layers[len(network.layers)]

    def run(self, network: Network, sampler: Sampler, groups: list[list[Sequence]]) -> None:
        Batch(network, sampler, self).run(groups)


@dataclass(frozen=True)
class _Look:
    """Passes that are queued, and whose tokens the host has yet to read."""

    slots: list[Slot]
    ticks: int
    download: Download


class Batch:
    """Sequences that decode together, and their cache. `submit` may be called between any two calls of `advance`."""

    def __init__(self, network: Network, sampler: Sampler, decoder: SharedDecoder, kind: Hashable = None) -> None:
        """`kind` stands for whatever else its graphs depend on."""
        self.network = network
        self.sampler = sampler
        self.decoder = decoder
        self.granularity = granularity(network)
        self.usage = Usage()
        layers = decoder.layers(network)
        is_mixture = any(experts.experts_of(network.layers))
        reach = self.granularity.ticks * (1 + self.granularity.looks_ahead) * (1 + decoder.drafts.most)
        limits = Limits(decoder.page_size, reach, network.sizes.generation_batch, network.sizes.cache_tokens)
        self.scheduler = Scheduler(limits, layers.traits)
        stays_put = decoder.capture is not None and network.device.type in graphs.RECORDERS
        self.cache = Cache(layers, self.scheduler, stays_put, transposes_keys=not decoder.kernel)
        self._drafter = Drafter(network.device, sampler.context.banned_ids) if decoder.drafts.most else None
        attention = KernelAttention if decoder.kernel else PlainAttention
        configs = anatomy.text_configs(network.base)
        self._parts = StepParts(network, self.cache, sampler, self._drafter, attention, decoder.fused, configs)
        # A recurrent layer needs its tokens in a row, and reading takes SDPA.
        self._fused_for_reading = None if layers.traits.recurrent or network.eager_attention else decoder.fused
        # A mixture reads more experts for more tokens.
        self._least_tokens = min(self.granularity.least_tokens, 2) if is_mixture else self.granularity.least_tokens
        self._kind = kind
        self._steps: dict[Hashable, Replayed] = {}
        self._loaded: Replayed | None = None  # the step that holds the running rows
        self._looks: list[_Look] = []  # the oldest first

    def restart(self) -> None:
        """Forgets every sequence and prefix. The cache's tensors and the graphs stay."""
        self.scheduler = self.cache.scheduler = Scheduler(self.scheduler.limits, self.scheduler.traits)
        self._settle()
        if self._drafter is not None:
            self._drafter.forget()

    def submit(self, sequences: list[Sequence]) -> None:
        self.scheduler.submit(sequences)

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def run(self, groups: list[list[Sequence]]) -> None:
        self.submit([sequence for group in groups for sequence in group])
        while self.busy:
            self.advance()

    def advance(self) -> list[Sequence]:
        """Reads the requests that there is room for, and decodes a few tokens. Returns the sequences that ended."""
        ended = []
        scheduler = self.scheduler
        while reads := scheduler.admit():
            self._settle()
            self._prefill(reads)
            ended += self._retire()  # a first token may be the last
        scheduler.reserve()
        if scheduler.running:
            self._decode()
            ended += self._retire()
        if not scheduler.running:
            self._settle()
        return ended

    def _prefill(self, reads: list[Read]) -> None:
        self._grow(max(self._rows(), *(slot.index + 1 for slot in self.scheduler.running)))
        states = prefill.run(self.network, self.cache, reads, self._fused_for_reading)
        self.sampler([slot.sequence for read in reads for slot in read.slots], self.network.head.logits(states, 1.0))
        if self._drafter is not None:
            for read in reads:
                self._drafter.read(read.prompt, read.ids)

    def _retire(self) -> list[Sequence]:
        ended = self.scheduler.retire()
        for sequence in ended:
            if sequence.experts and sequence.request.chats:  # a later turn goes on from its pages
                known = torch.cat(sequence.experts)
                ids = (sequence.request.ids + sequence.ids)[: len(known)]
                for span, prefix in self.scheduler.prefixes(sequence, ids):
                    prefix.experts = known[span].clone() if prefix.experts is None else prefix.experts
        return ended

    def _rows(self) -> int:
        count = max(len(self.scheduler.running), self._least_tokens // (1 + self.decoder.drafts.most))
        rows = min(batch_size(count, self.granularity.half_sizes), self.scheduler.limits.rows)
        return rows if self.decoder.fused is None else max(2, rows)  # the compiler specialises on a size of 1

    def _grow(self, rows: int) -> None:
        if self.cache.grow(rows):
            self._settle()
            self._steps = {}  # graphs share a workspace, so they are freed together, never one by one

    def _decode(self) -> None:
        slots = list(self.scheduler.running)
        replayed = self._prepared(slots)
        queued = sum(look.ticks for look in self._looks)
        ticks = min(self.granularity.ticks, max(slot.sequence.tokens_left for slot in slots) - queued)
        if ticks > 0:
            for _ in range(ticks):
                replayed()
            self._looks.append(_Look(slots, ticks, replayed.step.look()))
            self.usage += Usage(steps=ticks)
        if len(self._looks) > (self.granularity.looks_ahead and ticks > 0):
            self._read_look()

    def _prepared(self, slots: list[Slot]) -> Replayed:
        rows = self._rows()
        shape = Shape(rows, self.decoder.drafts.width(rows), max(len(slot.position_offsets) for slot in slots))
        self._grow(rows)
        if self._loaded is not None and self._loaded.step.shape != shape:
            self._settle()
        self.cache.move_states(self.scheduler.compact(rows))
        pools = range(len(self.scheduler.pools))
        tables = [self._parts.attention.describe(self.cache, pool, slots, rows, shape.width) for pool in pools]
        key = shape, *(array.shape for arrays in tables for array in arrays if self.cache.stays_put)
        if key not in self._steps:
            step = DecodingStep(self._parts, shape)
            self._steps[key] = Replayed(step, self.decoder.capture, (self._kind, key), list(self._steps.values()))
        replayed = self._steps[key]
        if replayed is not self._loaded:
            self._settle()
            replayed.step.load(slots)
            self._loaded = replayed
        replayed.step.prepare(slots, tables)
        return replayed

    def _read_look(self) -> None:
        """What a slot has drawn since it paused or met a stop string is dropped."""
        assert self._loaded is not None
        look = self._looks.pop(0)
        running = set(self.scheduler.running)
        slots = [slot for slot in look.slots if slot in running and not slot.sequence.done]
        before = sum(len(slot.sequence.ids) for slot in slots)
        row_passes = self._loaded.step.read(look.download, slots)
        self.usage += Usage(row_passes=row_passes, tokens=sum(len(slot.sequence.ids) for slot in slots) - before)

    def _settle(self) -> None:
        """Lets the host catch up with the device, before rows join or move."""
        while self._looks:
            self._read_look()
        self._loaded = None


class PagedStream(Stream):
    def __init__(self, batch: Batch) -> None:
        self.ticks = batch.granularity.ticks
        self._batch = batch
        self._indices: dict[Sequence, int] = {}  # of each unfinished sequence's seed
        self._rows = 0  # of a full batch

    def submit(self, requests: list[Request]) -> None:
        groups = [Sequence.group(request) for request in requests]
        for request, group in zip(requests, groups, strict=True):
            for sequence, begun in zip(group, request.begun, strict=False):
                sequence.go_on_from(begun)
        self._indices |= {sequence: index for group in groups for index, sequence in enumerate(group)}
        if sequences := [sequence for group in groups for sequence in group]:
            self._batch.submit(sequences)
        self._rows = max(self._rows, min(len(self._indices), self._batch.scheduler.limits.rows))

    @property
    def busy(self) -> bool:
        return self._batch.busy

    def advance(self) -> list[Arrival]:
        batch = self._batch
        in_tail = len(self._indices) < TAIL * self._rows and not batch.scheduler.waiting
        batch.usage = Usage()
        start = time.perf_counter()
        with torch.no_grad(), batch.network.precision():
            ended = batch.advance()
        seconds = time.perf_counter() - start
        self.usage += replace(batch.usage, places=batch.usage.steps * self._rows, tail_seconds=seconds * in_tail)
        return [Arrival(one.request, self._indices.pop(one), one.completion()) for one in ended]

    def unfinished(self) -> list[Arrival]:
        return [Arrival(one.request, index, one.completion()) for one, index in self._indices.items()]
