"""Reads requests into the cache, going on from whatever it already holds of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from types import SimpleNamespace

import torch
from torch import Tensor

from lightning_grpo.model import anatomy
from lightning_grpo.model.attention import sdpa
from lightning_grpo.model.cache import states_of, with_states
from lightning_grpo.model.mixers import mixed_by
from lightning_grpo.model.network import Network
from lightning_grpo.ops.packed_attention import Kernel, MaskRule, Segment, attend
from lightning_grpo.ops.prefix_tree import Node
from lightning_grpo.records import UNKNOWN_EXPERT
from lightning_grpo.rollout.local.attention import FusedLayers, by_rows, never_called
from lightning_grpo.rollout.local.cache import Cache, RecurrentState
from lightning_grpo.rollout.local.decoders import prefill_spans
from lightning_grpo.rollout.local.scheduler import Read

AMPLE_ON_CPU = 512  # tokens of several reads in one pass; more would only take more memory


def position_ids(positions: Tensor) -> Tensor:
    """From [axes, batch, tokens]. Transformers wants no leading axis where there is only one."""
    return positions if len(positions) > 1 else positions[0]


@dataclass(frozen=True)
class Span:
    """The part of a read that one forward pass takes."""

    read: Read
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def has_images(self) -> bool:
        return self.start == 0 and self.read.prompt.images is not None


class PrefillAttention:
    """For spans that stand end to end in one sequence. A layer stores all their keys first, so they can share pages."""

    def __init__(self, cache: Cache, spans: list[Span], device: torch.device) -> None:
        self.cache = cache
        self.spans = spans
        self._layers = iter(cache.layers)
        self._offsets = torch.cat([torch.arange(span.start, span.stop) % cache.page_size for span in spans]).to(device)
        self._pages: list[Tensor] = []  # by pool: each token's
        self._contexts: list[list[tuple[int, Tensor]]] = []  # by pool and span: the first token seen, and the pages
        for index, pool in enumerate(cache.scheduler.pools):
            written = []
            contexts = []
            for span in spans:
                table = torch.tensor(span.read.slots[0].tables[index][: cache.scheduler.pages_for(span.stop)])
                first = cache.scheduler.first_page_seen(pool, span.start)
                written.append(table[torch.arange(span.start, span.stop) // cache.page_size])
                contexts.append((first * cache.page_size, table[first:].to(device) if span.start else table))
            self._pages.append(torch.cat(written).to(device))
            self._contexts.append(contexts)

    def __call__(self, kernel: Kernel, rule: MaskRule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layer = next(self._layers)
        stores = self.cache.of_layer(layer, key, value)
        key = key.to(stores[0].dtype)
        if layer.writes:
            for store, new in zip(stores, (key, value), strict=True):
                store[self._pages[layer.pool], :, self._offsets] = new[0].transpose(0, 1)
        lengths = list(map(len, self.spans))
        parts = zip(*(x.split(lengths, 2) for x in (query, key, value)), strict=True)
        outputs = []
        start = 0
        contexts = self._contexts[layer.pool]
        for span, (first, pages), (queries, keys, values) in zip(self.spans, contexts, parts, strict=True):
            if span.start:
                by_head = (store[pages].transpose(0, 1).flatten(1, 2) for store in stores)
                keys, values = (x[None, :, : span.stop - first] for x in by_head)
            segment = Segment(span.start - first, (len(span),), start)
            outputs.append(attend(kernel, rule, queries, keys, values, segment))
            start += len(span)
        return torch.cat(outputs, 1)


class _TokensAsRows:
    """Lets a prefill run through the graph that was compiled for decoding, in which only attention mixes the rows."""

    def __init__(self, attention: PrefillAttention) -> None:
        self._attention = attention
        self._layers = iter(attention.cache.layers)
        self._rules = {layer.rule: replace(layer.rule, masks={}) for layer in attention.cache.layers}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        layer = next(self._layers)
        module = SimpleNamespace(num_key_value_groups=layer.query_heads // layer.heads, is_causal=True)
        kernel = Kernel(partial(sdpa, module), False, {"scaling": layer.scale})  # type: ignore[arg-type]
        as_one_row = (x.transpose(0, 2) for x in (query, key, value))
        return self._attention(kernel, self._rules[layer.rule], *as_one_row).transpose(0, 1)


def _spans(network: Network, read: Read) -> Iterator[Span]:
    prompt = read.prompt
    cuts = {read.start, len(read.ids)}
    if read.save_at is not None:
        cuts.add(read.save_at[0])
    if prompt.images is not None and read.start == 0:
        cuts.add(len(prompt.ids))
    for start, stop in pairwise(sorted(cuts)):
        for part in prefill_spans(network, start, stop, whole=start == 0 and prompt.images is not None):
            yield Span(read, part.start, part.stop)


def _passes(network: Network, cache: Cache, reads: list[Read]) -> Iterator[list[Span]]:
    """Short spans go together: on a GPU, a pass over one short prompt is all launches."""
    traits = cache.scheduler.traits
    budget = network.sizes.prefill_tokens
    if network.device.type == "cpu":
        budget = min(budget, AMPLE_ON_CPU)
    if (traits.recurrent and network.mixers is None) or traits.keys_follow_length:
        budget = 0

    def can_share(spans: list[Span]) -> bool:
        """A rule for images finds a token by its place in the pass, so each span there must be a whole start."""
        if sum(map(len, spans)) > budget:
            return False
        has_images = any(span.has_images for span in spans)
        return not has_images or (network.packs_images and not any(span.start for span in spans))

    spans: list[Span] = []
    for span in (span for read in reads for span in _spans(network, read)):
        if spans and not can_share([*spans, span]):
            yield spans
            spans = []
        spans.append(span)
    if spans:
        yield spans


def _positions(network: Network, read: Read) -> Tensor:
    """[axes, tokens]. Also tells the read's slots where their positions go on."""
    prompt = read.prompt
    positions = network.positions(prompt, len(read.ids) - len(prompt.ids) + 1).view(-1, len(read.ids) + 1)
    offsets = (positions[:, -1] - len(read.ids)).tolist()
    for slot in read.slots:
        slot.position_offsets = offsets
    return positions


def run(network: Network, cache: Cache, reads: list[Read], fused: FusedLayers | None) -> Tensor:
    """Returns, for each slot of each read, the state from which the head predicts its next token.

    `fused` are the decoding step's layers, if they can read too.
    """
    positions = {read: _positions(network, read) for read in reads}
    last_states: list[Tensor] = []
    experts: list[Tensor] = []
    begun = {read: read.state for read in reads if isinstance(read.state, RecurrentState)}  # as far as each is read
    for spans in _passes(network, cache, reads):
        forward = partial(_forward, network, cache, spans, positions, fused)
        after: list[RecurrentState] = []
        if network.mixers is not None:
            states, after = _mixed(network, spans, begun, forward)
        elif cache.scheduler.traits.recurrent:
            after = [begun[spans[0].read].clone() if spans[0].read in begun else RecurrentState(network.base.config)]
            states = forward(after[0])
        else:
            states = forward(None)
        if network.routing is not None:
            experts.append(network.routing.latest())
        for span, own in zip(spans, states.split(list(map(len, spans))), strict=True):
            if span.stop == len(span.read.ids):
                last_states += [own[-1].clone()] * len(span.read.slots)
        for span, state in zip(spans, after, strict=False):
            _keep_state(cache, span, state)
            begun[span.read] = state
            if span.stop == len(span.read.ids):
                del begun[span.read]
    cache.copy_last_pages(reads)
    if experts:
        by_read = torch.cat(experts).cpu().split([len(read.ids) - read.start for read in reads])
        for read, fresh in zip(reads, by_read, strict=True):
            _share_experts(cache, read, fresh)
    return torch.stack(last_states)


def _mixed(
    network: Network, spans: list[Span], begun: dict[Read, RecurrentState], forward: Callable[[None], Tensor]
) -> tuple[Tensor, list[RecurrentState]]:
    """Runs a pass whose mixers take all spans in a few calls. Also returns the state after each span."""
    assert network.mixers is not None
    latest = {span.read: Node(0, 0) for span in spans if span.read in begun}
    given = list(latest.values())
    by_layer = enumerate(zip(*(begun[read].layers for read in latest), strict=True))
    kept = {i: with_states(own[0], map(torch.cat, zip(*map(states_of, own), strict=True))) for i, own in by_layer}
    nodes = []
    for span, start in zip(spans, accumulate(map(len, spans), initial=0), strict=False):
        parent = latest.get(span.read)
        latest[span.read] = Node(start, len(span), () if parent is None else (*parent.ancestors, parent))
        nodes.append(latest[span.read])
    mixing = network.mixers.batching(network.device, network.sizes.prefill_tokens).mixing(nodes, set(nodes), given)
    mixing.kept = kept
    with mixed_by(mixing):
        states = forward(None)
    every = RecurrentState(network.base.config)
    every.layers = [kept.get(index, layer) for index, layer in enumerate(every.layers)]
    return states, [every.over(x[mixing.rows[node], None] for x in every.recurrent_tensors()) for node in nodes]


def _forward(
    network: Network,
    cache: Cache,
    spans: list[Span],
    positions: dict[Read, Tensor],
    fused: FusedLayers | None,
    recurrent: RecurrentState | None,
) -> Tensor:
    ids = torch.tensor([token for span in spans for token in span.read.ids[span.start : span.stop]])
    # Beside a prompt with images, a text prompt needs its position on every axis.
    axes = max(len(positions[span.read]) for span in spans)
    places = torch.cat([positions[span.read][:, span.start : span.stop].expand(axes, -1) for span in spans], 1)
    prompt = spans[0].read.prompt
    starts = zip(accumulate(map(len, spans), initial=0), spans, strict=False)
    shown = {start: span.read.prompt for start, span in starts if span.has_images}
    device = network.device
    handler = PrefillAttention(cache, spans, device)
    ids = ids.to(device)
    places = places.to(device)
    with network.rope.reading(len(prompt.ids)):  # where that matters, a pass has one span
        if fused is None or shown or len(ids) == 1:  # the compiler specialises on a size of 1
            in_one_row = position_ids(places[:, None])
            states, _ = network.states(ids[None], shown, handler, recurrent, position_ids=in_one_row)
            return states[0]
        with by_rows(_TokensAsRows(handler), anatomy.text_configs(network.base), fused):
            states, _ = network.states(ids[:, None], None, never_called, position_ids=position_ids(places[..., None]))
        return states[:, 0]


def _keep_state(cache: Cache, span: Span, recurrent: RecurrentState) -> None:
    recurrent.begun = True
    if span.read.save_at is not None and span.stop == span.read.save_at[0]:
        cache.scheduler.save_state(span.read.save_at[1], recurrent.clone())
    if span.stop == len(span.read.ids):
        cache.set_state([slot.index for slot in span.read.slots], recurrent)


def _share_experts(cache: Cache, read: Read, fresh: Tensor) -> None:
    """Gives its sequences the experts of their cached tokens and their `fresh` ones. A paused row keeps its own."""
    experts = torch.cat([fresh.new_full((read.start, *fresh.shape[1:]), UNKNOWN_EXPERT), fresh])
    for span, prefix in cache.scheduler.prefixes(read.slots[0].sequence, read.ids):
        if span.stop > read.start:
            prefix.experts = experts[span]
        elif prefix.experts is not None:
            experts[span] = prefix.experts
    for slot in read.slots:
        slot.sequence.experts.append(experts[sum(map(len, slot.sequence.experts)) :])
