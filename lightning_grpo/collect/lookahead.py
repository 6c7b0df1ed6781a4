"""`max_staleness`: the rollout of step n starts when step n - k begins, however long each stage takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_grpo.checkpoint import rollouts
from lightning_grpo.collect.collector import Collector, PendingBatch
from lightning_grpo.collect.context import CollectContext
from lightning_grpo.collect.filling import Unfinished
from lightning_grpo.data.feed import PromptBatch
from lightning_grpo.episodes.agent import branch_row
from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.episodes.tools import Schemas
from lightning_grpo.errors import DataError
from lightning_grpo.log import log
from lightning_grpo.records import Group, Messages, Prompt, Row, RowId
from lightning_grpo.rewards.scorer import TrainerState

StoredGroup = dict[str, Any]  # as `checkpoint/rollouts.py` writes it
InFlight = dict[RowId, StoredGroup | None]  # None stands for a row whose group is lost

_DRAWN_AGAIN = "A rollout that was in flight %s. It is drawn again, so this resume is not bit for bit."


@dataclass(frozen=True)
class Upcoming:
    """The batch under way and those that follow it, each with the state that it will meet."""

    this_step: list[tuple[PromptBatch, TrainerState]]
    within_lag: Iterator[tuple[PromptBatch, TrainerState]]  # read late, since dynamic sampling moves the data on


@dataclass
class Lookahead:
    """Holds the rollouts in flight, by the places of their rows in the data. All ranks must call each method."""

    collector: Collector
    max_staleness: int
    episodes: Episodes | None
    fills_batch: bool = field(init=False)  # only the next step's rollout must be whole; later ones take spare rows
    _pending: dict[RowId, PendingBatch] = field(default_factory=dict)  # the same keys on all ranks
    _trained: set[RowId] = field(default_factory=set)  # those of the step under way
    _between_steps: list[PendingBatch] = field(default_factory=list)  # as they were when the last whole step ended
    _saved: InFlight = field(default_factory=dict)  # a checkpoint's, until the first step after it is whole
    _has_warned: bool = False

    def __post_init__(self) -> None:
        self.fills_batch = self.max_staleness > 1 and self.episodes is None and self.collector.rollout.can_pause

    def take(self, batch: PromptBatch, upcoming: Upcoming, context: CollectContext) -> list[Group]:
        """This batch's scored groups, with flat ones replaced."""
        collector = self.collector
        # A replacement would wait behind all that is drawn ahead, so with dynamic sampling that comes last.
        self._draw(upcoming.this_step if context.dynamic_sampling_rounds else upcoming.within_lag, context)
        of_this_batch = dict.fromkeys(self._pending[row_id] for row_id in batch.row_ids)
        finished = [group for pending in of_this_batch for group in collector.finish(pending, context)]
        groups = [group for group in finished if group.prompt.row.row_id in batch.row_ids]
        self._trained.update(batch.row_ids)
        groups = collector.replace_flat_groups(groups, batch, context)
        for group in groups:
            context.metrics.add("staleness", context.state.global_step - group.policy_version)
        if len(upcoming.this_step) == 1:
            self._draw(upcoming.within_lag, context)
        return groups

    def _draw(self, batches: Iterable[tuple[PromptBatch, TrainerState]], context: CollectContext) -> None:
        due_rows: list[RowId] = []
        for batch, state in batches:
            self._start(batch, state, context)
            if state.global_step <= context.state.global_step + 1:
                due_rows += batch.row_ids
        if self.fills_batch:
            self._fill({self._pending[row_id] for row_id in due_rows}, context)

    def _start(self, batch: PromptBatch, state: TrainerState, context: CollectContext) -> None:
        new = set(batch.row_ids) - self._pending.keys()
        if not new:
            return
        pending = PendingBatch.of(context, state)
        rows = [row for row in batch.rows if row.row_id in new and not self._restore(row, pending, context)]
        if self.fills_batch:
            self.collector.enqueue(pending, rows, context)
        else:
            if any(self.collector.ranks.gather(bool(rows))):
                self.collector.generate(pending, rows, context)
            self.collector.score(pending, context)
        self._pending |= dict.fromkeys(sorted(new), pending)

    def _fill(self, needed: set[PendingBatch], context: CollectContext) -> None:
        unscored = [pending for pending in dict.fromkeys(self._pending.values()) if pending.scored is None]
        due = [pending for pending in unscored if pending in needed]
        if due:
            self.collector.fill(unscored, due, context)
        for pending in due:
            self.collector.score(pending, context)

    def end_step(self) -> None:
        self._pending = {row_id: pending for row_id, pending in self._pending.items() if row_id not in self._trained}
        self._between_steps = [pending.snapshot() for pending in dict.fromkeys(self._pending.values())]
        self._trained = set()
        self._saved = {}

    # Checkpoints

    def wait_until_storable(self) -> None:
        """Waits for the rollouts that a checkpoint would hold. An environment cannot be stored: it must be scored."""
        for pending in self._between_steps:
            pending.drawn.exception()
            if self._has_environments and pending.scored is not None:
                pending.scored.exception()

    def state_dict(self) -> InFlight:
        """All ranks' groups, once they are generated."""
        self.wait_until_storable()
        own: InFlight = {}
        for pending in self._between_steps:
            own |= self._stored(pending)
        return self._saved | {row_id: one for some in self.collector.ranks.gather(own) for row_id, one in some.items()}

    def _stored(self, pending: PendingBatch) -> InFlight:
        stored: InFlight = dict.fromkeys(pending.row_ids)
        is_scored = pending.scored is not None and pending.scored.done() and pending.scored.exception() is None
        if self._has_environments and not is_scored:
            return stored
        groups = pending.groups if pending.drawn.exception() is None else pending.ready
        metrics = pending.rollout_metrics.states(), pending.reward_metrics.states() if is_scored else []
        for group in groups:
            stored[group.prompt.row.row_id] = rollouts.stored(group, is_scored) | {"metrics": metrics}
            metrics = [], []  # the first group carries the batch's
        for one in pending.unfinished:
            stored[one.group.prompt.row.row_id] = rollouts.stored_paused(one.group, one.paused, one.sampling)
        return stored

    def load_state_dict(self, saved: InFlight) -> None:
        self._saved = saved

    @property
    def _has_environments(self) -> bool:
        return self.episodes is not None and self.episodes.environment is not None

    def _restore(self, row: Row, pending: PendingBatch, context: CollectContext) -> bool:
        """Gives `pending` this row's group from the checkpoint. Returns whether there was one to give."""
        if row.row_id not in self._saved:
            return False
        entry = self._saved[row.row_id]
        group = None if entry is None else self._still_valid(row, entry, pending.state.global_step, context)
        if entry is None or group is None:
            if not self._has_warned:
                log.warning(_DRAWN_AGAIN, "had failed or was stopped" if entry is None else "no longer fits the run")
            self._has_warned = True
            return False
        pending.row_ids.append(row.row_id)
        if "paused" in entry:
            sampling = rollouts.sampling_of(entry, context.sampling)
            pending.unfinished.append(Unfinished(group, context.seeds(row.row_id), entry["paused"], sampling))
            return True
        pending.ready.append(group)
        rollout_metrics, reward_metrics = entry["metrics"]
        pending.rollout_metrics.load(rollout_metrics)
        if group.scores:
            pending.reward_metrics.load(reward_metrics)
        return True

    def _still_valid(self, row: Row, entry: StoredGroup, step: int, context: CollectContext) -> Group | None:
        sampling = context.sampling
        encoder = self.collector.encoder
        has_agent = self.episodes is not None and self.episodes.agent is not None
        room = 1 if has_agent else sampling.max_new_tokens
        if self.episodes is not None:
            row = self.episodes.as_chat(row)
        if self._has_environments:
            row = rollouts.as_begun(row, entry)

        def encode_branch(messages: Messages, tools: Schemas, template_kwargs: dict[str, Any]) -> Prompt | None:
            if has_agent:
                return encoder(branch_row(row, messages, tools, template_kwargs), room)
            return encoder(replace(row, prompt=messages), room)

        try:
            group = rollouts.restored(entry, encoder(row, room), encode_branch)
        except DataError:  # it has a placeholder for an environment's image, and those are not stored
            return None
        longest = max(int(mask.sum()) for mask in entry["loss_mask"].split(entry["lengths"]))
        fits = len(entry["lengths"]) == sampling.num_generations and longest <= sampling.max_new_tokens
        if "paused" in entry:
            limit = rollouts.sampling_of(entry, sampling).max_new_tokens
            fits = fits and self.fills_batch and limit <= sampling.max_new_tokens
        if group is None or not fits or step - group.policy_version > self.max_staleness:
            return None
        same_columns = rollouts.has_same_columns(entry, row)
        if same_columns is False and (has_agent or self._has_environments):  # they read the columns as they played
            return None
        # An environment cannot be asked again, so its scores stand unless the row is known to have changed.
        scores_stand = same_columns or self._has_environments
        if not scores_stand or group.scores.keys() != context.scorer.weights.keys():
            rollouts.forget_scores(group)
        return group if group.scores or not self._has_environments else None
