"""Three ways from a forward pass to log-probs: tiles of the weight, the head on chunks, the model's own logits."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_grpo.model.dtypes import in_float32
from lightning_grpo.model.hidden_states import HiddenStateHook
from lightning_grpo.ops.tiles import LOG_FLOOR, TokenScores, Transform, token_logprobs

Tile = tuple[int, int]


def _tokens_per_chunk(tile: Tile) -> int:
    """Whole rows of logits are far wider than a tile, so fewer go together."""
    return max(1, tile[0] // 8)


def _dense_logprobs(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = logits.log_softmax(-1)
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs.clamp(min=LOG_FLOOR)).sum(-1)


class _ChunkedSoftmax(torch.autograd.Function):
    """Scores rows of existing logits, with one chunk at a time in float32 and one buffer for their gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, indices: Tensor, targets: Tensor, transform: Transform, chunk: int
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, indices, targets)
        ctx.transform = transform
        ctx.chunk = chunk
        pairs = zip(indices.split(chunk), targets.split(chunk), strict=True)
        logprobs, entropy = zip(*(_dense_logprobs(transform(logits[r].float()), t) for r, t in pairs), strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        logits, indices, targets = ctx.saved_tensors
        gradient = torch.zeros_like(logits)
        for r, t, *weights in zip(*(value.split(ctx.chunk) for value in (indices, targets, *incoming)), strict=True):
            with torch.enable_grad():
                part = logits[r].detach().requires_grad_()
                scores = _dense_logprobs(ctx.transform(part.float()), t)
            gradient.index_add_(0, r, torch.autograd.grad(scores, part, weights)[0])
        return gradient, None, None, None, None


class Head:
    """The head that suits any model: its own logits are the states, and only the temperature is applied."""

    name = "logits"
    hook: HiddenStateHook | None = None  # without one, the states are the model's output

    def logits(self, states: Tensor, temperature: float) -> Tensor:
        """[tokens, vocabulary] in float32, for the few tokens of a sampling step."""
        return Transform(temperature=temperature)(states.float())

    def logprobs(
        self, states: Tensor, indices: Tensor, targets: Tensor, temperature: float, entropy: bool, tile: Tile
    ) -> TokenScores:
        """Scores `targets` from `states[indices]`."""
        transform = Transform(temperature=temperature)
        logprobs, entropies = _ChunkedSoftmax.apply(states, indices, targets, transform, _tokens_per_chunk(tile))
        return TokenScores(logprobs, entropies if entropy else None)


@dataclass
class ModuleHead(Head):
    """Calls the head, whatever it is, on checkpointed chunks of hidden states."""

    module: Any  # whatever the model has as its output embeddings
    transform: Transform
    vocabulary: int  # some models drop padded entries after the head
    float32: bool = False  # under any precision
    name = "module"
    tokens_passed_on = 1  # quantised kernels reject an empty input

    def __post_init__(self) -> None:
        self.hook = HiddenStateHook(self.module, self.tokens_passed_on)

    def logits(self, states: Tensor, temperature: float) -> Tensor:
        output = in_float32(self.module, states[None]) if self.float32 else self.module(states[None])
        return replace(self.transform, temperature=temperature)(output[0, :, : self.vocabulary].float())

    def logprobs(
        self, states: Tensor, indices: Tensor, targets: Tensor, temperature: float, entropy: bool, tile: Tile
    ) -> TokenScores:
        def chunk(hidden: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
            return _dense_logprobs(self.logits(hidden, temperature), ids)

        size = _tokens_per_chunk(tile)
        pairs = zip(states[indices].split(size), targets.split(size), strict=True)
        logprobs, entropies = zip(*(checkpoint(chunk, *pair, use_reentrant=False) for pair in pairs), strict=True)
        return TokenScores(torch.cat(logprobs), torch.cat(entropies) if entropy else None)


@dataclass
class FusedHead(ModuleHead):
    """Reads a plain `nn.Linear`'s weight tile by tile."""

    compile: bool = False
    name = "fused"
    tokens_passed_on = 0

    def logprobs(
        self, states: Tensor, indices: Tensor, targets: Tensor, temperature: float, entropy: bool, tile: Tile
    ) -> TokenScores:
        weight = self.module.weight
        bias = self.module.bias
        if len(weight) > self.vocabulary:
            weight = weight[: self.vocabulary]
            bias = None if bias is None else bias[: self.vocabulary]
        transform: dict[str, Any] = asdict(replace(self.transform, temperature=temperature))
        dtype = torch.float32 if self.float32 else None
        options: Any = dict(entropy=entropy, bias=bias, tile=tile, dtype=dtype, compile=self.compile, **transform)
        return token_logprobs(states[indices], weight, targets, **options)
