"""Memory traded for time: recomputed layers, MLPs in slices, and saved activations in host memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_grpo.model.cache import DifferentiableCache
from lightning_grpo.ops.devices import send
from lightning_grpo.ops.shadow import entered, shadow

Forward = Callable[..., Any]


def recomputed(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """Checkpoints a layer. Transformers' own way needs train mode, and with it dropout, and it drops the cache."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, DifferentiableCache)), None)
    before = None if cache is None else cache.snapshot()
    calls = 0
    context = copy_context()  # which tells a mixer and a router what pass this is
    rest = args[1:]  # `run` must not hold the states, or they would stay on the device

    def run(*states: Any) -> Any:
        nonlocal calls
        calls += 1
        replay = cache if before is None or calls == 1 else before.snapshot()  # the real cache has moved on
        named = {name: replay if value is cache else value for name, value in kwargs.items()}
        return context.run(forward, *states, *(replay if value is cache else value for value in rest), **named)

    # Only the states are saved, and so offloaded. A copy of the mask would lose the handler that it carries.
    return checkpoint(run, *args[:1], use_reentrant=False)


def sliced(tokens: int, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """Runs an MLP on slices of the sequence, so that only one slice's wide activations exist at a time."""
    if kwargs or len(args) != 1 or args[0].ndim != 3 or args[0].shape[0] * args[0].shape[1] <= tokens:
        return forward(*args, **kwargs)
    slices = args[0].split(max(1, tokens // len(args[0])), 1)
    parts = [recomputed(forward, part.contiguous()) for part in slices]
    if isinstance(parts[0], Tensor):
        return torch.cat(parts, 1)
    states = [part[0].view_as(given) for part, given in zip(parts, slices, strict=True)]
    return torch.cat(states, 1), *parts[0][1:]  # the rest are a router's scores


def wrapped(modules: list[nn.Module], wrapper: Forward) -> AbstractContextManager[None]:
    """Calls `wrapper(forward, *args, **kwargs)` in place of each module's `forward`."""
    return entered(shadow(module, forward=partial(wrapper, module.forward)) for module in modules)


@cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def offloaded(device: torch.device) -> torch.autograd.graph.saved_tensors_hooks:
    """Moves what autograd saves to host memory. Unlike `save_on_cpu`, it leaves weights where they are.

    A copy runs on a side stream, beside the layer that reads the tensor. It is awaited before the next one starts.
    """
    in_flight: list[Tensor] = []  # kept, or the allocator would hand its memory out while it is being read

    def finish() -> None:
        if in_flight:
            torch.accelerator.current_stream(device).wait_stream(_copy_stream(device))
            in_flight.clear()

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        owner = tensor if tensor._base is None else tensor._base
        if tensor.is_cpu or isinstance(owner, nn.Parameter) or not tensor.is_floating_point():
            return tensor.detach(), tensor.device
        finish()
        host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        _copy_stream(device).wait_stream(torch.accelerator.current_stream(device))
        with _copy_stream(device):
            host.copy_(tensor, non_blocking=tensor.is_cuda)
        in_flight.append(tensor.detach())
        return host, tensor.device

    def unpack(saved: tuple[Tensor, torch.device]) -> Tensor:
        finish()
        return send(*saved)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
