"""A training step, from top to bottom. `GRPOModule`'s hooks call it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_grpo.collect.collector import Collector
from lightning_grpo.collect.lookahead import Lookahead
from lightning_grpo.data.feed import Feed, PromptBatch
from lightning_grpo.metrics import Metrics
from lightning_grpo.model.dtypes import default_float32
from lightning_grpo.objective.advantages import attach_advantages, trajectories_of
from lightning_grpo.plugin.callback import Arguments
from lightning_grpo.records import Group, Prompt, Row, RowId, Trajectory
from lightning_grpo.reporting.diagnostics import Diagnostics
from lightning_grpo.rollout.sampling import Sampling
from lightning_grpo.update.updater import MiniBatch, Updater


def _rewards_that_teach(args: Arguments, values: dict[str, float]) -> list[str]:
    """An agent or an environment may leave the scoring to the others, and a group of one compares nothing."""
    silent = {name for name in ("agent", "environment") if "reward" in values and f"rewards/{name}" not in values}
    return [name for name in args.scorer.weights if name not in silent and args.compares_rewards]


@dataclass
class Step:
    """All ranks must call each method."""

    collector: Collector
    lookahead: Lookahead | None  # where max_staleness is above 0
    updater: Updater
    known_prompts: list[Prompt]  # some of the data, the longest among them
    _trajectories: list[Trajectory] = field(default_factory=list)  # they wait for the end of accumulate_grad_batches
    _prompts: dict[RowId, list[Prompt]] = field(default_factory=dict)
    _mini_batch: MiniBatch | None = None
    _feed: Feed | None = None
    _diagnostics: Diagnostics = field(default_factory=Diagnostics)
    _val_metrics: Metrics = field(default_factory=Metrics)

    def follow(self, module: Any) -> None:
        """Between two steps, takes over the settings that a callback has changed."""
        if not self._prompts:
            self.collector.args.follow(module)

    def collect(self, rows: list[Row], batch: PromptBatch, seed: int) -> list[Group]:
        """Rolls out, scores, and finds the advantages."""
        collector = self.collector
        args = self.collector.args
        metrics = self.updater.metrics
        self.updater.check_loss()
        self._feed = batch.feed if isinstance(batch, PromptBatch) else None
        if self.lookahead is not None:
            groups = self.lookahead.take(batch, seed, metrics)
        else:
            groups = collector.collect(rows, args.sampling, seed, "train", metrics)
            groups = collector.replace_flat_groups(groups, batch, seed, metrics)
        collector.rest()
        attach_advantages(groups, args.loss, args.scorer.weights, collector.ranks)
        for group in groups:
            self._prompts[group.prompt.row.row_id] = group.prompts
            self._trajectories += trajectories_of(group, args.loss)
        self._diagnostics.note(groups, collector.ranks)
        return groups

    def update(self, optimizer_step: Callable[[], None], steps_taken: int) -> dict[str, float]:
        """Trains on what has been collected, and returns the metrics. `optimizer_step` calls `backward`."""
        updater = self.updater
        args = self.updater.args
        policy = self.updater.policy
        updater.check_loss()
        mini_batches = updater.plan(self._trajectories, self._prompts, steps_taken)
        with updater.metrics.timing("update"):
            for self._mini_batch in mini_batches * args.num_iterations:
                optimizer_step()
                policy.zero_grad()
                policy.network.weights_changed()
            updater.measure_drift(mini_batches)
        self._trajectories = []
        self._prompts = {}
        self._mini_batch = None
        if self.lookahead is not None:
            self.lookahead.end_step()
        if updater.reference and args.loss.sync_ref_model and (steps_taken + 1) % args.loss.ref_model_sync_steps == 0:
            updater.reference.follow(policy, args.loss.ref_model_mixup_alpha)
        values = updater.metrics.drain(updater.ranks)
        outcomes = self.collector.outcomes
        self.collector.outcomes = []
        if self._feed is not None and self._feed.has_curriculum:
            values |= self._feed.learn([outcome for some in updater.ranks.gather(outcomes) for outcome in some])
        if updater.ranks.rank == 0:
            self._diagnostics.observe(values, _rewards_that_teach(args, values))
            self._diagnostics.advise(args.max_staleness, args.rollout.concurrent)
        return values

    def backward(self, scale: Callable[[Tensor], Tensor]) -> Tensor:
        """Leaves the mini-batch's gradient on the weights. What it returns makes Lightning reduce it over the ranks."""
        if self._mini_batch is None:  # accumulating: the weights will not move, so all is trained at the window's end
            return torch.zeros((), device=self.updater.policy.network.device, requires_grad=True)
        return self.updater.backward(self._mini_batch, scale) + self.updater.policy.sync_loss()

    def validate(self, rows: list[Row], sampling: Sampling, seed: int) -> list[Group]:
        # Lightning sets its precision around validation. In training, rewards and environments run outside it.
        with torch.autocast(self.updater.policy.network.device.type, enabled=False), default_float32():
            groups = self.collector.collect(rows, sampling, seed, "val", self._val_metrics)
        if self.updater.teacher is not None:
            self.collector.rest()
            self.updater.measure_teacher_kl(groups, sampling.temperature, self._val_metrics)
        return groups

    def end_validation(self) -> dict[str, float]:
        self.collector.rest()
        return self._val_metrics.drain(self.collector.ranks)
