"""What a loss sees."""

from dataclasses import dataclass, replace

from torch import Tensor

# Clamp before exp: an infinite ratio would put NaN in the gradient even where it is clipped away.
MAX_LOG_RATIO = 20.0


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
