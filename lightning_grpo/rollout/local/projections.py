"""Linear layers as decoding wants them: those that read one input are one product, on a copy where that pays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from lightning_grpo.model import anatomy, lean
from lightning_grpo.model.anatomy import is_untouched
from lightning_grpo.model.network import Network
from lightning_grpo.ops import matmul
from lightning_grpo.ops.compiling import Opaque
from lightning_grpo.ops.low_rank import fold
from lightning_grpo.ops.precision import matmul_dtype
from lightning_grpo.ops.routing import ALIGNMENT

STACKING_DEVICES = ("cuda",)  # where a kernel costs more than a small matmul's arithmetic


def _is_four_bit(module: nn.Module) -> bool:
    return type(module).__name__ == "Linear4bit" and is_untouched(module)


@dataclass(frozen=True)
class _Linear:
    module: nn.Module
    base: Any  # the module that does its large matmul
    adapter: lean.Adapter | None
    is_bare: bool  # the base is a plain nn.Linear
    can_be_copied: bool

    @classmethod
    def of(cls, module: nn.Module, adapter: lean.Adapter | None) -> "_Linear":
        base = module if adapter is None else adapter.base
        return cls(module, base, adapter, lean.is_bare(base), lean.is_bare(base) or _is_four_bit(base))

    def base_product(self, x: Tensor) -> Tensor:
        if self.is_bare:
            return _multiply(x, self.base.weight, self.base.bias)
        return type(self.base).forward(self.base, x) if self.base is self.module else self.base(x)

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs. An adapter's base may hold its weight in any form, such as transposed."""
        if self.adapter is None:
            return self.base.out_features, self.base.in_features
        return len(self.adapter.up.weight), self.adapter.down.weight.shape[1]

    def factors(self) -> tuple[Tensor, Tensor]:
        """Up, with the scale, and down. Without an adapter their rank is 0."""
        if self.adapter is not None:
            return self.adapter.up.weight * self.adapter.scale, self.adapter.down.weight
        nothing = torch.empty(0, dtype=torch.float32, device=self.base.weight.device)
        return nothing.view(self.shape[0], 0), nothing.view(0, self.shape[1])


def _linears(owner: nn.Module) -> Iterator[_Linear]:
    inside: set[nn.Module] = set()
    for module in owner.modules():
        if module in inside or "forward" in vars(module):
            continue
        if isinstance(module, ParamWrapper):  # its layers hold factors, or a weight that changes in every call
            inside.update(module.modules())
        elif (adapter := lean.plain_adapter(module)) is not None:
            inside.update(module.modules())
            yield _Linear.of(module, adapter)
        elif lean.is_bare(module) or _is_four_bit(module):
            yield _Linear.of(module, None)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.is_mkldnn or matmul.takes_onednn(x, weight):
        return matmul.onednn_linear(x, weight, bias)
    return linear(x, weight, bias)


def written(held: Tensor | None, value: Tensor) -> Tensor:
    """The value, at the old address if there is one, since a graph may hold that."""
    return value if held is None else held.copy_(value)


class Projection:
    """Layers that read one input. The first that is called computes the outputs of all."""

    def __init__(self, linears: list[_Linear], network: Network) -> None:
        self.linears = linears
        self.dtype = network.compute_dtype
        self.widths = [layer.shape[0] for layer in linears]
        self.is_adapted = any(layer.adapter is not None for layer in linears)
        self._opaque = Opaque(self._product, sum(self.widths), network.autocast)
        self._input: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}  # by layer: the outputs for that input
        self._weight: Tensor | None = None  # the copy
        self._bias: Tensor | None = None
        self._up: Tensor | None = None  # of the adapters, unless the copy holds them
        self._down: Tensor | None = None

    def forwards(self) -> dict[nn.Module, Callable[..., Tensor]]:
        return {layer.module: _Member(self, layer.module, index).forward for index, layer in enumerate(self.linears)}

    def copy_bytes(self, is_long: bool, folds: bool) -> int:
        """What its copy takes. 0 where a copy gains nothing."""
        if not all(layer.can_be_copied for layer in self.linears):
            return 0
        weight = self.linears[0].base.weight
        stacks = weight.device.type in STACKING_DEVICES and len(self.linears) > 1
        is_faster = (folds and self.is_adapted) or stacks or matmul.suits_onednn(weight)
        is_converted = weight.dtype != self.dtype or not self.linears[0].is_bare  # for every token, without a copy
        gains = is_converted or (is_long and is_faster)
        return gains * sum(self.widths) * self.linears[0].shape[1] * self.dtype.itemsize

    def standing_bytes(self) -> int:
        """What it takes without a copy, which is too little to count."""
        return 0

    def load(self, copies: bool, folds: bool, generator: torch.Generator | None) -> None:
        """Reads the weights as they are now."""
        if copies:
            self._copy(folds, generator)
        if self.is_adapted and not (copies and folds):
            ups, downs = zip(*(layer.factors() for layer in self.linears), strict=True)
            padding = -sum(map(len, downs)) % ALIGNMENT
            self._up = written(self._up, pad(torch.block_diag(*ups), (0, padding)).to(self.dtype))
            self._down = written(self._down, pad(torch.cat(downs), (0, 0, 0, padding)).to(self.dtype))

    def _copy(self, folds: bool, generator: torch.Generator | None) -> None:
        device = self.linears[0].base.weight.device
        if self._weight is None or self._weight.is_mkldnn:
            self._weight = torch.empty(sum(self.widths), self.linears[0].shape[1], dtype=self.dtype, device=device)
        for layer, rows in zip(self.linears, self._weight.split(self.widths), strict=True):
            weight = dequantize_module_weight(layer.base)
            if folds and layer.adapter is not None:
                fold(rows, weight, *layer.factors(), generator)
            else:
                rows.copy_(weight)
        biases = [layer.base.bias for layer in self.linears]
        if any(bias is not None for bias in biases):
            zeros = self._weight.new_zeros(sum(self.widths)).split(self.widths)
            parts = [zero if bias is None else bias.to(self.dtype) for bias, zero in zip(biases, zeros, strict=True)]
            self._bias = written(self._bias, torch.cat(parts))
        if matmul.suits_onednn(self._weight):
            self._weight = matmul.reorder_for_onednn(self._weight)

    def _product(self, x: Tensor) -> Tensor:
        if self._weight is not None:
            output = _multiply(x, self._weight, self._bias)
        else:
            parts = [layer.base_product(x) for layer in self.linears]
            output = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        if self._up is not None and self._down is not None:  # a head's output is float32
            output.addmm_(linear(x, self._down).to(output.dtype), self._up.T.to(output.dtype))
        return output

    def output(self, index: int, x: Tensor) -> Tensor:
        if self._input is not x or index not in self._unclaimed:
            self._input = x
            joined = self._opaque(x.reshape(-1, x.shape[-1]).to(self.dtype))
            self._unclaimed = dict(enumerate(joined.split(self.widths, 1)))
        output = self._unclaimed.pop(index).contiguous().view(*x.shape[:-1], self.widths[index])
        if not self._unclaimed:
            self._input = None
        return output


@dataclass(frozen=True)
class _Member:
    """Its `forward` stands in for a linear layer's. The compiler looks into a bound method, so layers share a graph."""

    projection: Projection
    module: nn.Module
    index: int

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        dtype = matmul_dtype(x)
        if args or kwargs or dtype != self.projection.dtype:  # as in a block that overflows fp16, and runs in float32
            return type(self.module).forward(self.module, x, *args, **kwargs)
        return self.projection.output(self.index, x)


def projections_of(owner: nn.Module, network: Network) -> list[Projection]:
    siblings = anatomy.same_input(owner)
    groups: dict[object, list[_Linear]] = {}
    for layer in _linears(owner):
        groups.setdefault((siblings.get(layer.module, layer.module), layer.shape[1]), []).append(layer)
    return [Projection(linears, network) for linears in groups.values()]
