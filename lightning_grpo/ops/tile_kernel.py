"""The work on one tile of logits as Triton kernels, with a program for each row. `tiles.py` has the plain forms.

Every option is an argument, so a run compiles each kernel once, whatever its packs and filters.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_grpo.ops.devices import Launch
from lightning_grpo.ops.filters import KeptSet

_BLOCK = 2048
_LOG_FLOOR = tl.constexpr(-60.0)
_NOT_FIXED = {"do_not_specialize": ["is_filtered"], "do_not_specialize_on_alignment": ["floors", "allowed"]}


@triton.jit
def _transformed(x: tl.tensor, gain: tl.tensor, ceiling: tl.tensor, CAPPED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The logits, and their derivative over `gain`."""
    if CAPPED:
        tanh = 2 * tl.sigmoid(x * (2 * gain / ceiling)) - 1
        return tanh * ceiling, 1 - tanh * tanh
    else:
        return x * gain, 1.0


@triton.jit(**_NOT_FIXED)
def fold_rows(
    tile: tl.tensor,
    targets: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    others: tl.tensor,
    moments: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    rescales: tl.tensor,
    floors: tl.tensor,
    allowed: tl.tensor,
    is_filtered: tl.tensor,
    columns: tl.tensor,
    gain: tl.tensor,
    ceiling: tl.tensor,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """It reads a row twice, but the second time from the cache."""
    row = tl.program_id(0)
    start = row.to(tl.int64) * columns
    target = tl.load(targets + row)
    floor = tl.load(floors + row, is_filtered > 0, float("-inf"))
    old_peak = tl.load(peaks + row)
    highest = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, columns, BLOCK):
        column = first + tl.arange(0, BLOCK)
        z, _ = _transformed(tl.load(tile + start + column, column < columns, 0.0), gain, ceiling, CAPPED)
        highest = tl.maximum(highest, tl.where(column < columns, z, float("-inf")))
    peak = tl.maximum(old_peak, tl.max(highest, 0))

    total = tl.zeros([BLOCK], tl.float32)
    kept = tl.zeros([BLOCK], tl.float32)
    moment = tl.zeros([BLOCK], tl.float32)
    for first in range(0, columns, BLOCK):
        column = first + tl.arange(0, BLOCK)
        exists = column < columns
        z, damping = _transformed(tl.load(tile + start + column, exists, 0.0), gain, ceiling, CAPPED)
        shifted = tl.where(z - peak < _LOG_FLOOR, _LOG_FLOOR, z - peak)  # `maximum` would hide a NaN
        weight = tl.where(exists, tl.exp(shifted), 0.0)
        total += weight
        moment += shifted * weight
        is_allowed = tl.load(allowed + column, exists & (is_filtered > 0), 1) != 0
        weight = tl.where((column != target) & (z >= floor) & is_allowed, weight, 0.0)
        kept += weight
        tl.store(weights + start + column, weight * damping, exists)

    rescale = tl.exp(old_peak - peak)
    old_total = tl.load(totals + row)
    tl.store(moments + row, rescale * (tl.load(moments + row) + (old_peak - peak) * old_total) + tl.sum(moment, 0))
    tl.store(totals + row, rescale * old_total + tl.sum(total, 0))
    tl.store(others + row, rescale * tl.load(others + row) + tl.sum(kept, 0))
    tl.store(peaks + row, peak)
    tl.store(rescales + row, rescale)
    is_inside = (target >= 0) & (target < columns)
    at_target, _ = _transformed(tl.load(tile + start + target, is_inside, 0.0), gain, ceiling, CAPPED)
    tl.store(chosen + row, at_target, is_inside)


@triton.jit(**_NOT_FIXED)
def gradient_rows(
    tile: tl.tensor,
    targets: tl.tensor,
    log_totals: tl.tensor,
    entropies: tl.tensor,
    by_logprob: tl.tensor,
    at_target: tl.tensor,
    log_kept: tl.tensor,
    by_filtered: tl.tensor,
    by_entropy: tl.tensor,
    gradients: tl.tensor,
    floors: tl.tensor,
    allowed: tl.tensor,
    is_filtered: tl.tensor,
    columns: tl.tensor,
    gain: tl.tensor,
    ceiling: tl.tensor,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = column < columns
    at = row.to(tl.int64) * columns + column
    z, damping = _transformed(tl.load(tile + at, exists, 0.0), gain, ceiling, CAPPED)
    logprob = tl.maximum(z - tl.load(log_totals + row), _LOG_FLOOR)
    gradient = -tl.exp(logprob) * tl.load(by_logprob + row)
    if is_filtered > 0:
        is_kept = (z >= tl.load(floors + row)) & (tl.load(allowed + column, exists, 0) != 0)
        within = tl.exp(tl.minimum(tl.maximum(z - tl.load(log_kept + row), _LOG_FLOOR), 0.0))
        gradient -= tl.where(is_kept, within, 0.0) * tl.load(by_filtered + row)
    gradient = tl.where(column == tl.load(targets + row), tl.load(at_target + row), gradient)
    gradient -= tl.exp(logprob) * (logprob + tl.load(entropies + row)) * tl.load(by_entropy + row)
    tl.store(gradients + at, gradient * damping, exists)


def launch(
    kernel: object, tile: Tensor, tensors: list[Tensor], kept: KeptSet | None, gain: float, ceiling: float | None
) -> Launch:
    """`tensors` are the kernel's arguments between the tile and the filter's. `ceiling` is that of a softcap."""
    rows, columns = tile.shape
    grid = (rows,) if kernel is fold_rows else (rows, triton.cdiv(columns, _BLOCK))
    unread = tile, tile.new_empty(1, dtype=torch.bool)
    filtered = (*unread, 0) if kept is None else (kept.floors, kept.allowed, 1)
    arguments = tile, *tensors, *filtered, columns, float(gain), float(ceiling or 1)
    settings = {"num_warps": 8, "maxnreg": 80}  # left to itself, the assembler may spill to stay at 64 registers
    return Launch(kernel, grid, arguments, {"CAPPED": ceiling is not None, "BLOCK": _BLOCK}, settings)
