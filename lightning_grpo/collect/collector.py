"""Rows in, scored groups out."""

import hashlib
import math
import re
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from lightning_grpo.collect.failures import Failures
from lightning_grpo.collect.group_metrics import measure_group
from lightning_grpo.collect.stages import Stages, finished
from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.feed import Outcome, PromptBatch
from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.episodes.runner import Engine, Runner, Start
from lightning_grpo.errors import EngineError, require
from lightning_grpo.metrics import BUILT_IN, Metrics
from lightning_grpo.objective.advantages import has_signal, rewards_of
from lightning_grpo.plugin.callback import Arguments
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import Completion, Group, Row, RowId
from lightning_grpo.recovery import Recovery
from lightning_grpo.rewards.calls import first_failures
from lightning_grpo.rewards.scorer import Scorer, TrainerState
from lightning_grpo.rollout import Request
from lightning_grpo.rollout.sampling import Sampling


def _seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


@dataclass(eq=False)
class Job:
    """This rank's share of one batch, on its way through generation and the rewards."""

    stage: str  # "train" or "val"
    state: TrainerState  # of the step that it is for
    row_ids: list[RowId] = field(default_factory=list)  # of the rows that get a group
    restored: list[Group] = field(default_factory=list)  # from a checkpoint
    drawn: Future[list[Group]] = field(default_factory=lambda: finished([]))
    scored: Future[None] = field(default_factory=lambda: finished(None))
    skipped: int = 0
    failures: dict[str, str | None] = field(default_factory=dict)  # by reward; None for one that gave a number
    rollout_metrics: Metrics = field(default_factory=Metrics)
    reward_metrics: Metrics = field(default_factory=Metrics)

    @property
    def groups(self) -> list[Group]:
        """Waits for generation."""
        return sorted([*self.restored, *self.drawn.result()], key=lambda group: group.prompt.row.row_id)


@dataclass
class Collector:
    """All ranks must call each method. `metrics` are always those of the step under way."""

    args: Arguments
    policy: Policy
    ranks: Ranks
    encoder: PromptEncoder
    engine_encoder: PromptEncoder  # a thread of generation needs its own tokenizer
    recovery: Recovery
    state: Callable[[], TrainerState]
    stages: Stages
    runner: Runner | None  # of episodes
    outcomes: list[Outcome] = field(default_factory=list)  # of this step's groups, those replaced too
    _failures: Failures = field(default_factory=Failures)
    _synced: int | None = None  # the version of the weights that the engine has
    _resting: bool = True

    def collect(self, rows: list[Row], sampling: Sampling, seed: int, stage: str, metrics: Metrics) -> list[Group]:
        """By the weights of this moment."""
        job = Job(stage, self.state())
        self.generate(job, rows, sampling, seed, metrics)
        if self.args.scorer.reward_models:  # they need the room that generation holds
            self.rest()
        self.score(job, metrics)
        return self.finish(job, metrics)

    def sync(self, metrics: Metrics) -> None:
        if self._synced == self.policy.network.weights_version:
            return
        if self.stages.generation.threaded:  # on every rank, since they may share a server
            with metrics.timing("wait_rollout"):
                self.stages.wait(self.stages.generation.latest)
                self.stages.agree()
        with metrics.timing("sync"):
            self.args.rollout.sync()
        self._synced = self.policy.network.weights_version

    def generate(self, job: Job, rows: list[Row], sampling: Sampling, seed: int, metrics: Metrics) -> None:
        """A completion's seed comes from its row's place in the data, not from its rank."""
        self.sync(metrics)
        self._resting = False
        self.encoder.announce(rows)  # a user's own DataLoader has no preview
        count = sampling.num_generations
        most = sampling.max_new_tokens
        if self.runner is not None:
            starts = [some for some in self.runner.begin(rows, count, most) if some]
            prompts = [some[0][0] for some in starts]
        else:
            starts = []
            prompts = [prompt for row in rows if (prompt := self.encoder(row, most)) is not None]
        requests = [Request(p, [_seed(seed, job.stage, p.row.row_id, n) for n in range(count)], most) for p in prompts]
        job.row_ids += [request.prompt.row.row_id for request in requests]
        job.skipped = len(rows) - len(requests)
        roll_out = partial(self._roll_out, requests, starts, sampling, self.state().global_step, job.rollout_metrics)

        def begin() -> Future[list[Group]]:
            self.recovery.attempt("generation", partial(self.policy.check_images, [r.prompt for r in requests]))
            return self.stages.generation.submit(roll_out)

        with metrics.timing("wait_rollout"):
            job.drawn = (self.policy.inference if self.stages.generation.threaded else self.policy.generation)(begin)
        self._synced = self.policy.network.weights_version  # under FSDP2 a rollout counts it up, and moves no weight

    def _roll_out(
        self, requests: list[Request], starts: list[list[Start]], sampling: Sampling, version: int, metrics: Metrics
    ) -> list[Group]:
        generate = partial(self._complete, sampling)
        stop_ids = sampling.stop_token_ids or ()
        with metrics.timing("rollout"):
            if self.runner is not None:
                longest = self.args.rollout.longest_sequence()
                check = self.stages.generation.check
                engine = Engine(generate, self.engine_encoder, stop_ids, longest, check)
                groups = self.runner.play(requests, starts, engine, metrics.add)
            else:
                groups = [Group(r.prompt, some) for r, some in zip(requests, generate(requests), strict=True)]
                decode = self.engine_encoder.decoder(stop_ids)
                for completion in (completion for group in groups for completion in group.completions):
                    completion.text = decode(completion.ids)
        for group in groups:
            group.policy_version = version
        return groups

    def _complete(self, sampling: Sampling, requests: list[Request]) -> list[list[Completion]]:
        rollout = self.args.rollout
        stage = self.stages.generation
        stage.check()
        if not stage.threaded:  # an agent may bring the first images
            self.policy.check_images([request.prompt for request in requests])
        work = partial(rollout.generate, requests, sampling)
        results = work() if stage.threaded else self.recovery.attempt("generation", work)  # remedies change the policy
        fits = [len(result) for result in results] == [len(request.seeds) for request in requests]
        whole = all(0 < len(c.ids) == len(c.logprobs) == len(c.loss_mask) for result in results for c in result)
        engine = type(rollout).__name__
        require(fits and whole, f"{engine} must return a completion a seed, with a log-prob a token.")
        if self.args.reads_sampler and not all(np.isfinite(c.logprobs).all() for result in results for c in result):
            raise EngineError(f"{engine} gave log-probs that are not finite. Check its weights and its dtype.")
        return results

    def score(self, job: Job, metrics: Metrics) -> None:
        self.args.scorer.place(self.policy.network.device)  # a callback may have brought a new scorer
        with metrics.timing("wait_reward"):
            job.scored = self.stages.score(partial(self._score, job, self.args.scorer))

    def _score(self, job: Job, scorer: Scorer) -> None:
        ours = {*BUILT_IN, *(f"{kind}/{one.name}" for kind in ("rewards", "metrics") for one in scorer.functions)}

        groups = [group for group in job.groups if not group.scores]
        metrics = job.reward_metrics
        with metrics.timing("reward"), torch.inference_mode(False):  # in validation as in training
            calls = scorer.score(groups, job.state, job.stage == "val", self.stages.rewards.check)
        job.failures = first_failures(calls)
        for call in calls:
            if call.failure is None:
                for name, value in call.metrics:
                    last = name.rpartition("/")[2]  # a source's metrics have its name before ours
                    clashes = name in ours or (job.stage == "val" and re.fullmatch(r"pass@\d+", last))
                    clashes = clashes or any(
                        name.removeprefix(f"{group.prompt.row.source}/") in ours for group in groups
                    )
                    metrics.add(f"custom/{name}" if clashes else name, value)
            metrics.add("retried_rewards", call.retries, "sum")
            metrics.add("failed_rewards", call.failure is not None, "sum")
        if self.runner is not None:
            self.runner.environments.close(
                completion.environment for group in groups for completion in group.completions
            )

    def finish(self, job: Job, metrics: Metrics) -> list[Group]:
        with metrics.timing("wait_rollout"):
            self.stages.wait(job.drawn)
        with metrics.timing("wait_reward"):
            self.stages.wait(job.scored)
            self.stages.agree()
        metrics.absorb([*job.rollout_metrics.states(), *job.reward_metrics.states()])
        if job.skipped:
            metrics.add("skipped_prompts", job.skipped, "sum")
        for group in (groups := job.groups):  # by the weights of now, which a callback may have changed
            group.rewards = rewards_of(group, self.args.scorer.weights)
        self._failures.observe(groups, job.failures, self.ranks, job.state.global_step)
        for group in groups:
            measure_group(group, self.args, job.stage, metrics)
            if job.stage == "train" and sum(not math.isnan(reward) for reward in group.rewards) > 1:
                row = group.prompt.row
                self.outcomes.append((row.row_id, row.source, row.index, self.has_signal(group)))
        return groups

    def rest(self) -> None:
        if not (self._resting or self.stages.generation.threaded) and self.args.rollout.rest():
            self._synced = None
        self._resting = True

    def close(self) -> None:
        self.stages.close(self.args.rollout.cancel)
        self.args.scorer.caller.deadlines.close()
        if self.runner is not None:
            self.runner.close()

    def has_signal(self, group: Group) -> bool:
        return has_signal(group, self.args.loss, self.args.scorer.weights)

    def replace_flat_groups(self, groups: list[Group], batch: PromptBatch, seed: int, metrics: Metrics) -> list[Group]:
        """Dynamic sampling. Every choice is made on all ranks' groups, so the number of ranks changes nothing."""
        ranks = self.ranks
        for _ in range(self.args.dynamic_sampling_rounds):
            own = [group.prompt.row.row_id for group in groups if not self.has_signal(group)]
            flat = sorted(row_id for some in ranks.gather(own) for row_id in some)
            if not flat:
                break
            fresh = self.collect(batch.more(len(flat)), self.args.sampling, seed, "train", metrics)
            replaced = set(flat[: sum(ranks.gather(len(fresh)))])
            groups = [group for group in groups if group.prompt.row.row_id not in replaced] + fresh
            metrics.add("resampled_prompts", len(fresh), "sum")
        return groups
