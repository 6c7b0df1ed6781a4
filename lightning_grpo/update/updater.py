"""Trajectories in, gradients out."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.distributed.sharding import whole
from lightning_grpo.errors import NonFiniteError, require
from lightning_grpo.metrics import Metrics
from lightning_grpo.objective.advantages import samples_of, trajectories_of
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.objective.tokens import Tokens, Totals
from lightning_grpo.ops.tiles import TokenScores
from lightning_grpo.ops.transfer import send
from lightning_grpo.plugin.callback import Arguments
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.reference import Reference
from lightning_grpo.policy.teacher import Teacher
from lightning_grpo.records import Group, MicroBatch, Prompt, RowId, Sample, Trajectory
from lightning_grpo.recovery import Recovery
from lightning_grpo.rollout import TransformersRollout

MiniBatch = list[list[Sample]]  # the branches of each trajectory

MAX_NON_FINITE_RUN = 5
DRIFT_SAMPLES = 8  # on each rank
DRIFT_MARGIN = 3  # other completions may move further than those that were measured


def _joined(parts: Sequence[Tensor | None], device: torch.device) -> Tensor | None:
    found = [part for part in parts if part is not None]
    return send(torch.cat(found), device) if found else None


def _flat(trajectories: MiniBatch) -> list[Sample]:
    return [sample for branches in trajectories for sample in branches]


def _stacked(scores: TokenScores) -> Tensor:
    assert scores.entropy is not None
    return torch.stack([scores.logprobs, scores.entropy])


def _slopes(
    episodes: MiniBatch, known: dict[Sample, TokenScores], loss_of: Callable[[MiniBatch, TokenScores], Tensor]
) -> dict[Sample, Tensor]:
    """The loss's derivative by each branch's log-probs and entropies, [2, targets].

    An episode's branches may not fit into one pass. With these, the chain rule lets each have its own.
    """
    samples = _flat(episodes)
    leaves = torch.cat([_stacked(known[sample]) for sample in samples], 1).requires_grad_()
    with torch.enable_grad(), torch.autocast(leaves.device.type, enabled=False):
        (slopes,) = torch.autograd.grad(loss_of(episodes, TokenScores(*leaves)), leaves)
    return dict(zip(samples, slopes.split([len(sample.targets) for sample in samples], 1), strict=True))


@dataclass
class Updater:
    args: Arguments
    policy: Policy
    reference: Reference | None
    teacher: Teacher | None
    ranks: Ranks
    recovery: Recovery
    metrics: Metrics
    _anything_to_train: bool = field(default=False, init=False)
    _non_finite_run: int = field(default=0, init=False)
    _drifts: deque[float] = field(default_factory=deque, init=False)  # how far the last steps moved the log-probs
    _lag: int = field(default=0, init=False)  # of this step's oldest rollout

    def check_loss(self) -> None:
        """Two terms need parts that are only built if the run starts with them."""
        loss = self.args.loss
        way_out = "was 0 when the run began, and cannot be raised. Start it at 1e-12 instead."
        require(not loss.beta or self.reference is not None, f"loss.beta {way_out}")
        require(not loss.router_aux_loss_coef or self.policy.network.router_loss, f"router_aux_loss_coef {way_out}")

    def plan(self, trajectories: list[Trajectory], prompts: dict[RowId, list[Prompt]], step: int) -> list[MiniBatch]:
        """Cuts a rollout into mini-batches, one an optimizer step, and takes the log-probs that must precede them."""
        rollout = [samples_of(t, prompts[t.prompt_key]) for t in trajectories]
        count = self.args.steps_per_generation
        cuts = [-(-len(rollout) * index // count) for index in range(count + 1)]
        active = _flat(self._active(rollout))
        if self.args.max_staleness:
            self._lag = self.ranks.most(max((step - one.policy_version for one in trajectories), default=0))
        self.recovery.attempt("log-probs", partial(self.policy.check_packs, active))
        if self.reference is not None:
            with self.metrics.timing("reference"), self.reference.in_place_of(self.policy):
                for sample, scores in self._evaluate(active).items():
                    sample.ref_logprobs = scores.logprobs
        if self.teacher is not None:
            with self.metrics.timing("teacher"):
                self._ask_teacher(active, self.args.sampling.temperature)
        if count > 1:  # the first mini-batch's come free with its update
            for sample, scores in self._evaluate(_flat(self._active(rollout[cuts[1] :]))).items():
                sample.old_logprobs = scores.logprobs
        return [rollout[start:end] for start, end in pairwise(cuts)]

    def _ask_teacher(self, samples: list[Sample], temperature: float) -> None:
        teacher = self.teacher
        assert teacher is not None
        teacher.use_sizes(self.policy.network.sizes)
        self.recovery.attempt("log-probs", partial(teacher.frozen.check_packs, samples))

        def work() -> dict[Sample, Tensor]:
            return teacher.logprobs(samples, temperature, self.policy.network.sizes)  # which a retry may have shrunk

        for sample, logprobs in teacher.frozen.inference(partial(self.recovery.attempt, "log-probs", work)).items():
            sample.teacher_logprobs = logprobs

    def measure_teacher_kl(self, groups: list[Group], temperature: float, metrics: Metrics) -> None:
        """On held-out groups. Greedy ones are scored at the temperature of training."""
        temperature = temperature or self.args.sampling.temperature
        samples = []
        for group in groups:
            plain = trajectories_of(replace(group, advantages=[0.0] * len(group.completions)), GRPOLoss())
            samples += [s for trajectory in plain for s in samples_of(trajectory, group.prompts) if s.targets]
        self.recovery.attempt("log-probs", partial(self.policy.check_packs, samples))
        self._ask_teacher(samples, temperature)
        for sample, scores in self._evaluate(samples, temperature=temperature).items():
            metrics.add("teacher_kl", scores.logprobs - sample.teacher_logprobs)  # type: ignore[operator]

    def _active(self, trajectories: MiniBatch) -> MiniBatch:
        """Those that can add a gradient."""
        everything = self.args.loss.needs_zero_advantages or self.teacher is not None
        with_loss = ([sample for sample in branches if sample.targets] for branches in trajectories)
        return [some for some in with_loss if any(everything or s.advantages.any() for s in some)]  # type: ignore[union-attr]

    def _evaluate(
        self, samples: list[Sample], entropy: bool = False, temperature: float | None = None
    ) -> dict[Sample, TokenScores]:
        work = partial(self.policy.evaluate, samples, temperature or self.args.sampling.temperature, entropy)
        return self.policy.inference(partial(self.recovery.attempt, "log-probs", work))

    def _select_by_entropy(self, samples: list[Sample]) -> int:
        """The threshold is a quantile over the whole update, which takes a pass of its own. Returns the count."""
        scores = self._evaluate([sample for sample in samples if sample.targets], entropy=True)
        entropies: dict[Sample, Any] = {sample: found.entropy for sample, found in scores.items()}
        own = torch.cat([value.cpu() for value in entropies.values()]).numpy() if entropies else np.empty(0, np.float32)
        every = np.concatenate(self.ranks.gather(own))
        threshold = float(np.quantile(every, 1 - self.args.loss.top_entropy_quantile)) if len(every) else 0.0
        for sample, entropy in entropies.items():
            sample.selected = entropy >= threshold
        return int((every >= np.float32(threshold)).sum())

    def backward(self, trajectories: MiniBatch, scale: Callable[[Tensor], Tensor]) -> Tensor:
        """Leaves this rank's gradient on the weights; the mean over ranks is the update's. Returns its loss."""
        samples = _flat(trajectories)
        active = self._active(trajectories)
        tokens = sum(len(sample.targets) for sample in samples)
        coupled = [branches for branches in active if len(branches) > 1 and self.args.loss.couples_tokens]
        counts = self.ranks.gather((len(trajectories), tokens, len(active), len(coupled)))
        sequences, all_tokens, all_active, all_coupled = map(sum, zip(*counts, strict=True))
        selected = self._select_by_entropy(samples) if self.args.loss.top_entropy_quantile < 1 else all_tokens
        rank_tokens = tokens * sum(count[0] > 0 for count in counts)
        totals = Totals(sequences, all_tokens, selected, rank_tokens, self.args.sampling.max_new_tokens)
        self._anything_to_train = all_active > 0
        if sequences and not all_tokens:
            warnings.warn("Every completion was truncated and masked: no update. Raise max_new_tokens.", stacklevel=1)

        known = self._evaluate(_flat(coupled), entropy=True) if all_coupled else {}
        work = partial(self._accumulate, _flat(active), coupled, known, totals, scale)
        loss, metrics = self.recovery.attempt("update", work)
        is_default_engine = isinstance(self.args.rollout, TransformersRollout)
        if is_default_engine and not (self.args.reads_sampler and all_active):  # else the loss has measured it
            self._measure_gap(_flat(active) if all_active else self._one_evaluated(samples), metrics)
        self.metrics.absorb(metrics.states())
        if self.args.rollout.separate_weights:
            self._guard_engine(metrics.drain(self.ranks).get("sampler/gap", math.nan))
        elif is_default_engine:
            self.args.rollout.observe_gap(metrics.drain(self.ranks).get("sampler/gap", math.nan))
        self._measure_skipped(samples, _flat(active))
        self.metrics.add("loss", loss)
        return loss

    def _one_evaluated(self, samples: list[Sample]) -> list[Sample]:
        """For a step with nothing to train, which is just what a broken sampler may cause."""
        first = [sample for sample in samples if sample.targets][:1]
        for sample, scores in self._evaluate(first).items():
            if sample.old_logprobs is None:
                sample.old_logprobs = scores.logprobs
        return first

    def _measure_gap(self, samples: list[Sample], metrics: Metrics) -> None:
        device = self.policy.network.device
        trainers = _joined([sample.old_logprobs for sample in samples], device)
        samplers = _joined([sample.sampler_logprobs for sample in samples], device)
        if trainers is not None and samplers is not None:
            metrics.add("sampler/gap", (trainers - samplers).abs())

    def _guard_engine(self, gap: float) -> None:
        """Tells it how far its log-probs are from the trainer's, less what the steps since it drew can explain."""
        # The engine's log-probs are finite by now. If the trainer's are not, `vet_gradients` drops the step.
        if np.isfinite(gap) and len(self._drifts) >= self._lag:  # the drift from before a resume is not known
            self.args.rollout.observe_gap(max(0.0, gap - DRIFT_MARGIN * sum(islice(self._drifts, self._lag))))

    def measure_drift(self, mini_batches: list[MiniBatch]) -> None:
        """After the update, on a few of its completions."""
        if not (self.args.max_staleness and self.args.rollout.separate_weights):
            return
        trained = [s for some in mini_batches for s in _flat(some) if s.old_logprobs is not None]
        metrics = Metrics()
        for sample, scores in self._evaluate(trained[:: -(-len(trained) // DRIFT_SAMPLES) or 1]).items():
            metrics.add("drift", (scores.logprobs - sample.old_logprobs).abs())  # type: ignore[operator]
        self._drifts.appendleft(float(np.nan_to_num(metrics.drain(self.ranks).get("drift", 0.0))))
        if len(self._drifts) > self.args.max_staleness:
            self._drifts.pop()

    def _accumulate(
        self,
        samples: list[Sample],
        coupled: MiniBatch,
        known: dict[Sample, TokenScores],
        totals: Totals,
        scale: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Metrics]:
        self.policy.zero_grad()  # an attempt that ran out of memory may have left a part
        network = self.policy.network
        metrics = Metrics()
        total = torch.zeros((), dtype=torch.float32, device=network.device)

        def measured_loss(sequences: MiniBatch, scores: TokenScores) -> Tensor:
            tokens = self._tokens(sequences, scores)
            loss = self.args.loss(tokens, totals)
            with torch.no_grad():
                for name, values in self.args.loss.statistics(tokens):
                    metrics.add(name, values)
                    if name == "sampler/weight":
                        metrics.add("sampler/weight_max", values, "max")
                total.add_(loss * self.ranks.size)
            return loss

        slopes = _slopes(coupled, known, measured_loss) if coupled else {}

        def loss_of(batch: MicroBatch) -> Tensor:
            members = _flat(batch)
            states = self.policy.layout.run(network, batch)
            scores = states.logprobs(network, batch, self.args.sampling.temperature, entropy=True)
            with torch.autocast(network.device.type, enabled=False):
                if members[0] in slopes:
                    loss = (_stacked(scores) * torch.cat([slopes[sample] for sample in members], 1)).sum()
                else:
                    loss = measured_loss([[sample] for sample in members], scores)
                if (router_loss := states.router_loss) is not None:
                    metrics.add("router_loss", router_loss)
                    share = sum(len(sample.targets) / sample.episode_targets for sample in members) / totals.sequences
                    loss = loss + (router_term := self.args.loss.router_aux_loss_coef * router_loss * share)
                    total.add_(router_term.detach() * self.ranks.size)
            return scale(loss * self.ranks.size)

        apart = [sample for sample in samples if sample not in slopes], list(slopes)
        self.policy.accumulate([batch for some in apart for batch in self.policy.micro_batches(some)], loss_of)
        return total, metrics

    def _tokens(self, sequences: MiniBatch, scores: TokenScores) -> Tokens:
        samples = _flat(sequences)
        device = scores.logprobs.device
        for sample, logprobs in zip(
            samples, scores.logprobs.detach().split([len(s.targets) for s in samples]), strict=True
        ):
            if sample.old_logprobs is None:  # the weights have not moved in this step
                sample.old_logprobs = logprobs
        here = torch.tensor([sum(len(sample.targets) for sample in branches) for branches in sequences])
        lengths: Any = torch.tensor([branches[0].episode_targets for branches in sequences])
        lengths, sequence = (send(x, device) for x in (lengths, torch.repeat_interleave(here)))

        def joined(name: str) -> Any:
            return _joined([getattr(sample, name) for sample in samples], device)

        by_token = {name: joined(name) for name in ("old_logprobs", "advantages", "ref_logprobs", "selected")}
        by_token["sampler_logprobs"] = joined("sampler_logprobs") if self.args.reads_sampler else None
        if self.teacher is not None:
            by_token["teacher_logprobs"] = taught = joined("teacher_logprobs")
            by_token["advantages"] += self.args.loss.teacher_coef * (taught - by_token["old_logprobs"])
        assert scores.entropy is not None
        return Tokens(scores.logprobs, entropy=scores.entropy, sequence=sequence, lengths=lengths, **by_token)

    def _measure_skipped(self, samples: list[Sample], active: list[Sample]) -> None:
        """A skipped token is never clipped, and its sampled log-prob is an unbiased estimate of minus its entropy."""
        computed = set(active)
        skipped = [sample.sampler_logprobs for sample in samples if sample.targets and sample not in computed]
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
        elif not self.recovery.widen("update") and not scaler_can_shrink:
            self._non_finite_run += 1
        if self._non_finite_run >= MAX_NON_FINITE_RUN:
            raise NonFiniteError(
                f"The gradient was not finite in {MAX_NON_FINITE_RUN} steps in a row. They were skipped, so the "
                f"weights are those from before. {self.recovery.likely_cause()}"
            )
        return finite
