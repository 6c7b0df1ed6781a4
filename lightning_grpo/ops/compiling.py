"""`torch.compile` for runs that must repeat, and functions that a compiled graph calls and does not look into."""

import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakMethod, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lightning_grpo.log import log
from lightning_grpo.ops.precision import autocast_to
from lightning_grpo.ops.shadow import with_forwards

# Inductor would otherwise time several forms of a kernel, whose sums round differently, and take the fastest.
NO_TIMING = {
    "deterministic": True,
    "max_autotune": False,
    "max_autotune_pointwise": False,
    "max_autotune_gemm": False,
    "coordinate_descent_tuning": False,
    "benchmark_fusion": False,
    "shape_padding": False,
    "dynamic_scale_rblock": False,
    "triton.autotune_pointwise": False,
}
FUSED_DEVICES = ("cuda",)  # whose layers are compiled by default
LAYER_OPTIONS = {"force_pointwise_cat": True}  # so that a rotation's two halves need no kernel of their own
_by_handle: "WeakValueDictionary[int, Opaque]" = WeakValueDictionary()


def repeatable_compile(
    function: Callable[..., Any], options: dict[str, Any] | None = None, **arguments: Any
) -> Callable[..., Any]:
    return torch.compile(function, options=NO_TIMING | (options or {}), **arguments)


def own_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(module).forward(module, *args, **kwargs)


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """A call's tensors that have an axis. The first is the hidden states."""
    # Gemma 4 hands on borrowed keys in a UserDict, which torch takes for a leaf.
    inputs = [dict(x) if isinstance(x, Mapping) else x for x in (*args, *kwargs.values())]
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.ndim]


class CompiledModules:
    """Modules that each compile into one graph, which those of one kind share. If one fails, they run as they are."""

    user = "The work"  # who goes on without them, in a warning
    traced = staticmethod(own_forward)

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.failure: str | None = None
        self.passes = 0
        self._given_up: set[nn.Module] = set()
        # The compiler keeps its graphs by code object, and only a few. A copy of the code has its own.
        self._compiled: dict[type, Callable[..., Any]] = {}
        for kind in dict.fromkeys(map(type, modules)):
            own = types.FunctionType(self.traced.__code__.replace(), self.traced.__globals__)
            self._compiled[kind] = repeatable_compile(own, LAYER_OPTIONS, fullgraph=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Lightning pickles the module to spawn ranks. The graphs stay behind."""
        return type(self), (self.modules,)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        free = [module for module in self.modules if self.failure is None and "forward" not in vars(module)]
        with with_forwards({module: partial(self.call, module) for module in free}):
            yield
        self.passes += 1

    def call(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

        if module in self._given_up:
            return own_forward(module, args, kwargs)
        try:
            return self.run_compiled(module, args, kwargs)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:  # raised before anything has run
            # The modules before it may be recomputed in the backward pass, and must then run as they first did.
            self._given_up.update(self.modules[self.modules.index(module) :])
            self.failure = f"they do not compile: {str(error).strip().splitlines()[0][:120]}"
        if self.passes:
            log.warning("%s goes on with unfused layers, and is slower: %s.", self.user, self.failure)
        return own_forward(module, args, kwargs)

    def run_compiled(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A subclass first marks the axes whose sizes vary."""
        return self._compiled[type(module)](module, args, kwargs)


class Opaque:
    """For work without gradients, whose result is like its first input, but `width` wide.

    The graph knows it by a tensor, and so layers of one kind share a graph although each has functions of its own.
    """

    def __init__(self, method: Callable[..., Tensor], width: int, autocast: torch.dtype | None) -> None:
        self._method = WeakMethod(method)  # a cycle with its owner would keep copies of the weights through the update
        self.width = width
        self.autocast = autocast
        self.handle = torch.empty(1, device="cpu")
        _by_handle[self.handle.data_ptr()] = self

    def __call__(self, *inputs: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return _call(self.handle, list(inputs), self.width)
        return self.run(*inputs)

    def run(self, *inputs: Tensor) -> Tensor:
        method = self._method()
        assert method is not None
        return method(*inputs)


@torch.library.custom_op("lightning_grpo::opaque", mutates_args=())
def _call(handle: Tensor, inputs: list[Tensor], width: int) -> Tensor:
    opaque = _by_handle[handle.data_ptr()]
    with autocast_to(inputs[0].device, opaque.autocast):
        return opaque.run(*inputs).to(inputs[0].dtype).contiguous()


@_call.register_fake
def _(handle: Tensor, inputs: list[Tensor], width: int) -> Tensor:
    return inputs[0].new_empty(*inputs[0].shape[:-1], width)
