"""Records the experts that a mixture chooses for each token, and makes a later pass choose the same ones.

Only the router's `topk` is overruled. The router still computes the experts' weights, so it keeps its gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_grpo.errors import UnsupportedModelError
from lightning_grpo.model import savings
from lightning_grpo.ops.shadow import assigned, entered, shadow
from lightning_grpo.records import UNKNOWN_EXPERT

_TOP_K = (torch.topk, Tensor.topk)
_given: ContextVar[Tensor | None] = ContextVar("lightning_grpo_experts", default=None)  # for the pass under way


@dataclass(frozen=True)
class Router:
    module: nn.Module  # whose forward chooses the experts
    call: int  # which of its calls of `topk` does that; an earlier one may choose groups of experts
    top_k: int
    experts: nn.Module  # which take the hidden states, the choices and their weights


class _Overruled(TorchFunctionMode):
    """One call of `topk` gives these indices, with the values that stand there."""

    def __init__(self, call: int, chosen: Tensor) -> None:
        super().__init__()
        self.calls_left = call
        self.chosen = chosen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _TOP_K:
            return result
        self.calls_left -= 1
        if self.calls_left != -1:
            return result
        chosen = self.chosen.reshape(result.indices.shape)
        indices = torch.where(chosen == UNKNOWN_EXPERT, result.indices, chosen)
        return torch.return_types.topk((args[0].gather(-1, indices), indices))


class _Tap:
    """Its `forward` stands in for the experts'. The compiler looks into a bound method, so layers share a graph."""

    def __init__(self, inner: Callable[..., Tensor]) -> None:
        self.inner = inner
        self.chosen: Tensor | None = None

    def forward(self, states: Tensor, chosen: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.chosen = chosen
        return self.inner(states, chosen, *args, **kwargs)


class Routing:
    """A model's routers. Choices are int16 tensors of [tokens, routers, experts per token]."""

    def __init__(self, routers: list[Router]) -> None:
        self.routers = routers
        self.shape = len(routers), routers[0].top_k  # of one token's choices
        self._taps: list[_Tap] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around a phase, in which `latest` may be called."""
        taps = [_Tap(router.experts.forward) for router in self.routers]
        with ExitStack() as stack:
            for router, tap in zip(self.routers, taps, strict=True):
                stack.enter_context(shadow(router.experts, forward=tap.forward))
            self._taps = taps
            stack.callback(taps.clear)
            yield

    def latest(self) -> Tensor:
        """The choices of the last forward pass. It does not wait for the device."""
        chosen = [tap.chosen.flatten(0, -2) for tap in self._taps if tap.chosen is not None]
        return torch.stack(chosen, 1).to(torch.int16)

    def replaying(self) -> AbstractContextManager[None]:
        """Around a phase, in which `given` may be called."""
        return entered(savings.wrapped([r.module], partial(self._route, i)) for i, r in enumerate(self.routers))

    def given(self, chosen: Tensor) -> AbstractContextManager[None]:
        """Around one forward pass."""
        return assigned(_given, chosen)

    def _route(self, index: int, forward: savings.Forward, *args: Any, **kwargs: Any) -> Any:
        if (chosen := _given.get()) is None:
            return forward(*args, **kwargs)
        with _Overruled(self.routers[index].call, chosen[:, index].long()):
            return forward(*args, **kwargs)


class _Search(TorchFunctionMode):
    """Follows one forward pass, and matches what each layer's experts are given with a call of `topk`."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[nn.Module] = []  # the innermost last
        self.calls: dict[nn.Module, list[Tensor]] = {}  # the indices that each module has found in this layer
        self.found: list[Router | None] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _TOP_K and self.running:
            self.calls.setdefault(self.running[-1], []).append(result.indices)
        return result

    def enter(self, module: nn.Module, args: Any) -> None:
        self.running.append(module)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.running.pop()

    def match(self, experts: nn.Module, args: tuple[Any, ...]) -> None:
        matches = [
            Router(module, call, indices.shape[-1], experts)
            for module, calls in self.calls.items()
            for call, indices in enumerate(calls)
            if len(args) > 1 and indices.flatten().tolist() == args[1].flatten().tolist()
        ]
        self.found.append(matches[-1] if matches else None)
        self.calls = {}


def find_routers(layers: list[nn.Module], forward: Callable[[], object]) -> list[Router]:
    """`forward` runs the model once."""
    search = _Search()
    with ExitStack() as stack:
        for layer in layers:
            for name, module in layer.named_modules():
                stack.enter_context(module.register_forward_pre_hook(search.enter))
                stack.enter_context(module.register_forward_hook(search.leave))
                if name.rpartition(".")[2] == "experts":
                    stack.enter_context(module.register_forward_pre_hook(search.match))
        with search:
            forward()
    routers = [router for router in search.found if router is not None]
    if not search.found:
        raise UnsupportedModelError("it has no routed experts of transformers' usual form")
    if len(routers) < len(search.found):
        raise UnsupportedModelError("its experts are not chosen by a call of topk")
    if len({router.top_k for router in routers}) > 1:
        raise UnsupportedModelError("its layers choose different numbers of experts")
    if len({router.module for router in routers}) < len(routers):
        raise UnsupportedModelError("a router runs more than once for a token")
    return routers
