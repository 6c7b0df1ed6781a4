"""Start-up checks: a fast path is taken only after it has been seen to be right on this very model."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_grpo.errors import NonFiniteError, UnsupportedModelError
from lightning_grpo.log import log
from lightning_grpo.model import anatomy
from lightning_grpo.model.attention import ROUTED
from lightning_grpo.model.dtypes import HALF, CastInputs, Float32Arithmetic
from lightning_grpo.model.head import FusedHead, Head, ModuleHead
from lightning_grpo.model.head_probe import measure_transform
from lightning_grpo.model.loading import fall_back_to_sdpa
from lightning_grpo.model.network import Network
from lightning_grpo.ops.precision import exact_matmuls
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.policy.fallbacks import Ladder, first_that_holds, holds_everywhere, require_close, verdict
from lightning_grpo.policy.kernel_checks import check_half_attention
from lightning_grpo.policy.layouts import CachedLayout, Layout, PaddedLayout, SharedLayout
from lightning_grpo.records import MicroBatch, Prompt, Row, Sample


def probe_run(network: Network, prompt: int, *completions: int, seed: int = 0) -> list[Sample]:
    """A made-up group of these lengths. It draws from no global generator."""
    config = network.base.config
    size = getattr(config.get_text_config(decoder=True), "vocab_size", 128)
    tokens = sorted(set(range(min(4, size // 2), min(size, 128))) - anatomy.media_token_ids(config))
    draw = random.Random(seed).choices
    shared = Prompt(Row("a start-up check", ""), draw(tokens, k=prompt))
    return [Sample(shared, draw(tokens, k=length), list(range(length))) for length in completions]


@contextmanager
def exactly(network: Network, implementation: str | None = None) -> Iterator[None]:
    """Runs the network in float32 arithmetic, whatever its weights are stored in."""
    with ExitStack() as stack:
        if implementation is None and network.own_attention not in ("eager", "sdpa"):  # flash kernels take no float32
            implementation = "sdpa" if network.base._supports_sdpa else "eager"
        stack.enter_context(network.running(implementation, autocast=False))
        stack.enter_context(exact_matmuls())
        if network.gathered_dtype in HALF or any(parameter.dtype in HALF for parameter in network.base.parameters()):
            stack.enter_context(Float32Arithmetic())
        if isinstance(network.head, FusedHead):
            stack.enter_context(shadow(network.head, compile=False))
        yield


@contextmanager
def leaves_after(module: nn.Module) -> Iterator[list[Tensor]]:
    """Collects zeros that are added to the module's output: a backward pass to them touches no weight's gradient."""
    leaves: list[Tensor] = []

    def add_leaf(_: nn.Module, args: tuple[Tensor, ...], output: Any) -> Any:
        if not isinstance(output, Tensor):  # some layers return more than their states
            return add_leaf(_, args, output[0]), *output[1:]
        leaves.append(torch.zeros_like(output, requires_grad=True))
        return output + leaves[-1]

    with module.register_forward_hook(add_leaf):
        yield leaves


def embeddings_as_leaves(network: Network) -> AbstractContextManager[list[Tensor]]:
    return leaves_after(network.base.get_input_embeddings())


def _weighted(logprobs: Tensor) -> Tensor:
    return (logprobs * torch.arange(len(logprobs), device=logprobs.device).cos()).sum()


def check_finite(network: Network) -> None:
    with torch.no_grad(), network.running():
        scores, _ = network.score([probe_run(network, 6, 3)], 1.0, layout=PaddedLayout())
    if not scores.logprobs.isfinite().all():
        raise NonFiniteError("The model's log-probs are not finite, before any training.")


def check_causal(network: Network) -> None:
    """A token must score the same alone, before later tokens, and before padding. Without that no layout is right."""
    (long,) = run = probe_run(network, 7, 9)
    long.scored = [0, 1, 2]
    short = Sample(long.prompt, long.ids[:3], long.scored)
    require_close(
        _plain_logprobs(network, [[*run, short]]),
        _plain_logprobs(network, [[short]]).repeat(2),
        f"{type(network.base).__name__} is not causal: a token's score depends on what follows it, so the policy in "
        "training would not be the one that sampled. Use a causal model, or set is_decoder or causal in its config.",
    )


def check_attention(network: Network) -> None:
    """A fused kernel may refuse this model's head size, dtype or mask, and may do so only in the backward pass."""
    if (name := network.own_attention) in ("eager", "sdpa"):
        return

    def trains() -> None:
        with torch.enable_grad(), network.running(), embeddings_as_leaves(network) as leaves:
            network.score([probe_run(network, 6, 3, 2)], 1.0, layout=PaddedLayout())[0].logprobs.sum().backward(
                inputs=leaves
            )

    ladder: Ladder = [(name, trains), ("SDPA", partial(fall_back_to_sdpa, network.base))]
    _, chosen = first_that_holds("attn_implementation", "auto", ladder)
    if chosen != name:
        log.warning("Attention falls back to %s.", chosen)


def hooked_head(network: Network, fused: bool, compile: bool | None) -> Head:
    module = network.base.get_output_embeddings()
    ids = torch.tensor([probe_run(network, 6, 1)[0].prompt.ids], device=network.device)
    with exactly(network):
        transform, vocabulary = measure_transform(module, lambda: network.base(input_ids=ids, return_dict=True))
    holds_everywhere(True)  # it may have raised on one rank alone
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    plain = type(module) is nn.Linear and type(module.weight) is nn.Parameter and "forward" not in vars(module)
    if fused and not (plain and all(isinstance(hook, CastInputs) for hook in hooks)):
        raise UnsupportedModelError(f"the head is not a plain nn.Linear ({type(module).__qualname__})")
    head = FusedHead(module, transform, vocabulary, compile) if fused else ModuleHead(module, transform, vocabulary)
    batch, results = [probe_run(network, 5, 3, 2)], []
    for candidate in (head, Head()):
        with torch.no_grad(), shadow(network, head=candidate), exactly(network):
            results.append(network.score(batch, 1.0, layout=PaddedLayout())[0].logprobs)
    require_close(results[0], results[1], "hooking the head changes the log-probs")
    return head


def check_row_length(network: Network, length: int) -> None:
    """Equal groups at both ends of a row of about this length must score the same."""
    twin = probe_run(network, 11, 6, 3)
    filler = [probe_run(network, 8, *[15] * 8, seed=i + 1) for i in range(max(1, -(-length // 128)))]
    for sample in (sample for run in filler for sample in run):
        sample.scored = []

    def agree(running: AbstractContextManager[None]) -> bool:
        with torch.no_grad(), running:
            logprobs = network.score([twin, *filler, twin], 1.0, layout=SharedLayout())[0].logprobs
        if not logprobs.isfinite().all():
            raise NonFiniteError("The model's log-probs are not finite.")
        first, last = logprobs.chunk(2)
        return holds_everywhere(torch.allclose(first, last, rtol=2e-5, atol=1e-4))

    # A GPU's half-precision products may round by the place in the row too, so float32 has the last word.
    if not (agree(network.running(ROUTED)) or agree(exactly(network, ROUTED))):
        network.reads_row_index = True
        verdict(False, "a token's score depends on its place in the row")


def _plain_logprobs(network: Network, batch: MicroBatch) -> Tensor:
    with torch.no_grad(), exactly(network):
        return network.score(batch, 1.0, layout=PaddedLayout())[0].logprobs


def shared_layout(network: Network) -> Layout:
    layout, run = SharedLayout(), probe_run(network, 19, 12, 12)
    with torch.enable_grad(), exactly(network, ROUTED), embeddings_as_leaves(network) as leaves:
        logprobs = network.score([run], 1.0, layout=layout)[0].logprobs
        _weighted(logprobs[12:]).backward(inputs=leaves)
    gradient = leaves[0].grad
    apart = gradient is not None and not gradient[0, 19:31].any() and bool(gradient[0, :19].any())
    verdict(apart, "tokens also mix outside the attention interface")
    with torch.no_grad(), exactly(network, ROUTED):  # long completions attend one by one, on CUDA with another kernel
        one_by_one = network.score([run], 1.0, layout=SharedLayout(merge=False))[0].logprobs
    plain = _plain_logprobs(network, [run])
    for found in (logprobs.detach(), one_by_one):
        require_close(found, plain, "one row scores differently from separate rows")
    check_row_length(network, 0)
    check_half_attention(network)
    return layout


def cached_layout(network: Network, in_step: bool) -> Layout:
    """Compares log-probs and the prompt's gradient with separate rows in float32, then follows each recurrent state."""
    if network.router_loss or anatomy.rope_switch(network.base.config):
        raise UnsupportedModelError("the router loss and longrope need whole sequences")
    layout, run = CachedLayout(in_step), probe_run(network, 19, 12, 5)
    results = []
    for candidate in (layout, PaddedLayout()):
        with torch.enable_grad(), exactly(network), embeddings_as_leaves(network) as leaves:
            logprobs = network.score([run], 1.0, layout=candidate)[0].logprobs
            _weighted(logprobs).backward(inputs=leaves)
        assert leaves[0].grad is not None
        results.append((logprobs.detach(), leaves[0].grad[:, :19].sum(0)))
    require_close(results[0][0], results[1][0], "going on from a cache changes the log-probs")
    require_close(results[0][1], results[1][1], "the gradient does not flow back through the cache")

    # A state that fades fast could be dropped within the tolerance, so each must be seen to reach the loss.
    with torch.enable_grad(), exactly(network), embeddings_as_leaves(network) as leaves:
        last, cache = layout.prefill(network, run[0].prompt, len(run))
        states, reached = list(cache.recurrent_tensors()), []
        for state in states:
            state.register_hook(lambda gradient: reached.append(gradient is not None and bool(gradient.any())))
        _weighted(layout.continue_from(last, cache, network, run).values[:, 0]).backward(inputs=leaves)
    verdict(sum(reached) >= len(states), "a recurrent state is dropped after the prompt")
    return layout


def check_mlp_slices(network: Network) -> bool:
    batch = [probe_run(network, 9, 6)]
    with shadow(network.sizes, mlp_slice_tokens=None):
        whole = _plain_logprobs(network, batch)
    with shadow(network.sizes, mlp_slice_tokens=4):
        require_close(_plain_logprobs(network, batch), whole, "its MLP mixes tokens")
    return True


def check_pictures(network: Network, prompt: Prompt) -> None:
    """On a real prompt: our positions and token types must give what the model gives when left to itself."""
    assert prompt.pictures is not None
    tail = probe_run(network, 1, 3)[0].ids
    run = [Sample(prompt, tail, [0, 1, 2]), Sample(prompt, tail[:1], [])]
    ids = torch.tensor([prompt.ids + tail], device=network.device)
    owner = network.base.base_model
    with torch.no_grad(), ExitStack() as stack:
        with network.running():
            features = network.vision.features(prompt)
        with exactly(network, network.layout.attention):
            ours = network.score([run], 1.0)[0].logprobs
        inputs = {name: nn.functional.pad(value, (0, 3))[None] for name, value in prompt.pictures.token_inputs.items()}
        inputs |= prompt.pictures.pixels(range(len(prompt.row.images)))
        stack.enter_context(shadow(owner, get_image_features=lambda *args, **kwargs: features))
        if hasattr(owner, "rope_deltas"):
            stack.enter_context(shadow(owner, rope_deltas=None))
        with exactly(network):
            moved: dict[str, Any] = {name: value.to(ids.device) for name, value in inputs.items()}
            states, _ = network.states(ids, **moved)
            theirs = network.head.logits(states[0, -4:-1], 1.0).log_softmax(-1).gather(1, ids[0, -3:, None])[:, 0]
    require_close(
        ours,
        theirs,
        f"{type(network.base).__name__} scores {prompt.row.where} differently when its images are encoded ahead. "
        'Try paths.layout="padded", or choose a family from docs/vision.md.',
    )
