"""The linear layers as decoding wants them: cast once, and folded, stacked or packed into fewer and faster matmuls.

All of that is done to copies, which last for one rollout. The training weights are never changed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from lightning_grpo.model import lean
from lightning_grpo.model.network import Network
from lightning_grpo.ops import matmul
from lightning_grpo.rollout.local.experts import DecodingExperts, low_rank_experts

Forward = Callable[..., Tensor]
# A copy costs about what it saves in 30 tokens, and many completions end before their limit.
MIN_TOKENS_TO_COPY = 64
STACKING_DEVICES = ("cuda",)  # where a kernel costs more than a small matmul's arithmetic
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # a wrong guess costs only time
_ALIGNMENT = 8  # of a matrix's rows, for tensor cores


@dataclass(frozen=True, eq=False)
class _Linear:
    """A plain or adapted linear layer, and what is to be done with it."""

    module: nn.Module
    base: Any  # the module that does its large matmul
    adapter: lean.Adapter | None
    copied: bool = False
    folded: bool = False  # the copy holds the adapter
    stacked: bool = False  # the copy is one matrix, with its siblings and their adapters' first halves

    @property
    def unfolded(self) -> lean.Adapter | None:
        return None if self.folded else self.adapter

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs. An adapter's base may hold its weight in any form, such as transposed or in 4 bits."""
        if self.adapter is None:
            return self.base.out_features, self.base.in_features
        return len(self.adapter.up.weight), self.adapter.down.weight.shape[1]


def _linears(network: Network) -> Iterator[_Linear]:
    inside: set[nn.Module] = set()
    owners = [*network.layers, network.base.get_output_embeddings()]
    for module in dict.fromkeys(m for owner in owners if isinstance(owner, nn.Module) for m in owner.modules()):
        if module in inside or "forward" in vars(module):
            continue
        if isinstance(module, ParamWrapper):  # its layers hold factors, or a weight that changes in every call
            inside.update(module.modules())
        elif (adapter := lean.plain_adapter(module)) is not None:
            inside.update(module.modules())
            yield _Linear(module, adapter.base, adapter)
        elif lean.is_bare(module):
            yield _Linear(module, module, None)


def _siblings(network: Network) -> dict[nn.Module, tuple[nn.Module, int]]:
    """A key that is the same for the modules that read one input."""
    return {
        child: (parent, index)
        for layer in network.layers
        for parent in layer.modules()
        for name, child in parent.named_children()
        for index, names in enumerate(_SAME_INPUT)
        if name in names
    }


def _with_copy(layer: _Linear, network: Network, is_long: bool, has_siblings: bool) -> _Linear:
    if not lean.is_bare(layer.base):
        return layer
    weight = layer.base.weight
    is_adapted = layer.adapter is not None
    if network.compute_dtype == torch.float32:
        copied = is_long and weight.dtype == torch.float32 and (is_adapted or matmul.suits_onednn(weight))
        return replace(layer, copied=copied, folded=copied and is_adapted)
    # In half precision a small update would round away as it is folded in.
    stacked = is_long and network.device.type in STACKING_DEVICES and (is_adapted or has_siblings)
    # Autocast would cast a wider weight again for every token, since a graph cannot use its cache.
    return replace(layer, copied=stacked or weight.dtype != network.compute_dtype, stacked=stacked)


def _plan(network: Network, new_tokens: int, may_copy: bool) -> list[list[_Linear]]:
    """Every linear layer, together with those whose matmuls it shares."""
    siblings = _siblings(network)
    groups: dict[object, list[_Linear]] = {}
    for layer in _linears(network):
        if may_copy:
            layer = _with_copy(layer, network, new_tokens >= MIN_TOKENS_TO_COPY, layer.module in siblings)
        key: object = layer
        if layer.module in siblings and (layer.stacked or layer.unfolded):
            key = siblings[layer.module], layer.stacked, layer.unfolded is None, layer.shape[1]
        groups.setdefault(key, []).append(layer)
    return list(groups.values())


def copied_bytes(network: Network, new_tokens: int) -> int:
    copied = (layer for group in _plan(network, new_tokens, may_copy=True) for layer in group if layer.copied)
    linears = sum(layer.base.weight.numel() for layer in copied) * network.compute_dtype.itemsize
    return linears + sum(adapted.factor_bytes for adapted in low_rank_experts(network.layers))


# What follows hands out bound methods, which the compiler looks into. It would know a closure or a `partial` only by
# its identity, and so compile each layer anew.


@dataclass(frozen=True)
class _Product:
    multiply: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    weight: Tensor
    bias: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.weight, self.bias)


def _product(layer: _Linear, dtype: torch.dtype, onednn: bool) -> Forward:
    """Without any unfolded adapter."""
    if not lean.is_bare(layer.base):
        return layer.base
    weight = layer.base.weight
    bias = layer.base.bias
    if layer.folded and (adapter := layer.adapter) is not None:
        weight = torch.addmm(weight, adapter.up.weight, adapter.down.weight, alpha=adapter.scale)
    if layer.copied:
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    if onednn and dtype == torch.float32 and matmul.suits_onednn(weight):
        if layer.copied:
            return _Product(matmul.onednn_linear, matmul.reorder_for_onednn(weight), bias).forward
        if matmul.onednn_beats_mkl():
            return _Product(matmul.onednn_linear, weight, bias).forward
    return _Product(linear, weight, bias).forward


def _stacked_product(layers: list[_Linear], down: list[Tensor], dtype: torch.dtype) -> Forward:
    weights = [*(layer.base.weight for layer in layers), *down]
    biases = [*(layer.base.bias for layer in layers), *[None] * len(down)]
    bias = None
    if any(own is not None for own in biases):
        parts = [w.new_zeros(len(w)) if own is None else own for w, own in zip(weights, biases, strict=True)]
        bias = torch.cat([part.to(dtype) for part in parts])
    return _Product(linear, torch.cat([weight.to(dtype) for weight in weights]), bias).forward


class _Group:
    """Layers that read one input. The first that is called computes the outputs of all."""

    def __init__(self, layers: list[_Linear], dtype: torch.dtype, onednn: bool) -> None:
        self.widths = [layer.shape[0] for layer in layers]
        self.stacked = layers[0].stacked
        self.up: Tensor | None = None
        down: list[Tensor] = []
        if adapters := [layer.unfolded for layer in layers if layer.unfolded is not None]:
            padding = -sum(len(adapter.down.weight) for adapter in adapters) % _ALIGNMENT
            down = [pad(torch.cat([adapter.down.weight for adapter in adapters]), (0, 0, 0, padding)).to(dtype)]
            up = torch.block_diag(*(adapter.up.weight * adapter.scale for adapter in adapters))
            self.up = pad(up, (0, padding)).to(dtype)
        self.all_widths = [*self.widths, *map(len, down)]
        if self.stacked:
            self.products = [_stacked_product(layers, down, dtype)]
        else:
            self.products = [_product(layer, dtype, onednn) for layer in layers]
            self.products += [_Product(linear, weight).forward for weight in down]
        self.input: Tensor | None = None
        self.unclaimed: dict[int, Tensor] = {}  # by layer: the outputs for that input

    def _outputs(self, x: Tensor) -> list[Tensor]:
        outputs = [product(x) for product in self.products]
        if self.stacked:
            outputs = list(outputs[0].split(self.all_widths, -1))
        if self.up is None:
            return [output.contiguous() for output in outputs]
        deltas = linear(outputs.pop(), self.up).split(self.widths, -1)
        return [output + delta for output, delta in zip(outputs, deltas, strict=True)]

    def output(self, index: int, x: Tensor, dtype: torch.dtype) -> Tensor:
        if self.input is not x or index not in self.unclaimed:
            self.input = x
            rows = x.reshape(-1, x.shape[-1]).to(dtype)  # on three axes, a slice would take a batched matmul
            self.unclaimed = dict(enumerate(self._outputs(rows)))
        output = self.unclaimed.pop(index).view(*x.shape[:-1], self.widths[index])
        if not self.unclaimed:
            self.input = None
        return output


@dataclass(frozen=True)
class _Projection:
    """Its `forward` stands in for a linear layer's."""

    module: nn.Module
    dtype: torch.dtype
    source: _Group | Forward
    index: int = 0  # in its group

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        if args or kwargs or dtype != self.dtype:  # as in a block that overflows in fp16, and so runs in float32
            return type(self.module).forward(self.module, x, *args, **kwargs)
        if isinstance(self.source, _Group):
            return self.source.output(self.index, x, dtype)
        return self.source(x if x.dtype == dtype else x.to(dtype))


def forwards(network: Network, new_tokens: int, may_copy: bool, onednn: bool) -> dict[nn.Module, Forward]:
    """For a rollout of up to `new_tokens` a completion. They hold the weights as they are now."""
    dtype = network.compute_dtype
    found: dict[nn.Module, Forward] = {}
    with torch.autocast(network.device.type, enabled=False):
        for layers in _plan(network, new_tokens, may_copy):
            is_alone = not (layers[0].stacked or layers[0].unfolded)
            source = _product(layers[0], dtype, onednn) if is_alone else _Group(layers, dtype, onednn)
            for index, layer in enumerate(layers):
                found[layer.module] = _Projection(layer.module, dtype, source, index).forward
    for adapted in low_rank_experts(network.layers):
        found[adapted.wrappers[0]] = DecodingExperts(adapted, adapted.factors() if may_copy else None).forward
    return found
