"""Ways to try a model out: made-up samples, exact arithmetic, few layers, and a measure of what follows its head."""

import math
import random
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from lightning_grpo.distributed import local
from lightning_grpo.errors import UnsupportedModelError
from lightning_grpo.model import anatomy, savings
from lightning_grpo.model.dtypes import HALF, Float32Arithmetic, with_float32_convolutions
from lightning_grpo.model.network import Network
from lightning_grpo.ops.agreement import made_up
from lightning_grpo.ops.compiling import tensors_in
from lightning_grpo.ops.precision import exact_matmuls
from lightning_grpo.ops.shadow import entered
from lightning_grpo.ops.tiles import Transform
from lightning_grpo.records import Prompt, Row, Sample

PROBE_TOKENS = 128  # their ids are below this
_NOT_OF_THE_KIND = re.compile(r"training|_.*|.*(idx|index|layer_id|layer_num|layer_number)")


def probe_run(network: Network, prompt: int, *completions: int, seed: int = 0) -> list[Sample]:
    """A made-up group of these lengths. It draws from no global generator."""
    config = network.base.config
    size = getattr(config.get_text_config(decoder=True), "vocab_size", PROBE_TOKENS)
    tokens = sorted(set(range(min(4, size // 2), min(size, PROBE_TOKENS))) - anatomy.media_token_ids(config))
    draw = random.Random(seed).choices
    shared = Prompt(Row("a start-up check", ""), draw(tokens, k=prompt))
    return [Sample(shared, draw(tokens, k=length), list(range(length))) for length in completions]


def _is_biased_conv(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d) and module.bias is not None


@contextmanager
def running_in_float32(network: Network, implementation: str | None = None) -> Iterator[None]:
    """Runs the network in float32 arithmetic, whatever its weights are stored in."""
    if implementation is None and network.own_attention not in ("eager", "sdpa"):  # flash kernels take no float32
        implementation = "sdpa" if network.base._supports_sdpa else "eager"
    with network.running(implementation, autocast=False), float32_arithmetic(network):
        yield


@contextmanager
def float32_arithmetic(network: Network) -> Iterator[None]:
    """For a network that is running, with autocast off."""
    with ExitStack() as stack:
        stack.enter_context(exact_matmuls())
        if network.gathered_dtype in HALF or any(parameter.dtype in HALF for parameter in network.base.parameters()):
            stack.enter_context(Float32Arithmetic())
            mixers = [module for module in network.base.modules() if any(map(_is_biased_conv, module.children()))]
            stack.enter_context(savings.wrapped(mixers, with_float32_convolutions))
        yield


@contextmanager
def leaves_after(network: Network, module: nn.Module | None = None) -> Iterator[list[Tensor]]:
    """Collects zeros added to the embeddings, or to a module's output. A backward pass to them spares the weights."""
    leaves: list[Tensor] = []

    def add_leaf(_: nn.Module, args: tuple[Tensor, ...], output: Any) -> Any:
        if not isinstance(output, Tensor):  # some layers return more than their states
            return add_leaf(_, args, output[0]), *output[1:]
        leaves.append(torch.zeros_like(output, requires_grad=True))
        return output + leaves[-1]

    with (module or network.base.get_input_embeddings()).register_forward_hook(add_leaf):
        yield leaves


@contextmanager
def nonzero_adapter(model: Any) -> Iterator[None]:
    """Gives a new adapter passing values in place of its zeros, which would hide any fault in its own path."""
    zeros = [weight for weight in model.parameters() if weight.requires_grad and isinstance(model, PeftModel)]
    zeros = [weight for weight in zeros if not local(weight.detach()).any()]
    spread = {}  # so that a LoRA moves its layer's output by about a tenth
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            for name, up in layer.lora_B.items():
                spread[up.weight] = 0.1 / (layer.scaling[name] * math.sqrt(layer.r[name]) or 1)
    values = [local(weight.detach()) for weight in zeros]
    try:
        for seed, (weight, value) in enumerate(zip(zeros, values, strict=True)):
            value.copy_(made_up(value, *value.shape, seed=seed) * spread.get(weight, 0.02))
        yield
    finally:
        for value in values:
            value.zero_()


def measure_transform(head: nn.Module | None, forward: Callable[[], Any]) -> tuple[Transform, int]:
    """The function from the head's output to the logits, and how many entries it keeps.

    `forward` runs the model on one short sequence. Config fields mislead, so none is read.
    """
    if not isinstance(head, nn.Module):
        raise UnsupportedModelError("the model has no output embeddings")
    outputs: list[Tensor] = []
    ramps: list[Tensor] = []

    def replace_by_ramp(_: nn.Module, args: Any, output: Tensor) -> Tensor:
        ramp = torch.linspace(-12, 12, output.numel(), dtype=torch.float32, device=output.device).sinh().flip(0) / 64
        ramp[0] = 1e-4  # the slope at zero
        ramp[1] = 1e9  # the ceiling
        ramps.append(ramp.view(output.shape))
        return ramps[-1].clone()

    with torch.no_grad(), head.register_forward_hook(lambda _, args, output: outputs.append(output.clone())):
        real = forward().logits
    if len(outputs) != 1 or outputs[0].shape[:-1] != real.shape[:-1] or outputs[0].shape[-1] < real.shape[-1]:
        raise UnsupportedModelError("its logits do not come from one call of the head")
    with torch.enable_grad(), head.register_forward_hook(replace_by_ramp):
        answer = forward().logits
    if answer.requires_grad:
        raise UnsupportedModelError("trainable weights act after the head")

    vocabulary = real.shape[-1]
    low, high = answer.flatten()[:2].tolist()
    scale = float(f"{low / 1e-4:.7g}")
    transform = Transform(scale, softcap=high if 0 < high < 1e8 * scale else None)
    rounding = max(4 * torch.finfo(outputs[0].dtype).eps, 1e-5)
    on_ramp = torch.allclose(transform(ramps[0][..., :vocabulary]), answer.float(), rtol=1e-5, atol=1e-7)
    on_real = torch.allclose(transform(outputs[0][..., :vocabulary].float()), real.float(), rounding, rounding)
    if not (on_ramp and on_real):
        raise UnsupportedModelError("what follows the head is neither a scale nor a softcap")
    return transform, vocabulary


def _traits(module: nn.Module) -> Hashable:
    plain = ((name, value) for name, value in vars(module).items() if isinstance(value, int | float | str | None))
    settings = tuple((name, value) for name, value in plain if not _NOT_OF_THE_KIND.fullmatch(name))
    weights = tuple((weight.shape, weight.dtype, weight.requires_grad) for weight in module.parameters(recurse=False))
    hooks = len(module._forward_hooks), len(module._forward_pre_hooks), len(module._backward_hooks)
    return type(module).__name__, settings, weights, hooks, "forward" in vars(module)


def kinds_of(network: Network) -> list[Hashable]:
    """For each layer, a value that is the same for those that differ only in their weights."""
    types = getattr(network.base.config.get_text_config(decoder=True), "layer_types", None) or ()
    return [(*types[index : index + 1], *map(_traits, layer.modules())) for index, layer in enumerate(network.layers)]


class _Skipped(nn.Module):
    """Hands its hidden states on. To the model it has the attributes of the layer that it stands for."""

    def __init__(self, layer: nn.Module, outputs: int | None) -> None:
        super().__init__()
        vars(self).update(skipped_layer=layer, skipped_outputs=outputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["skipped_layer"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        states = tensors_in(args, kwargs)[0]
        return states if self.skipped_outputs is None else (states, *[None] * (self.skipped_outputs - 1))


def skippable_layers(network: Network, forward: Callable[[], object]) -> dict[nn.Module, int | None]:
    """All but the first and the last of each kind, each with the length of the tuple that it returns, if it does.

    `forward` runs the model once.
    """
    found: dict[nn.Module, int | None] = {}

    def note(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        states, *rest = output if isinstance(output, tuple | list) else (output,)
        if isinstance(states, Tensor) and states.shape == tensors_in(args, kwargs)[0].shape:
            found[layer] = None if output is states else 1 + len(rest)

    with entered(layer.register_forward_hook(note, with_kwargs=True) for layer in network.layers):
        forward()
    by_kind = list(zip(kinds_of(network), network.layers, strict=True))
    kept = {*dict(by_kind).values(), *dict(reversed(by_kind)).values()}
    return {layer: outputs for layer, outputs in found.items() if layer not in kept}


@contextmanager
def without_layers(network: Network, skipped: dict[nn.Module, int | None]) -> Iterator[Network]:
    """Gives the network without these layers. A wrong layout, kernel or fusion shows in any layer of its kind."""
    stacks = [module for module in anatomy.text_modules(network.base) if isinstance(module, nn.ModuleList)]
    with ExitStack() as undo:
        for stack in stacks:
            for index, layer in enumerate(stack):
                if layer in skipped:
                    stack[index] = _Skipped(layer, skipped[layer])
                    undo.callback(stack.__setitem__, index, layer)
        kept = [layer for layer in network.layers if layer not in skipped]
        mlps = [mlp for mlp in anatomy.mlps_of(kept) if mlp in network.mlps]
        yield network.variant(layers=kept, mlps=mlps, routing=None) if skipped else network
