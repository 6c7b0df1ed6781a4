"""From rewards to advantages. A completion with no reward is in no statistic, and its advantage is 0."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import require
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.records import Branch, Completion, Filter, Group, Kept, MiniBatch, Prompt, Routes, Sample

Values = NDArray[np.float64]

EPSILON = 1e-4


def _spread(values: Values) -> float:
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1)) if len(known) > 1 else 0.0


def _centred(values: Values, leave_one_out: bool = False) -> Values:
    known = values[~np.isnan(values)]
    if len(known) == 0 or known.min() == known.max():  # exactly zero, whatever the mean rounds to
        return values * 0
    return (values - known.mean()) * (len(known) / (len(known) - 1) if leave_one_out else 1)


def weighted_sum(scores: Mapping[str, Sequence[float] | Values], weights: Mapping[str, float]) -> Values:
    """A reward that does not apply adds nothing. Where none applies, the sum is NaN."""
    table = np.array([np.asarray(scores[name]) * weight for name, weight in weights.items()])
    return np.where(np.isnan(table).all(0), np.nan, np.nansum(table, 0))


def failed_completions(group: Group, weights: Mapping[str, float]) -> list[int]:
    """The completions, of those still in the group, on which a reward that counts has failed."""
    failed = {index for name, weight in weights.items() if weight for index in group.failed.get(name, ())}
    return [index for index in sorted(failed) if group.completions[index].error is None]


def _scores_with_overruns(group: Group, weights: Mapping[str, float]) -> dict[str, Values]:
    """An episode that overran gets no credit from any reward, and each reward's heaviest penalty in the group.

    Where no episode finished, they keep the scores that they have, and get 0 for the rest.
    """
    scores = {name: np.array(group.scores[name], float) for name in weights}
    kept = np.array([completion.error is None for completion in group.completions])
    overran = kept & [completion.overran for completion in group.completions]
    for name, values in scores.items():
        known = np.nan_to_num(values)
        worst = known.min(initial=0) if weights[name] >= 0 else known.max(initial=0)
        values[overran] = worst if (kept & ~overran).any() else known[overran]
    return scores


def _failures_last(values: Values, failed: list[int]) -> Values:
    """All failures share the group's lowest value, so that none can lie above the mean."""
    ranked = values.copy()
    ranked[failed] = np.fmin.reduce(values)
    return ranked


def rewards_of(group: Group, weights: Mapping[str, float]) -> list[float]:
    """Each completion's reward: its weighted scores, with overruns and failures ranked last."""
    if not weights:
        return [np.nan] * len(group.completions)
    sums = weighted_sum(_scores_with_overruns(group, weights), weights)
    return _failures_last(sums, failed_completions(group, weights)).tolist()


def _relative(group: Group, loss: GRPOLoss, weights: Mapping[str, float]) -> Values:
    if loss.multi_objective_aggregation == "sum_then_normalize" or not weights:
        return _centred(np.array(group.rewards), loss.leave_one_out)
    normalised = {
        name: _centred(values, loss.leave_one_out) / (_spread(values) + EPSILON)
        for name, values in _scores_with_overruns(group, weights).items()
    }
    sums = weighted_sum(normalised, weights)
    failed = failed_completions(group, weights)
    return _centred(_failures_last(sums, failed)) if failed else sums


def has_signal(group: Group, loss: GRPOLoss, weights: Mapping[str, float]) -> bool:
    return bool(np.nan_to_num(_relative(group, loss, weights)).any())


def attach_advantages(groups: list[Group], loss: GRPOLoss, weights: Mapping[str, float], ranks: Ranks) -> None:
    """All ranks must call it: a batch is every rank's groups."""

    def batch_spread(parts: list[Values]) -> float:
        return _spread(np.concatenate([np.empty(0), *(part for some in ranks.gather(parts) for part in some)]))

    relative = [_relative(group, loss, weights) for group in groups]
    rewards = [np.array(group.rewards) for group in groups]
    if loss.multi_objective_aggregation == "normalize_then_sum":  # each group's mean, and so the batch's, is 0
        scales = [batch_spread(relative) + EPSILON] * len(groups)
    elif loss.scale_rewards == "batch":
        scales = [batch_spread(rewards) + EPSILON] * len(groups)
    else:
        scales = [_spread(values) + EPSILON if loss.scale_rewards == "group" else 1.0 for values in rewards]
    for group, values, scale in zip(groups, relative, scales, strict=True):
        group.advantages = np.nan_to_num(values / scale).tolist()


def _by_token(given: Any, completion: Completion, whose: str) -> Values:
    values = np.asarray(given.tolist() if isinstance(given, Tensor) else given, float)
    mask = np.array(completion.loss_mask, bool)
    counts = f"Give 1, {len(mask)} for its ids, or {mask.sum()} for those that the model sampled."
    fits = values.shape in ((), mask.shape, (mask.sum(),))
    finite = bool(np.isfinite(values).all())
    require(fits, f"{whose} gave a completion {values.size} advantages. {counts}")
    require(finite, f"{whose} gave an advantage that is not finite. A missing reward is NaN: give it 0.")
    full = np.zeros(len(mask))
    full[mask] = values[mask] if values.shape == mask.shape else values
    return full


def samples_of(group: Group, loss: GRPOLoss, rule: Filter) -> MiniBatch:
    """Each completion's samples, with the loss's own advantages, whose means then replace the group's."""
    given = list(loss.group_advantages(group))
    whose = f"On {group.prompt.row.where}, {type(loss).__name__}.group_advantages"
    require(len(given) == len(group.completions), f"{whose} gave {len(given)} entries. Give one for each completion.")
    episodes = []
    for index, completion in enumerate(group.completions):
        if completion.error is None:
            advantages = _by_token(given[index], completion, whose)
            mean = given[index] if np.ndim(given[index]) == 0 else advantages.sum() / max(1, sum(completion.loss_mask))
            group.advantages[index] = float(mean)
            is_masked = completion.truncated and loss.mask_truncated_completions
            mask = [False] * len(completion.ids) if is_masked else completion.loss_mask
            episodes.append(_branches(group.prompt, completion, mask, advantages, rule))
    return episodes


def _branches(
    prompt: Prompt, completion: Completion, mask: list[bool], advantages: Values, rule: Filter
) -> list[Sample]:
    by_token = torch.tensor([advantages.tolist(), completion.logprobs], dtype=torch.float32)
    kept = torch.tensor(completion.kept_by_token, dtype=torch.long)
    samples = []
    start = 0
    for place, branch in enumerate(completion.branches or [Branch(prompt, len(completion.ids))]):
        own = slice(start, start + branch.length)
        start += branch.length
        targets = [index for index, has_loss in enumerate(mask[own]) if has_loss]
        sample = Sample(branch.prompt, completion.ids[own], targets, *by_token[:, own][:, targets])
        sample.episode_targets = sum(mask)
        sample.kept = Kept(kept[own][targets], rule)
        sample.routes = Routes.of(branch.prompt, completion.experts[place]) if completion.experts else None
        samples.append(sample)
    return samples
