"""Measures what a model does after its head. Config fields mislead, so none is read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_grpo.errors import UnsupportedModelError
from lightning_grpo.ops.tiles import Transform


def measure_transform(head: nn.Module | None, forward: Callable[[], Any]) -> tuple[Transform, int]:
    """The function from the head's output to the logits, and how many entries it keeps.

    `forward` runs the model on one short row.
    """
    if not isinstance(head, nn.Module):
        raise UnsupportedModelError("the model has no output embeddings")
    outputs: list[Tensor] = []
    ramps: list[Tensor] = []

    def replace_by_ramp(_: nn.Module, args: Any, output: Tensor) -> Tensor:
        ramp = torch.linspace(-12, 12, output.numel(), dtype=torch.float32, device=output.device).sinh().flip(0) / 64
        ramp[0], ramp[1] = 1e-4, 1e9  # the slope at zero, and the ceiling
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
