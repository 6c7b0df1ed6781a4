"""Three ways from a forward pass to log-probs: tiles of the weight, the head on chunks, the model's own logits."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from lightning_grpo.model.dtypes import in_float32
from lightning_grpo.ops.filters import KeptSet, find_kept
from lightning_grpo.ops.matmul import Float32Logits
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.ops.tiles import LOG_FLOOR, TokenScores, Transform, token_logprobs
from lightning_grpo.records import Kept

Tile = tuple[int, int]
MAX_SEARCHED_TOKENS = 256  # whose logits exist at once while their kept sets are found


class HiddenStateHook:
    """Records the head's input, and lets the head itself see next to nothing, so that no logits are computed.

    The model runs its own `forward`, and its output keeps its meaning. So no architecture needs code of its own.
    """

    def __init__(self, head: nn.Module, tokens_passed_on: int) -> None:
        self.head = head
        self.tokens_passed_on = tokens_passed_on
        self._recorded: list[Tensor] | None = None

    def install(self) -> RemovableHandle:
        """Once for a phase. Outside `recording`, the hook does nothing."""
        return self.head.register_forward_pre_hook(self._intercept, prepend=True)

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Around one forward pass. The list then begins with its hidden states, [batch, tokens, size]."""
        recorded: list[Tensor] = []
        with shadow(self, _recorded=recorded):
            yield recorded

    def _intercept(self, head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if self._recorded is None:
            return None
        hidden_states, *others = args
        self._recorded.append(hidden_states)
        return hidden_states.detach()[..., : self.tokens_passed_on, :], *others


@dataclass(frozen=True)
class Targets:
    """The tokens to score, and how."""

    indices: Tensor  # of the states that predict them
    ids: Tensor
    temperature: float
    entropy: bool
    tile: Tile

    def gather(self, states: Tensor) -> Tensor:
        """One state for each target. Plain indexing would sum a shared state's gradients in the threads' order."""
        return torch.nn.functional.embedding(self.indices, states)

    @property
    def chunk(self) -> int:
        """Whole rows of logits are far wider than a tile, so fewer go together."""
        return max(1, self.tile[0] // 8)

    @property
    def chunks(self) -> list[slice]:
        return [slice(start, start + self.chunk) for start in range(0, max(len(self.ids), 1), self.chunk)]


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

    def kept_set(self, states: Tensor, targets: Targets, kept: Kept) -> KeptSet:
        """The entries that the sampler drew each target from."""

        def logits_of(rows: Tensor) -> Tensor:
            return self.logits(states[targets.indices[rows]], targets.temperature)

        chunk = min(targets.chunk, MAX_SEARCHED_TOKENS)
        return find_kept(logits_of, targets.ids, kept.counts, kept.rule, self._width(states), chunk)

    def _dense_scores(self, targets: Targets, kept: KeptSet | None, states: Tensor, rows: slice) -> Tensor:
        """The log-probs and the entropy of these rows, and with `kept` the log-probs within it: [2 or 3, rows]."""
        logits = self.logits(states, targets.temperature)
        column = targets.ids[rows, None]
        logprobs = logits.log_softmax(-1)
        scores = [logprobs.gather(1, column)[:, 0], -(logprobs.exp() * logprobs.clamp(min=LOG_FLOOR)).sum(-1)]
        if kept is not None:
            is_kept = kept.part(rows).above_floor(logits).scatter_(1, column, True)
            scores.append(logits.masked_fill(~is_kept, -math.inf).log_softmax(-1).gather(1, column)[:, 0])
        return torch.stack(scores)

    def logprobs(self, states: Tensor, targets: Targets, kept: KeptSet | None) -> TokenScores:
        score = partial(self._dense_scores, targets, kept)
        return TokenScores.of(targets.entropy, *_ChunkedSoftmax.apply(states, targets.indices, score, targets.chunks))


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

    def logprobs(self, states: Tensor, targets: Targets, kept: KeptSet | None) -> TokenScores:
        pairs = zip(targets.gather(states).split(targets.chunk), targets.chunks, strict=True)
        scores = [checkpoint(self._dense_scores, targets, kept, *pair, use_reentrant=False) for pair in pairs]
        return TokenScores.of(targets.entropy, *torch.cat(scores, 1))


@dataclass
class FusedHead(ModuleHead):
    """Reads a plain `nn.Linear`'s weight tile by tile."""

    compile: bool = False
    may_switch_precision: bool = True  # as in `token_logprobs`
    name = "fused"
    tokens_passed_on = 0

    def logprobs(self, states: Tensor, targets: Targets, kept: KeptSet | None) -> TokenScores:
        weight = self.module.weight
        bias = self.module.bias
        if len(weight) > self.vocabulary:
            weight = weight[: self.vocabulary]
            bias = None if bias is None else bias[: self.vocabulary]
        options = asdict(replace(self.transform, temperature=targets.temperature))
        options |= {"entropy": targets.entropy, "tile": targets.tile, "dtype": torch.float32 if self.float32 else None}
        options |= {"compile": self.compile, "may_switch_precision": self.may_switch_precision}
        return token_logprobs(targets.gather(states), weight, targets.ids, bias=bias, kept=kept, **options)
