"""Reads requests into the cache, going on from whatever it already holds of them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_grpo.model import anatomy
from lightning_grpo.model.network import Network
from lightning_grpo.ops.prefix_tree import MIN_SHARED, common_length, cuts
from lightning_grpo.rollout.local.attention import PrefixAttention, PromptAttention
from lightning_grpo.rollout.local.cache import Cache, HeldPrompt
from lightning_grpo.rollout.local.decoders import prefill_spans
from lightning_grpo.rollout.local.recurrent import RecurrentState

MAX_WAVES = 3  # ahead of the last. Each is a pass, and serves one level of prefixes within prefixes
MAX_PADDING = 1.25
AMPLE_ON_CPU = 512  # tokens; a larger pass only takes more memory


def position_ids(positions: Tensor) -> Tensor:
    """From [axes, batch, tokens]. Transformers wants no leading axis where there is only one."""
    return positions if len(positions) > 1 else positions[0]


def _pass_budget(network: Network) -> int:
    tokens = network.sizes.prefill_tokens
    return min(tokens, AMPLE_ON_CPU) if network.device.type == "cpu" else tokens


def read_prompts(network: Network, cache: Cache, new: list[HeldPrompt], blank: RecurrentState | None) -> None:
    # Padding would enter a recurrent state, and under longrope a key depends on the length of its sequence.
    by_itself = blank is not None or anatomy.rope_switch(network.base.config) is not None
    plain = [held for held in new if not by_itself and held.prompt.images is None]
    for held in new:
        if held not in plain:
            held.recurrent = blank and blank.clone()
            _read(network, cache, [held], 0)
    # One of each kind goes ahead, so that the others find in it the system prompt or the examples that they share.
    plain.sort(key=lambda held: held.prompt.ids)
    parts = cuts([held.prompt.ids for held in plain])
    leaders = {owner for index, own in enumerate(parts) for _, owner in own if owner != index}
    waves: dict[int, list[HeldPrompt]] = {}
    for index, held in enumerate(plain):
        earlier = {owner for _, owner in parts[index]} - {index}
        waves.setdefault(min(len(earlier), MAX_WAVES) if index in leaders else MAX_WAVES, []).append(held)
    for wave in sorted(waves):
        starts = {held: _copy_common_start(cache, held) for held in waves[wave]}
        for batch in _batches(starts, _pass_budget(network)):
            _read(network, cache, batch, min(starts[held] for held in batch))


def _copy_common_start(cache: Cache, held: HeldPrompt) -> int:
    sources = [other for other in cache.prompts if other.next_position and other.prompt.images is None]
    found = ((common_length(other.prompt.ids, held.prompt.ids[:-1]), other.entry) for other in sources)
    tokens, entry = max(found, default=(0, 0))
    if tokens < MIN_SHARED:
        return 0
    cache.table.copy(entry, held.entry, tokens)
    return tokens


def _batches(starts: dict[HeldPrompt, int], budget: int) -> Iterator[list[HeldPrompt]]:
    """Prompts of about one length go together: on a GPU, a pass over a short prompt is all launches."""
    batch: list[HeldPrompt] = []
    for held in sorted(starts, key=lambda held: len(held.prompt.ids)):
        wider = [*batch, held]
        padded = len(wider) * (len(held.prompt.ids) - min(starts[other] for other in wider))
        if batch and padded > min(budget, MAX_PADDING * sum(len(other.prompt.ids) - starts[other] for other in wider)):
            yield batch
            wider = [held]
        batch = wider
    if batch:
        yield batch


def _read(network: Network, cache: Cache, batch: list[HeldPrompt], start: int) -> None:
    """The longest is last. The others are padded on the right, where no real token looks."""
    longest, recurrent, device = batch[-1].prompt, batch[-1].recurrent, network.device
    width, entries = len(longest.ids), torch.tensor([held.entry for held in batch], device=device)
    ids = torch.tensor([held.prompt.ids + [0] * (width - len(held.prompt.ids)) for held in batch], device=device)
    positions = network.positions(longest, 1).view(-1, 1, width + 1)
    on_device = position_ids(positions.to(device).expand(-1, len(batch), -1))
    for span in prefill_spans(network, start, width, whole=longest.images is not None):
        handler = PromptAttention(cache, entries, span)
        states, _ = network.states(ids[:, span], longest, handler, recurrent, position_ids=on_device[..., span])
        if recurrent is not None:
            recurrent.begun = True
    for held, own in zip(batch, states, strict=True):
        held.last_state = own[len(held.prompt.ids) - 1 - span.start].clone()
        held.next_position = positions[:, 0, len(held.prompt.ids)].tolist()


def read_prefixes(network: Network, cache: Cache, seats: list[tuple[int, int]]) -> list[Tensor]:
    """Reads what follows the prompt in these slots' requests, each from the token given with it.

    Returns the states that predict their first tokens.
    """
    slots, by_itself = cache.slots, anatomy.rope_switch(network.base.config) is not None
    last_states: dict[int, Any] = {index: slots[index].prompt.last_state for index, _ in seats}  # type: ignore[union-attr]
    batches: list[dict[int, slice]] = []
    for index, start in sorted(seats, key=lambda seat: seat[1] - len(slots[seat[0]].ids)):  # the longest first
        spans = prefill_spans(network, start, len(slots[index].ids)) if slots[index].ids else []
        if by_itself or slots[index].recurrent is not None or len(spans) != 1:
            for span in spans:
                last_states |= _read_spans(network, cache, {index: span})
        elif batches and _has_room(network, batches[-1], spans[0]):
            batches[-1][index] = spans[0]
        else:
            batches.append({index: spans[0]})
    for batch in batches:
        last_states |= _read_spans(network, cache, batch)
    for index, _ in seats:
        cache.load_state(index)
    return list(last_states.values())


def _has_room(network: Network, batch: dict[int, slice], span: slice) -> bool:
    lengths = [some.stop - some.start for some in (*batch.values(), span)]
    return len(lengths) * lengths[0] <= min(_pass_budget(network), MAX_PADDING * sum(lengths))


def _read_spans(network: Network, cache: Cache, spans: dict[int, slice]) -> dict[int, Tensor]:
    slots: list[Any] = [cache.slots[index] for index in spans]
    rows = [slot.ids[span] for slot, span in zip(slots, spans.values(), strict=True)]
    width, axes = max(map(len, rows)), max(len(slot.prompt.next_position) for slot in slots)
    ids = torch.tensor([row + [0] * (width - len(row)) for row in rows], device=network.device)
    firsts = torch.tensor([slot.prompt.next_position * (axes // len(slot.prompt.next_position)) for slot in slots]).T
    # Padding repeats the last position, since the next may be past the model's context.
    offsets = torch.stack([torch.arange(s.start, s.start + width).clamp(max=s.stop - 1) for s in spans.values()])
    positions = position_ids((firsts[..., None] + offsets).to(ids.device))
    states, _ = network.states(ids, None, PrefixAttention(cache, spans), slots[0].recurrent, position_ids=positions)
    return {index: own[len(row) - 1].clone() for index, own, row in zip(spans, states, rows, strict=True)}
