"""Three ways from a forward pass to log-probs: tiles of the weight, the head on chunks, the model's own logits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_grpo.ops.tiles import LOG_FLOOR, TokenScores, Transform, token_logprobs

Tile = tuple[int, int]


def _rows_per_chunk(tile: Tile) -> int:
    """Whole rows of logits are far wider than a tile, so fewer go together."""
    return max(1, tile[0] // 8)


def _dense_scores(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = logits.log_softmax(-1)
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs.clamp(min=LOG_FLOOR)).sum(-1)


class _ChunkedSoftmax(torch.autograd.Function):
    """Scores rows of existing logits, with one chunk at a time in float32 and one buffer for their gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor, transform: Transform, chunk: int
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, rows, targets)
        ctx.transform, ctx.chunk = transform, chunk
        pairs = zip(rows.split(chunk), targets.split(chunk), strict=True)
        logprobs, entropy = zip(*(_dense_scores(transform(logits[r].float()), t) for r, t in pairs), strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        logits, rows, targets = ctx.saved_tensors
        gradient = torch.zeros_like(logits)
        for r, t, *weights in zip(*(value.split(ctx.chunk) for value in (rows, targets, *incoming)), strict=True):
            with torch.enable_grad():
                part = logits[r].detach().requires_grad_()
                scores = _dense_scores(ctx.transform(part.float()), t)
            gradient.index_add_(0, r, torch.autograd.grad(scores, part, weights)[0])
        return gradient, None, None, None, None


class Head:
    """The floor, right for any model: its own logits are the states, and only the temperature is applied."""

    name = "logits"

    def capture(self) -> AbstractContextManager[list[Tensor] | None]:
        """Around a forward pass: collects the states, where they are not the model's output."""
        return nullcontext()

    def logits(self, states: Tensor, temperature: float) -> Tensor:
        """[rows, vocabulary] in float32, for the few rows of a sampling step."""
        return Transform(temperature=temperature)(states.float())

    def score(
        self, states: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: bool, tile: Tile
    ) -> TokenScores:
        """Scores `targets` from `states[rows]`."""
        transform = Transform(temperature=temperature)
        logprobs, entropies = _ChunkedSoftmax.apply(states, rows, targets, transform, _rows_per_chunk(tile))
        return TokenScores(logprobs, entropies if entropy else None)


@dataclass
class ModuleHead(Head):
    """Calls the head, whatever it is, on checkpointed chunks of hidden states."""

    module: Any
    transform: Transform
    vocabulary: int  # some models drop padded entries after the head
    name = "module"

    @contextmanager
    def capture(self) -> Iterator[list[Tensor]]:
        seen: list[Tensor] = []

        def take(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            seen.append(args[0])
            return (args[0].detach()[..., : self._rows_left, :], *args[1:])

        with self.module.register_forward_pre_hook(take, prepend=True):
            yield seen

    @property
    def _rows_left(self) -> int:
        return 1  # quantised kernels reject an empty input

    def logits(self, states: Tensor, temperature: float) -> Tensor:
        return replace(self.transform, temperature=temperature)(
            self.module(states[None])[0, :, : self.vocabulary].float()
        )

    def score(
        self, states: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: bool, tile: Tile
    ) -> TokenScores:
        def chunk(hidden: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
            return _dense_scores(self.logits(hidden, temperature), ids)

        size = _rows_per_chunk(tile)
        pairs = zip(states[rows].split(size), targets.split(size), strict=True)
        logprobs, entropies = zip(*(checkpoint(chunk, *pair, use_reentrant=False) for pair in pairs), strict=True)
        return TokenScores(torch.cat(logprobs), torch.cat(entropies) if entropy else None)


@dataclass
class FusedHead(ModuleHead):
    """Reads a plain `nn.Linear`'s weight tile by tile."""

    compile: bool | None = None
    dtype: torch.dtype | None = None
    name = "fused"

    @property
    def _rows_left(self) -> int:
        return 0

    def score(
        self, states: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: bool, tile: Tile
    ) -> TokenScores:
        weight, bias = self.module.weight, self.module.bias
        if len(weight) > self.vocabulary:
            weight, bias = weight[: self.vocabulary], None if bias is None else bias[: self.vocabulary]
        return token_logprobs(
            states[rows],
            weight,
            targets,
            entropy=entropy,
            bias=bias,
            scale=self.transform.scale,
            softcap=self.transform.softcap,
            temperature=temperature,
            tile=tile,
            dtype=self.dtype,
            compile=self.compile,
        )
