"""Draws the next token of each unfinished completion."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_grpo.errors import NonFiniteError
from lightning_grpo.rollout.base import Request, RolloutContext
from lightning_grpo.rollout.sampling import Sampling


@dataclass(slots=True, eq=False)
class Draft:
    """A completion in the making. With a generator of its own, it does not depend on which others share its batch."""

    request: Request
    generator: random.Random
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False

    @property
    def done(self) -> bool:
        return self.stopped or len(self.ids) >= self.request.max_new_tokens


# Extends each draft by one token, from its row of logits.
Pick = Callable[[list[Draft], Tensor], None]


def _filter(probs: Tensor, sampling: Sampling) -> None:
    """Zeroes what top-k, top-p and min-p leave out, in that order."""
    if sampling.top_k or (sampling.top_p or 1) < 1:
        ranked = probs.topk(min(sampling.top_k or probs.shape[1], probs.shape[1])).values
        before = ranked.cumsum(1) - ranked
        kept = (before < (sampling.top_p or 1) * ranked.sum(1, keepdim=True)).sum(1, keepdim=True)
        probs.masked_fill_(probs < ranked.gather(1, (kept - 1).clamp(min=0)), 0)
    if sampling.min_p:
        probs.masked_fill_(probs < sampling.min_p * probs.amax(1, keepdim=True), 0)


class Sampler:
    def __init__(self, sampling: Sampling, context: RolloutContext) -> None:
        self.sampling, self.context = sampling, context
        self.stop_ids = context.stop_ids | set(sampling.stop_token_ids or ())
        self.stop_strings = sampling.stop_strings
        # A token has at least one byte, so this many hold any stop string that the last of them completes.
        self.tail = max((len(stop.encode()) for stop in self.stop_strings), default=0) + 2
        self.banned: Tensor | None = None

    def __call__(self, drafts: list[Draft], logits: Tensor) -> None:
        temperature = self.sampling.temperature
        logprobs = (logits if temperature in (0, 1) else logits / temperature).log_softmax(1)
        if self.banned is None:
            banned = [token for token in self.context.banned_ids if token < logits.shape[1]]
            self.banned = torch.tensor(banned, dtype=torch.long, device=logits.device)
        probs = logprobs.index_fill(1, self.banned, -math.inf).softmax(1) if len(self.banned) else logprobs.exp()
        if temperature == 0:
            tokens = probs.argmax(1, keepdim=True)
        else:
            _filter(probs, self.sampling)
            tokens = self._draw(probs, [draft.generator.random() for draft in drafts])
        # The step's one wait for the device: finished rows can leave the batch only once the host knows of them.
        for draft, (token, logprob) in zip(
            drafts, torch.cat([tokens, logprobs.gather(1, tokens)], 1).tolist(), strict=True
        ):
            if not math.isfinite(logprob):
                raise NonFiniteError(f"The model's logits are not finite for {draft.request.prompt.row.where}.")
            draft.ids.append(int(token))
            draft.logprobs.append(logprob)
            draft.stopped = draft.ids[-1] in self.stop_ids or self._ends_in_stop_string(draft)
        self.context.progress(len(drafts))

    @staticmethod
    def _draw(probs: Tensor, uniforms: list[float]) -> Tensor:
        """Inverts the cumulative distribution: one random number a row, where `multinomial` draws one a token."""
        cumulative = probs.cumsum(1)
        # Kept below 1 in float32 too, or the search would run off the end.
        points = torch.tensor(uniforms, device=probs.device)[:, None] * (1 - 2**-22) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, points, right=True).clamp_(max=probs.shape[1] - 1)
        # A parallel sum may step by rounding at a token that was ruled out.
        return torch.where(probs.gather(1, tokens) > 0, tokens, probs.max(1, keepdim=True).indices)

    def _ends_in_stop_string(self, draft: Draft) -> bool:
        if not self.stop_strings:
            return False
        text = self.context.tokenizer.decode(draft.ids[-self.tail :])
        return any(stop in text for stop in self.stop_strings)
