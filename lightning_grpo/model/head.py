"""Three ways from a forward pass to log-probs: tiles of the weight, the head on chunks, the model's own logits."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_grpo.model.dtypes import in_float32
from lightning_grpo.model.hidden_states import HiddenStateHook
from lightning_grpo.ops.filters import KeptSet, find_kept
from lightning_grpo.ops.float32_logits import Float32Logits
from lightning_grpo.ops.tiles import LOG_FLOOR, TokenScores, Transform, token_logprobs
from lightning_grpo.records import Kept

Tile = tuple[int, int]
MAX_SEARCHED_TOKENS = 256  # whose logits exist at once while their kept sets are found


def _tokens_per_chunk(tile: Tile) -> int:
    """Whole rows of logits are far wider than a tile, so fewer go together."""
    return max(1, tile[0] // 8)


def _chunks(tokens: int, tile: Tile) -> list[slice]:
    size = _tokens_per_chunk(tile)
    return [slice(start, start + size) for start in range(0, max(tokens, 1), size)]


def _dense_scores(logits: Tensor, targets: Tensor, kept: KeptSet | None, rows: slice) -> Tensor:
    """The log-probs and the entropy of these rows, and with `kept` the log-probs within it: [2 or 3, rows]."""
    column = targets[rows, None]
    logprobs = logits.log_softmax(-1)
    scores = [logprobs.gather(1, column)[:, 0], -(logprobs.exp() * logprobs.clamp(min=LOG_FLOOR)).sum(-1)]
    if kept is not None:
        is_kept = kept.part(rows).above_floor(logits).scatter_(1, column, True)
        scores.append(logits.masked_fill(~is_kept, -math.inf).log_softmax(-1).gather(1, column)[:, 0])
    return torch.stack(scores)


def _named(scores: Tensor, entropy: bool) -> TokenScores:
    logprobs, entropies, *filtered = scores
    if filtered:
        return TokenScores(filtered[0], entropies if entropy else None, logprobs)
    return TokenScores(logprobs, entropies if entropy else None)


class _ChunkedSoftmax(torch.autograd.Function):
    """Scores rows of existing logits, with one chunk at a time in float32 and one buffer for their gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, indices: Tensor, score: Callable[[Tensor, slice], Tensor], chunks: list[slice]
    ) -> Tensor:
        ctx.save_for_backward(logits, indices)
        ctx.score = score
        ctx.chunks = chunks
        return torch.cat([score(logits[indices[rows]], rows) for rows in chunks], 1)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        logits, indices = ctx.saved_tensors
        gradient = torch.zeros_like(logits)
        for rows in ctx.chunks:
            with torch.enable_grad():
                part = logits[indices[rows]].detach().requires_grad_()
                scores = ctx.score(part, rows)
            gradient.index_add_(0, indices[rows], torch.autograd.grad(scores, part, incoming[:, rows])[0])
        return gradient, None, None, None


class Head:
    """The head that suits any model: its own logits are the states, and only the temperature is applied."""

    name = "logits"
    hook: HiddenStateHook | None = None  # without one, the states are the model's output

    def logits(self, states: Tensor, temperature: float) -> Tensor:
        """[tokens, vocabulary] in float32, for the few tokens of a sampling step."""
        return Transform(temperature=temperature)(states.float())

    def _width(self, states: Tensor) -> int:
        return states.shape[1]

    def kept_set(
        self, states: Tensor, indices: Tensor, targets: Tensor, temperature: float, kept: Kept, tile: Tile
    ) -> KeptSet:
        """The entries that the sampler drew each of `targets` from, among the logits of `states[indices]`."""

        def logits_of(rows: Tensor) -> Tensor:
            return self.logits(states[indices[rows]], temperature)

        chunk = min(_tokens_per_chunk(tile), MAX_SEARCHED_TOKENS)
        return find_kept(logits_of, targets, kept.counts, kept.rule, self._width(states), chunk)

    def logprobs(
        self,
        states: Tensor,
        indices: Tensor,
        targets: Tensor,
        temperature: float,
        entropy: bool,
        tile: Tile,
        kept: KeptSet | None = None,
    ) -> TokenScores:
        """Scores `targets` from `states[indices]`."""

        def score(logits: Tensor, rows: slice) -> Tensor:
            return _dense_scores(self.logits(logits, temperature), targets, kept, rows)

        return _named(_ChunkedSoftmax.apply(states, indices, score, _chunks(len(targets), tile)), entropy)


@dataclass
class ModuleHead(Head):
    """Calls the head, whatever it is, on checkpointed chunks of hidden states."""

    module: Any  # whatever the model has as its output embeddings
    transform: Transform
    vocabulary: int  # some models drop padded entries after the head
    float32: bool = False  # its factors too, under any precision
    name = "module"
    tokens_passed_on = 1  # quantised kernels reject an empty input

    def __post_init__(self) -> None:
        self.hook = HiddenStateHook(self.module, self.tokens_passed_on)

    def logits(self, states: Tensor, temperature: float) -> Tensor:
        if self.float32:
            output = in_float32(self.module, states[None])
        else:
            with Float32Logits(self.vocabulary):
                output = self.module(states[None])
        return replace(self.transform, temperature=temperature)(output[0, :, : self.vocabulary].float())

    def _width(self, states: Tensor) -> int:
        return self.vocabulary

    def logprobs(
        self,
        states: Tensor,
        indices: Tensor,
        targets: Tensor,
        temperature: float,
        entropy: bool,
        tile: Tile,
        kept: KeptSet | None = None,
    ) -> TokenScores:
        def score(hidden: Tensor, rows: slice) -> Tensor:
            return _dense_scores(self.logits(hidden, temperature), targets, kept, rows)

        pairs = zip(states[indices].split(_tokens_per_chunk(tile)), _chunks(len(targets), tile), strict=True)
        return _named(torch.cat([checkpoint(score, *pair, use_reentrant=False) for pair in pairs], 1), entropy)


@dataclass
class FusedHead(ModuleHead):
    """Reads a plain `nn.Linear`'s weight tile by tile."""

    compile: bool = False
    may_switch_precision: bool = True  # as in `token_logprobs`
    name = "fused"
    tokens_passed_on = 0

    def logprobs(
        self,
        states: Tensor,
        indices: Tensor,
        targets: Tensor,
        temperature: float,
        entropy: bool,
        tile: Tile,
        kept: KeptSet | None = None,
    ) -> TokenScores:
        weight = self.module.weight
        bias = self.module.bias
        if len(weight) > self.vocabulary:
            weight = weight[: self.vocabulary]
            bias = None if bias is None else bias[: self.vocabulary]
        return token_logprobs(
            states[indices],
            weight,
            targets,
            entropy=entropy,
            bias=bias,
            tile=tile,
            dtype=torch.float32 if self.float32 else None,
            compile=self.compile,
            kept=kept,
            may_switch_precision=self.may_switch_precision,
            **asdict(replace(self.transform, temperature=temperature)),
        )
