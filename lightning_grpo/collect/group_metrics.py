"""What is logged of a scored group: over all rows, and again under the name of its source."""

import math
import re

import numpy as np

from lightning_grpo.collect.settings import CollectContext
from lightning_grpo.episodes.episode import Episode
from lightning_grpo.metrics import BUILT_IN, Metrics
from lightning_grpo.objective.advantages import failed_completions
from lightning_grpo.records import Group
from lightning_grpo.rewards.function import Call
from lightning_grpo.rollout.base import Usage


def _known(values: list[float]) -> list[float]:
    return [value for value in values if not math.isnan(value)]


def _values(group: Group, context: CollectContext) -> dict[str, list[float]]:
    """By name, the values whose mean is logged."""
    weights = context.scorer.weights
    rewards = _known(group.rewards)
    count = len(group.completions)
    kept = [completion for completion in group.completions if completion.error is None]
    failures = count - len(kept) + len(failed_completions(group, weights))
    values = {
        "reward": rewards,
        "completion_length": [float(sum(completion.loss_mask)) for completion in kept],
        "truncated": [float(completion.truncated) for completion in kept],
        "failed_share": [1.0] * failures + [0.0] * (count - failures),
    }
    if weights:  # a run may have only a teacher
        values["reward_std"] = [float(np.std(rewards, ddof=1)) if len(rewards) > 1 else 0.0]
        values["frac_reward_zero_std"] = [float(not context.has_signal(group))]
    for name, scores in group.scores.items():
        values[f"{'rewards' if name in weights else 'metrics'}/{name}"] = _known(scores)
    return values


def measure_group(group: Group, context: CollectContext) -> None:
    metrics = context.metrics
    source = group.prompt.row.source
    by_name = _values(group, context)
    for scores in group.scores.values():
        metrics.add("missing_rewards", len(scores) - len(_known(scores)), "sum")
    metrics.add("tokens", sum(by_name["completion_length"]), "sum")
    for name, values in by_name.items():
        metrics.add(name, values)
        if source:
            metrics.add(f"{source}/{name}", values)
    if source:
        metrics.add(f"{source}/prompts", 1, "sum")


def measure_episodes(episodes: list[Episode], group: Group, has_agent: bool, metrics: Metrics) -> None:
    for episode in episodes:
        metrics.add("episode/turns", len(episode.turns))
        for name in ("tool_calls", "malformed_calls", "tool_errors", "timeouts"):
            metrics.add(f"episode/{name}", episode.counts[name])
    if has_agent:
        for completion in group.completions:
            metrics.add("episode/failed", completion.error is not None)
            metrics.add("episode/branches", len(completion.branches))


def measure_calls(calls: list[Call], groups: list[Group], context: CollectContext) -> None:
    """Counts retries and failures, and logs what rewards gave to `log_metric`: under `custom/` if the name is ours."""
    metrics = context.metrics
    ours = {*BUILT_IN, *(f"{kind}/{name}" for kind in ("rewards", "metrics") for name in context.scorer.names)}
    sources = {group.prompt.row.source for group in groups}

    def is_ours(name: str) -> bool:
        if context.split == "val" and re.fullmatch(r"pass@\d+", name.rpartition("/")[2]):
            return True
        return name in ours or any(name.removeprefix(f"{source}/") in ours for source in sources)

    for call in calls:
        metrics.add("retried_rewards", call.retries, "sum")
        metrics.add("failed_rewards", call.failure is not None, "sum")
        if call.failure is None:
            for name, values in call.metrics:
                metrics.add(f"custom/{name}" if is_ours(name) else name, values)


def measure_usage(usage: Usage, metrics: Metrics) -> None:
    if usage.steps:
        metrics.add("decoding/steps", usage.steps, "sum")
        metrics.add("decoding/fill", usage.row_passes / usage.places, weight=usage.places)
        metrics.add("decoding/tokens_per_pass", usage.tokens / max(1, usage.row_passes), weight=usage.row_passes)
        metrics.add("time/tail", usage.tail_seconds, "sum")
