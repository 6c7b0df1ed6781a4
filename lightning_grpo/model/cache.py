"""A transformers cache that gradients can flow through, and that a checkpointed layer can replay."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

STATE_NAMES = ("conv_states", "recurrent_states")


def _renew_states(layer: Any) -> None:
    """Recurrent states are overwritten in place, which would spoil what autograd or a snapshot holds."""
    for name in STATE_NAMES:
        if name in vars(layer) and torch.is_grad_enabled():
            states = vars(layer)[name]
            vars(layer)[name] = {key: None if state is None else state.clone() for key, state in states.items()}


def states_of(layer: Any) -> list[Tensor]:
    """The fixed-size ones of one layer of a cache, each [rows, ...]."""
    return [state for name in STATE_NAMES for state in vars(layer).get(name, {}).values() if state is not None]


def with_states(layer: Any, states: Iterable[Tensor], device: torch.device | None = None) -> Any:
    """A copy of that layer with these in their place, which later updates to either leave alone."""

    def own(value: Any) -> Any:
        if isinstance(value, Tensor) and not value.is_floating_point():  # a count
            return value.clone() if device is None else torch.zeros_like(value, device=device)
        return copy.copy(value) if isinstance(value, dict | list) else value

    twin = copy.copy(layer)
    vars(twin).update({name: own(value) for name, value in vars(layer).items()})
    given = iter(states)
    for held in (vars(twin).get(name, {}) for name in STATE_NAMES):
        held.update({index: next(given) for index, state in held.items() if state is not None})
    return twin


class DifferentiableCache(DynamicCache):
    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        # Keeping every key leaves windows to the mask, as in a plain forward pass.
        self.layers: list[Any] = [DynamicLayer() if type(x) is DynamicSlidingWindowLayer else x for x in self.layers]

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        _renew_states(self.layers[layer_idx])
        return super().update_conv_state(conv_states, layer_idx, *args, **kwargs)

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        _renew_states(self.layers[layer_idx])
        return super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)

    def snapshot(self) -> Self:
        """A copy that shares keys, values and states, and that later updates to either leave alone."""
        return self.over(self.recurrent_tensors())

    def over(self, tensors: Iterable[Tensor]) -> Self:
        """A twin whose recurrent states are these tensors."""
        given = iter(tensors)
        twin = copy.copy(self)
        twin.layers = [with_states(layer, given) for layer in self.layers]
        return twin

    def recurrent_tensors(self) -> Iterator[Tensor]:
        return (state for layer in self.layers for state in states_of(layer))

    def absorb(self, others: list["DifferentiableCache"]) -> None:
        """Appends the rows of caches that are no longer than this one. Their keys are padded on the left."""
        for layer, *rest in zip(self.layers, *(other.layers for other in others), strict=True):
            own = vars(layer)
            for name in ("keys", "values"):
                if own.get(name) is not None:
                    parts = [own[name], *(vars(other)[name] for other in rest)]
                    own[name] = torch.cat([pad(x, (0, 0, parts[0].shape[-2] - x.shape[-2], 0)) for x in parts])
            for name in STATE_NAMES:
                for key, state in own.get(name, {}).items():
                    if state is not None:
                        own[name][key] = torch.cat([state, *(vars(other)[name][key] for other in rest)])
