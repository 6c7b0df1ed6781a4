"""Rotary embeddings whose frequencies change with a sequence's length: longrope and dynamic RoPE.

Transformers takes that length from the whole batch, and dynamic RoPE also remembers earlier batches. Here each row
goes by its own, and no length is read on the host.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_grpo.ops.shadow import shadow, with_forwards

Rotation = Tensor | tuple[Tensor, ...]  # complex numbers, or cosines and sines; each [batch, tokens, size]


@dataclass(frozen=True)
class Scaling:
    threshold: int  # the longest sequence that has the original frequencies
    factor: float | None  # of dynamic RoPE; longrope has one set of frequencies for all longer sequences

    @staticmethod
    def of(config: Any, parameters: dict[str, Any]) -> "Scaling | None":
        if parameters.get("rope_type") == "longrope":
            return Scaling(parameters["original_max_position_embeddings"], None)
        # With a factor of 1, the model's context ends at the threshold.
        if parameters.get("rope_type") == "dynamic" and (parameters.get("factor") or 1) > 1:
            return Scaling(config.max_position_embeddings, parameters["factor"])
        return None

    def band(self, length: int) -> int:
        """A number that is the same for the lengths that have the same frequencies."""
        excess = max(0, length - self.threshold)
        return min(excess, 1) if self.factor is None else excess


def _scalings(config: Any) -> dict[str | None, Scaling]:
    """By the type of layer, or under None if all layers rotate alike."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_type: dict[str | None, Any] = {kind: own for kind, own in parameters.items() if isinstance(own, dict)}
    found = {kind: Scaling.of(config, own) for kind, own in (by_type or {None: parameters}).items()}
    return {kind: scaling for kind, scaling in found.items() if scaling is not None}


def _each(function: Callable[..., Tensor], *rotations: Rotation) -> Rotation:
    return function(*rotations) if isinstance(rotations[0], Tensor) else tuple(map(function, *rotations))


def _longrope(module: Any, scaling: Scaling, x: Tensor, positions: Tensor, lengths: Tensor, *kind: str) -> Rotation:
    """The module's own forward, once for each set of frequencies."""
    forward = partial(type(module).forward, module, x)
    short = forward(positions.clamp(max=scaling.threshold - 1), *kind)
    long = forward(nn.functional.pad(positions, (0, 1), value=scaling.threshold), *kind)
    is_long = lengths[..., None] > scaling.threshold
    return _each(lambda past, within: torch.where(is_long, past[:, :-1], within), long, short)


def _dynamic(module: Any, scaling: Scaling, x: Tensor, positions: Tensor, lengths: Tensor, *kind: str) -> Rotation:
    """The module's forward without its update of the frequencies, on each token with frequencies of its own."""
    assert scaling.factor is not None
    prefix = "".join(f"{name}_" for name in kind)
    original = getattr(module, f"{prefix}original_inv_freq").to(x.device, torch.float32)
    stretch = 1 + scaling.factor * (lengths.flatten() - scaling.threshold).clamp(min=0) / scaling.threshold
    frequencies = original / stretch[:, None] ** (torch.arange(len(original), device=x.device) / (len(original) - 1))
    forward = inspect.unwrap(type(module).forward)

    def rotation(own: Tensor, position: Tensor) -> Rotation:
        with shadow(module, **{f"{prefix}inv_freq": own}):
            return forward(module, x, position[..., None, None], *kind)

    by_token = torch.vmap(rotation, in_dims=(0, -1))(frequencies, positions.flatten(-2))
    return _each(lambda part: part[:, 0, 0].unflatten(0, lengths.shape), by_token)


class Rope:
    """A model's rotary modules that follow the length. Most models have none."""

    def __init__(self, config: Any, modules: list[nn.Module]) -> None:
        self.scalings = list(_scalings(config.get_text_config(decoder=True)).values())
        rotary = (module for module in modules if {"rope_type", "config"} <= vars(module).keys())
        self._modules = {module: scalings for module in rotary if (scalings := _scalings(module.config))}
        self._prompt_length: int | None = None

    def band(self, length: int) -> tuple[int, ...]:
        """Sequences may share a pack or a padded batch only if this is the same for them."""
        return tuple(scaling.band(length) for scaling in self.scalings)

    def by_row(self) -> AbstractContextManager[None]:
        """Around a phase. A row's length is then its last position plus one."""
        return with_forwards({module: partial(self._forward, module) for module in self._modules})

    def reading(self, prompt_length: int) -> AbstractContextManager[None]:
        """Around a prefill. A prompt's tokens go by its length, and each later one by the length when it was drawn.

        So it does not matter how a row is sliced, how much of it is cached, or whether it has been paused.
        """
        return shadow(self, _prompt_length=prompt_length)

    def _forward(self, module: nn.Module, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Rotation:
        kind = () if layer_type is None else (layer_type,)
        scaling = self._modules[module].get(layer_type)
        if scaling is None:
            return type(module).forward(module, x, position_ids, *kind)
        lengths = position_ids.reshape(-1, *position_ids.shape[-2:]).amax(0) + 1
        if self._prompt_length is None:
            lengths = lengths.amax(1, keepdim=True).expand_as(lengths)
        else:
            lengths = lengths.clamp(min=self._prompt_length)
        rotate = _longrope if scaling.factor is None else _dynamic
        return rotate(module, scaling, x, position_ids, lengths, *kind)
