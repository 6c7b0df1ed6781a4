"""The chunked loss: a mini-batch's exact gradient, from chunks of it that fit in memory.

There are two levels of chunks. Here, the completions are cut into micro-batches, whose losses share the mini-batch's
denominators. In `model/head.py`, a micro-batch's hidden states become log-probs one tile of logits at a time.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_grpo.metrics import Metrics
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.objective.surrogates import Tokens, Totals
from lightning_grpo.ops.devices import send
from lightning_grpo.ops.tiles import TokenScores
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import MicroBatch, MiniBatch, Sample, samples_in

Scale = Callable[[Tensor], Tensor]  # of the loss, under fp16


@dataclass(frozen=True)
class UpdateSettings:
    loss: GRPOLoss
    temperature: float
    max_new_tokens: int
    corrects_sampler: bool  # the sampler's log-probs may differ from the trainer's, so the loss gets both


def note_old_logprobs(sample: Sample, scores: TokenScores) -> None:
    """Keeps the first scores that a sample gets in a step, which are from before the weights moved."""
    if sample.old_logprobs is None:
        sample.old_logprobs = scores.logprobs.detach()
        if scores.unfiltered_logprobs is not None:
            sample.old_unfiltered_logprobs = scores.unfiltered_logprobs.detach()


def joined(parts: Iterable[Tensor | None], device: torch.device) -> Tensor | None:
    found = [part for part in parts if part is not None]
    return send(torch.cat(found), device) if found else None


def _stacked(scores: TokenScores) -> Tensor:
    assert scores.entropy is not None
    unfiltered = [] if scores.unfiltered_logprobs is None else [scores.unfiltered_logprobs]
    return torch.stack([scores.logprobs, scores.entropy, *unfiltered])


def _targets_of(samples: list[Sample]) -> list[int]:
    return [len(sample.targets) for sample in samples]


class ChunkedLoss:
    """One attempt at one mini-batch, on this rank. Its gradient is scaled so that the mean over ranks is right."""

    def __init__(self, policy: Policy, settings: UpdateSettings, totals: Totals, ranks: int, scale: Scale) -> None:
        self._policy = policy
        self._settings = settings
        self._totals = totals
        self._ranks = ranks
        self._scale = scale
        self._slopes: dict[Sample, Tensor] = {}
        self.metrics = Metrics()
        self.value = torch.zeros((), dtype=torch.float32, device=policy.network.device)

    def backward(self, samples: list[Sample], coupled: MiniBatch, scores: dict[Sample, TokenScores]) -> None:
        """`coupled` are the episodes whose loss needs all their branches at once, which `scores` holds."""
        self._policy.zero_grad()  # an attempt that ran out of memory may have left a part
        if coupled:
            self._slopes = self._slopes_of(coupled, scores)
        independent = [sample for sample in samples if sample not in self._slopes]
        batches = self._policy.micro_batches(independent) + self._policy.micro_batches(list(self._slopes))
        self._policy.accumulate(batches, self._micro_batch_loss)

    def _slopes_of(self, episodes: MiniBatch, scores: dict[Sample, TokenScores]) -> dict[Sample, Tensor]:
        """The loss's derivative by each of a branch's scores, [2 or 3, targets].

        An episode's branches may not fit into one pass. With these, the chain rule lets each have its own.
        """
        samples = samples_in(episodes)
        leaves = torch.cat([_stacked(scores[sample]) for sample in samples], 1).requires_grad_()
        with torch.enable_grad(), torch.autocast(leaves.device.type, enabled=False):
            (slopes,) = torch.autograd.grad(self._objective(episodes, TokenScores(*leaves)), leaves)
        return dict(zip(samples, slopes.split(_targets_of(samples), 1), strict=True))

    def _micro_batch_loss(self, batch: MicroBatch) -> Tensor:
        network = self._policy.network
        samples = samples_in(batch)
        states = self._policy.layout.run(network, batch)
        scores = states.logprobs(network, batch, self._settings.temperature, entropy=True)
        with torch.autocast(network.device.type, enabled=False):
            if samples[0] in self._slopes:
                loss = (_stacked(scores) * torch.cat([self._slopes[sample] for sample in samples], 1)).sum()
            else:
                loss = self._objective([[sample] for sample in samples], scores)
            if states.router_loss is not None:
                self.metrics.add("router_loss", states.router_loss)
                share = sum(len(sample.targets) / sample.episode_targets for sample in samples) / self._totals.sequences
                term = self._settings.loss.router_aux_loss_coef * states.router_loss * share
                self.value.add_(term.detach() * self._ranks)
                loss = loss + term
        return self._scale(loss * self._ranks)

    def _objective(self, episodes: MiniBatch, scores: TokenScores) -> Tensor:
        tokens = self._tokens(episodes, scores)
        loss = self._settings.loss(tokens, self._totals)
        with torch.no_grad():
            for name, values in self._settings.loss.statistics(tokens):
                self.metrics.add(name, values)
                if name == "sampler/weight":
                    self.metrics.add("sampler/weight_max", values, "max")
            self.value.add_(loss * self._ranks)
        return loss

    def _tokens(self, episodes: MiniBatch, scores: TokenScores) -> Tokens:
        samples = samples_in(episodes)
        device = scores.logprobs.device
        for sample, own in zip(samples, scores.split(_targets_of(samples)), strict=True):
            note_old_logprobs(sample, own)
        old_unfiltered = joined((sample.old_unfiltered_logprobs for sample in samples), device)
        old_logprobs = joined((sample.old_logprobs for sample in samples), device)
        advantages = joined((sample.advantages for sample in samples), device)
        assert old_logprobs is not None and advantages is not None and scores.entropy is not None
        teacher_logprobs = joined((sample.teacher_logprobs for sample in samples), device)
        if teacher_logprobs is not None:
            students = old_logprobs if old_unfiltered is None else old_unfiltered
            advantages += self._settings.loss.teacher_coef * (teacher_logprobs - students)
        corrected = samples if self._settings.corrects_sampler else []
        tokens_here = torch.tensor([sum(_targets_of(episode)) for episode in episodes])
        return Tokens(
            logprobs=scores.logprobs,
            old_logprobs=old_logprobs,
            advantages=advantages,
            entropy=scores.entropy,
            sequence=send(torch.repeat_interleave(tokens_here), device),
            lengths=send(torch.tensor([episode[0].episode_targets for episode in episodes]), device),
            ref_logprobs=joined((sample.ref_logprobs for sample in samples), device),
            sampler_logprobs=joined((sample.sampler_logprobs for sample in corrected), device),
            selected=joined((sample.selected for sample in samples), device),
            teacher_logprobs=teacher_logprobs,
            unfiltered_logprobs=scores.unfiltered_logprobs,
            old_unfiltered_logprobs=old_unfiltered,
        )
