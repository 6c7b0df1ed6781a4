"""Compiles a model's layers for packs, which fuses the norms, rotations and activations between their matmuls."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_grpo.model import anatomy, lean
from lightning_grpo.model.dtypes import CastInputs
from lightning_grpo.ops.compiling import CompiledModules, own_forward, tensors_in
from lightning_grpo.ops.low_rank import adapted_products
from lightning_grpo.ops.precision import matmul_dtype

_TRACING = {
    "recompile_limit": 12,  # a graph with gradients and one without, for each kind of layer
    "specialize_float": True,  # the attention operator takes its scale as a constant
    "optimize_ddp": False,  # it would cut a graph where DDP's buckets end
    "skip_fsdp_guards": False,  # or sharded layers of different kinds would share a graph
}
_DIFFERENTIATING = {
    "backward_pass_autocast": "off",  # as `Policy` runs it
    "force_non_lazy_backward_lowering": True,  # so that it fails while the plain layer can still take over
}


@dataclass(frozen=True, eq=False)
class _Member:
    """Its `forward` stands in for an adapted layer's. The first of a group that is called computes for all."""

    stack: "StackedAdapters"
    group: int
    index: int
    plain: Callable[..., Tensor]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        factors = self.stack.factors
        dtype = matmul_dtype(x)
        if args or kwargs or not factors or dtype != self.stack.dtype:
            return self.plain(x, *args, **kwargs)
        adapters = self.stack.groups[self.group]
        if self.stack.input is not x or self.stack.group != self.group:
            down, *ups = factors[self.group]
            weights = [adapter.base.weight.to(dtype) for adapter in adapters]
            scales = [float(adapter.scale) for adapter in adapters]
            self.stack.outputs = adapted_products(x.reshape(-1, x.shape[-1]).to(dtype), down, ups, weights, scales)
            self.stack.input = x
            self.stack.group = self.group
        output = self.stack.outputs[self.index].view(*x.shape[:-1], -1)
        bias = adapters[self.index].base.bias
        return output if bias is None else output + bias.to(dtype)


class StackedAdapters:
    """A compiled module's plain adapters: one kernel casts all their factors, and those of one input share products.

    `begin` and `end` go around its traced forward.
    """

    def __init__(self, owner: nn.Module, left_out: Collection[nn.Module], dtype: torch.dtype, may_narrow: bool) -> None:
        """Without `may_narrow`, an adapter that is wider than `dtype` must add in its own."""
        siblings = anatomy.same_input(owner)
        found: dict[object, dict[nn.Module, lean.Adapter]] = {}
        for module in owner.modules():
            adapter = None if module in left_out or "forward" in vars(module) else lean.plain_adapter(module)
            if adapter is None or not lean.is_bare(adapter.base) or adapter.base.weight.requires_grad:
                continue
            if may_narrow or adapter.down.weight.dtype == dtype:
                found.setdefault((siblings.get(module, module), adapter.base.in_features), {})[module] = adapter
        self.dtype = dtype
        self.factors: list[list[Tensor]] = []
        self.groups = [list(members.values()) for members in found.values()]
        self.forwards = {
            module: _Member(self, group, index, lean.adapted_forward(module, adapter)).forward
            for group, members in enumerate(found.values())
            for index, (module, adapter) in enumerate(members.items())
        }
        self.end()

    def begin(self) -> None:
        """For each group, its first factors as one matrix, and then each second factor."""
        if not self.groups or not torch.compiler.is_compiling():  # uncompiled, an MLP is recomputed after `end`
            return
        weights = []
        shapes = []
        for adapters in self.groups:
            weights += [adapter.down.weight for adapter in adapters] + [adapter.up.weight for adapter in adapters]
            shapes.append((sum(len(adapter.down.weight) for adapter in adapters), adapters[0].base.in_features))
            shapes += [tuple(adapter.up.weight.shape) for adapter in adapters]
        flat = torch.cat([weight.flatten() for weight in weights]).to(self.dtype)
        parts = flat.split([rows * columns for rows, columns in shapes])
        matrices = iter([part.view(shape) for part, shape in zip(parts, shapes, strict=True)])
        self.factors = [[next(matrices) for _ in range(1 + len(adapters))] for adapters in self.groups]

    def end(self) -> None:
        self.factors = []
        self.input: Tensor | None = None
        self.group = -1
        self.outputs: tuple[Tensor, ...] = ()


@dataclass(frozen=True, slots=True)
class StandIn:
    """Makes a bound method of a forward. Given any other callable as `forward`, each layer compiles anew."""

    function: Callable[..., Any]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def has_hooks(modules: list[nn.Module]) -> bool:
    """Whether anything inside these has a hook or a forward of its own, which a shared graph would miss."""
    for outer in modules:
        for module in outer.modules():
            hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *module._backward_hooks]
            hooked = module is not outer and not all(isinstance(hook, CastInputs) for hook in hooks)
            if hooked or "forward" in vars(module):
                return True
    return False


def with_states(states: Tensor, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments, with other hidden states."""
    old = tensors_in(args, kwargs)[0]
    new_args = tuple(states if value is old else value for value in args)
    return new_args, {name: states if value is old else value for name, value in kwargs.items()}


def _layer(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    module.stacked_adapters.begin()
    try:
        return own_forward(module, args, kwargs)
    finally:  # a recomputation stops early, by an exception
        module.stacked_adapters.end()


def _part(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    module.stacked_adapters.begin()
    try:
        return lean.gated_or_own(module, args, kwargs)
    finally:
        module.stacked_adapters.end()


class FusedUpdate(CompiledModules):
    """Modules of one kind share two graphs, with gradients and without, for packs of any length."""

    user = "The update"
    traced = staticmethod(_layer)

    def run_compiled(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from torch._dynamo import config as tracing
        from torch._dynamo import maybe_mark_dynamic
        from torch._functorch import config as differentiating

        states = tensors_in(args, kwargs)[0]
        if states.ndim < 2 or (tokens := states.shape[-2]) == 1:  # the compiler specialises on a size of 1
            return own_forward(module, args, kwargs)
        if torch.is_grad_enabled() and not states.requires_grad:
            if not any(x.requires_grad for x in (*module.parameters(), *tensors_in(args, kwargs))):
                with torch.no_grad():
                    return self.run_compiled(module, args, kwargs)
            states = states.detach().requires_grad_()  # the first layer that trains then needs no graph of its own
        if states.storage_offset() or states.stride(0) != states.shape[1:].numel():  # nor does an MLP's slice
            states = states.clone(memory_format=torch.contiguous_format)
        args, kwargs = with_states(states, args, kwargs)
        for tensor in tensors_in(args, kwargs):
            axis = tensor.ndim - (2 if tensor.is_floating_point() else 1)  # states and rotations, or positions
            if axis >= 0 and tensor.shape[axis] == tokens:
                maybe_mark_dynamic(tensor, axis)
        if len(states) > 1:  # a padded batch
            maybe_mark_dynamic(states, 0)
        with tracing.patch(_TRACING), differentiating.patch(_DIFFERENTIATING):  # type: ignore[attr-defined]
            return super().run_compiled(module, args, kwargs)


class FusedParts(FusedUpdate):
    """The gated MLPs and the norms of layers that cannot be one graph. They treat each token alone, in any layout."""

    traced = staticmethod(_part)


def parts_of(layers: list[nn.Module]) -> list[nn.Module]:
    children = (child for layer in layers for child in layer.children())
    return [child for child in children if type(child).__name__.endswith("Norm") or lean.is_gated(child)]
