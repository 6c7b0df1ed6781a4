"""Start-up checks: a fast path is taken only after it has been seen to be right on this very model."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_grpo.errors import NonFiniteError, UnsupportedModelError, require
from lightning_grpo.log import log
from lightning_grpo.model.attention import ROUTED
from lightning_grpo.model.dtypes import CastInputs
from lightning_grpo.model.head import FusedHead, Head, ModuleHead
from lightning_grpo.model.loading import fall_back_to_sdpa
from lightning_grpo.model.network import Network
from lightning_grpo.model.probes import leaves_after, measure_transform, probe_run, running_in_float32
from lightning_grpo.ops.precision import exact_matmuls
from lightning_grpo.ops.prefix_tree import MIN_SHARED
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.policy.fallbacks import (
    Fallbacks,
    first_that_passes,
    holds_everywhere,
    require_close,
    require_everywhere,
)
from lightning_grpo.policy.kernel_checks import check_compiled_head
from lightning_grpo.policy.layouts import CachedLayout, Layout, PaddedLayout, SharedLayout
from lightning_grpo.records import MicroBatch, Prompt, Sample
from lightning_grpo.settings import Paths


def _weighted(logprobs: Tensor) -> Tensor:
    return (logprobs * torch.arange(len(logprobs), device=logprobs.device).cos()).sum()


def check_finite(network: Network) -> None:
    # The float32 comparisons that follow reuse the Triton kernels that a float32 pass compiles here.
    precision = exact_matmuls() if network.compute_dtype == torch.float32 else nullcontext()
    with torch.no_grad(), network.running(), precision:
        logprobs = PaddedLayout().logprobs(network, [probe_run(network, 6, 3)])
    if not logprobs.isfinite().all():
        raise NonFiniteError("The model's log-probs are not finite, before any training.")


def check_causal(network: Network) -> None:
    """A token must score the same alone, before later tokens, and before padding. Without that no layout is right."""
    (long,) = run = probe_run(network, 7, 9)
    long.targets = [0, 1, 2]
    short = Sample(long.prompt, long.ids[:3], long.targets)
    require_close(
        plain_logprobs(network, [[*run, short]]),
        plain_logprobs(network, [[short]]).repeat(2),
        f"{type(network.base).__name__} is not causal: a token's score depends on what follows it, so the policy in "
        "training would not be the one that sampled. Use a causal model, or set is_decoder or causal in its config.",
    )


def check_attention(network: Network) -> None:
    """A fused kernel may refuse this model's head size, dtype or mask, and may do so only in the backward pass."""
    if (name := network.own_attention) in ("eager", "sdpa"):
        return

    def trains() -> None:
        with torch.enable_grad(), network.running(), leaves_after(network) as leaves:
            PaddedLayout().logprobs(network, [probe_run(network, 6, 3, 2)]).sum().backward(inputs=leaves)

    fallbacks: Fallbacks = [(name, trains), ("SDPA", partial(fall_back_to_sdpa, network.base))]
    _, chosen = first_that_passes("attn_implementation", "auto", fallbacks)
    if chosen != name:
        log.warning("Attention falls back to %s.", chosen)


def choose_head(network: Network, paths: Paths, float32: bool) -> tuple[Head, str]:
    hooked = partial(_hooked_head, network)
    heads: Fallbacks = [("fused", partial(hooked, True)), ("module", partial(hooked, False)), ("logits", Head)]
    head, chosen = first_that_passes("paths.head", paths.head, heads)
    if isinstance(head, ModuleHead):
        head = replace(head, float32=float32)
    else:
        require(not float32, f"float32_head needs the head apart from the model, but its path is {chosen}. Unset it.")
    if not isinstance(head, FusedHead):
        return head, chosen
    if network.device.type == "cuda" if paths.compile_head is None else paths.compile_head:
        tiles: Fallbacks = [("compiled", partial(check_compiled_head, network, head)), ("plain", lambda: False)]
        compiles, tile = first_that_passes("paths.compile_head", "auto", tiles)
        return replace(head, compile=compiles), chosen if compiles else f"{chosen}, with its tile {tile}"
    return head, chosen


def check_router_loss(network: Network) -> None:
    if network.router_loss:
        with torch.enable_grad(), network.running():
            found = PaddedLayout().run(network, [probe_run(network, 4, 2)]).router_loss
        require(isinstance(found, Tensor), "This model returns no router loss. Set router_aux_loss_coef=0.")


def _hooked_head(network: Network, fused: bool) -> Head:
    module = network.base.get_output_embeddings()
    ids = torch.tensor([probe_run(network, 6, 1)[0].prompt.ids], device=network.device)
    with running_in_float32(network):
        transform, vocabulary = measure_transform(module, lambda: network.base(input_ids=ids, return_dict=True))
    holds_everywhere(True)  # it may have raised on one rank alone
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    plain = type(module) is nn.Linear and type(module.weight) is nn.Parameter and "forward" not in vars(module)
    if fused and not (plain and all(isinstance(hook, CastInputs) for hook in hooks)):
        raise UnsupportedModelError(f"the head is not a plain nn.Linear ({type(module).__qualname__})")
    head = (FusedHead if fused else ModuleHead)(module, transform, vocabulary)
    batch = [probe_run(network, 5, 3, 2)]
    hooked, own = (plain_logprobs(network.variant(head=candidate), batch) for candidate in (head, Head()))
    require_close(hooked, own, "hooking the head changes the log-probs")
    return head


def place_is_irrelevant(network: Network, length: int) -> bool:
    """Whether equal groups at both ends of a pack of about this length get the same log-probs."""
    twin = probe_run(network, 11, 6, 3)
    filler = [probe_run(network, 8, *[15] * 8, seed=i + 1) for i in range(max(1, -(-length // 128)))]
    for sample in (sample for run in filler for sample in run):
        sample.targets = []

    def agree(running: AbstractContextManager[None]) -> bool:
        with torch.no_grad(), running:
            logprobs = SharedLayout(prefixes=False).logprobs(network, [twin, *filler, twin])
        if not logprobs.isfinite().all():
            raise NonFiniteError("The model's log-probs are not finite.")
        first, last = logprobs.chunk(2)
        return holds_everywhere(torch.allclose(first, last, rtol=2e-5, atol=1e-4))

    # A GPU's half-precision matmuls may round by the place in the pack too, so float32 has the last word.
    return agree(network.running(ROUTED)) or agree(running_in_float32(network, ROUTED))


def plain_logprobs(network: Network, batch: MicroBatch) -> Tensor:
    with torch.no_grad(), running_in_float32(network):
        return PaddedLayout().logprobs(network, batch)


def check_shared_layout(network: Network) -> None:
    layout = SharedLayout()
    run = probe_run(network, 19, 12, 12)
    with torch.enable_grad(), running_in_float32(network, ROUTED), leaves_after(network) as leaves:
        logprobs = layout.logprobs(network, [run])
        _weighted(logprobs[12:]).backward(inputs=leaves)
    gradient = leaves[0].grad
    apart = gradient is not None and not gradient[0, 19:31].any() and bool(gradient[0, :19].any())
    require_everywhere(apart, "tokens also mix outside the attention interface")
    with (
        torch.no_grad(),
        running_in_float32(network, ROUTED),
    ):  # long completions attend one by one, on CUDA with another kernel
        one_by_one = SharedLayout(merge=False).logprobs(network, [run])
    plain = plain_logprobs(network, [run])
    for found in (logprobs.detach(), one_by_one):
        require_close(found, plain, "a pack gives other log-probs than separate sequences")


def check_prefixes(network: Network) -> bool:
    """Two prompts that part after a common start, and that start as a prompt of its own."""
    require_everywhere(not network.router_loss, "the router loss counts each prompt's tokens")
    batch = [probe_run(network, 3, 2, 2, seed=seed) for seed in range(3)]
    start = probe_run(network, MIN_SHARED, 1, seed=3)[0].prompt
    for index, run in enumerate(batch):
        prompt = replace(start, ids=start.ids + run[0].prompt.ids[: 3 * index])
        batch[index] = [replace(sample, prompt=prompt) for sample in run]
    with torch.no_grad(), running_in_float32(network, ROUTED):
        found = SharedLayout().logprobs(network, batch)
    require_close(found, plain_logprobs(network, batch), "a prefix's states depend on the rest of its prompt")
    return True


def cached_layout(network: Network, in_step: bool) -> Layout:
    """Compares log-probs and the prompt's gradient with the padded layout's, then follows each recurrent state."""
    if network.router_loss or network.rope.scalings:
        raise UnsupportedModelError("the router loss, longrope and dynamic RoPE need whole sequences")
    layout = CachedLayout(in_step, pass_tokens=5)  # so that the probe has two blocks, and padding in one
    run = probe_run(network, 19, 12, 10, 4)
    results = []
    for candidate in (layout, PaddedLayout()):
        with torch.enable_grad(), running_in_float32(network), leaves_after(network) as leaves:
            logprobs = candidate.logprobs(network, [run])
            _weighted(logprobs).backward(inputs=leaves)
        assert leaves[0].grad is not None
        results.append((logprobs.detach(), leaves[0].grad[:, :19].sum(0)))
    require_close(results[0][0], results[1][0], "going on from a cache changes the log-probs")
    require_close(results[0][1], results[1][1], "the gradient does not flow back through the cache")

    # A state that fades fast could be dropped within the tolerance, so each must be seen to reach the loss.
    with torch.enable_grad(), running_in_float32(network), leaves_after(network) as leaves:
        last, cache = layout.prefill(network, run[0])
        states = list(cache.recurrent_tensors())
        reached = []
        for state in states:
            state.register_hook(lambda gradient: reached.append(gradient is not None and bool(gradient.any())))
        _weighted(layout.continue_from(last, cache, network, run).values[:, 0]).backward(inputs=leaves)
    require_everywhere(sum(reached) >= len(states), "a recurrent state is dropped after the prompt")
    return CachedLayout.on(network.device, in_step)


def check_mlp_slices(network: Network) -> bool:
    batch = [probe_run(network, 9, 6)]
    whole, sliced = (plain_logprobs(network.sized(mlp_slice_tokens=tokens), batch) for tokens in (None, 4))
    require_close(sliced, whole, "its MLP mixes tokens")
    return True


def check_images(network: Network, layout: Layout, prompt: Prompt) -> None:
    """On a real prompt: our positions and token types must give what the model gives when left to itself."""
    assert prompt.images is not None
    tail = probe_run(network, 1, 3)[0].ids
    run = [Sample(prompt, tail, [0, 1, 2]), Sample(prompt, tail[:1], [])]
    ids = torch.tensor([prompt.ids + tail], device=network.device)
    owner = network.base.base_model
    with torch.no_grad(), ExitStack() as stack:
        with network.running():
            features = network.vision.features(prompt, network.sizes.vision_pixels)
        with running_in_float32(network, layout.attention):
            ours = layout.logprobs(network, [run])
        inputs = {name: nn.functional.pad(value, (0, 3))[None] for name, value in prompt.images.token_inputs.items()}
        inputs |= prompt.images.pixels(range(len(prompt.row.images)))
        stack.enter_context(shadow(owner, get_image_features=lambda *args, **kwargs: features))
        if hasattr(owner, "rope_deltas"):
            stack.enter_context(shadow(owner, rope_deltas=None))
        with running_in_float32(network):
            moved: dict[str, Any] = {name: value.to(ids.device) for name, value in inputs.items()}
            states, _ = network.states(ids, **moved)
            theirs = network.head.logits(states[0, -4:-1], 1.0).log_softmax(-1).gather(1, ids[0, -3:, None])[:, 0]
    require_close(
        ours,
        theirs,
        f"{type(network.base).__name__} scores {prompt.row.where} differently when its images are encoded ahead. "
        'Try paths.layout="padded", or choose a family from docs/vision.md.',
    )
