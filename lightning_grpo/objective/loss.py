"""The objective and its settings."""

from abc import ABC
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from torch import Tensor

from lightning_grpo.errors import require, require_choice, require_count, require_flag, require_number
from lightning_grpo.objective.surrogates import OBJECTIVES, Surrogate, Tokens, Totals, bounded_exp
from lightning_grpo.records import Group

_NUMBERS: dict[str, dict[str, Any]] = {
    "beta": {"at_least": 0},
    "epsilon": {"at_least": 0},
    "epsilon_high": {"at_least": 0, "optional": True},
    "entropy_coef": {},  # below 0 it is a penalty
    "top_entropy_quantile": {"above": 0, "at_most": 1},
    "off_policy_mask_threshold": {"at_least": 0, "optional": True},
    "ref_model_mixup_alpha": {"at_least": 0, "at_most": 1},
    "router_aux_loss_coef": {"at_least": 0},
    "sapo_temperature_pos": {"above": 0},
    "sapo_temperature_neg": {"above": 0},
    "vespo_k_pos": {"at_least": 0},
    "vespo_lambda_pos": {"at_least": 0},
    "vespo_k_neg": {"at_least": 0},
    "vespo_lambda_neg": {"at_least": 0},
    "teacher_coef": {"at_least": 0},
    # These bound a ratio, which is 1 where nothing has changed.
    "delta": {"at_least": 1, "optional": True},
    "vllm_importance_sampling_clip_max": {"at_least": 1, "optional": True},
    "vllm_importance_sampling_clip_min": {"at_least": 0, "at_most": 1, "optional": True},
}


@dataclass(eq=False, repr=False)
class GRPOLoss(ABC):
    """Settings have TRL's names. For a new objective, subclass this and override `token_loss` or `group_advantages`.

    Args:
        loss_type: grpo, bnpo, dapo, dr_grpo, cispo, sapo, luspo, vespo or dppo.
        beta: Weight of the KL to the reference. At 0 no reference is kept.
        use_bias_correction_kl: Multiply the KL by the importance ratio, which makes its gradient unbiased.
        epsilon: The ratio is clipped below 1 - epsilon. For dppo, how far a probability may fall.
        epsilon_high: And above 1 + epsilon_high; by default epsilon. For dppo, how far it may rise.
            For cispo, the cap itself; by default 5.
        delta: A cap on the ratio that also holds for negative advantages.
        importance_sampling_level: One ratio for each "token", or its geometric mean over the "sequence".
        scale_rewards: Divide advantages by the standard deviation of the "group", of the "batch", or by "none".
        mask_truncated_completions: Give no loss to completions that were cut off.
        leave_one_out: Compare a completion with the mean of the others in its group.
        multi_objective_aggregation: "sum_then_normalize", or "normalize_then_sum" to normalise each reward alone.
        entropy_coef: Weight of a bonus for the mean entropy.
        top_entropy_quantile: Train on this share of the tokens, those of highest entropy.
        off_policy_mask_threshold: Drop completions of negative advantage whose mean log-prob fell by more than this.
        sync_ref_model: Let the reference follow the policy.
        ref_model_mixup_alpha: The share of the way that it moves.
        ref_model_sync_steps: Steps between its moves.
        router_aux_loss_coef: Weight of a mixture of experts' load-balancing loss.
        sapo_temperature_pos: Sharpness of sapo's gate for positive advantages.
        sapo_temperature_neg: And for negative ones.
        vespo_k_pos: Shape of vespo's kernel for positive advantages.
        vespo_lambda_pos: Its rate.
        vespo_k_neg: Shape for negative advantages.
        vespo_lambda_neg: Its rate.
        vllm_importance_sampling_correction: Weight tokens by the trainer's probability over the engine's.
        vllm_importance_sampling_mode: token_truncate, token_mask, sequence_truncate or sequence_mask.
        vllm_importance_sampling_clip_max: Weights above it are cut to it, or masked.
        vllm_importance_sampling_clip_min: Likewise below.
        teacher_coef: With a teacher, a token's advantage gains this times the teacher's log-prob less the policy's.
    """

    loss_type: str = "dapo"
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    importance_sampling_level: str = "token"
    scale_rewards: str | bool = "group"
    mask_truncated_completions: bool = False
    _: KW_ONLY
    leave_one_out: bool = False
    multi_objective_aggregation: str = "sum_then_normalize"
    entropy_coef: float = 0.0
    top_entropy_quantile: float = 1.0
    off_policy_mask_threshold: float | None = None
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    router_aux_loss_coef: float = 0.0
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "token_truncate"
    vllm_importance_sampling_clip_max: float | None = 2.0
    vllm_importance_sampling_clip_min: float | None = None
    teacher_coef: float = 1.0

    def __post_init__(self) -> None:
        if isinstance(self.scale_rewards, bool):
            self.scale_rewards = "group" if self.scale_rewards else "none"
        self.default_cap = 5.0  # cispo's, without epsilon_high; a resumed run keeps the one that it began with
        choices = {
            "loss_type": tuple(OBJECTIVES),
            "importance_sampling_level": ("token", "sequence"),
            "scale_rewards": ("group", "batch", "none"),
            "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
            "vllm_importance_sampling_mode": ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
        }
        settings = vars(self)
        for name, known in choices.items():
            require_choice(name, settings[name], known)
        for name in (setting.name for setting in fields(GRPOLoss) if setting.type is bool):
            require_flag(name, settings[name])
        for name, bounds in _NUMBERS.items():
            require_number(name, settings[name], **bounds)
        require_count("ref_model_sync_steps", self.ref_model_sync_steps)
        require(self.beta > 0 or not self.sync_ref_model, "sync_ref_model needs a reference. Set beta above 0.")
        self.surrogate.check(self)

    @property
    def surrogate(self) -> Surrogate:
        return OBJECTIVES[self.loss_type]

    @property
    def upper_epsilon(self) -> float:
        if self.epsilon_high is not None:
            return self.epsilon_high
        return self.default_cap if self.surrogate.has_cap else self.epsilon

    @property
    def needs_zero_advantages(self) -> bool:
        """Whether a completion with no advantage can have a gradient. Unless a subclass says no, its own can."""
        changed = any(getattr(type(self), name) is not getattr(GRPOLoss, name) for name in ("token_loss", "__call__"))
        return changed or bool(self.beta or self.entropy_coef or self.router_aux_loss_coef)

    @property
    def couples_tokens(self) -> bool:
        """Whether a token's loss may depend on other tokens of its completion, beyond their number."""
        by_sequence = "sequence" in self.importance_sampling_level + self.vllm_importance_sampling_mode
        masks = self.off_policy_mask_threshold is not None
        return by_sequence or masks or self.surrogate.couples_tokens or type(self) is not GRPOLoss

    def group_advantages(self, group: Group) -> Sequence[Any]:
        """For each completion, a number or one for each of its tokens. `group.advantages` holds the usual ones."""
        return group.advantages

    def ratio(self, tokens: Tokens) -> Tensor:
        """[tokens]: the policy's probability over the old policy's, at `importance_sampling_level`."""
        by_token = self.importance_sampling_level == "token"
        return bounded_exp(tokens.log_ratio if by_token else tokens.sequence_mean(tokens.log_ratio))

    def token_loss(self, tokens: Tokens) -> Tensor:
        """[tokens]: the policy term, before masks, the sampler's correction, the KL and averaging."""
        return self.surrogate(self, tokens)

    def denominator(self, tokens: Tokens, totals: Totals) -> Tensor | int:
        """What each token's loss is divided by. It counts the whole update, never a micro-batch."""
        return self.surrogate.denominator(tokens, totals)

    def _raw_sampler_weights(self, tokens: Tokens) -> Tensor | None:
        is_wanted = self.vllm_importance_sampling_correction and self.surrogate.has_sampler_weights
        if tokens.sampler_logprobs is None or not is_wanted:
            return None
        log_ratio = tokens.old_logprobs - tokens.sampler_logprobs
        by_token = self.vllm_importance_sampling_mode.startswith("token")
        return bounded_exp(log_ratio if by_token else tokens.sequence_sum(log_ratio))

    def sampler_weights(self, tokens: Tokens) -> Tensor | None:
        """[tokens]: the correction for a sampler whose probabilities differ from the trainer's. dppo has its own."""
        if (raw := self._raw_sampler_weights(tokens)) is None:
            return None
        cut = raw.clamp(self.vllm_importance_sampling_clip_min or 0.0, self.vllm_importance_sampling_clip_max)
        return cut if self.vllm_importance_sampling_mode.endswith("truncate") else raw * (cut == raw)

    def __call__(self, tokens: Tokens, totals: Totals) -> Tensor:
        """These completions' share of the update's loss."""
        loss = self.token_loss(tokens)
        wrong = f"{type(self).__name__}.token_loss must return one value a token, not {tuple(loss.shape)}."
        require(loss.shape == tokens.logprobs.shape, wrong)
        if self.off_policy_mask_threshold is not None:
            source = tokens.old_logprobs if tokens.sampler_logprobs is None else tokens.sampler_logprobs
            drift = tokens.sequence_mean(source - tokens.logprobs.detach())
            loss = loss * ((tokens.advantages >= 0) | (drift <= self.off_policy_mask_threshold))
        if tokens.selected is not None:
            loss = loss * tokens.selected
        if not self.surrogate.corrects_sampler and (weights := self.sampler_weights(tokens)) is not None:
            loss = loss * weights
        if self.beta:
            loss = loss + self.beta * self.kl(tokens)
        total = (loss / self.denominator(tokens, totals)).sum()
        if self.entropy_coef:
            entropy = tokens.entropy if tokens.selected is None else tokens.entropy * tokens.selected
            total = total - self.entropy_coef * entropy.sum() / max(totals.selected_tokens, 1)
        return total

    def kl(self, tokens: Tokens) -> Tensor:
        """[tokens]: the k3 estimate of the KL from the reference."""
        tokens = tokens.unfiltered
        assert tokens.ref_logprobs is not None
        log_ratio = tokens.ref_logprobs - tokens.logprobs
        k3 = bounded_exp(log_ratio) - log_ratio - 1
        return k3 * bounded_exp(tokens.log_ratio) if self.use_bias_correction_kl else k3

    def statistics(self, tokens: Tokens) -> Iterator[tuple[str, Tensor]]:
        """Values for each token, whose means are logged."""
        yield "entropy", tokens.entropy
        if tokens.ref_logprobs is not None:
            yield "kl", self.kl(tokens)
        if tokens.teacher_logprobs is not None:
            yield "teacher_kl", tokens.unfiltered.old_logprobs - tokens.teacher_logprobs
        yield "clip_ratio", self.surrogate.is_clipped(self, tokens)
        if (weights := self.sampler_weights(tokens)) is not None:
            yield "sampler/weight", weights
            yield "sampler/capped", weights.ne(self._raw_sampler_weights(tokens))  # type: ignore[arg-type]
