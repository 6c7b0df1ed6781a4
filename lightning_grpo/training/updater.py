"""Scored groups in, gradients out."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import NonFiniteError
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.objective.tokens import Tokens, Totals
from lightning_grpo.ops.tiles import TokenScores
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.reference import Reference
from lightning_grpo.policy.sharded import whole
from lightning_grpo.records import Group, MicroBatch, Sample
from lightning_grpo.rollout import Rollout, Sampling
from lightning_grpo.training.metrics import Metrics
from lightning_grpo.training.recovery import Recovery

MAX_NON_FINITE_RUN = 5


def _joined(parts: list[Tensor | None], device: torch.device) -> Tensor | None:
    return None if parts[0] is None else torch.cat(parts).to(device)  # type: ignore[arg-type]


@dataclass
class Updater:
    policy: Policy
    reference: Reference | None
    loss: GRPOLoss
    sampling: Sampling
    rollout: Rollout
    ranks: Ranks
    recovery: Recovery
    metrics: Metrics
    _anything_to_train: bool = field(default=False, init=False)
    _non_finite_run: int = field(default=0, init=False)

    def plan(self, groups: list[Group], parts: int) -> list[list[Sample]]:
        """Cuts a rollout into the samples of each optimizer step, and takes the log-probs that must precede them."""
        samples = []
        for group in groups:
            for completion, advantage in zip(group.completions, group.advantages, strict=True):
                masked = completion.truncated and self.loss.mask_truncated_completions
                scored = [] if masked else [index for index, has_loss in enumerate(completion.loss_mask) if has_loss]
                sampled = torch.tensor([completion.logprobs[index] for index in scored], dtype=torch.float32)
                samples.append(Sample(group.prompt, completion.ids, scored, advantage, sampled))
        cuts = [-(-len(samples) * part // parts) for part in range(parts + 1)]
        plan = [samples[start:end] for start, end in pairwise(cuts)]

        active = self._active(samples)
        self.recovery.attempt("scoring", partial(self._check_rows, active))
        if self.reference is not None:
            with self.metrics.timing("reference"), self.reference.in_place_of(self.policy):
                for sample, logprobs in self._evaluate(active).items():
                    sample.ref_logprobs = logprobs
        if parts > 1:  # the first part's come free with its update
            for sample, logprobs in self._evaluate(self._active(samples[cuts[1] :])).items():
                sample.old_logprobs = logprobs
        return plan

    def _check_rows(self, samples: list[Sample]) -> None:
        # A sequence alone in its row has no offset to go wrong.
        packed = [batch for batch in self.policy.micro_batches(samples) if sum(map(len, batch)) > 1]
        self.policy.check_for(max(map(self.policy.network.layout.tokens, packed), default=0))

    def _active(self, samples: list[Sample]) -> list[Sample]:
        """Those that can add a gradient."""
        return [sample for sample in samples if sample.scored and (sample.advantage or self.loss.needs_zero_advantages)]

    def _evaluate(self, samples: list[Sample], entropy: bool = False) -> dict[Sample, Tensor]:
        work = partial(self.policy.evaluate, samples, self.sampling.temperature, entropy)
        return self.policy.inference(partial(self.recovery.attempt, "scoring", work))

    def _select_by_entropy(self, samples: list[Sample]) -> int:
        """The threshold is a quantile over the whole update, which takes a pass of its own. Returns the count."""
        entropies = self._evaluate([sample for sample in samples if sample.scored], entropy=True)
        own = torch.cat([value.cpu() for value in entropies.values()]).numpy() if entropies else np.empty(0, np.float32)
        every = np.concatenate(self.ranks.gather(own))
        threshold = float(np.quantile(every, 1 - self.loss.top_entropy_quantile)) if len(every) else 0.0
        for sample, entropy in entropies.items():
            sample.selected = entropy >= threshold
        return int((every >= np.float32(threshold)).sum())

    def backward(self, samples: list[Sample], scale: Callable[[Tensor], Tensor]) -> Tensor:
        """Leaves this rank's gradient on the weights; the mean over ranks is the update's. Returns its loss."""
        active, tokens = self._active(samples), sum(len(sample.scored) for sample in samples)
        counts = self.ranks.gather((len(samples), tokens, len(active)))
        sequences, all_tokens, all_active = map(sum, zip(*counts, strict=True))
        selected = self._select_by_entropy(samples) if self.loss.top_entropy_quantile < 1 else all_tokens
        rank_tokens = tokens * sum(count[0] > 0 for count in counts)
        totals = Totals(sequences, all_tokens, selected, rank_tokens, self.sampling.max_new_tokens)
        self._anything_to_train = all_active > 0
        if sequences and not all_tokens:
            warnings.warn(
                "Every completion was truncated and masked, so there is no update. Raise max_new_tokens.", stacklevel=1
            )

        loss, metrics = self.recovery.attempt("update", partial(self._accumulate, active, totals, scale))
        if self.rollout.separate_weights:
            gaps = [
                state for some in self.ranks.gather(metrics.states()) for state in some if state[0] == "sampler/gap"
            ]
            if gaps:
                self.rollout.observe_gap(float(np.average([gap[2] for gap in gaps], weights=[gap[3] for gap in gaps])))
        self.metrics.absorb(metrics.states())
        self._measure_skipped(samples, active)
        self.metrics.add("loss", loss)
        return loss

    def _accumulate(
        self, samples: list[Sample], totals: Totals, scale: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Metrics]:
        self.policy.zero_grad()  # an attempt that ran out of memory may have left a part
        network, metrics = self.policy.network, Metrics()
        total = torch.zeros((), dtype=torch.float32, device=network.device)

        def loss_of(batch: MicroBatch) -> Tensor:
            members = [sample for run in batch for sample in run]
            scores, router_loss = network.score(batch, self.sampling.temperature, entropy=True)
            with torch.autocast(network.device.type, enabled=False):
                tokens = self._tokens(members, scores)
                loss = self.loss(tokens, totals)
                if router_loss is not None:
                    metrics.add("router_loss", router_loss)
                    loss = loss + self.loss.router_aux_loss_coef * router_loss * len(members) / totals.sequences
            with torch.no_grad():
                for name, values in self.loss.statistics(tokens):
                    metrics.add(name, values)
                    if name == "sampler/weight":
                        metrics.add("sampler/weight_max", values, "max")
                total.add_(loss * self.ranks.size)
            return scale(loss * self.ranks.size)

        self.policy.accumulate(self.policy.micro_batches(samples), loss_of)
        return total, metrics

    def _tokens(self, samples: list[Sample], scores: TokenScores) -> Tokens:
        device, counts = scores.logprobs.device, [len(sample.scored) for sample in samples]
        for sample, logprobs in zip(samples, scores.logprobs.detach().split(counts), strict=True):
            if sample.old_logprobs is None:  # the weights have not moved since the rollout
                sample.old_logprobs = logprobs
        lengths = torch.tensor(counts)
        sequence = torch.repeat_interleave(lengths).to(device)
        old = _joined([sample.old_logprobs for sample in samples], device)
        assert old is not None and scores.entropy is not None
        return Tokens(
            logprobs=scores.logprobs,
            old_logprobs=old,
            advantages=torch.tensor([sample.advantage for sample in samples], device=device)[sequence],
            entropy=scores.entropy,
            sequence=sequence,
            lengths=lengths.to(device),
            ref_logprobs=_joined([sample.ref_logprobs for sample in samples], device),
            sampler_logprobs=_joined(
                [s.sampler_logprobs if self.rollout.separate_weights else None for s in samples], device
            ),
            selected=_joined([sample.selected for sample in samples], device),
        )

    def _measure_skipped(self, samples: list[Sample], active: list[Sample]) -> None:
        """A skipped token is never clipped, and its sampled log-prob is an unbiased estimate of minus its entropy."""
        computed = set(active)
        skipped = [sample.sampler_logprobs for sample in samples if sample.scored and sample not in computed]
        if skipped and (logprobs := _joined(skipped, torch.device("cpu"))) is not None:
            self.metrics.add("entropy", -logprobs)
            self.metrics.add("clip_ratio", torch.zeros_like(logprobs))

    def vet_gradients(self, scaler_can_shrink: bool) -> bool:
        """Drops the reduced gradients if no rank had anything to train or they are not finite. Returns whether finite.

        Gradients of None leave the optimizer's state and the weights alone; zeros would not.
        """
        gradients = [p.grad for p in self.policy.trainable().values() if p.grad is not None]
        norm = whole(torch.nn.utils.get_total_norm(gradients))
        finite = bool(norm.isfinite())
        if finite:
            self.metrics.add("grad_norm", norm)
        if not (finite and self._anything_to_train):
            self.policy.zero_grad()
        if finite:
            self._non_finite_run = 0 if self._anything_to_train else self._non_finite_run
        elif not any(remedy("update") for remedy in self.recovery.for_overflow) and not scaler_can_shrink:
            self._non_finite_run += 1
        if self._non_finite_run >= MAX_NON_FINITE_RUN:
            raise NonFiniteError(
                f"The gradient was not finite in {MAX_NON_FINITE_RUN} steps in a row. They were skipped, so the "
                f"weights are those from before. {self.recovery.likely_cause()}"
            )
        return finite
