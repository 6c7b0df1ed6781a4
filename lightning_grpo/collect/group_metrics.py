"""What is logged of a scored group: over all rows, and again under the name of its source."""

import math

import numpy as np

from lightning_grpo.metrics import Metrics
from lightning_grpo.objective.advantages import failed_completions, has_signal
from lightning_grpo.plugin.callback import Arguments
from lightning_grpo.records import Group
from lightning_grpo.rewards.scorer import Scorer


def pass_at_k(total: int, right: int, k: int) -> float:
    """The chance that k of these completions, drawn without replacement, include a right one."""
    return 1 - math.comb(total - right, k) / math.comb(total, k)


def _known(values: list[float]) -> list[float]:
    return [value for value in values if not math.isnan(value)]


def _judged(group: Group, scorer: Scorer) -> list[float]:
    """The scores that count for pass@k: of the reward that was named, or of the first that applies to this row."""
    names = [scorer.pass_at_k_reward] if scorer.pass_at_k_reward else scorer.weights
    kept = [index for index, completion in enumerate(group.completions) if completion.error is None]
    overran = {index for index in kept if group.completions[index].overran}
    for name in names:
        wrong = overran.union(group.failed.get(name, ()))
        scores = [0.0 if index in wrong else group.scores[name][index] for index in kept]
        if _known(group.scores[name]) or name in group.failed:
            return _known(scores)
    return [0.0] * len(overran)


def measure_group(group: Group, args: Arguments, stage: str, metrics: Metrics) -> None:
    weights = args.scorer.weights
    source = group.prompt.row.source
    rewards = _known(group.rewards)
    kept = [completion for completion in group.completions if completion.error is None]
    failures = len(group.completions) - len(kept) + len(failed_completions(group, weights))
    means = {
        "reward": rewards,
        "reward_std": [float(np.std(rewards, ddof=1)) if len(rewards) > 1 else 0.0],
        "frac_reward_zero_std": [float(not has_signal(group, args.loss, weights))],
        "completion_length": [float(sum(completion.loss_mask)) for completion in kept],
        "truncated": [float(completion.truncated) for completion in kept],
        "failed_share": [1.0] * failures + [0.0] * (len(group.completions) - failures),
    }
    if not weights:  # only a teacher
        del means["reward_std"], means["frac_reward_zero_std"]
    for name, values in group.scores.items():
        means[f"{'rewards' if name in weights else 'metrics'}/{name}"] = _known(values)
        metrics.add("missing_rewards", len(values) - len(_known(values)), "sum")
    if stage == "val" and (judged := _judged(group, args.scorer)):
        for k in {(count := len(group.completions)), *(2**n for n in range(count.bit_length()))}:
            means[f"pass@{k}"] = [pass_at_k(len(judged), sum(v >= 1 for v in judged), min(k, len(judged)))]
    metrics.add("tokens", sum(means["completion_length"]), "sum")
    for prefix in ["", f"{source}/"] if source else [""]:
        for name, values in means.items():
            if values:
                metrics.add(prefix + name, float(np.mean(values)), weight=len(values))
    if source:
        metrics.add(f"{source}/prompts", 1, "sum")
