"""What a loss sees, and the built-in objectives: each is a loss for every token, and a way to average it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_grpo.errors import require

# Clamp before exp: an infinite ratio would put NaN in the gradient even where it is clipped away.
MAX_LOG_RATIO = 20.0
Loss = Any  # a `GRPOLoss`, which imports this file


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


@dataclass(frozen=True, slots=True)
class Tokens:
    """The tokens with loss of some whole completions, end to end. Padding and masked tokens are never among them.

    Under top-k, top-p or min-p, the policy's and the sampler's log-probs are those of the filtered distribution.
    """

    logprobs: Tensor  # [tokens], the policy's, with gradient
    old_logprobs: Tensor  # [tokens], the policy's as this step began
    advantages: Tensor  # [tokens]
    entropy: Tensor  # [tokens], with gradient
    sequence: Tensor  # [tokens], which completion each belongs to
    lengths: Tensor  # [completions], how many tokens with loss each has
    ref_logprobs: Tensor | None = None  # [tokens], when beta > 0
    sampler_logprobs: Tensor | None = None  # [tokens], when they may differ from `old_logprobs`
    selected: Tensor | None = None  # [tokens], bool, when only the highest-entropy tokens are trained
    teacher_logprobs: Tensor | None = None  # [tokens], with a teacher, whose term is in `advantages` already
    unfiltered_logprobs: Tensor | None = None  # [tokens], under a filter: `logprobs` without it
    old_unfiltered_logprobs: Tensor | None = None  # [tokens], likewise

    @property
    def unfiltered(self) -> "Tokens":
        """With the log-probs of the whole distribution, which the reference and the teacher are compared with."""
        if self.unfiltered_logprobs is None or self.old_unfiltered_logprobs is None:
            return self
        return replace(self, logprobs=self.unfiltered_logprobs, old_logprobs=self.old_unfiltered_logprobs)

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.old_logprobs

    def sequence_sum(self, values: Tensor) -> Tensor:
        """[tokens]: at each token, the sum over its completion."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.sequence, values)[self.sequence]

    def sequence_mean(self, values: Tensor) -> Tensor:
        return self.sequence_sum(values) / self.lengths[self.sequence]


@dataclass(frozen=True, slots=True)
class Totals:
    """The counts of one whole update, over all ranks, whether or not a completion is computed."""

    sequences: int
    tokens: int
    selected_tokens: int
    rank_tokens: int  # this rank's tokens, times the number of ranks that have any
    max_new_tokens: int


def _all_tokens(_: Tokens, totals: Totals) -> int:
    return totals.tokens


def _each_sequence(tokens: Tokens, totals: Totals) -> Tensor:
    return tokens.lengths[tokens.sequence] * totals.sequences


@dataclass(frozen=True)
class Surrogate:
    """PPO's clipped objective. Each of the others overrides what it does differently."""

    denominator: Callable[[Tokens, Totals], Tensor | int] = _all_tokens
    couples_tokens = False  # a token's loss depends on the other tokens of its completion
    corrects_sampler = False  # its loss holds the correction, so nothing is multiplied in afterwards
    has_sampler_weights = True
    has_cap = False  # `epsilon_high` is a cap on the ratio, with a default of its own

    def __call__(self, loss: Loss, tokens: Tokens) -> Tensor:
        ratio = loss.ratio(tokens)
        inside = ratio.clamp(1 - loss.epsilon, 1 + loss.upper_epsilon)
        if loss.delta is not None:
            ratio = ratio.clamp(max=loss.delta)
        return -torch.min(ratio * tokens.advantages, inside * tokens.advantages)

    def is_clipped(self, loss: Loss, tokens: Tokens) -> Tensor:
        """[tokens]: the mean is logged as `clip_ratio`."""
        ratio = loss.ratio(tokens)
        too_low = (ratio < 1 - loss.epsilon) & (tokens.advantages < 0)
        return torch.where(tokens.advantages > 0, ratio > 1 + loss.upper_epsilon, too_low)

    def check(self, loss: Loss) -> None:
        """Refuses the settings that this objective cannot work with."""


class CISPO(Surrogate):
    """Clips the weight, not the update, so no token loses its gradient. As in TRL, the cap is `epsilon_high` itself."""

    has_cap = True

    def __call__(self, loss: Loss, tokens: Tokens) -> Tensor:
        return -loss.ratio(tokens).clamp(max=loss.upper_epsilon).detach() * tokens.advantages * tokens.logprobs

    def is_clipped(self, loss: Loss, tokens: Tokens) -> Tensor:
        return (tokens.advantages > 0) & (loss.ratio(tokens) > loss.upper_epsilon)

    def check(self, loss: Loss) -> None:
        no_weight = "cispo caps each token's weight at epsilon_high, so at 0 nothing is learnt. Raise it, or drop it."
        require(loss.epsilon_high != 0, no_weight)


class SAPO(Surrogate):
    """A smooth gate in place of the clip."""

    def __call__(self, loss: Loss, tokens: Tokens) -> Tensor:
        sharpness = torch.where(tokens.advantages > 0, loss.sapo_temperature_pos, loss.sapo_temperature_neg)
        return -torch.sigmoid(sharpness * (loss.ratio(tokens) - 1)) * 4 / sharpness * tokens.advantages


class VESPO(Surrogate):
    """Weights a completion by a gamma kernel of its whole importance ratio, the sampler's part included."""

    couples_tokens = True
    corrects_sampler = True

    def __call__(self, loss: Loss, tokens: Tokens) -> Tensor:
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


class DPPO(Surrogate):
    """The binary total-variation form of arXiv:2602.04879. Its one ratio spans both the lag and the update."""

    has_sampler_weights = False  # its ratio is already against the sampler

    def __call__(self, loss: Loss, tokens: Tokens) -> Tensor:
        ratio = bounded_exp(tokens.logprobs - self._drawn_by(loss, tokens))
        if loss.delta is not None:
            ratio = ratio.clamp(max=loss.delta)
        return -ratio * tokens.advantages * ~self.is_clipped(loss, tokens)

    def is_clipped(self, loss: Loss, tokens: Tokens) -> Tensor:
        """Whether the probability is past its limit from the sampler's, on the side that the advantage pushes."""
        moved = tokens.logprobs.detach().exp() - self._drawn_by(loss, tokens).exp()
        too_low = (moved < -loss.epsilon) & (tokens.advantages < 0)
        return torch.where(tokens.advantages > 0, moved > loss.upper_epsilon, too_low)

    def check(self, loss: Loss) -> None:
        by_token = "dppo compares each token with the sampler. Set importance_sampling_level to token."
        require(loss.importance_sampling_level == "token", by_token)

    def _drawn_by(self, loss: Loss, tokens: Tokens) -> Tensor:
        if loss.vllm_importance_sampling_correction and tokens.sampler_logprobs is not None:
            return tokens.sampler_logprobs
        return tokens.old_logprobs


OBJECTIVES = {
    "grpo": Surrogate(_each_sequence),
    "bnpo": Surrogate(lambda _, totals: totals.rank_tokens),
    "dapo": Surrogate(),
    "dr_grpo": Surrogate(lambda _, totals: totals.sequences * totals.max_new_tokens),
    "luspo": Surrogate(lambda _, totals: totals.sequences),
    "cispo": CISPO(),
    "sapo": SAPO(_each_sequence),
    "vespo": VESPO(),
    "dppo": DPPO(),
}
