"""Decoding for any model: through its own cache, through `generate`, or with no cache at all."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from lightning_grpo.policy.cache import DifferentiableCache
from lightning_grpo.policy.network import Network
from lightning_grpo.policy.shadow import shadow
from lightning_grpo.rollout.base import Request
from lightning_grpo.rollout.local.sampler import Draft, Pick


def prefill_spans(network: Network, request: Request) -> list[slice]:
    """A prompt with images is read whole. No slice is a lone token, which some caches take for decoding."""
    length = len(request.ids)
    step = length if request.prompt.pictures else max(2, network.sizes.prefill_tokens)
    starts = list(range(0, max(1, length - 1), step))
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], length], strict=True)]


def _in_batches(drafts: list[Draft], network: Network) -> Iterator[list[Draft]]:
    size = network.sizes.generation_batch
    return (drafts[start : start + size] for start in range(0, len(drafts), size))


class Decoder(ABC):
    attention: str | None = None  # the implementation that it needs, if not the model's

    @abstractmethod
    def run(self, network: Network, groups: list[list[Draft]], pick: Pick) -> None:
        """Extends every draft until it is done."""

    @staticmethod
    def pick_first(network: Network, drafts: list[Draft], last_state: Tensor, pick: Pick) -> None:
        logits = network.head.logits(last_state, 1.0)
        for some in _in_batches(drafts, network):
            pick(some, logits.expand(len(some), -1))


class CachedDecoder(Decoder):
    """One prefill for each prompt, whose cache is then repeated. With `mix`, several prompts decode together."""

    def __init__(self, mix: bool) -> None:
        self.mix = mix

    def run(self, network: Network, groups: list[list[Draft]], pick: Pick) -> None:
        wave: list[tuple[list[Draft], DifferentiableCache, Tensor]] = []
        for drafts in groups:
            request, cache = drafts[0].request, DifferentiableCache(network.base.config)
            ids = torch.tensor([request.ids], device=network.device)
            positions = network.positions(request.prompt, len(request.prefix) + 1).to(ids.device)
            for span in prefill_spans(network, request):
                states, _ = network.states(ids[:, span], request.prompt, cache=cache, position_ids=positions[..., span])
            self.pick_first(network, drafts, states[0, -1:], pick)
            for some in _in_batches([draft for draft in drafts if not draft.done], network):
                rows = len(some) + sum(len(others) for others, *_ in wave)
                if wave and (not self.mix or rows > network.sizes.generation_batch):
                    self._decode(network, wave, pick)
                repeated = cache.snapshot()
                repeated.reorder_cache(ids.new_zeros(len(some)))
                wave.append((some, repeated, positions[..., -1:].repeat_interleave(len(some), dim=-2)))
        if wave:
            self._decode(network, wave, pick)

    @staticmethod
    def _decode(network: Network, wave: list[tuple[list[Draft], DifferentiableCache, Tensor]], pick: Pick) -> None:
        """Empties `wave`."""
        wave.sort(key=lambda part: -len(part[0][0].request.ids))
        drafts, cache, device = [draft for some, *_ in wave for draft in some], wave[0][1], network.device
        if len(wave) > 1:
            cache.absorb([other for _, other, _ in wave[1:]])
        axes = max((start.shape[:-2] for *_, start in wave), key=len)
        positions = torch.cat([start.expand(*axes, -1, -1) for *_, start in wave], -2)
        wave.clear()
        lengths = torch.tensor([len(draft.request.ids) for draft in drafts], device=device)
        mask = (torch.arange(len(drafts[0].request.ids), 0, -1, device=device) <= lengths[:, None]).long()
        while drafts:
            tokens = torch.tensor([draft.ids[-1:] for draft in drafts], device=device)
            mask = torch.cat([mask, torch.ones_like(tokens)], 1)
            states, _ = network.states(tokens, cache=cache, attention_mask=mask, position_ids=positions)
            pick(drafts, network.head.logits(states[:, -1], 1.0))
            positions = positions + 1
            live = [i for i, draft in enumerate(drafts) if not draft.done]
            if live and len(live) < len(drafts):
                index = torch.tensor(live, device=device)
                cache.reorder_cache(index)
                mask, positions = mask[index], positions[..., index, :]
            drafts = [drafts[i] for i in live]


class UncachedDecoder(Decoder):
    """Reads each whole sequence again for every token. Slow, and right by construction."""

    def run(self, network: Network, groups: list[list[Draft]], pick: Pick) -> None:
        for drafts in (some for group in groups for some in _in_batches(group, network)):
            request = drafts[0].request
            while drafts := [draft for draft in drafts if not draft.done]:
                ids = torch.tensor([request.ids + draft.ids for draft in drafts], device=network.device)
                positions = network.positions(request.prompt, ids.shape[1] - len(request.prompt.ids))
                inputs: dict[str, Any] = {}
                if positions.ndim == 3:
                    inputs["position_ids"] = positions.repeat_interleave(len(ids), dim=1).to(ids.device)
                pick(drafts, network.head.logits(network.states(ids, request.prompt, **inputs)[0][:, -1], 1.0))


class GenerateDecoder(Decoder):
    """The model's own `generate`, one prompt at a time, made to take the tokens that `pick` chooses."""

    def run(self, network: Network, groups: list[list[Draft]], pick: Pick) -> None:
        for group in groups:
            if group[0].request.prompt.pictures is not None:  # `generate` would encode the images for every row
                UncachedDecoder().run(network, [group], pick)
                continue
            for drafts in _in_batches(group, network):
                self._generate(network, drafts, pick)

    @staticmethod
    def _generate(network: Network, drafts: list[Draft], pick: Pick) -> None:
        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            live = [i for i, draft in enumerate(drafts) if not draft.done]
            pick([drafts[i] for i in live], logits[live].float())
            return torch.zeros_like(logits).scatter_(1, ids.new_tensor([draft.ids[-1:] for draft in drafts]), 1.0)

        def finished(ids: Tensor, logits: Tensor, **_: Any) -> Tensor:
            return ids.new_full((len(ids),), all(draft.done for draft in drafts), dtype=torch.bool)

        request = drafts[0].request
        ids = torch.tensor([request.ids] * len(drafts), device=network.device)
        config = GenerationConfig(max_new_tokens=request.max_new_tokens, do_sample=False, use_cache=True)
        with shadow(network.base, generation_config=config):  # nothing comes from the checkpoint's defaults
            network.base.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                logits_processor=[choose],
                stopping_criteria=[finished],
                synced_gpus=False,
            )
