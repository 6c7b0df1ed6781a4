"""The built-in objectives: each is a loss for every token, and a way to average it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_grpo.objective.tokens import MAX_LOG_RATIO, Tokens, Totals, bounded_exp

Loss = Any  # a `GRPOLoss`, which imports this file


def clipped(loss: Loss, tokens: Tokens) -> Tensor:
    ratio = loss.ratio(tokens)
    inside = ratio.clamp(1 - loss.epsilon, 1 + loss.upper_epsilon)
    if loss.delta is not None:
        ratio = ratio.clamp(max=loss.delta)
    return -torch.min(ratio * tokens.advantages, inside * tokens.advantages)


def cispo(loss: Loss, tokens: Tokens) -> Tensor:
    """Clips the weight, not the update, so no token loses its gradient. As in TRL, the cap is `epsilon_high` itself."""
    return -loss.ratio(tokens).clamp(max=loss.upper_epsilon).detach() * tokens.advantages * tokens.logprobs


def sapo(loss: Loss, tokens: Tokens) -> Tensor:
    """A smooth gate in place of the clip."""
    sharpness = torch.where(tokens.advantages > 0, loss.sapo_temperature_pos, loss.sapo_temperature_neg)
    return -torch.sigmoid(sharpness * (loss.ratio(tokens) - 1)) * 4 / sharpness * tokens.advantages


def vespo(loss: Loss, tokens: Tokens) -> Tensor:
    """Weights a completion by a gamma kernel of its whole importance ratio, the sampler's part included."""
    floor = math.log(1e-8)
    steps = tokens.log_ratio.detach().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    kept = torch.ones_like(tokens.advantages)
    if (correction := loss.sampler_weights(tokens)) is not None:
        log_correction = correction.log().clamp(floor, MAX_LOG_RATIO)
        if loss.vllm_importance_sampling_mode.startswith("sequence"):  # each token holds the whole sequence's
            log_correction = log_correction / tokens.lengths[tokens.sequence]
        steps = steps + log_correction
        kept = (correction > 0).float()
    log_weight = tokens.sequence_sum(steps * kept).clamp(floor, MAX_LOG_RATIO)
    shape = torch.where(tokens.advantages >= 0, loss.vespo_k_pos, loss.vespo_k_neg)
    rate = torch.where(tokens.advantages >= 0, loss.vespo_lambda_pos, loss.vespo_lambda_neg).clamp(min=1e-4)
    return -(shape * log_weight + rate * (1 - log_weight.exp())).exp() * kept * tokens.advantages * tokens.logprobs


def _drawn_by(loss: Loss, tokens: Tokens) -> Tensor:
    known = loss.vllm_importance_sampling_correction and tokens.sampler_logprobs is not None
    return tokens.sampler_logprobs if known else tokens.old_logprobs  # type: ignore[return-value]


def moved_too_far(loss: Loss, tokens: Tokens) -> Tensor:
    """[tokens]: whether the probability is past its limit from the sampler's, on the side that the advantage pushes."""
    moved = tokens.logprobs.detach().exp() - _drawn_by(loss, tokens).exp()
    return (tokens.advantages > 0) & (moved > loss.upper_epsilon) | (tokens.advantages < 0) & (moved < -loss.epsilon)


def dppo(loss: Loss, tokens: Tokens) -> Tensor:
    """The binary total-variation form of arXiv:2602.04879. Its one ratio spans both the lag and the update."""
    ratio = bounded_exp(tokens.logprobs - _drawn_by(loss, tokens))
    if loss.delta is not None:
        ratio = ratio.clamp(max=loss.delta)
    return -ratio * tokens.advantages * ~moved_too_far(loss, tokens)


Surrogate = Callable[[Loss, Tokens], Tensor]
Denominator = Callable[[Tokens, Totals], Tensor | int]


def _each_sequence(tokens: Tokens, totals: Totals) -> Tensor:
    return tokens.lengths[tokens.sequence] * totals.sequences


def _all_tokens(_: Tokens, totals: Totals) -> int:
    return totals.tokens


OBJECTIVES: dict[str, tuple[Surrogate, Denominator]] = {
    "grpo": (clipped, _each_sequence),
    "bnpo": (clipped, lambda _, totals: totals.rank_tokens),
    "dapo": (clipped, _all_tokens),
    "dr_grpo": (clipped, lambda _, totals: totals.sequences * totals.max_new_tokens),
    "luspo": (clipped, lambda _, totals: totals.sequences),
    "cispo": (cispo, _all_tokens),
    "sapo": (sapo, _each_sequence),
    "vespo": (vespo, _all_tokens),
    "dppo": (dppo, _all_tokens),
}
