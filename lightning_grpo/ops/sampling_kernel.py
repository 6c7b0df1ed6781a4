"""Triton kernels that draw a token for each row of logits. `rollout/local/sampler.py` has the plain form.

A token's depth is how far its logit lies below the row's largest, as a whole number. Every filter keeps the tokens down
to some depth, which is found digit by digit with no sorting. All sums have a fixed order, so a run repeats.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_grpo.ops.devices import Launch
from lightning_grpo.records import Filter

_CHUNK = tl.constexpr(2048)  # logits of one program
_A_NAT = tl.constexpr(2.0**21)  # in depth, whose step is then a float32 logit's own
_TOO_DEEP = tl.constexpr(1 << 28)  # 128 nats, where a float32 probability is 0
_FIRST_SHIFT = tl.constexpr(24)  # a digit has four bits
_LOWEST = tl.constexpr(-1e30)
_SUMS = tl.constexpr(4)  # of a chunk: the log-sum of all, and the peak, log-sum and count of those that are kept


@triton.jit
def _chunk(
    logits: tl.tensor, allowed: tl.tensor, chunk: tl.tensor, gain: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, ...]:
    ids = chunk * _CHUNK + tl.arange(0, _CHUNK)
    z = tl.load(logits + tl.program_id(0).to(tl.int64) * VOCABULARY + ids, ids < VOCABULARY, float("-inf")) * gain
    return ids, z, tl.load(allowed + ids, ids < VOCABULARY, 0) != 0


@triton.jit
def _depth(z: tl.tensor, peaks: tl.tensor) -> tl.tensor:
    return tl.minimum((tl.load(peaks + tl.program_id(0)) - z) * _A_NAT, _TOO_DEEP).to(tl.int32)


@triton.jit(do_not_specialize=["is_filtered"])
def sum_chunks(
    logits: tl.tensor,
    allowed: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    limits: tl.tensor,
    gain: tl.tensor,
    is_filtered: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    _, z, is_kept = _chunk(logits, allowed, tl.program_id(1), gain, VOCABULARY)
    if is_filtered > 0:
        is_kept &= _depth(z, peaks) <= tl.load(limits + tl.program_id(0))
    sums += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * _SUMS
    peak = tl.maximum(tl.max(z, 0), _LOWEST)
    tl.store(sums, peak + tl.log(tl.sum(tl.exp(z - peak), 0)))
    z = tl.where(is_kept, z, float("-inf"))
    peak = tl.maximum(tl.max(z, 0), _LOWEST)
    tl.store(sums + 1, peak)
    tl.store(sums + 2, peak + tl.log(tl.sum(tl.exp(z - peak), 0)))
    tl.store(sums + 3, tl.sum(is_kept.to(tl.float32), 0))


@triton.jit(do_not_specialize=["shift", "by_mass"])
def weigh_digits(
    logits: tl.tensor,
    allowed: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    limits: tl.tensor,
    gain: tl.tensor,
    found: tl.tensor,
    weighed: tl.tensor,
    shift: tl.tensor,
    by_mass: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    """For each value of the next digit, the chunk's mass or count down to that depth."""
    row = tl.program_id(0)
    at = row * tl.num_programs(1) + tl.program_id(1)
    digits = tl.arange(0, 16)
    depths = tl.load(found + row, shift < _FIRST_SHIFT, 0) + ((digits + 1) << shift) - 1
    depths = tl.minimum(depths, tl.load(limits + row))
    totals = tl.zeros([16], tl.float32)
    if _depth(tl.load(sums + at * _SUMS + 1), peaks) <= tl.max(depths, 0):  # most chunks lie deeper, and are not read
        _, z, is_allowed = _chunk(logits, allowed, tl.program_id(1), gain, VOCABULARY)
        weights = tl.where(is_allowed, tl.where(by_mass > 0, tl.exp(z - tl.load(peaks + row)), 1.0), 0.0)
        totals = tl.sum(tl.where(_depth(z, peaks)[None, :] <= depths[:, None], weights[None, :], 0.0), 1)
    tl.store(weighed + at * 16 + digits, totals)


@triton.jit(do_not_specialize=["shift"])
def take_digit(
    found: tl.tensor,
    weighed: tl.tensor,
    wanted: tl.tensor,
    share: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The least that gives this share of the mass, or this count."""
    row = tl.program_id(0)
    chunks = tl.arange(0, BLOCK)[:, None]
    totals = tl.sum(
        tl.load(weighed + (row * CHUNKS + chunks) * 16 + tl.arange(0, 16)[None, :], chunks < CHUNKS, 0.0), 0
    )
    goal = tl.where(shift < _FIRST_SHIFT, tl.load(wanted + row), share * tl.max(totals, 0) + count)
    digit = tl.minimum(tl.sum((totals < goal).to(tl.int32), 0), 15)
    earlier = tl.load(found + row, shift < _FIRST_SHIFT, 0)
    tl.store(wanted + row, goal)
    tl.store(found + row, earlier + (digit << shift))


@triton.jit
def _log_sum(x: tl.tensor) -> tl.tensor:
    return tl.max(x, 0) + tl.log(tl.sum(tl.exp(x - tl.max(x, 0)), 0))


@triton.jit
def _last_reached(weights: tl.tensor, point: tl.tensor, indices: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The entry in which the point lies, and how far inside. Rounding never leads to one without weight."""
    before = tl.cumsum(weights, 0) - weights
    first = tl.argmax((weights > 0).to(tl.int32), 0)
    index = tl.max(tl.where((before <= point) & (weights > 0), indices, first), 0)
    return index, point - tl.sum(tl.where(indices == index, before, 0.0), 0)


@triton.jit(do_not_specialize=["is_filtered", "is_greedy"])
def pick(
    logits: tl.tensor,
    allowed: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    limits: tl.tensor,
    gain: tl.tensor,
    numbers: tl.tensor,
    drawn: tl.tensor,
    is_filtered: tl.tensor,
    is_greedy: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Inverts the cumulative distribution twice: over the chunks, and then inside the chosen one."""
    row = tl.program_id(0)
    chunks = tl.arange(0, BLOCK)
    sums += (row * CHUNKS + chunks) * _SUMS
    of_all = _log_sum(tl.load(sums, chunks < CHUNKS, float("-inf")))
    by_chunk = tl.load(sums + 2, chunks < CHUNKS, float("-inf"))
    of_kept = _log_sum(by_chunk)
    chunk, point = _last_reached(tl.exp(by_chunk - of_kept), tl.load(numbers + row), chunks)
    if is_greedy > 0:
        chunk = tl.argmax(tl.load(sums + 1, chunks < CHUNKS, float("-inf")), 0)

    ids, z, is_kept = _chunk(logits, allowed, chunk, gain, VOCABULARY)
    if is_filtered > 0:
        is_kept &= _depth(z, peaks) <= tl.load(limits + row)
    z = tl.where(is_kept, z, float("-inf"))
    index, _ = _last_reached(tl.exp(z - of_kept), point, tl.arange(0, _CHUNK))
    if is_greedy > 0:
        index = tl.argmax(z, 0)
    token = tl.minimum(chunk * _CHUNK + index, VOCABULARY - 1)
    normaliser = tl.where(is_filtered > 0, of_kept + 0 * of_all, of_all)  # a NaN anywhere must show
    tl.store(drawn + row * 3, token.to(tl.float32))
    tl.store(drawn + row * 3 + 1, tl.sum(tl.where(ids == token, z, 0.0), 0) - normaliser)
    tl.store(drawn + row * 3 + 2, tl.sum(tl.load(sums + 3, (chunks < CHUNKS) & (is_filtered > 0), 0.0), 0))


def sample(logits: Tensor, allowed: Tensor, numbers: Tensor, temperature: float, rule: Filter) -> Tensor:
    """[rows, 3]: a token, its log-prob, and how many ids the filter kept. `allowed` is False for banned ids."""
    rows, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, _CHUNK.value)
    size = {"VOCABULARY": vocabulary}
    blocks = {"CHUNKS": chunks, "BLOCK": max(2, triton.next_power_of_2(chunks))}
    warps = {"num_warps": 8}
    sums = logits.new_empty(rows, chunks, _SUMS.value)
    peaks = logits.new_empty(rows)
    limits = logits.new_empty(rows, dtype=torch.int32)  # the depth down to which tokens are kept
    common = logits.contiguous(), allowed, sums, peaks, limits, 1 / (temperature or 1)

    def lower_limits(share: float, count: float) -> None:
        found = torch.empty_like(limits)
        weighed = logits.new_empty(rows, chunks, 16)
        wanted = torch.empty_like(peaks)
        for shift in range(_FIRST_SHIFT.value, -1, -4):
            Launch(weigh_digits, (rows, chunks), (*common, found, weighed, shift, int(share > 0)), size, warps)()
            Launch(take_digit, (rows,), (found, weighed, wanted, share, count, shift), blocks, warps)()
        torch.minimum(limits, found, out=limits)

    Launch(sum_chunks, (rows, chunks), (*common, 0), size, warps)()
    if rule.is_active:
        torch.amax(sums[..., 1], 1, out=peaks)
        limits.fill_(_TOO_DEEP.value - 1)
        if rule.top_k:
            lower_limits(0.0, float(rule.top_k))
        if rule.top_p < 1:
            lower_limits(float(rule.top_p), 0.0)
        if rule.min_p:
            limits.clamp_(max=int(-math.log(rule.min_p) * _A_NAT.value))
        Launch(sum_chunks, (rows, chunks), (*common, 1), size, warps)()
    drawn = logits.new_empty(rows, 3)
    modes = int(rule.is_active), int(temperature == 0)
    Launch(pick, (rows,), (*common, numbers.contiguous(), drawn, *modes), size | blocks, warps)()
    return drawn
