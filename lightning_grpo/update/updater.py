"""Samples in, gradients out, and how far the sampler's log-probs are from the trainer's."""

import math
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor

from lightning_grpo.distributed import Ranks, whole
from lightning_grpo.errors import NonFiniteError, require, warn
from lightning_grpo.metrics import Metrics
from lightning_grpo.objective.advantages import samples_of
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.objective.surrogates import Totals
from lightning_grpo.ops.tiles import TokenScores
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.teacher import Reference, Teacher
from lightning_grpo.records import Filter, Group, MicroBatch, MiniBatch, Sample, samples_in
from lightning_grpo.recovery import Recovery
from lightning_grpo.update.chunked_loss import ChunkedLoss, Scale, UpdateSettings, joined, note_old_logprobs

MAX_NON_FINITE_RUN = 5
DRIFT_SAMPLES = 8  # on each rank
DRIFT_MARGIN = 3  # other completions may move further than those that were measured


def _plain(samples: list[Sample]) -> list[Sample]:
    """Copies for the reference and the teacher, which have no filter and choose their own experts."""
    return [replace(sample, kept=None, routes=None) for sample in samples]


@dataclass
class Updater:
    """Plans an update, and finds and checks its gradients. All ranks must call each method."""

    policy: Policy
    reference: Reference | None
    teacher: Teacher | None
    ranks: Ranks
    recovery: Recovery
    metrics: Metrics
    has_gradient: bool = field(default=False, init=False)  # on any rank, in the latest mini-batch
    _non_finite_run: int = field(default=0, init=False)

    def check_loss(self, loss: GRPOLoss) -> None:
        """Two terms need parts that are only built if the run starts with them."""
        way_out = "was 0 when the run began, and cannot be raised. Start it at 1e-12 instead."
        require(not loss.beta or self.reference is not None, f"loss.beta {way_out}")
        require(not loss.router_aux_loss_coef or self.policy.network.router_loss, f"router_aux_loss_coef {way_out}")

    def plan(self, episodes: MiniBatch, count: int, settings: UpdateSettings) -> list[MiniBatch]:
        """Cuts a rollout into `count` mini-batches, and takes the log-probs that must precede them."""
        samples = samples_in(episodes)
        if not any(sample.kept and (sample.kept.rule.is_active or sample.kept.counts.any()) for sample in samples):
            for sample in samples:
                sample.kept = None
        active = samples_in(self._active(episodes, settings.loss))
        plain = _plain(active)
        self.check_samples(plain)
        if self.reference is not None:
            with self.metrics.timing("reference"), self.reference.in_place_of(self.policy):
                scores = self.score(plain, settings.temperature)
            for sample, seen in zip(active, plain, strict=True):
                sample.ref_logprobs = scores[seen].logprobs
        if self.teacher is not None:
            with self.metrics.timing("teacher"):
                teachers = self._teacher_logprobs(self.teacher, plain, settings.temperature)
            for sample, logprobs in zip(active, teachers, strict=True):
                sample.teacher_logprobs = logprobs
        cuts = [math.ceil(len(episodes) * index / count) for index in range(count + 1)]
        if count > 1:  # the first mini-batch's come free with its update
            self.take_old_logprobs(samples_in(self._active(episodes[cuts[1] :], settings.loss)), settings.temperature)
        return [episodes[start:end] for start, end in pairwise(cuts)]

    def _active(self, episodes: MiniBatch, loss: GRPOLoss) -> MiniBatch:
        """The episodes that can add a gradient, with those of their branches that have loss."""
        takes_all = loss.needs_zero_advantages or self.teacher is not None

        def matters(sample: Sample) -> bool:
            return takes_all or (sample.advantages is not None and bool(sample.advantages.any()))

        with_loss = ([sample for sample in episode if sample.targets] for episode in episodes)
        return [episode for episode in with_loss if any(map(matters, episode))]

    def backward(self, mini_batch: MiniBatch, settings: UpdateSettings, scale: Scale) -> Tensor:
        """Leaves this rank's gradient on the weights; the mean over ranks is the update's. Returns its loss."""
        active = self._active(mini_batch, settings.loss)
        coupled = [episode for episode in active if len(episode) > 1 and settings.loss.couples_tokens]
        own_tokens = sum(len(sample.targets) for sample in samples_in(mini_batch))
        counts = self.ranks.gather((len(mini_batch), own_tokens, len(active), len(coupled)))
        sequences_by_rank, tokens_by_rank, active_by_rank, coupled_by_rank = zip(*counts, strict=True)
        sequences, tokens = sum(sequences_by_rank), sum(tokens_by_rank)
        if sequences and not tokens:
            warn("Every completion was truncated and masked: no update. Raise max_new_tokens.")
        selects = settings.loss.top_entropy_quantile < 1
        selected = self._select_by_entropy(samples_in(mini_batch), settings) if selects else tokens
        rank_tokens = own_tokens * sum(count > 0 for count in sequences_by_rank)
        totals = Totals(sequences, tokens, selected, rank_tokens, settings.max_new_tokens)
        self.has_gradient = any(active_by_rank)
        scores = self.score(samples_in(coupled), settings.temperature, entropy=True) if any(coupled_by_rank) else {}

        def attempt() -> ChunkedLoss:
            loss = ChunkedLoss(self.policy, settings, totals, self.ranks.size, scale)
            loss.backward(samples_in(active), coupled, scores)
            return loss

        loss = self.recovery.attempt("update", attempt)
        self.metrics.merge(loss.metrics)
        self.metrics.add("loss", loss.value)
        self._measure_skipped(samples_in(mini_batch), samples_in(active))
        return loss.value

    def imitate(self, samples: list[Sample], scale: Scale) -> Tensor:
        """As `backward`, for supervised training: the loss is the mean negative log-prob of the targets."""
        policy = self.policy
        network = policy.network
        own_tokens = sum(len(sample.targets) for sample in samples)
        tokens = sum(self.ranks.gather(own_tokens))
        self.has_gradient = tokens > 0

        def attempt() -> Tensor:
            total = torch.zeros((), dtype=torch.float32, device=network.device)

            def loss_of(batch: MicroBatch) -> Tensor:
                scores = policy.layout.run(network, batch).logprobs(network, batch, 1.0, entropy=False)
                loss = -scores.logprobs.sum() * (self.ranks.size / tokens)
                total.add_(loss.detach())
                return scale(loss)

            policy.zero_grad()  # an attempt that ran out of memory may have left a part
            policy.accumulate(policy.micro_batches(samples), loss_of)
            return total

        loss = self.recovery.attempt("update", attempt)
        self.metrics.add("loss", loss)
        self.metrics.add("tokens", own_tokens, "sum")
        return loss

    def _select_by_entropy(self, samples: list[Sample], settings: UpdateSettings) -> int:
        """The threshold is a quantile over the whole update, which takes a pass of its own. Returns the count."""
        with_loss = [sample for sample in samples if sample.targets]
        scores = self.score(with_loss, settings.temperature, entropy=True)
        entropies = {sample: found.entropy for sample, found in scores.items() if found.entropy is not None}
        own = torch.cat(list(entropies.values())).cpu().numpy() if entropies else np.empty(0, np.float32)
        every = np.concatenate(self.ranks.gather(own))
        threshold = float(np.quantile(every, 1 - settings.loss.top_entropy_quantile)) if len(every) else 0.0
        for sample, entropy in entropies.items():
            sample.selected = entropy >= threshold
        return int((every >= np.float32(threshold)).sum())

    def _measure_skipped(self, samples: list[Sample], active: list[Sample]) -> None:
        """A skipped token is never clipped. Without a filter, its log-prob is an unbiased estimate of -entropy."""
        computed = set(active)
        skipped = [sample for sample in samples if sample.targets and sample not in computed]
        logprobs = joined((sample.sampler_logprobs for sample in skipped), torch.device("cpu"))
        if logprobs is not None:
            if skipped[0].kept is None:
                self.metrics.add("entropy", -logprobs)
            self.metrics.add("clip_ratio", torch.zeros_like(logprobs))

    def check_gradients(self, scaler_can_shrink: bool) -> bool:
        """Drops the reduced gradients if no rank had anything to train or they are not finite. Returns whether finite.

        Gradients of None leave the optimizer's state and the weights alone; zeros would not.
        """
        gradients = [weight.grad for weight in self.policy.trainable().values() if weight.grad is not None]
        norm = whole(torch.nn.utils.get_total_norm(gradients))
        if norm.isfinite():
            self.metrics.add("grad_norm", norm)
            if self.has_gradient:
                self._non_finite_run = 0
            else:
                self.policy.zero_grad()
            return True
        self.policy.zero_grad()
        if not self.recovery.widen("update") and not scaler_can_shrink:
            self._non_finite_run += 1
        if self._non_finite_run >= MAX_NON_FINITE_RUN:
            raise NonFiniteError(
                f"The gradient was not finite in {MAX_NON_FINITE_RUN} steps in a row. They were skipped, so the "
                f"weights are those from before. {self.recovery.likely_cause()}"
            )
        return False

    def after_optimizer_step(self) -> None:
        self.policy.zero_grad()
        self.policy.network.weights_changed()

    def sync_reference(self, loss: GRPOLoss, step: int) -> None:
        """Moves it towards the policy, if this step is one at which `loss` asks for that."""
        if self.reference is not None and loss.sync_ref_model and step % loss.ref_model_sync_steps == 0:
            self.reference.follow(self.policy, loss.ref_model_mixup_alpha)

    # Passes without gradients. Each is repeated if a remedy allows it.

    def check_samples(self, samples: list[Sample]) -> None:
        """Runs the checks of the fast paths that these samples are the first to need."""
        check_images = partial(self.policy.check_images, [sample.prompt for sample in samples])
        self.policy.inference(partial(self.recovery.attempt, "log-probs", check_images))
        self.recovery.attempt("log-probs", partial(self.policy.check_packs, samples))

    def score(self, samples: list[Sample], temperature: float, entropy: bool = False) -> dict[Sample, TokenScores]:
        work = partial(self.policy.evaluate, samples, temperature, entropy)
        return self.policy.inference(partial(self.recovery.attempt, "log-probs", work))

    def take_old_logprobs(self, samples: list[Sample], temperature: float) -> None:
        for sample, scores in self.score(samples, temperature).items():
            note_old_logprobs(sample, scores)

    def _teacher_logprobs(self, teacher: Teacher, samples: list[Sample], temperature: float) -> list[Tensor]:
        shown = teacher.as_shown(samples)
        teacher.use_sizes(self.policy.network.sizes)
        self.recovery.attempt("log-probs", partial(teacher.frozen.check_packs, shown))

        def work() -> dict[Sample, Tensor]:
            return teacher.logprobs(shown, temperature, self.policy.network.sizes)  # which a retry may have shrunk

        with teacher.in_place():
            logprobs = teacher.frozen.inference(partial(self.recovery.attempt, "log-probs", work))
        return [logprobs[seen] for seen in shown]

    def measure_teacher_kl(self, teacher: Teacher, groups: list[Group], temperature: float, metrics: Metrics) -> None:
        """Logs the policy's KL from the teacher, on held-out groups."""
        episodes = []
        for group in groups:
            episodes += samples_of(replace(group, advantages=[0.0] * len(group.completions)), GRPOLoss(), Filter())
        samples = _plain([sample for sample in samples_in(episodes) if sample.targets])
        self.check_samples(samples)
        teachers = self._teacher_logprobs(teacher, samples, temperature)
        scores = self.score(samples, temperature)
        for sample, logprobs in zip(samples, teachers, strict=True):
            metrics.add("teacher_kl", scores[sample].logprobs - logprobs)


class SamplerGap:
    """Allows for the drift of `longest_lag` steps. All ranks must call each method."""

    def __init__(self, updater: Updater, longest_lag: int) -> None:
        self._updater = updater
        self._longest_lag = longest_lag
        self._drifts: deque[float] = deque(maxlen=longest_lag)  # how far each step moved the log-probs, latest first

    def measure(self, mini_batch: MiniBatch, temperature: float) -> float:
        """After the backward pass. Logs the mean distance, and returns it."""
        samples = [sample for sample in samples_in(mini_batch) if sample.targets]
        if not self._updater.has_gradient:  # which is just what a broken sampler may cause
            self._updater.take_old_logprobs(samples[:1], temperature)
        samples = [sample for sample in samples if sample.old_logprobs is not None]
        device = self._updater.policy.network.device
        trainers = joined((sample.old_logprobs for sample in samples), device)
        samplers = joined((sample.sampler_logprobs for sample in samples), device)
        own = Metrics()
        if trainers is not None and samplers is not None:
            own.add("sampler/gap", (trainers - samplers).abs())
        self._updater.metrics.merge(own)
        return own.drain(self._updater.ranks).get("sampler/gap", math.nan)

    def unexplained(self, gap: float, lag: int) -> float | None:
        """The gap, less what so many steps can explain. None where that cannot be told."""
        if not math.isfinite(gap):  # the sampler's log-probs are finite by now, so this step will be dropped
            return None
        if not self._longest_lag:
            return None if lag else gap
        if len(self._drifts) < lag:  # the drift from before a resume is not known
            return None
        return max(0.0, gap - DRIFT_MARGIN * sum(islice(self._drifts, lag)))

    def measure_drift(self, episodes: MiniBatch, temperature: float) -> None:
        """Measures how far the update has moved the log-probs of a few of its completions."""
        if not self._longest_lag:
            return
        trained = [sample for sample in samples_in(episodes) if sample.old_logprobs is not None]
        stride = max(1, math.ceil(len(trained) / DRIFT_SAMPLES))
        metrics = Metrics()
        for sample, scores in self._updater.score(trained[::stride], temperature).items():
            assert sample.old_logprobs is not None
            metrics.add("drift", (scores.logprobs - sample.old_logprobs).abs())
        self._drifts.appendleft(float(np.nan_to_num(metrics.drain(self._updater.ranks).get("drift", 0.0))))
