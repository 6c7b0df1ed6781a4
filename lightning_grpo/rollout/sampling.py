"""How completions are drawn."""

import math
from dataclasses import dataclass

from lightning_grpo.errors import require, require_counts


@dataclass(frozen=True)
class Sampling:
    """Only the stop tokens come from the model's own generation config.

    Args:
        num_generations: Completions for each prompt.
        max_new_tokens: The longest completion, tool output included.
        temperature: Also divides the logits in training. 0 is greedy, for validation only.
        top_p: Sample among the likeliest tokens that together have this probability.
        top_k: Sample among this many tokens; 0 is all.
        min_p: Leave out tokens less likely than this share of the likeliest.
        stop: Strings that end a completion. They stay in it.
        stop_token_ids: Tokens that end one, besides the model's and the tokenizer's.
    """

    num_generations: int = 8
    max_new_tokens: int = 512
    temperature: float = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = None
    stop: list[str] | str | None = None
    stop_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        require_counts(num_generations=self.num_generations, max_new_tokens=self.max_new_tokens)
        require_counts(0, top_k=self.top_k)
        require(0 <= self.temperature < math.inf, f"temperature={self.temperature} must be 0 or more.")
        require(self.top_p is None or 0 < self.top_p <= 1, f"top_p={self.top_p} must be above 0 and at most 1.")
        require(0 <= (self.min_p or 0) <= 1, f"min_p={self.min_p} must lie between 0 and 1.")
        require(all(isinstance(s, str) and s for s in self.stop_strings), f"stop={self.stop!r} must be non-empty text.")

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    @property
    def is_filtered(self) -> bool:
        return bool(self.top_k or self.min_p or (self.top_p or 1) < 1)
