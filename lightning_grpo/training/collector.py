"""Rows in, scored groups out."""

import hashlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.feed import PromptBatch
from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import EngineError, RewardError, require
from lightning_grpo.objective.advantages import has_signal
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import Completion, Group, Row
from lightning_grpo.rewards.scorer import TrainerState
from lightning_grpo.rollout import Request, Sampling
from lightning_grpo.training.contracts import Arguments
from lightning_grpo.training.metrics import BUILT_IN, Metrics
from lightning_grpo.training.recovery import Recovery


def _seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def pass_at_k(total: int, right: int, k: int) -> float:
    """The chance that k of these completions, drawn without replacement, include a right one."""
    return 1 - math.comb(total - right, k) / math.comb(total, k)


@dataclass
class Collector:
    args: Arguments
    policy: Policy
    ranks: Ranks
    encoder: PromptEncoder
    recovery: Recovery
    state: Callable[[], TrainerState]
    fail_together: bool = False  # a rank whose reward fails waits for the others, so that they can write a checkpoint
    _synced: int | None = None  # the version of the weights that the engine has

    def sync(self, metrics: Metrics) -> None:
        if self._synced != self.policy.network.version:
            with metrics.timing("sync"):
                self.args.rollout.sync()
            self._synced = self.policy.network.version

    def collect(self, rows: list[Row], sampling: Sampling, seed: int, stage: str, metrics: Metrics) -> list[Group]:
        """All ranks must call it. A completion's seed comes from its row's place in the data, not from its rank."""
        self.sync(metrics)
        requests, worlds = [], []
        for row in rows:
            count = sampling.num_generations
            row, some = self.args.episodes.begin(row, count) if self.args.episodes else (row, [])
            if (prompt := self.encoder(row, sampling.max_new_tokens)) is not None:
                seeds = [_seed(seed, stage, row.serial, member) for member in range(count)]
                requests.append(Request(prompt, seeds, sampling.max_new_tokens))
                worlds.append(some)
        if len(requests) < len(rows):
            metrics.add("skipped_prompts", len(rows) - len(requests), "sum")
        with metrics.timing("rollout"):
            groups = self.policy.generation(partial(self._roll_out, requests, worlds, sampling, metrics))
        self._synced = self.policy.network.version  # under FSDP2 a rollout counts it up, and moves no weight
        with metrics.timing("reward"):
            self._score(groups, metrics, stage)
        self._measure(groups, metrics, stage)
        return groups

    def _score(self, groups: list[Group], metrics: Metrics, stage: str) -> None:
        scorer, failure = self.args.scorer, None
        ours = {*BUILT_IN, *(f"{kind}/{one.name}" for kind in ("rewards", "metrics") for one in scorer.functions)}

        def log_metric(name: str, value: float) -> None:
            clashes = name in ours or (stage == "val" and re.fullmatch(r"pass@\d+", name))
            metrics.add(f"custom/{name}" if clashes else name, value)

        try:
            scorer.score(groups, self.state(), log_metric, with_metrics=stage == "val")
        except RewardError as error:
            if not self.fail_together:
                raise
            failure = error
        for rank, message in enumerate(self.ranks.gather(failure and str(failure))):
            if message:
                raise failure or RewardError(f"On rank {rank}: {message}")

    def _roll_out(
        self, requests: list[Request], worlds: list[list[object]], sampling: Sampling, metrics: Metrics
    ) -> list[Group]:
        def generate(some: list[Request]) -> list[list[Completion]]:
            results = self.recovery.attempt("generation", partial(self.args.rollout.generate, some, sampling))
            fits = [len(result) for result in results] == [len(request.seeds) for request in some]
            whole = all(0 < len(c.ids) == len(c.logprobs) == len(c.loss_mask) for result in results for c in result)
            engine = type(self.args.rollout).__name__
            require(fits and whole, f"{engine} must return a completion a seed, with a log-prob a token.")
            if self.args.rollout.separate_weights and not all(
                np.isfinite(c.logprobs).all() for r in results for c in r
            ):
                raise EngineError(f"{engine} gave log-probs that are not finite. Check its weights and its dtype.")
            return results

        self.recovery.attempt("generation", partial(self.policy.check_images, [r.prompt for r in requests]))
        decode = self.encoder.decoder(sampling.stop_token_ids or ())
        if self.args.episodes is not None:
            return self.args.episodes.play(requests, worlds, generate, self.encoder, decode, metrics.add)
        groups = [Group(request.prompt, some) for request, some in zip(requests, generate(requests), strict=True)]
        for completion in (completion for group in groups for completion in group.completions):
            completion.text = decode(completion.ids)
        return groups

    def rest(self) -> None:
        if self.args.rollout.rest():
            self._synced = None

    def has_signal(self, group: Group) -> bool:
        return has_signal(group, self.args.loss, self.args.scorer.weights)

    def replace_flat_groups(self, groups: list[Group], batch: PromptBatch, seed: int, metrics: Metrics) -> list[Group]:
        """Dynamic sampling. Every choice is made on all ranks' groups, so the number of ranks changes nothing."""
        ranks = self.ranks
        for _ in range(self.args.dynamic_sampling_rounds):
            own = [group.prompt.row.serial for group in groups if not self.has_signal(group)]
            flat = sorted(serial for some in ranks.gather(own) for serial in some)
            if not flat:
                break
            fresh = self.collect(batch.more(len(flat)), self.args.sampling, seed, "train", metrics)
            replaced = set(flat[: sum(ranks.gather(len(fresh)))])
            groups = [group for group in groups if group.prompt.row.serial not in replaced] + fresh
            metrics.add("resampled_prompts", len(fresh), "sum")
        return groups

    def _measure(self, groups: list[Group], metrics: Metrics, stage: str) -> None:
        def add_known(name: str, values: list[float]) -> list[float]:
            if known := [value for value in values if not math.isnan(value)]:
                metrics.add(name, float(np.mean(known)), weight=len(known))
            return known

        for group in groups:
            known, completions = add_known("reward", group.rewards), group.completions
            metrics.add("reward_std", float(np.std(known, ddof=1)) if len(known) > 1 else 0.0)
            metrics.add("frac_reward_zero_std", not self.has_signal(group))
            for name, values in group.scores.items():
                scored = add_known(f"{'rewards' if name in self.args.scorer.weights else 'metrics'}/{name}", values)
                metrics.add("missing_rewards", len(values) - len(scored), "sum")
            lengths = [float(sum(completion.loss_mask)) for completion in completions]
            add_known("completion_length", lengths)
            add_known("truncated", [float(completion.truncated) for completion in completions])
            metrics.add("tokens", sum(lengths), "sum")
            if stage == "val" and (judged := self._judged(group)):
                for k in {len(completions), *(2**n for n in range(len(completions).bit_length()))}:
                    metrics.add(f"pass@{k}", pass_at_k(len(judged), sum(v >= 1 for v in judged), min(k, len(judged))))

    def _judged(self, group: Group) -> list[float]:
        """The scores that count for pass@k: of the reward that was named, or of the first that applies to this row."""
        scorer = self.args.scorer
        names = [scorer.pass_at_k_reward] if scorer.pass_at_k_reward else scorer.weights
        return next(filter(None, ([v for v in group.scores[name] if not math.isnan(v)] for name in names)), [])
