"""Finds a hybrid's recurrent mixers, and routes them as attention is routed: each is handed its states."""

import copy
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from lightning_grpo.model import compat
from lightning_grpo.model.cache import DifferentiableCache, with_states
from lightning_grpo.model.mixing import Batching, Mixing
from lightning_grpo.ops.precision import autocast_to
from lightning_grpo.ops.shadow import assigned, entered, shadow, with_forwards

# A mixer's activations are several times a layer's, and only an accelerator needs large passes.
KEEPING_DEVICES = ("cpu",)

_mixing: ContextVar[Mixing | None] = ContextVar("lightning_grpo_mixing", default=None)
_by_handle: "WeakValueDictionary[int, _Packed]" = WeakValueDictionary()
_by_ticket: WeakKeyDictionary[torch.UntypedStorage, Mixing] = WeakKeyDictionary()


def mixed_by(mixing: Mixing | None) -> AbstractContextManager[None]:
    """Around one forward pass over a pack."""
    return assigned(_mixing, mixing)


class _Packed:
    """Its `forward` stands in for a mixer's. The compiler looks into a bound method, so layers share a graph."""

    def __init__(self, module: Any, index: int, empty: DifferentiableCache, autocast: torch.dtype | None) -> None:
        self.module = module
        self.index = index
        self.empty = empty
        self.autocast = autocast
        self.inner = module.forward
        self.cache_argument = compat.cache_argument(module)
        self.handle = torch.empty(1, device="cpu")
        _by_handle[self.handle.data_ptr()] = self

    def weights(self) -> list[Tensor]:
        return [weight for weight in self.module.parameters() if weight.requires_grad]

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get(self.cache_argument) is not None:
            return self.inner(hidden_states, *args, **kwargs)
        if torch.compiler.is_compiling():
            return _forward(hidden_states, self.handle, self.weights())[0]
        if (mixing := _mixing.get()) is None:
            return self.inner(hidden_states, *args, **kwargs)
        if torch.is_grad_enabled() and hidden_states.device.type not in KEEPING_DEVICES:
            return _Recomputed.apply(self, mixing, hidden_states, *self.weights())
        return mixing(self.call, self.index, hidden_states)

    def call(self, batch: Tensor, mask: Tensor | None, layer: Any) -> tuple[Tensor, Any]:
        cache = copy.copy(self.empty)
        cache.layers = [layer or with_states(self.empty.layers[self.index], [], batch.device)]
        with shadow(self.module, layer_idx=0):
            return self.module.forward(batch, attention_mask=mask, **{self.cache_argument: cache}), cache.layers[0]

    def gradients(self, mixing: Mixing, pack: Tensor, incoming: Tensor, autocast: torch.dtype | None) -> list[Tensor]:
        not_offloaded = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        # Autograd is off inside an operator, and `enable_grad` alone does not bring it back.
        with torch.inference_mode(False), torch.enable_grad(), not_offloaded, autocast_to(pack.device, autocast):
            return mixing.gradients(self.call, pack, self.weights(), incoming)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: _Packed, mixing: Mixing, pack: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(pack)
        ctx.how = packed, mixing, packed.autocast if torch.is_autocast_enabled(pack.device.type) else None
        return mixing(packed.call, packed.index, pack)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        packed, mixing, autocast = ctx.how
        return None, None, *packed.gradients(mixing, *ctx.saved_tensors, incoming, autocast)


@torch.library.custom_op("lightning_grpo::mix", mutates_args=())
def _forward(pack: Tensor, handle: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
    """`_Recomputed` for a compiled layer. Also returns a ticket, by which the backward pass finds this pack's calls."""
    packed = _by_handle[handle.data_ptr()]
    ticket = pack.new_empty(1, dtype=torch.int32)
    mixing = _mixing.get()
    assert mixing is not None, "a compiled mixer runs only on a pack"
    _by_ticket[ticket.untyped_storage()] = mixing
    with torch.no_grad(), autocast_to(pack.device, packed.autocast):
        return mixing(packed.call, packed.index, pack).to(pack.dtype), ticket


@_forward.register_fake
def _(pack: Tensor, handle: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
    return pack.new_empty(pack.shape), pack.new_empty(1, dtype=torch.int32)


@torch.library.custom_op("lightning_grpo::mix_backward", mutates_args=())
def _backward(incoming: Tensor, ticket: Tensor, pack: Tensor, handle: Tensor, weights: list[Tensor]) -> list[Tensor]:
    packed = _by_handle[handle.data_ptr()]
    mixing = _by_ticket[ticket.untyped_storage()]
    return [x.contiguous() for x in packed.gradients(mixing, pack, incoming, packed.autocast)]


@_backward.register_fake
def _(incoming: Tensor, ticket: Tensor, pack: Tensor, handle: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (pack, *weights)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    pack, handle, weights = inputs
    ctx.save_for_backward(output[1], pack, handle, *weights)


def _gradients(ctx: Any, incoming: Tensor, _: Tensor) -> tuple[Any, ...]:
    ticket, pack, handle, *weights = ctx.saved_tensors
    to_pack, *to_weights = _backward(incoming, ticket, pack, handle, weights)
    return to_pack, None, to_weights


_forward.register_autograd(_gradients, setup_context=_save)


class _Decoding:
    """Its `forward` stands in for a mixer's in a decoding step, and changes the rows' states in place."""

    def __init__(self, module: nn.Module, layer: Any) -> None:
        self.inner = module.forward
        self.state = {compat.cache_argument(module): Cache(layers=[layer])}

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.inner(hidden_states, **self.state)


@dataclass(frozen=True, eq=False)
class Mixers:
    modules: dict[nn.Module, int]  # each with its layer's number in a cache
    empty: DifferentiableCache

    @classmethod
    def of(cls, config: Any, layers: list[nn.Module]) -> "Mixers | None":
        """A mixer has a convolution, and a number under which a cache holds fixed-size states. A check must follow."""
        numbered = {
            module: vars(module)["layer_idx"]
            for layer in layers
            for module in layer.modules()
            if "layer_idx" in vars(module) and any(isinstance(child, nn.Conv1d) for child in module.modules())
        }
        innermost = [module for module in numbered if sum(inner in numbered for inner in module.modules()) == 1]
        if not innermost:
            return None
        empty = DifferentiableCache(config)
        recurrent = {index for index, layer in enumerate(empty.layers) if isinstance(layer, LinearAttentionLayer)}
        modules = {module: numbered[module] for module in innermost if numbered[module] in recurrent}
        return cls(modules, empty) if modules else None

    def batching(self, device: torch.device, budget: int) -> Batching:
        """A projection's bias would carry padding into the states."""
        inside = [inner for module in self.modules for inner in module.modules()]
        has_bias = any(isinstance(inner, nn.Linear) and inner.bias is not None for inner in inside)
        # A bare convolution is not chunked, and has no weights of its own, such as a rate of decay.
        chunk = max(vars(m).get("chunk_size", 64 if list(m.parameters(recurse=False)) else 1) for m in self.modules)
        return Batching(device, budget, chunk, may_pad_left=not has_bias)

    def routed(self, autocast: torch.dtype | None) -> AbstractContextManager[None]:
        """Around a phase, in which `mixed_by` may be used."""
        packed = {module: _Packed(module, index, self.empty, autocast) for module, index in self.modules.items()}
        return with_forwards({module: own.forward for module, own in packed.items()})

    def decoding(self, state: DifferentiableCache) -> AbstractContextManager[None]:
        """Around a pass of one token a row. No mixer knows its own number, so layers of one kind share a graph."""
        forwards = {module: _Decoding(module, state.layers[index]).forward for module, index in self.modules.items()}
        return entered(shadow(module, forward=forward, layer_idx=0) for module, forward in forwards.items())
