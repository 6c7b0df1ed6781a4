"""The update's start-up checks: a fast path is taken only after it has been seen to be right on this very model.

They compare in float32, where a fault stands out from rounding.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_grpo.errors import NonFiniteError, UnsupportedModelError
from lightning_grpo.model.attention import ROUTED
from lightning_grpo.model.dtypes import CastInputs
from lightning_grpo.model.head import FusedHead, Head, ModuleHead
from lightning_grpo.model.network import Network
from lightning_grpo.model.probes import PROBE_TOKENS, leaves_after, measure_transform, probe_run, running_in_float32
from lightning_grpo.model.routing import Routing, find_routers
from lightning_grpo.ops.agreement import TOLERANCE, distance, is_close
from lightning_grpo.ops.prefix_tree import MIN_SHARED
from lightning_grpo.ops.shadow import entered, shadow
from lightning_grpo.policy.choosing import Check, unless
from lightning_grpo.policy.layouts import CachedLayout, Layout, PaddedLayout, SharedLayout
from lightning_grpo.records import MicroBatch, Prompt, Routes, Sample

YARDSTICK_TOKENS = 3  # of each completion


def _weighted(logprobs: Tensor) -> Tensor:
    return (logprobs * torch.arange(len(logprobs), device=logprobs.device).cos()).sum()


def finite(logprobs: Tensor) -> Tensor:
    if not logprobs.isfinite().all():
        raise NonFiniteError("The model's log-probs are not finite, before any training.")
    return logprobs


def exact_logprobs(network: Network, batch: MicroBatch, layout: Layout = PaddedLayout()) -> Tensor:  # noqa: B008
    with torch.no_grad(), running_in_float32(network, layout.attention):
        return layout.logprobs(network, batch)


@contextmanager
def _token_offsets(network: Network) -> Iterator[Tensor]:
    """Zeros that are added to the probes' embeddings, by token. Their gradient is the same in every layout."""
    embeddings = network.base.get_input_embeddings()
    offsets = torch.zeros(PROBE_TOKENS, 1, device=network.device, dtype=torch.float32, requires_grad=True)

    def add(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        direction = torch.arange(output.shape[-1], device=output.device).cos()
        return output + (offsets[args[0]] * direction).to(output.dtype)

    with embeddings.register_forward_hook(add):
        yield offsets


@dataclass(frozen=True)
class Scores:
    logprobs: Tensor
    gradient: Tensor | None  # of the first group's log-probs

    @classmethod
    def of(cls, network: Network, layout: Layout, batch: MicroBatch, running: AbstractContextManager[None]) -> "Scores":
        """With a gradient if that is enabled. It leaves none on the weights."""
        with running, ExitStack() as stack:
            if not torch.is_grad_enabled():
                return cls(layout.logprobs(network, batch), None)
            offsets = stack.enter_context(_token_offsets(network))
            logprobs = layout.logprobs(network, batch)
            with torch.autocast(network.device.type, enabled=False):
                _weighted(logprobs[: sum(len(sample.targets) for sample in batch[0])]).backward(inputs=[offsets])
        return cls(logprobs.detach(), offsets.grad)

    def fault(self, exact: "Scores", rounded: "Scores | None" = None) -> str | None:
        """`rounded` are the plain path's, at this one's precision."""
        rounded = rounded or exact
        own = slice(len(self.logprobs))
        if not is_close(self.logprobs, exact.logprobs[own], rounding=distance(rounded.logprobs, exact.logprobs)):
            return "its log-probs differ from those of separate sequences"
        if exact.gradient is None or rounded.gradient is None:
            return None
        gradient = torch.zeros_like(exact.gradient) if self.gradient is None else self.gradient
        is_same = is_close(gradient, exact.gradient, 10 * TOLERANCE, distance(rounded.gradient, exact.gradient))
        return unless(is_same, "its gradient differs from that of separate sequences")


def _with_common_start(network: Network, batch: MicroBatch) -> MicroBatch:
    """The first prompt is that start alone."""
    start = probe_run(network, MIN_SHARED, 1, seed=len(batch))[0].prompt
    prompts = [replace(start, ids=start.ids + run[0].prompt.ids[: 3 * index]) for index, run in enumerate(batch)]
    return [[replace(sample, prompt=prompt) for sample in run] for run, prompt in zip(batch, prompts, strict=True)]


@dataclass(frozen=True)
class Yardstick:
    """What the plain path gives for some short groups, exactly and at the run's precision.

    There are several, since in half precision a mixture may honestly route one of them to other experts.
    """

    batch: MicroBatch
    exact: Scores
    rounded: Scores

    @classmethod
    def of(cls, network: Network, with_gradient: bool) -> "Yardstick":
        tokens = YARDSTICK_TOKENS
        batch = _with_common_start(network, [probe_run(network, 3, tokens, tokens, seed=seed) for seed in range(2)])
        batch += [probe_run(network, 3 + seed, tokens, seed=seed) for seed in range(2, 5)]
        for first, *_ in batch:  # so that some drafts are right
            first.ids = first.prompt.ids[1 : 1 + tokens]
        own_head = network.variant(head=Head())
        with torch.set_grad_enabled(with_gradient):
            exact = Scores.of(own_head, PaddedLayout(), batch, running_in_float32(own_head))
            if not network.has_half_precision:
                return cls(batch, exact, exact)
            return cls(batch, exact, Scores.of(network, PaddedLayout(), batch, network.running()))

    @property
    def honest_gap(self) -> float:
        """What rounding alone does to a token's log-prob."""
        return float((self.rounded.logprobs - self.exact.logprobs).abs().mean())

    def check(self, network: Network, layout: Layout, fuse: bool = False) -> Check[None]:
        """Fused layers cannot run in float32 arithmetic, so they are compared at the run's precision."""
        batch = self.batch if layout.mixes_prompts else self.batch[:1]
        with torch.set_grad_enabled(self.exact.gradient is not None):
            running = partial(network.running, fuse=True) if fuse else partial(running_in_float32, network)
            found = Scores.of(network, layout, batch, running(layout.attention))
        yield found.fault(self.exact, self.rounded if fuse else None)


def causal(network: Network) -> Check[None]:
    """A token must score the same alone, before later tokens, and before padding. Without that no layout is right."""
    (long,) = run = probe_run(network, 7, 9)
    long.targets = [0, 1, 2]
    short = Sample(long.prompt, long.ids[:3], long.targets)
    yield unless(
        is_close(exact_logprobs(network, [[*run, short]]), exact_logprobs(network, [[short]]).repeat(2)),
        f"{type(network.base).__name__} is not causal: a token's score depends on what follows it, so the policy in "
        "training would not be the one that sampled. Use a causal model, or set is_decoder or causal in its config.",
    )


def own_attention(network: Network) -> Check[None]:
    """A fused kernel may refuse this model's head size, dtype or mask, and may do so only in the backward pass."""
    with torch.enable_grad():
        Scores.of(network, PaddedLayout(), [probe_run(network, 6, 3, 2)], network.running())
    yield None


def hooked_head(network: Network, fused: bool) -> Check[Head]:
    module = network.base.get_output_embeddings()
    ids = torch.tensor([probe_run(network, 6, 1)[0].prompt.ids], device=network.device)
    with running_in_float32(network):
        forward = partial(network.base, input_ids=ids, use_cache=False, return_dict=True)
        transform, vocabulary = measure_transform(module, forward)
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    is_plain = type(module) is nn.Linear and type(module.weight) is nn.Parameter and "forward" not in vars(module)
    is_plain = is_plain and all(isinstance(hook, CastInputs) for hook in hooks)
    yield unless(is_plain or not fused, f"the head is not a plain nn.Linear ({type(module).__qualname__})")
    head = (FusedHead if fused else ModuleHead)(module, transform, vocabulary)
    batch = [probe_run(network, 5, 3, 2)]
    hooked, own = (exact_logprobs(network.variant(head=candidate), batch) for candidate in (head, Head()))
    yield unless(is_close(hooked, own), "hooking the head changes the log-probs")
    return head


def shared_layout(network: Network) -> Check[None]:
    run = probe_run(network, 19, 12, 12)
    with torch.enable_grad(), running_in_float32(network, ROUTED), leaves_after(network) as leaves:
        logprobs = SharedLayout().logprobs(network, [run])
        _weighted(logprobs[12:]).backward(inputs=leaves)
    gradient = leaves[0].grad
    is_apart = gradient is not None and not gradient[0, 19:31].any() and bool(gradient[0, :19].any())
    yield unless(is_apart, "tokens also mix outside the attention interface")
    # Long completions attend one by one, on CUDA with another kernel.
    both = torch.stack([logprobs.detach(), exact_logprobs(network, [run], SharedLayout(merge=False))])
    is_same = is_close(both, exact_logprobs(network, [run]).expand_as(both))
    yield unless(is_same, "a pack gives other log-probs than separate sequences")


def mixers(network: Network) -> Check[None]:
    """Prompts of unequal lengths, so that some are padded, and a lone completion. Nothing may pass between them."""
    batch = [probe_run(network, 9, 5, 1), probe_run(network, 6, 4, seed=1), probe_run(network, 2, 2, 3, seed=2)]
    with torch.enable_grad(), running_in_float32(network, ROUTED), leaves_after(network) as leaves:
        logprobs = SharedLayout(prefixes=False).logprobs(network, batch)
        _weighted(logprobs[10:]).backward(inputs=leaves)
    gradient = leaves[0].grad
    yield unless(gradient is not None and not gradient[0, :25].any(), "a recurrent state passes between prompts")
    with torch.enable_grad():
        packed = Scores.of(network, SharedLayout(prefixes=False), batch[::-1], running_in_float32(network, ROUTED))
        exact = Scores.of(network, PaddedLayout(), batch[::-1], running_in_float32(network))
    yield packed.fault(exact)
    yield from _states_reach_the_loss(network, CachedLayout(False, pass_tokens=5), batch[0])


def places(network: Network, length: int) -> Check[None]:
    """Equal groups at both ends of a pack of about this length must get the same log-probs."""
    twin = probe_run(network, 11, 6, 3)
    filler = [probe_run(network, 8, *[15] * 8, seed=i + 1) for i in range(max(1, -(-length // 128)))]
    for sample in (sample for run in filler for sample in run):
        sample.targets = []
    with torch.no_grad(), running_in_float32(network, ROUTED):  # half precision may itself round by the place
        first, last = finite(SharedLayout(prefixes=False).logprobs(network, [twin, *filler, twin])).chunk(2)
    is_same = torch.allclose(first, last, rtol=2e-5, atol=1e-4)
    yield unless(is_same, "a token's log-prob depends on its place in the pack")


def prefixes(network: Network) -> Check[bool]:
    """Two prompts that part after a common start, and that start as a prompt of its own."""
    yield unless(not network.router_loss, "the router loss counts each prompt's tokens")
    batch = _with_common_start(network, [probe_run(network, 3, 2, 2, seed=seed) for seed in range(3)])
    is_same = is_close(exact_logprobs(network, batch, SharedLayout()), exact_logprobs(network, batch))
    yield unless(is_same, "a prefix's states depend on the rest of its prompt")
    return True


def cached_layout(network: Network, in_step: bool) -> Check[Layout]:
    """Compares with the padded layout, then follows each recurrent state."""
    is_whole = network.router_loss or network.rope.scalings
    yield unless(not is_whole, "the router loss, longrope and dynamic RoPE need whole sequences")
    layout = CachedLayout(in_step, pass_tokens=5)  # so that the probe has two blocks, and padding in one
    run = probe_run(network, 19, 12, 10, 4)
    with torch.enable_grad():
        found, exact = (Scores.of(network, way, [run], running_in_float32(network)) for way in (layout, PaddedLayout()))
    yield found.fault(exact)
    yield from _states_reach_the_loss(network, layout, run)
    return CachedLayout.on(network.device, in_step)


def _states_reach_the_loss(network: Network, layout: CachedLayout, run: list[Sample]) -> Check[None]:
    """A state that fades fast could be dropped within the tolerance."""
    with torch.enable_grad(), running_in_float32(network), leaves_after(network) as leaves:
        last, cache = layout.prefill(network, run[0])
        states = list(cache.recurrent_tensors())
        reached = []
        for state in states:
            state.register_hook(lambda gradient: reached.append(gradient is not None and bool(gradient.any())))
        _weighted(layout.continue_from(last, cache, network, run).values[:, 0]).backward(inputs=leaves)
    yield unless(sum(reached) >= len(states), "a recurrent state is dropped after the prompt")


def mlp_slices(network: Network) -> Check[bool]:
    batch = [probe_run(network, 9, 6)]
    whole, sliced = (exact_logprobs(network.sized(mlp_slice_tokens=tokens), batch) for tokens in (None, 4))
    yield unless(is_close(sliced, whole), "its MLP mixes tokens")
    return True


def check_images(network: Network, layout: Layout, prompt: Prompt) -> None:
    """On a real prompt: our positions and token types must give what the model gives when left to itself."""
    assert prompt.images is not None
    tail = probe_run(network, 1, 3)[0].ids
    ids = torch.tensor([prompt.ids + tail], device=network.device)
    owner = network.base.base_model
    with torch.no_grad(), ExitStack() as stack:
        with network.running():
            features = network.vision.features([prompt], network.sizes.vision_pixels)
        ours = exact_logprobs(network, [[Sample(prompt, tail, [0, 1, 2]), Sample(prompt, tail[:1], [])]], layout)
        inputs = {name: nn.functional.pad(value, (0, 3))[None] for name, value in prompt.images.token_inputs.items()}
        inputs |= prompt.images.pixels(range(len(prompt.row.images)))
        stack.enter_context(shadow(owner, get_image_features=lambda *args, **kwargs: features))
        if hasattr(owner, "rope_deltas"):
            stack.enter_context(shadow(owner, rope_deltas=None))
        with running_in_float32(network):
            moved: dict[str, Any] = {name: value.to(ids.device) for name, value in inputs.items()}
            states, _ = network.states(ids, **moved)
            theirs = network.head.logits(states[0, -4:-1], 1.0).log_softmax(-1).gather(1, ids[0, -3:, None])[:, 0]
    if not is_close(ours, theirs):
        raise UnsupportedModelError(
            f"{type(network.base).__name__} scores {prompt.row.where} differently when its images are encoded ahead. "
            'Try paths.layout="padded", or choose a family from docs/vision.md.'
        )


def packed_images(network: Network, layout: Layout, prompts: list[Prompt]) -> Check[bool]:
    """Two real prompts with images, with a text between them, against each in a pass of its own."""
    assert network.vision is not None
    with torch.no_grad(), network.running():  # the features are kept, so the tower runs as it will in training
        network.vision.features(prompts, network.sizes.vision_pixels)
    (text,) = run = probe_run(network, 5, 3)
    first, last = ([replace(text, prompt=prompt), Sample(prompt, text.ids[1:], [1])] for prompt in prompts)
    alone = torch.cat([exact_logprobs(network, [own], layout) for own in (first, run, last)])
    is_same = is_close(exact_logprobs(network, [first, run, last], layout), alone)
    yield unless(is_same, "a prompt's log-probs depend on the images beside it")
    return True


def _traced(network: Network, routing: Routing, sample: Sample) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The log-probs, and for each router its choices and their weights, as the experts get them."""
    calls: list[tuple[Tensor, ...]] = []
    hooks = (router.experts.register_forward_pre_hook(lambda _, args: calls.append(args)) for router in routing.routers)
    with running_in_float32(network), routing.replaying(), entered(hooks):
        logprobs = PaddedLayout().logprobs(network.variant(routing=routing), [[sample]])
    return logprobs, [call[1].flatten(0, -2) for call in calls], [call[2] for call in calls]


@torch.no_grad()
def replayed_routing(network: Network) -> Check[Routing]:
    """Replays a sample's own choices, which must change nothing, and then those of its neighbouring tokens."""
    network = network.sized(mlp_slice_tokens=None)
    (sample,) = probe_run(network, 9, 7)
    with running_in_float32(network):
        routing = Routing(find_routers(network.layers, partial(PaddedLayout().run, network, [[sample]])))
    yield None  # it may have raised on one rank alone
    plain, own, _ = _traced(network, routing, sample)
    tokens = len(sample.prompt.ids) + len(sample.ids)
    yield unless(all(len(chosen) == tokens for chosen in own), "its routers do not see each token once")

    def replayed(chosen: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        return _traced(network, routing, replace(sample, routes=Routes.of(sample.prompt, chosen.cpu().short())))

    again, *_ = replayed(torch.stack(own, 1).flip(2))
    yield unless(is_close(again, plain), "replaying its own choices changes its log-probs")
    others = torch.stack(own, 1).roll(1, 0)
    _, used, weights = replayed(others)
    yield unless(torch.equal(torch.stack(used, 1), others), "its routers do not take the experts they are given")
    yield unless(all(share.all() for share in weights), "its routers give no weight to experts of other groups")
    return routing
