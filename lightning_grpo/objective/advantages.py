"""From rewards to advantages. A completion with no reward is in no statistic, and its advantage is 0."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.records import Group, Trajectory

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


def _relative(group: Group, loss: GRPOLoss, weights: Mapping[str, float]) -> Values:
    if loss.multi_objective_aggregation == "sum_then_normalize":
        return _centred(np.array(group.rewards), loss.leave_one_out)
    each = {name: np.array(group.scores[name]) for name in weights}
    return weighted_sum({k: _centred(v, loss.leave_one_out) / (_spread(v) + EPSILON) for k, v in each.items()}, weights)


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


def trajectories_of(group: Group, loss: GRPOLoss) -> Iterator[Trajectory]:
    row, places = group.prompt.row, {prompt: place for place, prompt in enumerate(group.prompts)}
    for c, advantage in zip(group.completions, group.advantages, strict=True):
        if c.error is None:
            mask = [False] * len(c.ids) if c.truncated and loss.mask_truncated_completions else c.loss_mask
            branches = [(places[branch.prompt], branch.length) for branch in c.branches] or [(0, len(c.ids))]
            advantages = [advantage] * len(c.ids)
            yield Trajectory(row.serial, c.ids, mask, c.logprobs, advantages, group.policy_version, branches)
