"""Completions in the making, and the drawing of their next tokens."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_grpo.errors import NonFiniteError
from lightning_grpo.ops.filters import apply_filter
from lightning_grpo.records import UNKNOWN_EXPERT, Completion, Request
from lightning_grpo.rollout.base import RolloutContext, Sampling

DRAWN_FIELDS = 3  # a token, its log-prob, and the ids that the filter kept; float32 holds any id below 2**24


@dataclass(slots=True, eq=False)
class Sequence:
    """It has random numbers of its own, so it does not depend on which others share its batch."""

    request: Request
    next_number: Callable[[], float]  # one for each token
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False
    kept: list[int] = field(default_factory=list)  # how many ids each token was drawn from; 0 without a filter
    # With `replay_routing`: stretches of [tokens, routers, experts per token], for all its tokens but the last.
    experts: list[Tensor] = field(default_factory=list)
    _numbers: list[float] = field(default_factory=list)

    @staticmethod
    def group(request: Request) -> list["Sequence"]:
        return [Sequence(request, random.Random(seed).random) for seed in request.seeds]

    def go_on_from(self, begun: Completion) -> None:
        """Takes over a paused completion."""
        self.ids = list(begun.ids)
        self.logprobs = list(begun.logprobs)
        self.kept = begun.kept_by_token
        self.experts = [experts[:-1] for experts in begun.experts]

    def upcoming(self, count: int) -> list[float]:
        """The numbers of its next tokens. A token's place alone decides its number, so drafts change no token."""
        end = len(self.ids) + count
        self._numbers += [self.next_number() for _ in range(end - len(self._numbers))]
        return self._numbers[len(self.ids) : end]

    @property
    def length(self) -> int:
        """The tokens of the request, and those sampled so far."""
        return len(self.request.prompt.ids) + len(self.request.prefix) + len(self.ids)

    @property
    def tokens_left(self) -> int:
        return 0 if self.stopped else self.request.max_new_tokens - len(self.ids)

    @property
    def done(self) -> bool:
        return self.tokens_left <= 0

    def completion(self) -> Completion:
        completion = Completion(self.ids, self.logprobs, truncated=not self.stopped)
        if any(self.kept):
            completion.kept = self.kept
        if self.experts:
            last = self.experts[0].new_full((1, *self.experts[0].shape[1:]), UNKNOWN_EXPERT)
            completion.experts = [torch.cat([*self.experts, last])]
        return completion


def _invert(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Inverts the cumulative distribution: one random number a row, where `multinomial` draws one a token."""
    cumulative = probs.cumsum(1)
    # Kept below 1 in float32 too, or the search would run off the end.
    points = uniforms[:, None] * (1 - 2**-22) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points, right=True).clamp_(max=probs.shape[1] - 1)
    if probs.is_cpu:
        return tokens
    # A parallel sum may step by rounding at a token that was ruled out.
    return torch.where(probs.gather(1, tokens) > 0, tokens, probs.max(1, keepdim=True).indices)


class Sampler:
    """`draw` and `stops` run on the device and never wait for it. `extend` is the host's side."""

    def __init__(self, sampling: Sampling, context: RolloutContext, fused: bool = False) -> None:
        self.sampling = sampling
        self.context = context
        self.fused = fused
        self._filter = sampling.filter
        self.stop_ids = context.stop_ids | set(sampling.stop_token_ids or ())
        self.stop_strings = sampling.stop_strings
        self._characters: dict[int, frozenset[str]] = {}  # of the tokens drawn so far
        self._device = context.policy.network.device
        self._stop_ids = torch.tensor(sorted(self.stop_ids), dtype=torch.long, device=self._device)
        self._allowed: Tensor | None = None

    def draw(self, logits: Tensor, numbers: Tensor) -> Tensor:
        """[rows, DRAWN_FIELDS], from one uniform number for each row of logits. Without a filter, the count is 0."""
        temperature = self.sampling.temperature
        banned = [token for token in self.context.banned_ids if token < logits.shape[1]]
        if self._allowed is None:  # at the first token, which comes from the prefill
            self._allowed = torch.ones(logits.shape[1], dtype=torch.bool, device=self._device)
            self._allowed[banned] = False
        if self.fused:
            from lightning_grpo.ops import sampling_kernel  # Triton is not everywhere

            return sampling_kernel.sample(logits, self._allowed, numbers, temperature, self._filter)
        logprobs = (logits if temperature in (0, 1) else logits / temperature).log_softmax(1)
        probs = (logprobs.where(self._allowed, -math.inf) if banned else logprobs).softmax(1)
        tokens = self._choose(probs, numbers)
        if self._filter.is_active:
            drawn = (probs.gather(1, tokens)[:, 0] / probs.sum(1)).log()
            kept = torch.linalg.vector_norm(probs, 0, dim=1)  # counts in one pass, with no mask
        else:
            drawn = logprobs.gather(1, tokens)[:, 0]
            kept = torch.zeros_like(drawn)
        return torch.stack([tokens[:, 0].float(), drawn, kept], 1)

    def _choose(self, probs: Tensor, numbers: Tensor) -> Tensor:
        if self.sampling.temperature == 0:
            return probs.argmax(1, keepdim=True)
        apply_filter(probs, self._filter)
        return _invert(probs, numbers)

    def stops(self, tokens: Tensor) -> Tensor:
        return (tokens[..., None] == self._stop_ids).any(-1)

    def extend(self, sequences: list[Sequence], drawn: list[list[list[float]]]) -> None:
        """Gives each sequence what was drawn for it, [tokens, DRAWN_FIELDS], as far as its end.

        The device may have gone on past a stop string.
        """
        count = 0
        for sequence, own in zip(sequences, drawn, strict=True):
            for token, logprob, kept in own:
                if sequence.done:
                    break
                if not math.isfinite(logprob):
                    raise NonFiniteError(f"The model's logits are not finite for {sequence.request.prompt.row.where}.")
                sequence.ids.append(int(token))
                sequence.logprobs.append(logprob)
                sequence.kept.append(int(kept))
                sequence.stopped = sequence.ids[-1] in self.stop_ids or self._ends_in_stop_string(sequence)
                count += 1
        self.context.progress(count)

    def __call__(self, sequences: list[Sequence], logits: Tensor) -> None:
        """Extends each sequence by one token, which waits for the device."""
        numbers = torch.tensor([sequence.upcoming(1)[0] for sequence in sequences], device=self._device)
        self.extend(sequences, self.draw(logits, numbers)[:, None].tolist())

    def _ends_in_stop_string(self, sequence: Sequence) -> bool:
        stops = [*self.stop_strings, *sequence.request.stop]
        if not stops or not self._may_complete(sequence.ids[-1], stops):
            return False
        # A token has at least one byte, so this many hold any stop string that the last of them completes.
        tail = max(len(stop.encode()) for stop in stops) + 2
        text = self.context.tokenizer.decode(sequence.ids[-tail:])
        return any(stop in text for stop in stops)

    def _may_complete(self, token: int, stops: list[str]) -> bool:
        """Only a token with a stop string's last character can, or one with a part of a character."""
        if token not in self._characters:  # twice, since a tokenizer may drop the space that a text begins with
            self._characters[token] = frozenset(self.context.tokenizer.decode([token, token]))
        own = self._characters[token]
        return any(stop[-1] in own or ("\ufffd" in own and not stop[-1].isascii()) for stop in stops)


class ForcedSampler(Sampler):
    """Takes each number for the token itself, which leads a decoder through a known text."""

    def __init__(self, context: RolloutContext) -> None:
        super().__init__(Sampling(), replace(context, stop_ids=frozenset(), progress=lambda tokens: None))

    def _choose(self, probs: Tensor, numbers: Tensor) -> Tensor:
        return numbers.long()[:, None]
