"""The Triton kernels by which one new token a row attends to keys in pages.

The first splits a row's stored keys over several programs, so that one long row can occupy the whole device. The second
merges their results by log-sum-exp, adds the new token and any sinks, and stores the new key and value. The sizes
follow from the shapes by a fixed rule, so a run repeats.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_grpo.ops.paged_attention import power_of_two

_PROGRAMS = 2048  # enough to fill a large card several times over
_MOST_SPLITS = 32
_LEAST_SPAN = tl.constexpr(128)  # keys of one program; fewer would not be worth their merging
_LOWEST = tl.constexpr(-1e30)  # not -inf, whose difference from itself is NaN


class Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None
    writes: bool  # false where the layer borrows another's keys


@triton.jit
def _spans(length: tl.tensor, WINDOW: tl.constexpr, SPLITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first stored key that a row sees, and how many each of its programs takes."""
    first = tl.maximum(length - WINDOW + 1, 0) if WINDOW > 0 else length * 0
    return first, tl.maximum(tl.cdiv(length - first, SPLITS * _LEAST_SPAN), 1) * _LEAST_SPAN


@triton.jit
def _capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # which is tanh
    return scores


@triton.jit
def attend_to_stored(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    partial: tl.tensor,  # [rows, query heads, splits, value size]: each program's weighted mean
    partial_lse: tl.tensor,  # [rows, query heads, splits]
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    table_stride: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    split = tl.program_id(2)
    blocks: tl.constexpr = (GROUP + GROUP_BLOCK - 1) // GROUP_BLOCK
    head = tl.program_id(1) // blocks
    length = tl.load(lengths + row).to(tl.int32)
    first, span = _spans(length, WINDOW, SPLITS)
    start = first + split * span
    stop = tl.minimum(start + span, length)
    if start < stop:
        members = tl.program_id(1) % blocks * GROUP_BLOCK + tl.arange(0, GROUP_BLOCK)
        is_member = members < GROUP
        query_heads = head * GROUP + members
        key_axis = tl.arange(0, KEY_BLOCK)[None, :]
        value_axis = tl.arange(0, VALUE_BLOCK)[None, :]
        query_at = query + row * query_row_stride + query_heads[:, None] * query_head_stride + key_axis
        queries = tl.load(query_at, is_member[:, None] & (key_axis < KEY_SIZE), 0.0)
        peak = tl.full([GROUP_BLOCK], _LOWEST, tl.float32)
        total = tl.zeros([GROUP_BLOCK], tl.float32)
        mixed = tl.zeros([GROUP_BLOCK, VALUE_BLOCK], tl.float32)
        for block in range(start, stop, TOKEN_BLOCK):
            tokens = block + tl.arange(0, TOKEN_BLOCK)
            exists = tokens < stop
            pages = tl.load(table + row * table_stride + tokens // PAGE, exists, 0).to(tl.int64)
            places = ((pages * HEADS + head) * PAGE + tokens % PAGE)[:, None]  # a pool may exceed 2**31 entries
            key = tl.load(keys + places * KEY_SIZE + key_axis, exists[:, None] & (key_axis < KEY_SIZE), 0.0)
            scores = _capped(tl.dot(queries, tl.trans(key), input_precision="ieee") * SCALE, SOFTCAP)
            scores = tl.where(exists[None, :], scores, _LOWEST)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            rescale = tl.exp(peak - new_peak)
            weights = tl.exp(scores - new_peak[:, None])
            value = tl.load(values + places * VALUE_SIZE + value_axis, exists[:, None] & (value_axis < VALUE_SIZE), 0.0)
            mixed = tl.dot(weights.to(value.dtype), value, mixed * rescale[:, None], input_precision="ieee")
            total = total * rescale + tl.sum(weights, 1)
            peak = new_peak
        at = (row * (HEADS * GROUP) + query_heads) * SPLITS + split
        is_output = is_member[:, None] & (value_axis < VALUE_SIZE)
        tl.store(partial + at[:, None] * VALUE_SIZE + value_axis, mixed / total[:, None], is_output)
        tl.store(partial_lse + at, peak + tl.log(total), is_member)


@triton.jit
def merge_and_store(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    partial: tl.tensor,
    partial_lse: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    table_stride: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    query_head = tl.program_id(1)
    head = query_head // GROUP
    length = tl.load(lengths + row).to(tl.int32)
    key_axis = tl.arange(0, KEY_BLOCK)
    value_axis = tl.arange(0, VALUE_BLOCK)
    in_key = key_axis < KEY_SIZE
    in_value = value_axis < VALUE_SIZE
    own_query = tl.load(query + row * query_row_stride + query_head * query_head_stride + key_axis, in_key, 0.0)
    new_key = tl.load(key + row * key_row_stride + head * key_head_stride + key_axis, in_key, 0.0)
    new_value = tl.load(value + row * value_row_stride + head * value_head_stride + value_axis, in_value, 0.0)
    score = _capped(tl.sum(own_query.to(tl.float32) * new_key.to(tl.float32), 0) * SCALE, SOFTCAP)

    first, span = _spans(length, WINDOW, SPLITS)
    splits = tl.arange(0, SPLITS)
    has_run = first + splits * span < length
    at = (row * (HEADS * GROUP) + query_head) * SPLITS + splits
    lse = tl.load(partial_lse + at, has_run, _LOWEST)
    means = tl.load(partial + at[:, None] * VALUE_SIZE + value_axis[None, :], has_run[:, None] & in_value[None, :], 0.0)
    sink = tl.load(sinks + query_head).to(tl.float32) if HAS_SINKS else _LOWEST
    peak = tl.maximum(tl.maximum(tl.max(lse, 0), score), sink)
    weights = tl.exp(lse - peak)
    own_weight = tl.exp(score - peak)
    total = tl.sum(weights, 0) + own_weight + tl.exp(sink - peak)
    mixed = tl.sum(means * weights[:, None], 0) + own_weight * new_value.to(tl.float32)
    tl.store(output + (row * (HEADS * GROUP) + query_head) * VALUE_SIZE + value_axis, mixed / total, in_value)

    if WRITES:  # noqa: SIM102  (this is decided as it compiles, and the next as it runs)
        if query_head % GROUP == 0:
            page = tl.load(table + row * table_stride + length // PAGE).to(tl.int64)
            place = (page * HEADS + head) * PAGE + length % PAGE
            tl.store(keys + place * KEY_SIZE + key_axis, new_key, in_key)
            tl.store(values + place * VALUE_SIZE + value_axis, new_value, in_value)


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Tensor | int, ...]
    constants: dict[str, int | float]
    settings: dict[str, int]  # for the compiler


def _dense_last_axis(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def launches(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    lengths: Tensor,
    sinks: Tensor | None,
    options: Options,
) -> tuple[Tensor, list[Launch]]:
    """The output that `attend` will fill, and its two launches."""
    query, key, value = map(_dense_last_axis, (query, key, value))
    rows, query_heads, key_size = query.shape
    _, heads, page_size, value_size = values.shape
    group = query_heads // heads
    splits = min(_MOST_SPLITS, max(2, power_of_two(_PROGRAMS // (rows * heads))))
    partial = query.new_empty(rows, query_heads, splits, value_size, dtype=torch.float32)
    partial_lse = query.new_empty(rows, query_heads, splits, dtype=torch.float32)
    output = value.new_empty(rows, query_heads, value_size)
    blocks = {"KEY_BLOCK": max(16, power_of_two(key_size)), "VALUE_BLOCK": max(16, power_of_two(value_size))}
    shape = {"HEADS": heads, "GROUP": group, "PAGE": page_size, "KEY_SIZE": key_size, "VALUE_SIZE": value_size}
    common = {"SCALE": options.scale, "WINDOW": options.window or 0, "SOFTCAP": options.softcap or 0.0}
    common |= shape | blocks | {"SPLITS": splits}
    # A block of keys has 16 KiB, so that it fits the registers and the shared memory of every card.
    key_bytes = max(blocks.values()) * value.element_size()
    token_block = min(64, max(16, (16 << 10) // key_bytes))
    first = Launch(
        attend_to_stored,
        (rows, heads * -(-group // 16), splits),
        (query, keys, values, table, lengths, partial, partial_lse, *query.stride()[:2], table.stride(0)),
        common | {"GROUP_BLOCK": 16, "TOKEN_BLOCK": token_block},  # tensor cores take no fewer than 16 queries
        {"num_warps": 4 if key_bytes <= 512 else 8, "num_stages": 2},
    )
    if sinks is None:
        sinks = output  # it is never read
    tensors = (query, key, value, keys, values, table, lengths, partial, partial_lse, sinks)
    second = Launch(
        merge_and_store,
        (rows, query_heads),
        (*tensors, output, *query.stride()[:2], *key.stride()[:2], *value.stride()[:2], table.stride(0)),
        common | {"HAS_SINKS": sinks is not output, "WRITES": options.writes},
        {"num_warps": 4, "num_stages": 1},
    )
    return output, [first, second]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    lengths: Tensor,
    sinks: Tensor | None,
    options: Options,
) -> Tensor:
    """Attends to each row's stored tokens and to its new one, and stores that.

    Args:
        query: [rows, query heads, key size], like the result.
        key: [rows, heads, key size], of the new token.
        value: [rows, heads, value size].
        keys: [pages, heads, page size, key size], contiguous.
        values: Likewise.
        table: [rows, pages a row]: where each row's tokens are.
        lengths: [rows]: how many are stored.
        sinks: [query heads]: a further score, which takes weight and has no value.
        options: The rest of what the layer does.
    """
    output, both = launches(query, key, value, keys, values, table, lengths, sinks, options)
    for launch in both:
        launch.kernel[launch.grid](*launch.arguments, **launch.constants, **launch.settings)
    return output
