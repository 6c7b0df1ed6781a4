"""A training step, from top to bottom: collect, update, report. It knows nothing of Lightning's loops."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_grpo.collect.collector import Collector
from lightning_grpo.collect.lookahead import Lookahead, Upcoming
from lightning_grpo.collect.settings import CollectContext, Split, StepSettings
from lightning_grpo.data.feed import PromptBatch
from lightning_grpo.metrics import Metrics
from lightning_grpo.model.dtypes import default_float32
from lightning_grpo.objective.advantages import attach_advantages, samples_of
from lightning_grpo.records import Group, MiniBatch, Row
from lightning_grpo.rewards.scorer import TrainerState
from lightning_grpo.rollout import Rollout
from lightning_grpo.update.chunked_loss import Scale, UpdateSettings
from lightning_grpo.update.updater import SamplerGap, Updater


@dataclass(frozen=True)
class Batch:
    """This rank's rows, and where they stand in the run."""

    rows: list[Row]
    state: TrainerState
    seed: int
    drawn: PromptBatch | None  # None for a user's own DataLoader, from which no more rows can be drawn
    upcoming: Upcoming | None = None  # where max_staleness is above 0


@dataclass
class Step:
    """Collects one batch, or several under accumulation, and trains on them. All ranks must call each method."""

    settings: StepSettings
    rollout: Rollout
    collector: Collector
    updater: Updater
    gap: SamplerGap
    corrects_sampler: bool  # the engine's log-probs may differ from the trainer's
    banned_ids: frozenset[int]  # which the engine never samples
    _episodes: MiniBatch = field(default_factory=list)  # collected, and not yet trained on
    _is_collecting: bool = False
    _mini_batch: MiniBatch | None = None
    _lag: int = 0  # of the oldest rollout in this update, in steps
    _val_metrics: Metrics = field(default_factory=Metrics)

    @property
    def lookahead(self) -> Lookahead | None:
        """The collector, where max_staleness is above 0."""
        return self.collector if isinstance(self.collector, Lookahead) else None

    def use_settings(self, settings: StepSettings) -> None:
        """Takes new settings, but only between two steps, so that no step is split between two values."""
        if not self._is_collecting:
            self.settings = settings
            settings.scorer.place(self.updater.policy.network.device, self.updater.ranks.size)

    # 1. Generate, score, and find the advantages

    def collect(self, batch: Batch) -> list[Group]:
        loss = self.settings.loss
        self.updater.check_loss(loss)
        self._is_collecting = True
        groups = self._scored_groups(batch)
        self.collector.rest()
        attach_advantages(groups, loss, self.settings.scorer.weights, self.updater.ranks)
        rule = replace(self.settings.sampling.filter, min_p_first=self.rollout.min_p_first, banned_ids=self.banned_ids)
        for group in groups:
            self._episodes += samples_of(group, loss, rule)
            self._lag = max(self._lag, batch.state.global_step - group.policy_version)
        return groups

    def _scored_groups(self, batch: Batch) -> list[Group]:
        context = self._context(batch, "train", self.updater.metrics)
        if self.lookahead is not None and batch.drawn is not None and batch.upcoming is not None:
            return self.lookahead.take(batch.drawn, batch.upcoming, context)
        groups = self.collector.collect(batch.rows, context)
        return groups if batch.drawn is None else self.collector.replace_flat_groups(groups, batch.drawn, context)

    # 2. Update the weights

    def update(self, optimizer_step: Callable[[], None], steps_taken: int) -> None:
        """Trains on what has been collected. Each `optimizer_step` calls `backward`, clips, and moves the weights."""
        settings = self.settings
        self.updater.check_loss(settings.loss)
        self._lag = self.updater.ranks.most(self._lag)
        mini_batches = self.updater.plan(self._episodes, settings.steps_per_generation, self._update_settings)
        with self.updater.metrics.timing("update"):
            for _ in range(settings.num_iterations):
                for mini_batch in mini_batches:
                    self._mini_batch = mini_batch
                    optimizer_step()
                    self.updater.after_optimizer_step()
            self.gap.measure_drift(self._episodes, settings.sampling.temperature)
        self.updater.sync_reference(settings.loss, steps_taken + 1)
        self._episodes = []
        self._mini_batch = None
        self._lag = 0
        self._is_collecting = False
        if self.lookahead is not None:
            self.lookahead.end_step()

    def backward(self, scale: Scale) -> Tensor:
        """Leaves the mini-batch's gradient on the weights. The result's backward pass reduces it over the ranks."""
        policy = self.updater.policy
        if self._mini_batch is None:  # accumulating: the weights will not move, so all is trained at the window's end
            return torch.zeros((), device=policy.network.device, requires_grad=True)
        loss = self.updater.backward(self._mini_batch, self._update_settings, scale)
        if self.rollout.checks_gap or self.corrects_sampler:
            # Compares the engine's log-probs with the trainer's, before the weights move on a wrong rollout.
            gap = self.gap.measure(self._mini_batch, self.settings.sampling.temperature)
            unexplained = self.gap.unexplained(gap, self._lag)
            if self.rollout.checks_gap and unexplained is not None:
                self.rollout.observe_gap(unexplained)
        return loss + policy.sync_loss()

    # 3. Report

    def report(self) -> dict[str, float]:
        """The step's metrics over all ranks. The curriculum learns from the step here."""
        return self.updater.metrics.drain(self.updater.ranks) | self.collector.teach_curriculum()

    def sample(self, batch: Batch) -> list[Group]:
        """Scored groups of training rows, on which nothing trains."""
        groups = self.collector.collect(batch.rows, self._context(batch, "train", Metrics()))
        self.collector.rest()
        return groups

    # Validation

    def validate(self, batch: Batch) -> list[Group]:
        context = self._context(batch, "val", self._val_metrics)
        # Lightning sets its precision around validation. In training, rewards and environments run outside it.
        with torch.autocast(self.updater.policy.network.device.type, enabled=False), default_float32():
            groups = self.collector.collect(batch.rows, context)
            for metric in self.settings.scorer.held_out_metrics:
                metric.update(groups, self.updater.ranks)
        return groups

    def validate_teacher(self, groups: list[Group]) -> None:
        if self.updater.teacher is not None:
            self.collector.rest()
            temperature = self.settings.val_sampling.temperature or self.settings.sampling.temperature  # if greedy
            self.updater.measure_teacher_kl(self.updater.teacher, groups, temperature, self._val_metrics)

    def end_validation(self) -> dict[str, float]:
        self.collector.rest()
        values = self._val_metrics.drain(self.updater.ranks)
        for metric in self.settings.scorer.held_out_metrics:
            values |= metric.compute()
        return values

    def _context(self, batch: Batch, split: Split, metrics: Metrics) -> CollectContext:
        own = self.settings
        sampling = own.sampling if split == "train" else own.val_sampling
        rounds = own.dynamic_sampling_rounds
        return CollectContext(split, sampling, own.scorer, own.loss, rounds, batch.seed, batch.state, metrics)

    @property
    def _update_settings(self) -> UpdateSettings:
        sampling = self.settings.sampling
        return UpdateSettings(self.settings.loss, sampling.temperature, sampling.max_new_tokens, self.corrects_sampler)
