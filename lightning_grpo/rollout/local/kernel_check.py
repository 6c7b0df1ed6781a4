"""Whether decoding attention may take the Triton kernel, on this device and for this model."""

import subprocess
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import Tensor

from lightning_grpo.errors import REFUSALS
from lightning_grpo.policy.fallbacks import TOLERANCE, is_close, reason_to_step_aside
from lightning_grpo.policy.kernel_checks import HALF_TOLERANCE
from lightning_grpo.rollout.local.cache import Attention, Layer

KERNEL_DEVICES = ("cuda",)
MAX_HEAD_SIZE = 512
_LENGTHS = (0, 5, 300)  # a row with no stored key, one within a page, and one that several programs share
_LARGEST_WINDOW = 200


def obstacle(attention: Attention, page_size: int, device: torch.device) -> str | None:
    """Why the plain path must serve. None once the kernel has been seen to be right for each kind of layer."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return "Triton uses no tensor cores on cards before Ampere"
    if not all(layer.slides for layer in attention.layers):
        return "a mask is neither causal nor a sliding window"
    if any(max(layer.key_size, layer.value_size) > MAX_HEAD_SIZE for layer in attention.layers):
        return f"a head is wider than {MAX_HEAD_SIZE}"
    from triton.errors import TritonError

    try:
        kinds = dict.fromkeys(replace(layer, store=0, writes=True) for layer in attention.layers)
        is_right = all(_is_right(layer, page_size, device) for layer in kinds)
    except (*REFUSALS, TritonError, OSError, subprocess.SubprocessError) as error:  # it builds with a C compiler
        return reason_to_step_aside(error)
    return None if is_right else "its result differs from plain attention"


def _dense(layer: Layer, query: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
    """One row's attention, with keys and values of [tokens, heads, size]."""
    keys, values = (x.float().repeat_interleave(layer.query_heads // layer.heads, 1) for x in (keys, values))
    scores = (query.float() * keys).sum(-1) * layer.scale
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[None]])
    return (scores.softmax(0)[: len(values), :, None] * values).sum(0)


def _is_right(layer: Layer, page_size: int, device: torch.device) -> bool:
    """On made-up tensors, where one operation's rounding is far smaller than a fault."""
    from lightning_grpo.ops import paged_kernel

    generator = torch.Generator().manual_seed(0)

    def made_up(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, layer.dtype)

    rows = len(_LENGTHS)
    width = max(_LENGTHS) // page_size + 1
    table = torch.randperm(rows * width, generator=generator).view(rows, width).to(device, torch.int32)
    keys, values = (made_up(rows * width, layer.heads, page_size, size) for size in (layer.key_size, layer.value_size))
    key, value = (made_up(rows, layer.heads, size) for size in (layer.key_size, layer.value_size))
    query = made_up(rows, layer.query_heads, layer.key_size) / (layer.scale * layer.key_size**0.5)
    sinks = made_up(layer.query_heads) if layer.has_sinks else None
    window = layer.rule.window and min(layer.rule.window, _LARGEST_WINDOW)
    options = paged_kernel.Options(layer.scale, window, layer.softcap, writes=True)
    lengths = torch.tensor(_LENGTHS, device=device)
    found = paged_kernel.attend(query, key, value, keys, values, table, lengths, sinks, options)
    for row, length in enumerate(_LENGTHS):
        seen = slice(max(0, length + 1 - window) if window else 0, length + 1)
        stored = [pool[table[row].long()].transpose(1, 2).flatten(0, 1)[seen] for pool in (keys, values)]
        has_stored = stored[0][-1].equal(key[row]) and stored[1][-1].equal(value[row])
        tolerance = TOLERANCE if layer.dtype == torch.float32 else HALF_TOLERANCE
        if not (has_stored and is_close(found[row], _dense(layer, query[row], stored[0], stored[1], sinks), tolerance)):
            return False
    return True
