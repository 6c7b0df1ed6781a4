"""Decoding over a paged cache, in which sequences share the pages of their common prefix."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lightning_grpo.model import anatomy
from lightning_grpo.model.attention import ROUTED
from lightning_grpo.model.network import Network
from lightning_grpo.ops.paged_attention import power_of_two
from lightning_grpo.rollout.local import experts, graphs, prefill
from lightning_grpo.rollout.local.attention import KernelAttention, PlainAttention
from lightning_grpo.rollout.local.cache import Attention, Cache
from lightning_grpo.rollout.local.decoders import Decoder
from lightning_grpo.rollout.local.fusion import FusedLayers
from lightning_grpo.rollout.local.graphs import Capture, Replayed
from lightning_grpo.rollout.local.routes import PageRoutes
from lightning_grpo.rollout.local.sampler import Sampler
from lightning_grpo.rollout.local.scheduler import Limits, Scheduler
from lightning_grpo.rollout.local.sequence import Sequence
from lightning_grpo.rollout.local.step import DecodingStep, StepParts


@dataclass(frozen=True)
class Granularity:
    ticks: int  # tokens between two looks of the host
    least_rows: int
    half_sizes: bool  # batches also come in sizes between two powers of two


# A CPU pays for every idle row and nothing for a look. An accelerator pays for every look and every capture, and
# multiplies 16 rows as fast as one.
ON_CPU = Granularity(ticks=1, least_rows=1, half_sizes=True)
ON_ACCELERATOR = Granularity(ticks=16, least_rows=16, half_sizes=False)


def granularity(network: Network) -> Granularity:
    return ON_CPU if network.device.type == "cpu" else ON_ACCELERATOR


def batch_size(count: int, least: int, half_sizes: bool) -> int:
    """The rows of the step that decodes so many sequences."""
    count = max(count, least)
    power = power_of_two(count)
    return power * 3 // 4 if half_sizes and power > 16 and count <= power * 3 // 4 else power


class Batch:
    """Sequences that decode together, and their cache. `submit` may be called between any two calls of `advance`."""

    def __init__(self, network: Network, sampler: Sampler, decoder: "SharedDecoder") -> None:
        self.network = network
        self.sampler = sampler
        self.capture = decoder.capture
        self.granularity = grain = granularity(network)
        layers = decoder.layers(network)
        sizes = network.sizes
        limits = Limits(decoder.page_size, grain.ticks, sizes.generation_batch, sizes.cache_tokens)
        self.scheduler = Scheduler(limits, layers.traits)
        stays_put = self.capture.allowed and network.device.type in graphs.RECORDERS
        self.cache = Cache(layers, self.scheduler, stays_put, transposes_keys=not decoder.kernel)
        attention = KernelAttention if decoder.kernel else PlainAttention
        fused = decoder.fused if self.capture.allowed else None
        self._parts = StepParts(network, self.cache, sampler, attention, fused, anatomy.text_configs(network.base))
        is_mixture = any(experts.experts_of(network.layers))
        # A mixture's graph depends on its rows, a recurrent layer needs its tokens in a row, and reading takes SDPA.
        can_read_fused = not (is_mixture or layers.traits.recurrent or network.eager_attention)
        self._fused_for_reading = fused if can_read_fused else None
        # A mixture reads more experts for more rows. The compiler would make a graph of its own for one row.
        self._least_rows = min(grain.least_rows, 2) if is_mixture else grain.least_rows
        self._fewest_rows = 1 if fused is None else 2
        self._steps: dict[tuple[object, ...], Replayed] = {}
        self.steps = 0  # of decoding, so far
        self.tokens = 0  # that they drew
        self._routes = PageRoutes(decoder.page_size)

    def submit(self, sequences: list[Sequence]) -> None:
        self.scheduler.submit(sequences)

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def advance(self) -> list[Sequence]:
        """Reads the requests that there is room for, and decodes a few tokens. Returns the sequences that ended."""
        ended = []
        scheduler = self.scheduler
        while reads := scheduler.admit():
            self._grow(max(self._rows(), *(slot.index + 1 for slot in scheduler.running)))
            states = prefill.run(self.network, self.cache, reads, self._routes, self._fused_for_reading)
            sequences = [slot.sequence for read in reads for slot in read.slots]
            self.sampler(sequences, self.network.head.logits(states, 1.0))
            ended += self._retire()  # a first token may be the last
        scheduler.reserve()
        if scheduler.running:
            self._decode()
            ended += self._retire()
        return ended

    def _retire(self) -> list[Sequence]:
        ended = self.scheduler.retire()
        for sequence in ended:
            if sequence.experts and sequence.request.chats:
                self._routes.after_end(sequence)
        return ended

    def _rows(self) -> int:
        rows = batch_size(len(self.scheduler.running), self._least_rows, self.granularity.half_sizes)
        return max(self._fewest_rows, min(rows, self.scheduler.limits.rows))

    def _grow(self, rows: int) -> None:
        if self.cache.grow(rows):
            self._steps = {}  # graphs share a workspace, so they are freed together, never one by one

    def _decode(self) -> None:
        scheduler = self.scheduler
        slots = self.scheduler.running
        rows = self._rows()
        self._grow(rows)
        self.cache.move_states(scheduler.compact(rows))
        pools = range(len(scheduler.pools))
        tables = [self._parts.attention.describe(self.cache, pool, slots, rows) for pool in pools]
        axes = max(len(slot.position_offsets) for slot in slots)
        shapes = [array.shape for arrays in tables for array in arrays] if self.cache.stays_put else []
        if (key := (rows, axes, *shapes)) not in self._steps:
            step = DecodingStep(self._parts, rows, axes)
            self._steps[key] = Replayed(step, self.capture, list(self._steps.values()))
        replayed = self._steps[key]
        replayed.step.load(slots, tables)
        ticks = min(scheduler.limits.ticks, max(slot.sequence.tokens_left for slot in slots))
        for _ in range(ticks):
            replayed()
        before = sum(len(slot.sequence.ids) for slot in slots)
        replayed.step.read(slots)
        self.steps += ticks
        self.tokens += sum(len(slot.sequence.ids) for slot in slots) - before


class SharedDecoder(Decoder):
    """Its cache and its graphs last from one run to the next, until `drop`."""

    attention = ROUTED
    records_experts = True
    page_size = 32  # tokens

    def __init__(self) -> None:
        self.capture = Capture()
        self.kernel = False  # whether attention takes the Triton kernel
        self.fused: FusedLayers | None = None
        self._layers: Attention | None = None
        self._batch: Batch | None = None

    def __getstate__(self) -> dict[str, object]:
        """Lightning pickles the module to spawn ranks, and the layers' masks are closures."""
        return vars(self) | {"_layers": None, "_batch": None}

    def layers(self, network: Network) -> Attention:
        if self._layers is None:
            self._layers = Attention.of(network)
        return self._layers

    @contextmanager
    def batch(self, network: Network, sampler: Sampler) -> Iterator[Batch]:
        """The last one again, if it has this sampler. One that is left half-way is not kept."""
        batch = self._batch
        self._batch = None
        if batch is None or batch.sampler is not sampler:
            batch = Batch(network, sampler, self)
        yield batch
        if not batch.busy:
            self._batch = batch

    def run(self, network: Network, groups: list[list[Sequence]], sampler: Sampler) -> None:
        with self.batch(network, sampler) as batch:
            batch.submit([sequence for group in groups for sequence in group])
            while batch.busy:
                batch.advance()

    def drop(self) -> None:
        self._batch = None
