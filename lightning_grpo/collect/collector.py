"""Rows in, scored groups out."""

import math
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import torch

from lightning_grpo.collect.generation import CheckedStream
from lightning_grpo.collect.group_metrics import measure_calls, measure_episodes, measure_group, measure_usage
from lightning_grpo.collect.settings import CollectContext
from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.feed import Feed, Outcome, PromptBatch
from lightning_grpo.distributed import Ranks
from lightning_grpo.episodes.runner import Engine, Runner, Start
from lightning_grpo.errors import EngineError, RewardError, on_all_ranks, visible, warn
from lightning_grpo.metrics import Metrics
from lightning_grpo.objective.advantages import rewards_of
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import Group, Request, Row, stable_hash
from lightning_grpo.recovery import Recovery
from lightning_grpo.rewards.function import first_failures
from lightning_grpo.rewards.scorer import Scoring
from lightning_grpo.rollout import Rollout
from lightning_grpo.rollout.base import Sampling

MAX_FAILED_BATCHES = 3  # in a row
_AGENT = ""  # no reward has this name
RewardFailures = dict[str, str | None]  # by reward; None for one that gave a number


def raise_on_all_ranks(failure: BaseException | None, ranks: Ranks) -> None:
    """Waits for the other ranks, which must all call it, and raises the failure of any."""
    own = failure and (RewardError if isinstance(failure, RewardError) else EngineError, str(failure))
    for rank, found in enumerate(ranks.gather(own)):
        if found:
            raise on_all_ranks(failure or found[0](f"On rank {rank}: {found[1]}"))


@dataclass
class Failures:
    _runs: Counter[str] = field(default_factory=Counter)
    _warned: bool = False

    def observe(self, groups: list[Group], rewards: dict[str, str | None], ranks: Ranks, step: int) -> None:
        """`rewards` has each one's failure, or None if it gave a number. All ranks must call it."""
        episodes = [None if c.ids else c.error for group in groups for c in group.completions]
        own = [*rewards.items(), *((_AGENT, error) for error in set(episodes))]
        outcomes = list(chain(*ranks.gather(own)))
        for name in dict(outcomes):
            errors = [error for whose, error in outcomes if whose == name]
            is_first = name not in self._runs
            self._runs[name] = 0 if None in errors else self._runs[name] + 1
            never_worked = name == _AGENT and step == 0 and self._runs[name] and is_first
            if self._runs[name] >= MAX_FAILED_BATCHES or never_worked:
                failing = f"The reward {name} has only failed for {MAX_FAILED_BATCHES} batches."
                what = "Every episode fails." if name == _AGENT else failing
                raise on_all_ranks(RewardError(f"{what} {min(map(str, errors))}"))
        if not self._warned and (error := next(filter(None, episodes), None)):
            self._warned = True
            advice = "That episode is left out. Such episodes are counted in episode/failed."
            warn(f"{visible(error, 1000)} {advice}")


def in_row_order(groups: list[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: group.prompt.row.row_id)


@dataclass
class Collector:
    """Generates and scores a group for each row, on this thread. All ranks must call each method."""

    rollout: Rollout
    policy: Policy
    ranks: Ranks
    encoder: PromptEncoder
    engine_encoder: PromptEncoder  # a thread of generation needs its own tokenizer
    recovery: Recovery
    runner: Runner | None  # of episodes
    needs_finite_logprobs: bool
    fail_together: bool  # a rank that fails waits for the others, so that they can write a checkpoint
    _feed: Feed | None = None
    _outcomes: list[Outcome] = field(default_factory=list)  # whether each group had signal, a replaced one too
    _failures: Failures = field(default_factory=Failures)
    _synced_version: int | None = None  # of the weights that the engine has
    _is_resting: bool = True

    def collect(self, rows: list[Row], context: CollectContext) -> list[Group]:
        """Generates with the weights of this moment, and scores."""
        scoring = Scoring(context.scorer, context.state, with_metrics=context.split == "val")
        self.sync(context.metrics)
        requests, starts = self._requests(rows, context)
        early = None if torch.are_deterministic_algorithms_enabled() else scoring  # which leaves nothing to timing
        with context.metrics.timing("wait_rollout"), scoring.cancelled_on_failure():
            groups = self._generate(requests, starts, context, early)
        if context.scorer.reward_models:  # they need the room that generation holds
            self.rest()
        with context.metrics.timing("wait_reward"):
            try:
                failures = self._score(groups, scoring, context)
            except RewardError as error:
                self._agree(error)
                raise
            self._agree(None)
        self._finish(groups, failures, len(rows) - len(requests), context.state.global_step, context)
        return groups

    def replace_flat_groups(self, groups: list[Group], batch: PromptBatch, context: CollectContext) -> list[Group]:
        """Dynamic sampling. Every choice is made on all ranks' groups, so the number of ranks changes nothing."""
        self._feed = batch.feed
        for _ in range(context.dynamic_sampling_rounds):
            own = [group.prompt.row.row_id for group in groups if not context.has_signal(group)]
            flat = sorted(chain(*self.ranks.gather(own)))
            if not flat:
                break
            fresh = self.collect(batch.more(len(flat)), context)
            replaced = set(flat[: sum(self.ranks.gather(len(fresh)))])
            groups = [group for group in groups if group.prompt.row.row_id not in replaced] + fresh
            context.metrics.add("resampled_prompts", len(fresh), "sum")
        return groups

    def teach_curriculum(self) -> dict[str, float]:
        """Tells it which groups since the last call had signal. Returns its metrics."""
        outcomes = self._outcomes
        self._outcomes = []
        if self._feed is None or not self._feed.has_curriculum:
            return {}
        return self._feed.learn(list(chain(*self.ranks.gather(outcomes))))

    def close(self) -> None:
        if self.runner is not None:
            self.runner.close()

    # Generation

    def sync(self, metrics: Metrics) -> None:
        """Readies the engine, with the policy's weights if they have changed."""
        if self._is_stale:
            with metrics.timing("sync"):
                self.rollout.sync()
            self._synced_version = self.policy.network.weights_version
        self._is_resting = False

    @property
    def _is_stale(self) -> bool:
        return self._synced_version != self.policy.network.weights_version

    def rest(self) -> None:
        """Lets the engine free its memory for other work."""
        if not self._is_resting:
            has_dropped_weights = self.rollout.rest()
            if has_dropped_weights:
                self._synced_version = None
        self._is_resting = True

    def _requests(self, rows: list[Row], context: CollectContext) -> tuple[list[Request], list[list[Start]]]:
        """A request for each row that is not skipped, and the starts of its episodes."""
        self.encoder.announce(rows)  # a user's own DataLoader has no preview
        limit = context.sampling.max_new_tokens
        if self.runner is None:
            starts = []
            prompts = self.encoder.batch(rows, limit)
        else:
            starts = [group for group in self.runner.begin(rows, context.sampling.num_generations, limit) if group]
            prompts = [group[0].prompt for group in starts]
        return [Request(prompt, context.seeds(prompt.row.row_id), limit) for prompt in prompts if prompt], starts

    def _generate(
        self, requests: list[Request], starts: list[list[Start]], context: CollectContext, early: Scoring | None = None
    ) -> list[Group]:
        def work() -> list[Group]:
            self._check_images(requests)
            return self._roll_out(requests, starts, context, early)

        return self.policy.generation(work)

    def _check_images(self, requests: list[Request]) -> None:
        self.recovery.attempt("generation", partial(self.policy.check_images, [request.prompt for request in requests]))

    def _roll_out(
        self,
        requests: list[Request],
        starts: list[list[Start]],
        context: CollectContext,
        early: Scoring | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> list[Group]:
        """`early` begins to score each group as it ends. `check` is called often, and may raise to end the work."""
        groups = []
        with (
            context.metrics.timing("rollout"),
            self._stream(context.sampling, context) as stream,
            closing(self._arriving(stream, requests, starts, context, check)) as arriving,
        ):
            for group in arriving:
                group.policy_version = context.state.global_step
                groups.append(group)
                if early is not None:
                    early.start(group)
        if self.runner is None:  # an episode's rows are also empty while its tools run
            measure_usage(stream.usage, context.metrics)
        return in_row_order(groups)

    def _stream(self, sampling: Sampling, context: CollectContext) -> CheckedStream:
        is_corrected = context.split == "train" and context.loss.vllm_importance_sampling_correction
        self.rollout.begin(stable_hash(context.seed, context.state.global_step) if is_corrected else None)
        return CheckedStream(self.rollout, sampling, self.needs_finite_logprobs, self.policy, self.recovery)

    def _arriving(
        self,
        stream: CheckedStream,
        requests: list[Request],
        starts: list[list[Start]],
        context: CollectContext,
        check: Callable[[], None],
    ) -> Generator[Group, None, None]:
        if self.runner is None:
            for request, completions in stream.groups(requests):
                yield self._with_text(Group(request.prompt, completions), context.sampling)
            return
        stop_ids = context.sampling.stop_token_ids or ()
        engine = Engine(stream, self.engine_encoder, stop_ids, self.rollout.longest_sequence(), check)
        with closing(self.runner.play(requests, starts, engine)) as playing:
            for episodes in playing:
                group = Group(episodes[0].prompt, [episode.completion() for episode in episodes])
                measure_episodes(episodes, group, self.runner.settings.agent is not None, context.metrics)
                yield group

    def _with_text(self, group: Group, sampling: Sampling) -> Group:
        decode = self.engine_encoder.decoder(sampling.stop_token_ids or ())
        for completion in group.completions:
            completion.text = decode(completion.ids)
        return group

    # Rewards

    def _score(
        self, groups: list[Group], scoring: Scoring, context: CollectContext, check: Callable[[], None] = lambda: None
    ) -> RewardFailures:
        with context.metrics.timing("reward"), torch.inference_mode(False):  # in validation as in training
            calls = scoring.finish(groups, check)
        measure_calls(calls, groups, context)
        if self.runner is not None:
            completions = [completion for group in groups for completion in group.completions]
            self.runner.environments.close(completion.environment for completion in completions)
        return first_failures(calls)

    def _agree(self, failure: BaseException | None) -> None:
        if failure is not None and not self.fail_together:
            raise failure
        raise_on_all_ranks(failure, self.ranks)

    def _finish(
        self, groups: list[Group], failures: RewardFailures, skipped: int, step: int, context: CollectContext
    ) -> None:
        """Sums the scores of a batch that was drawn for this step, and logs its groups."""
        if skipped:
            context.metrics.add("skipped_prompts", skipped, "sum")
        self._failures.observe(groups, failures, self.ranks, step)
        for group in groups:
            group.rewards = rewards_of(group, context.scorer.weights)  # a callback may have changed the weights
            measure_group(group, context)
            if context.split == "train" and sum(not math.isnan(reward) for reward in group.rewards) > 1:
                row = group.prompt.row
                self._outcomes.append((row.row_id, row.source, row.index, context.has_signal(group)))
