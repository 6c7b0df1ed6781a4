"""`max_staleness`: the rollout of step n is drawn when step n - k begins, however long each stage takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lightning_grpo.checkpoint import rollouts
from lightning_grpo.collect.collector import Collector, Job
from lightning_grpo.data.feed import PromptBatch, StreamFeed
from lightning_grpo.episodes.agent import branch_row
from lightning_grpo.errors import DataError, require
from lightning_grpo.log import log
from lightning_grpo.metrics import Metrics
from lightning_grpo.records import Group, Prompt, Row, RowId
from lightning_grpo.rewards.scorer import TrainerState

NEEDS_DATA_MODULE = (
    "max_staleness draws prompts ahead, which needs a PromptDataModule. Pass one to fit, or set it to 0."
)
_DRAWN_AGAIN = "A rollout that was in flight %s. It is drawn again, so this resume is not bit for bit."


def _window(trainer: Any, epoch: int) -> int:
    """The batches in a step."""
    for callback in trainer.callbacks:
        if isinstance(callback, GradientAccumulationScheduler):
            return callback.get_accumulate_grad_batches(epoch)
    return trainer.accumulate_grad_batches


def upcoming(
    trainer: L.Trainer, batch: PromptBatch, state: TrainerState, steps: int
) -> Iterator[tuple[PromptBatch, TrainerState]]:
    """This batch and those of so many more steps, as Lightning will count them, each with the state it will meet."""
    step = state.global_step
    epoch = trainer.current_epoch
    length = trainer.num_training_batches
    index = trainer.fit_loop.batch_idx
    ends_epoch = trainer.is_last_batch
    following = batch.following()
    while True:
        yield batch, replace(state, global_step=step, epoch=epoch + index / length)
        index += 1
        ends_epoch = ends_epoch or index >= length
        step += ends_epoch or index % _window(trainer, epoch) == 0
        epoch, index = (epoch + 1, 0) if ends_epoch else (epoch, index)
        if step > state.global_step + steps or step == trainer.max_steps or epoch == trainer.max_epochs:
            return
        if (found := next(following, None)) is None:
            return
        batch, ends_pass = found
        ends_epoch = ends_pass and isinstance(batch.feed, StreamFeed)


@dataclass
class Lookahead:
    """Holds the rollouts in flight, by the places of their rows in the data. All ranks must call each method."""

    collector: Collector
    trainer: L.Trainer
    _jobs: dict[RowId, Job] = field(default_factory=dict)  # the same keys on all ranks
    _trained: set[RowId] = field(default_factory=set)  # those of the step under way
    _between_steps: dict[RowId, Job] = field(default_factory=dict)  # as they were when the last whole step ended
    _saved: dict[RowId, Any] = field(default_factory=dict)  # a checkpoint's, until the first step after it is whole
    _warned: bool = False

    def take(self, batch: PromptBatch, seed: int, metrics: Metrics) -> list[Group]:
        """This batch's scored groups, with flat ones replaced."""
        require(isinstance(batch, PromptBatch), NEEDS_DATA_MODULE)
        collector = self.collector
        args = self.collector.args
        state = self.collector.state()
        own_step = list(upcoming(self.trainer, batch, state, 0))
        ahead = upcoming(self.trainer, batch, state, args.max_staleness)
        # A replacement would wait behind all that is drawn ahead, so with dynamic sampling that comes last.
        self._draw(own_step if args.dynamic_sampling_rounds else ahead, seed, metrics)
        jobs = dict.fromkeys(self._jobs[row_id] for row_id in batch.row_ids)
        finished = [group for job in jobs for group in collector.finish(job, metrics)]
        groups = [group for group in finished if group.prompt.row.row_id in batch.row_ids]
        self._trained.update(batch.row_ids)
        groups = collector.replace_flat_groups(groups, batch, seed, metrics)
        for group in groups:
            metrics.add("staleness", state.global_step - group.policy_version)
        if len(own_step) == 1:
            self._draw(ahead, seed, metrics)
        return groups

    def _draw(self, batches: Iterable[tuple[PromptBatch, TrainerState]], seed: int, metrics: Metrics) -> None:
        collector = self.collector
        for batch, state in batches:
            if not (new := set(batch.row_ids) - self._jobs.keys()):
                continue
            job = Job("train", state)
            rows = [row for row in batch.rows if row.row_id in new]
            rows = [row for row in rows if not self._restore(row, job)]
            if any(collector.ranks.gather(bool(rows))):
                collector.generate(job, rows, collector.args.sampling, seed, metrics)
            collector.score(job, metrics)
            self._jobs |= dict.fromkeys(new, job)

    def end_step(self) -> None:
        self._jobs = {row_id: job for row_id, job in self._jobs.items() if row_id not in self._trained}
        self._between_steps = dict(self._jobs)
        self._trained = set()
        self._saved = {}

    # Checkpoints

    def settle(self) -> None:
        """An environment cannot be stored, so its rewards must be in too."""
        for job in self._between_steps.values():
            (job.scored if self._has_environments else job.drawn).exception()

    def state_dict(self) -> dict[RowId, Any]:
        """All ranks' groups, once they are generated. None stands for a row whose group is lost."""
        self.settle()
        own: dict[RowId, Any] = {}
        for job in dict.fromkeys(self._between_steps.values()):
            scored = job.scored.done() and job.scored.exception() is None
            groups = job.groups if job.drawn.exception() is None else job.restored
            own |= dict.fromkeys(job.row_ids)
            states = job.rollout_metrics.states(), job.reward_metrics.states() if scored else []
            for group in (g for g in groups if scored or not self._has_environments):
                own[group.prompt.row.row_id] = rollouts.stored(group, scored) | {"metrics": states}
                states = [], []  # the first group carries the batch's
        return self._saved | {k: v for some in self.collector.ranks.gather(own) for k, v in some.items()}

    def load_state_dict(self, saved: dict[RowId, Any]) -> None:
        self._saved = saved

    @property
    def _has_environments(self) -> bool:
        return (episodes := self.collector.args.episodes) is not None and episodes.environment is not None

    def _restore(self, row: Row, job: Job) -> bool:
        if row.row_id not in self._saved:
            return False
        entry = self._saved[row.row_id]
        if entry is None or (group := self._still_valid(row, entry, job.state.global_step)) is None:
            if not self._warned:
                log.warning(_DRAWN_AGAIN, "had failed or was stopped" if entry is None else "no longer fits the run")
            self._warned = True
            return False
        job.restored.append(group)
        job.row_ids.append(row.row_id)
        job.rollout_metrics.absorb(entry["metrics"][0])
        job.reward_metrics.absorb(entry["metrics"][1] if group.scores else [])
        return True

    def _still_valid(self, row: Row, entry: dict[str, Any], step: int) -> Group | None:
        args = self.collector.args
        lengths = entry["lengths"]
        row = args.episodes.as_chat(row) if args.episodes else row
        row = rollouts.as_begun(row, entry) if self._has_environments else row
        has_agent = args.has_agent
        encoder = self.collector.encoder
        room = 1 if has_agent else args.sampling.max_new_tokens

        def branch(messages: Any, tools: Any, switches: Any) -> Prompt | None:
            begun = branch_row(row, messages, tools, switches) if has_agent else replace(row, prompt=messages)
            return encoder(begun, room)

        try:
            group = rollouts.restored(entry, encoder(row, room), branch)
        except DataError:  # it has a placeholder for an environment's image, and those are not stored
            return None
        longest = max(int(mask.sum()) for mask in entry["loss_mask"].split(lengths))
        fits = len(lengths) == args.sampling.num_generations and longest <= args.sampling.max_new_tokens
        if group is None or not fits or step - group.policy_version > args.max_staleness:
            return None
        same_columns = rollouts.has_same_columns(entry, row)
        if same_columns is False and (has_agent or self._has_environments):  # they read the columns as they played
            return None
        # An environment cannot be asked again, so its scores stand unless the row is known to have changed.
        scores_stand = same_columns or self._has_environments
        if not scores_stand or group.scores.keys() != args.scorer.weights.keys():
            rollouts.forget_scores(group)
        return group if group.scores or not self._has_environments else None
