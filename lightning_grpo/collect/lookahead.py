"""`max_staleness`: the rollout of step n starts when step n - k begins, however long each stage takes."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from lightning_grpo.checkpoint import rollouts
from lightning_grpo.collect.collector import Collector, RewardFailures, in_row_order
from lightning_grpo.collect.generation import CheckedStream, Unfinished, fill
from lightning_grpo.collect.group_metrics import measure_usage
from lightning_grpo.collect.settings import CollectContext
from lightning_grpo.collect.stages import Stages, finished
from lightning_grpo.data.feed import PromptBatch
from lightning_grpo.data.messages import Schemas
from lightning_grpo.episodes.agent import branch_row
from lightning_grpo.episodes.runner import Start
from lightning_grpo.errors import DataError
from lightning_grpo.log import log
from lightning_grpo.metrics import Metrics
from lightning_grpo.records import Group, Messages, Prompt, Request, Row, RowId
from lightning_grpo.rewards.scorer import Scoring, TrainerState
from lightning_grpo.rollout.base import Sampling

StoredGroup = dict[str, Any]  # as `checkpoint/rollouts.py` writes it
InFlight = dict[RowId, StoredGroup | None]  # None stands for a row whose group is lost

_DRAWN_AGAIN = "A rollout that was in flight %s. It is drawn again, so this resume is not bit for bit."


@dataclass(frozen=True)
class Upcoming:
    """The batch under way and those that follow it, each with the state that it will meet."""

    this_step: list[tuple[PromptBatch, TrainerState]]
    within_lag: Iterator[tuple[PromptBatch, TrainerState]]  # read late, since dynamic sampling moves the data on


@dataclass(eq=False)
class PendingBatch:
    """This rank's share of one batch, on its way through generation and the rewards."""

    state: TrainerState  # of the step that it is for
    row_ids: list[RowId] = field(default_factory=list)  # of the rows that get a group
    ready: list[Group] = field(default_factory=list)  # from a checkpoint, or drawn in spare rows
    unfinished: list[Unfinished] = field(default_factory=list)  # waiting for spare rows
    drawn: Future[list[Group]] = field(default_factory=lambda: finished([]))
    scored: Future[RewardFailures] | None = None  # None until it is handed to the rewards
    skipped: int = 0
    rollout_metrics: Metrics = field(default_factory=Metrics)
    reward_metrics: Metrics = field(default_factory=Metrics)

    @property
    def groups(self) -> list[Group]:
        """Waits for generation."""
        return in_row_order([*self.ready, *self.drawn.result()])

    def snapshot(self) -> "PendingBatch":
        """As it is now. Once it is with the rewards, only its futures change."""
        if self.scored is not None:
            return self
        return replace(self, ready=list(self.ready), unfinished=list(self.unfinished))


@dataclass(kw_only=True)
class Lookahead(Collector):
    """A collector that draws ahead. The rewards run in a thread, and so does an engine that is `concurrent`."""

    max_staleness: int
    _pending: dict[RowId, PendingBatch] = field(default_factory=dict)  # by row; the same keys on all ranks
    _trained: set[RowId] = field(default_factory=set)  # those of the step under way
    _between_steps: list[PendingBatch] = field(default_factory=list)  # as they were when the last whole step ended
    saved: InFlight = field(default_factory=dict)  # a checkpoint's, until the first step after it is whole
    _has_warned: bool = False

    def __post_init__(self) -> None:
        self.stages = Stages(self.policy.network.device)
        self.episodes = None if self.runner is None else self.runner.settings
        # Then only the next step's rollout must be whole, and later ones take spare rows.
        self.fills_batch = self.max_staleness > 1 and self.episodes is None and self.rollout.can_pause

    def take(self, batch: PromptBatch, upcoming: Upcoming, context: CollectContext) -> list[Group]:
        """This batch's scored groups, with flat ones replaced."""
        # A replacement would wait behind all that is drawn ahead, so with dynamic sampling that comes last.
        self._draw(upcoming.this_step if context.dynamic_sampling_rounds else upcoming.within_lag, context)
        of_this_batch = dict.fromkeys(self._pending[row_id] for row_id in batch.row_ids)
        scored = [group for pending in of_this_batch for group in self._await(pending, context)]
        groups = [group for group in scored if group.prompt.row.row_id in batch.row_ids]
        self._trained.update(batch.row_ids)
        groups = self.replace_flat_groups(groups, batch, context)
        for group in groups:
            context.metrics.add("staleness", context.state.global_step - group.policy_version)
        if len(upcoming.this_step) == 1:
            self._draw(upcoming.within_lag, context)
        return groups

    def collect(self, rows: list[Row], context: CollectContext) -> list[Group]:
        """These rows wait their turn behind those in flight."""
        pending = PendingBatch(context.state)
        self._start_rollout(pending, rows, context)
        if context.scorer.reward_models:
            self.rest()
        self._start_scoring(pending, context)
        return self._await(pending, context)

    def sync(self, metrics: Metrics) -> None:
        if self.rollout.concurrent and self._is_stale:  # on every rank, since they may share a server
            with metrics.timing("wait_rollout"):
                self.stages.wait(self.stages.generation.latest)
                self._agree(self.stages.failure)
        super().sync(metrics)

    def rest(self) -> None:
        if not self.rollout.concurrent:
            super().rest()

    def close(self) -> None:
        self.stages.close(self.rollout.cancel)
        super().close()

    def _stream(self, sampling: Sampling, context: CollectContext) -> CheckedStream:
        stream = super()._stream(sampling, context)
        return replace(stream, policy=None, recovery=None) if self.rollout.concurrent else stream

    def _draw(self, batches: Iterable[tuple[PromptBatch, TrainerState]], context: CollectContext) -> None:
        due_rows: list[RowId] = []
        for batch, state in batches:
            self._start(batch, state, context)
            if state.global_step <= context.state.global_step + 1:
                due_rows += batch.row_ids
        needed = {self._pending[row_id] for row_id in due_rows}
        unscored = [pending for pending in dict.fromkeys(self._pending.values()) if pending.scored is None]
        if due := [pending for pending in unscored if pending in needed]:  # only where it fills the batch
            self._fill(unscored, due, context)
        for pending in due:
            self._start_scoring(pending, context)

    def _start(self, batch: PromptBatch, state: TrainerState, context: CollectContext) -> None:
        new = set(batch.row_ids) - self._pending.keys()
        if not new:
            return
        pending = PendingBatch(state)
        rows = [row for row in batch.rows if row.row_id in new and not self._restore(row, pending, context)]
        if self.fills_batch:
            requests, _ = self._requests_of(pending, rows, context)
            step = context.state.global_step
            pending.unfinished += [Unfinished.of(request, context.sampling, step) for request in requests]
            pending.unfinished.sort(key=lambda entry: entry.group.prompt.row.row_id)
        else:
            if any(self.ranks.gather(bool(rows))):
                self._start_rollout(pending, rows, context)
            self._start_scoring(pending, context)
        self._pending |= dict.fromkeys(sorted(new), pending)

    def _requests_of(
        self, pending: PendingBatch, rows: list[Row], context: CollectContext
    ) -> tuple[list[Request], list[list[Start]]]:
        requests, starts = self._requests(rows, context)
        pending.row_ids += [request.prompt.row.row_id for request in requests]
        pending.skipped = len(rows) - len(requests)
        return requests, starts

    def _start_rollout(self, pending: PendingBatch, rows: list[Row], context: CollectContext) -> None:
        self.sync(context.metrics)
        requests, starts = self._requests_of(pending, rows, context)
        own = replace(context, metrics=pending.rollout_metrics)
        with context.metrics.timing("wait_rollout"):
            if self.rollout.concurrent:
                self.policy.inference(partial(self._check_images, requests))
                stage = self.stages.generation
                pending.drawn = stage.submit(partial(self._roll_out, requests, starts, own, check=stage.check))
            else:
                pending.drawn = finished(self._generate(requests, starts, own))

    def _start_scoring(self, pending: PendingBatch, context: CollectContext) -> None:
        scoring = Scoring(context.scorer, pending.state, with_metrics=context.split == "val")
        own = replace(context, metrics=pending.reward_metrics)

        def work() -> RewardFailures:
            unscored = [group for group in pending.groups if not group.scores]
            return self._score(unscored, scoring, own, self.stages.rewards.check)

        pending.scored = self.stages.rewards.submit(work)

    def _await(self, pending: PendingBatch, context: CollectContext) -> list[Group]:
        assert pending.scored is not None
        with context.metrics.timing("wait_rollout"):
            self.stages.wait(pending.drawn)
        with context.metrics.timing("wait_reward"):
            self.stages.wait(pending.scored)
            self._agree(self.stages.failure)
        context.metrics.merge(pending.rollout_metrics)
        context.metrics.merge(pending.reward_metrics)
        groups = pending.groups
        self._finish(groups, pending.scored.result(), pending.skipped, pending.state.global_step, context)
        return groups

    def _fill(self, batches: list[PendingBatch], due: list[PendingBatch], context: CollectContext) -> None:
        """Generates until the `due` batches are whole. The other batches take the spare rows, and pause at the end."""
        metrics = context.metrics
        needed = {entry for pending in due for entry in pending.unfinished}
        if not any(self.ranks.gather(bool(needed))):
            metrics.add("time/rollout", 0.0, "sum")
            return
        advanced: dict[Unfinished, Unfinished] = {}

        def work() -> None:
            entries = [entry for pending in batches for entry in pending.unfinished]
            for sampling, run in groupby(entries, key=lambda entry: entry.sampling):
                alike = list(run)
                if not needed.isdisjoint(alike):
                    with self._stream(sampling, context) as stream:
                        advanced.update(fill(stream, alike, needed.intersection(alike), context.state.global_step))
                    measure_usage(stream.usage, metrics)

        self.sync(metrics)
        with metrics.timing("wait_rollout"), metrics.timing("rollout"):
            self.policy.generation(work)
        metrics.add("decoding/tokens", sum(new.tokens - old.tokens for old, new in advanced.items()), "sum")
        for pending in batches:
            now = [advanced.get(entry, entry) for entry in pending.unfinished]
            pending.unfinished = [entry for entry in now if entry.paused]
            pending.ready += [self._with_text(entry.group, entry.sampling) for entry in now if not entry.paused]

    def end_step(self) -> None:
        self._pending = {row_id: pending for row_id, pending in self._pending.items() if row_id not in self._trained}
        self._between_steps = [pending.snapshot() for pending in dict.fromkeys(self._pending.values())]
        self._trained = set()
        self.saved = {}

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
        own = {row_id: entry for pending in self._between_steps for row_id, entry in self._stored(pending).items()}
        return self.saved | {row_id: entry for part in self.ranks.gather(own) for row_id, entry in part.items()}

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
        for part in pending.unfinished:
            stored[part.group.prompt.row.row_id] = rollouts.stored_paused(part.group, part.paused, part.sampling)
        return stored

    @property
    def _has_environments(self) -> bool:
        return self.episodes is not None and self.episodes.environment is not None

    def _restore(self, row: Row, pending: PendingBatch, context: CollectContext) -> bool:
        """Gives `pending` this row's group from the checkpoint. Returns whether there was one to give."""
        if row.row_id not in self.saved:
            return False
        entry = self.saved[row.row_id]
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
        has_agent = self.episodes is not None and self.episodes.agent is not None
        room = 1 if has_agent else sampling.max_new_tokens
        if self.episodes is not None:
            row = self.episodes.as_chat(row)
        if self._has_environments:
            row = rollouts.as_begun(row, entry)

        def encode_branch(messages: Messages, tools: Schemas, template_kwargs: dict[str, Any]) -> Prompt | None:
            if has_agent:
                return self.encoder(branch_row(row, messages, tools, template_kwargs), room)
            return self.encoder(replace(row, prompt=messages), room)

        try:
            group = rollouts.restored(entry, self.encoder(row, room), encode_branch)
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
