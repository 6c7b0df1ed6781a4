"""Reads requests into the cache, going on from whatever it already holds of them."""

from collections.abc import Iterator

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


def read_prompts(network: Network, cache: Cache, new: list[HeldPrompt], blank: RecurrentState | None) -> None:
    # Padding would enter a recurrent state, and under longrope a key depends on the length of its sequence.
    by_itself = blank is not None or anatomy.rope_switch(network.base.config) is not None
    plain = [held for held in new if not by_itself and held.prompt.images is None]
    for held in new:
        if held not in plain:
            held.recurrent = blank and blank.clone()
            _read(network, cache, [held], 0)
    budget = network.sizes.prefill_tokens
    budget = min(budget, AMPLE_ON_CPU) if network.device.type == "cpu" else budget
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
        for batch in _batches(starts, budget):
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


def read_prefix(network: Network, cache: Cache, index: int, start: int) -> Tensor:
    """Reads what follows the prompt in this slot's request. Returns the state that predicts the first token."""
    slot = cache.slots[index]
    assert slot.prompt is not None and slot.prompt.last_state is not None
    last_state = slot.prompt.last_state
    if slot.ids:
        ids = torch.tensor([slot.ids], device=network.device)
        positions = torch.tensor(slot.prompt.next_position)[:, None, None] + torch.arange(len(slot.ids))
        positions = position_ids(positions.to(ids.device))
        for span in prefill_spans(network, start, len(slot.ids)):
            handler = PrefixAttention(cache, slot.prompt, index, span)
            states, _ = network.states(ids[:, span], None, handler, slot.recurrent, position_ids=positions[..., span])
        last_state = states[0, -1].clone()
    cache.load_state(index)
    return last_state
