"""Start-up checks of the kernels and fused layers, which a float32 comparison of whole passes never reaches.

Each is compared with its plain form in the dtype that it will run in, forward and backward. One operation's rounding is
far smaller than a fault, which is not so for a whole model's. A fused layer rounds in other places than a plain one, so
in half precision both are measured against float32.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.masking_utils import sliding_window_causal_mask_function

from lightning_grpo.errors import REFUSALS, UnsupportedModelError, reason_to_step_aside
from lightning_grpo.model import fusion
from lightning_grpo.model.attention import ROUTED
from lightning_grpo.model.fusion import FusedUpdate
from lightning_grpo.model.head import FusedHead
from lightning_grpo.model.network import Network
from lightning_grpo.model.probes import float32_arithmetic, probe_run
from lightning_grpo.ops.agreement import HALF_TOLERANCE, agree, distance, is_close, made_up, tolerance_of
from lightning_grpo.ops.compiling import own_forward, tensors_in
from lightning_grpo.ops.packed_attention import Kernel, MaskRule, PackedAttention, Segment, attend
from lightning_grpo.ops.prefix_tree import PrefixTree
from lightning_grpo.ops.shadow import shadow, with_forwards
from lightning_grpo.ops.tiles import kernel_fault
from lightning_grpo.ops.varlen_attention import VarlenAttention, obstacle
from lightning_grpo.policy.choosing import Check, unless
from lightning_grpo.policy.layouts import Layout, SharedLayout

# A prompt, a completion after one, a completion of one token, and short completions that go together.
_PATTERNS = (Segment(0, (24,)), Segment(24, (9,)), Segment(24, (1,)), Segment(24, (5, 4)))
# A prompt and its completions. The compiler shapes its kernels for the first pack that it sees, so this is not tiny.
PROBE = (29, *[30] * 16)


def _attention_calls(network: Network) -> list[tuple[Kernel, MaskRule, Sequence[Tensor]]]:
    """One of each kind, with its query, key and value."""
    calls = {}

    def note(kernel: Kernel, rule: MaskRule, *given: Tensor) -> Tensor:
        calls[rule, *((x.shape, x.dtype) for x in given)] = kernel, rule, given
        return attend(kernel, rule, *given, Segment(0, (given[0].shape[2],)))  # type: ignore[call-arg, arg-type]

    with torch.no_grad(), network.running(ROUTED):
        network.states(torch.arange(4, 8, device=network.device)[None], handler=note)
    return list(calls.values())


def _made_up_heads(kernel: Kernel, like: Sequence[Tensor], lengths: Sequence[int]) -> list[Tensor]:
    """A query, a key and a value, whose scores are about 1 in size."""
    pairs = enumerate(zip(like, lengths, strict=True), 1)
    query, key, value = (made_up(x, 1, x.shape[1], n, x.shape[3], seed=seed) for seed, (x, n) in pairs)
    return [query / ((kernel.options.get("scaling") or query.shape[3] ** -0.5) * query.shape[3] ** 0.5), key, value]


def _plain_attention(kernel: Kernel, rule: MaskRule, segment: Segment, *inputs: Tensor) -> Tensor:
    query, key, value = (x.float().repeat_interleave(inputs[0].shape[1] // x.shape[1], 1) for x in inputs)
    mask = segment.mask(rule, slice(segment.prefix, None), slice(None), query)
    with torch.autocast(query.device.type, enabled=False):
        output = scaled_dot_product_attention(query, key, value, mask, scale=kernel.options.get("scaling"))
    return output.transpose(1, 2)


def half_attention(network: Network) -> Check[None]:
    """On a GPU, half precision takes flash kernels where float32 takes others."""
    for kernel, rule, given in [] if network.compute_dtype == torch.float32 else _attention_calls(network):
        for segment in () if kernel.eager else _PATTERNS:
            queries = sum(segment.lengths)
            inputs = _made_up_heads(kernel, given, (queries, segment.prefix + queries, segment.prefix + queries))
            both = partial(attend, kernel, rule, segment=segment), partial(_plain_attention, kernel, rule, segment)
            with network.running(ROUTED):
                holds = agree(*both, *inputs, tolerance=HALF_TOLERANCE)
            yield unless(holds, f"its attention in {network.compute_dtype} differs from plain attention")


def varlen(network: Network) -> Check[bool]:
    """Against attention node by node, on a tree of three levels, with a window that cuts through it and without."""
    nodes = PrefixTree.of([([0] * 20 + [n] * 5, (9, 1, 4)) for n in (1, 2)], share=True).joined()
    by_node = PackedAttention(nodes, merge=False)
    tokens = sum(node.length for node in nodes)
    calls = _attention_calls(network)
    obstacles = [obstacle(kernel, rule, given[0], given[2]) for kernel, rule, given in calls]
    yield obstacles[0] if calls and all(obstacles) else None
    for kernel, rule, given in (call for call, found in zip(calls, obstacles, strict=True) if found is None):
        yield unless(rule.slides(network.device), "its mask is neither causal nor a sliding window")
        for window in (None, 7):
            small = MaskRule(sliding_window_causal_mask_function(window or tokens), True, window)
            both = partial(VarlenAttention(nodes, by_node), kernel, small), partial(by_node, kernel, small)
            with network.running(ROUTED):
                holds = agree(*both, *_made_up_heads(kernel, given, (tokens,) * 3), tolerance=HALF_TOLERANCE)
            yield unless(holds, "the kernel for whole packs gives other numbers")
    return True


def fused_tile(network: Network, head: FusedHead) -> Check[bool]:
    dtype = torch.float32 if head.float32 else network.compute_dtype
    yield kernel_fault(network.device, dtype, head.transform.softcap is not None)
    return True


def _trainable(module: nn.Module) -> list[tuple[nn.Module, str]]:
    owned = ((owner, *named) for owner in module.modules() for named in owner.named_parameters(recurse=False))
    return [(owner, name) for owner, name, weight in owned if weight.requires_grad]


@dataclass
class _Comparison:
    """Stands in for each fused module during one pass. It never raises, as other ranks wait for the next layer."""

    network: Network
    fused: FusedUpdate
    trains: bool
    faults: list[str] = field(default_factory=list)

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not self.faults and self.fused.failure is None:
            try:
                self._compare(module, args, kwargs)
            except REFUSALS as error:
                self.faults.append(reason_to_step_aside(error, "a layer"))
        return own_forward(module, args, kwargs)

    def _compare(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def fused(states: Tensor) -> Any:
            new_args, new_kwargs = fusion.with_states(states, args, kwargs)
            return self.fused.call(module, *new_args, **new_kwargs)

        def plain(states: Tensor) -> Any:
            return own_forward(module, *fusion.with_states(states, args, kwargs))

        if any(isinstance(value, Mapping) for value in (*args, *kwargs.values())):
            # It has changed by the time that a layer is recomputed, which would then take another graph.
            raise UnsupportedModelError("they share a dictionary, such as one of keys and values")
        states = tensors_in(args, kwargs)[0]
        ours = self._measure(module, fused, states)
        theirs = self._measure(module, plain, states)
        with self.network.precision(autocast=False), float32_arithmetic(self.network), ExitStack() as stack:
            for owner, name in _trainable(module):  # a gradient has its weight's dtype, and FSDP2 may gather in bf16
                stack.enter_context(shadow(owner, **{name: getattr(owner, name).detach().float().requires_grad_()}))
            exact = self._measure(module, plain, states.float())
        tolerance = tolerance_of(self.network.compute_dtype)
        for name, expected in exact.items():
            if not is_close(ours[name], expected, tolerance, distance(theirs[name], expected)):
                self.faults.append(f"a fused {type(module).__name__} differs from the plain one in {name}")

    def _measure(self, module: nn.Module, forward: Callable[[Tensor], Any], states: Tensor) -> dict[str, Tensor]:
        def output_of(states: Tensor) -> Tensor:
            return tensors_in((forward(states),), {})[0]

        results = {"its output without gradients": output_of(states.detach())}
        if not self.trains:
            return results
        leaf = states.detach().requires_grad_()
        weights = [getattr(owner, name) for owner, name in _trainable(module)]
        with torch.enable_grad():
            output = output_of(leaf)
        incoming = made_up(output, *output.shape, seed=0) / 32  # so that sums over the tokens fit fp16
        with torch.autocast(leaf.device.type, enabled=False):
            to_states, *to_weights = torch.autograd.grad(output, [leaf, *weights], incoming, materialize_grads=True)
        results["its output"] = output.detach()
        results["its input's gradient"] = to_states
        if weights:
            results["its weights' gradients"] = torch.cat([gradient.flatten() for gradient in to_weights])
        return results


def fused_parts(network: Network, layout: Layout, fused: FusedUpdate) -> Check[FusedUpdate]:
    network = network.sized(mlp_slice_tokens=None).variant(fused=fused)
    yield unless(bool(fused.modules), "none were found in this model")
    yield unless(not fusion.has_hooks(fused.modules), "something in them has a hook")
    comparison = _Comparison(network, fused, trains=any(x.requires_grad for x in network.base.parameters()))
    compared = with_forwards({module: partial(comparison, module) for module in fused.modules})
    with torch.no_grad(), network.running(layout.attention, fuse=True), compared:
        layout.run(network, [probe_run(network, *PROBE)])
    yield fused.failure or next(iter(comparison.faults), None)
    return fused


def fused_layers(network: Network, layout: Layout, layers: FusedUpdate, replays_routing: bool) -> Check[FusedUpdate]:
    yield unless(isinstance(layout, SharedLayout), "whole layers need the shared layout")
    yield unless(not network.router_loss, "the router loss reads scores from inside them")
    yield unless(not replays_routing, "replay_routing overrules the routers inside them")
    return (yield from fused_parts(network, layout, layers))
