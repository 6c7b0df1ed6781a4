"""Decoding for any model: through its own cache, through `generate`, or with no cache at all."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from lightning_grpo.model.cache import DifferentiableCache
from lightning_grpo.model.network import Network
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.rollout.local.sampler import Sampler, Sequence

_Wave = list[tuple[list[Sequence], DifferentiableCache, Tensor]]  # parts of one batch, each with its positions


def prefill_spans(network: Network, start: int, end: int, whole: bool = False) -> list[slice]:
    """A prompt with images is read `whole`. No slice is cut to a lone token, which some caches take for decoding."""
    step = end if whole else max(2, network.sizes.prefill_tokens)
    return [slice(*pair) for pair in pairwise([*range(start, max(start + 1, end - 1), step), end])]


def _in_batches(sequences: list[Sequence], network: Network) -> Iterator[list[Sequence]]:
    size = network.sizes.generation_batch
    return (sequences[start : start + size] for start in range(0, len(sequences), size))


class Decoder(ABC):
    attention: str | None = None  # the implementation that it needs, if not the model's
    records_experts = False  # where the network has a `routing`

    @abstractmethod
    def run(self, network: Network, sampler: Sampler, groups: list[list[Sequence]]) -> None:
        """Extends every sequence until it is done."""


class CachedDecoder(Decoder):
    """One prefill for each prompt, whose cache is then repeated. With `mix`, several prompts decode together."""

    records_experts = True

    def __init__(self, mix: bool) -> None:
        self.mix = mix

    def run(self, network: Network, sampler: Sampler, groups: list[list[Sequence]]) -> None:
        wave: _Wave = []
        for sequences in groups:
            request = sequences[0].request
            cache = DifferentiableCache(network.base.config)
            ids = torch.tensor([request.ids], device=network.device)
            positions = network.positions(request.prompt, len(request.prefix) + 1).to(ids.device)
            for span in prefill_spans(network, 0, ids.shape[1], whole=request.prompt.images is not None):
                with network.rope.reading(len(request.prompt.ids)):
                    places = positions[..., span]
                    states, _ = network.states(ids[:, span], {0: request.prompt}, cache=cache, position_ids=places)
                if network.routing is not None:
                    experts = network.routing.latest().cpu()
                    for sequence in sequences:
                        sequence.experts.append(experts)
            logits = network.head.logits(states[0, -1:], 1.0)
            for some in _in_batches(sequences, network):
                sampler(some, logits.expand(len(some), -1))
            for some in _in_batches([sequence for sequence in sequences if not sequence.done], network):
                rows = len(some) + sum(len(others) for others, *_ in wave)
                if wave and (not self.mix or rows > network.sizes.generation_batch):
                    self._decode(network, wave, sampler)
                repeated = cache.snapshot()
                repeated.reorder_cache(ids.new_zeros(len(some)))
                wave.append((some, repeated, positions[..., -1:].repeat_interleave(len(some), dim=-2)))
        if wave:
            self._decode(network, wave, sampler)

    @staticmethod
    def _decode(network: Network, wave: _Wave, sampler: Sampler) -> None:
        """Empties `wave`."""
        wave.sort(key=lambda part: -len(part[0][0].request.ids))
        sequences = [sequence for some, *_ in wave for sequence in some]
        cache = wave[0][1]
        device = network.device
        if len(wave) > 1:
            cache.absorb([other for _, other, _ in wave[1:]])
        axes = max((start.shape[:-2] for *_, start in wave), key=len)
        positions = torch.cat([start.expand(*axes, -1, -1) for *_, start in wave], -2)
        wave.clear()
        lengths = torch.tensor([len(sequence.request.ids) for sequence in sequences], device=device)
        mask = (torch.arange(len(sequences[0].request.ids), 0, -1, device=device) <= lengths[:, None]).long()
        while sequences:
            tokens = torch.tensor([sequence.ids[-1:] for sequence in sequences], device=device)
            mask = torch.cat([mask, torch.ones_like(tokens)], 1)
            states, _ = network.states(tokens, cache=cache, attention_mask=mask, position_ids=positions)
            sampler(sequences, network.head.logits(states[:, -1], 1.0))
            if network.routing is not None:
                for sequence, experts in zip(sequences, network.routing.latest().cpu().split(1), strict=True):
                    sequence.experts.append(experts)
            positions = positions + 1
            live = [i for i, sequence in enumerate(sequences) if not sequence.done]
            if live and len(live) < len(sequences):
                index = torch.tensor(live, device=device)
                cache.reorder_cache(index)
                mask = mask[index]
                positions = positions[..., index, :]
            sequences = [sequences[i] for i in live]


class UncachedDecoder(Decoder):
    """Reads each whole sequence again for every token. Slow, and right by construction."""

    def run(self, network: Network, sampler: Sampler, groups: list[list[Sequence]]) -> None:
        for sequences in (some for group in groups for some in _in_batches(group, network)):
            request = sequences[0].request
            while sequences := [sequence for sequence in sequences if not sequence.done]:
                ids = torch.tensor([request.ids + sequence.ids for sequence in sequences], device=network.device)
                positions = network.positions(request.prompt, ids.shape[1] - len(request.prompt.ids))
                inputs: dict[str, Any] = {}
                if positions.ndim == 3:
                    inputs["position_ids"] = positions.repeat_interleave(len(ids), dim=1).to(ids.device)
                states, _ = network.states(ids, {0: request.prompt}, **inputs)
                sampler(sequences, network.head.logits(states[:, -1], 1.0))


class GenerateDecoder(Decoder):
    """The model's own `generate`, one prompt at a time, made to take the tokens that `sampler` chooses."""

    def run(self, network: Network, sampler: Sampler, groups: list[list[Sequence]]) -> None:
        for group in groups:
            if group[0].request.prompt.images is not None:  # `generate` would encode the images for every row
                UncachedDecoder().run(network, sampler, [group])
                continue
            for sequences in _in_batches(group, network):
                self._generate(network, sequences, sampler)

    @staticmethod
    def _generate(network: Network, sequences: list[Sequence], sampler: Sampler) -> None:
        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            live = [i for i, sequence in enumerate(sequences) if not sequence.done]
            sampler([sequences[i] for i in live], logits[live].float())
            chosen = ids.new_tensor([sequence.ids[-1:] for sequence in sequences])
            return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

        def finished(ids: Tensor, logits: Tensor, **_: Any) -> Tensor:
            return ids.new_full((len(ids),), all(sequence.done for sequence in sequences), dtype=torch.bool)

        request = sequences[0].request
        ids = torch.tensor([request.ids] * len(sequences), device=network.device)
        longest = max(sequence.tokens_left for sequence in sequences)
        config = GenerationConfig(max_new_tokens=longest, do_sample=False, use_cache=True)
        with shadow(network.base, generation_config=config):  # nothing comes from the checkpoint's defaults
            steering = {"logits_processor": [choose], "stopping_criteria": [finished], "synced_gpus": False}
            network.base.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **steering)
