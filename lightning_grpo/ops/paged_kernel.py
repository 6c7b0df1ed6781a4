"""The Triton kernels by which a few new tokens a row attend to keys in pages.

The first splits a row's stored keys over several programs, so that one long row can occupy the whole device. It reads
them once for all the row's new tokens. The second merges their results by log-sum-exp, adds the new tokens and any
sinks, and stores the new keys and values. The sizes follow from the shapes by a fixed rule, so a run repeats.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_grpo.ops.devices import Launch
from lightning_grpo.ops.paged_attention import power_of_two

_PROGRAMS = 2048  # enough to fill a large card several times over
_MOST_SPLITS = 32
_QUERY_BLOCK = tl.constexpr(16)  # tensor cores take no fewer
_SPLIT_BLOCK = tl.constexpr(8)
_LEAST_SPAN = tl.constexpr(128)  # keys of one program; fewer would not be worth their merging
_LOWEST = tl.constexpr(-1e30)  # not -inf, whose difference from itself is NaN
# These follow the batch. Triton would compile a kernel again for some of their values.
_NOT_FIXED = {"do_not_specialize": ["table_stride", "width", "splits"], "do_not_specialize_on_alignment": ["lengths"]}


class Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None
    writes: bool  # false where the layer borrows another's keys


@triton.jit
def _spans(length: tl.tensor, splits: tl.tensor, WINDOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first stored key that a row sees, and how many each of its programs takes."""
    first = tl.maximum(length - WINDOW + 1, 0) if WINDOW > 0 else length * 0
    return first, tl.maximum(tl.cdiv(length - first, splits * _LEAST_SPAN), 1) * _LEAST_SPAN


@triton.jit
def _capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # which is tanh
    return scores


@triton.jit(**_NOT_FIXED)
def attend_to_stored(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    partial: tl.tensor,  # [new tokens, query heads, splits, value size]: each program's weighted mean
    partial_lse: tl.tensor,  # [new tokens, query heads, splits]
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    split = tl.program_id(2)
    head = tl.program_id(1) % HEADS
    length = tl.load(lengths + row).to(tl.int32)
    first, span = _spans(length, splits, WINDOW)
    start = first + split * span
    stop = tl.minimum(start + span, length)
    if start < stop:
        members = tl.program_id(1) // HEADS * _QUERY_BLOCK + tl.arange(0, _QUERY_BLOCK)  # by new token, then by head
        is_member = members < GROUP * width
        new_tokens = row * width + members // GROUP
        query_heads = head * GROUP + members % GROUP
        key_axis = tl.arange(0, KEY_BLOCK)[None, :]
        value_axis = tl.arange(0, VALUE_BLOCK)[None, :]
        query_at = query + (new_tokens * query_row_stride + query_heads * query_head_stride)[:, None] + key_axis
        queries = tl.load(query_at, is_member[:, None] & (key_axis < KEY_SIZE), 0.0)
        peak = tl.full([_QUERY_BLOCK], _LOWEST, tl.float32)
        total = tl.zeros([_QUERY_BLOCK], tl.float32)
        mixed = tl.zeros([_QUERY_BLOCK, VALUE_BLOCK], tl.float32)
        for block in range(start, stop, TOKEN_BLOCK):
            tokens = block + tl.arange(0, TOKEN_BLOCK)
            exists = tokens < stop
            pages = tl.load(table + row * table_stride + tokens // PAGE, exists, 0).to(tl.int64)
            places = ((pages * HEADS + head) * PAGE + tokens % PAGE)[:, None]  # a pool may exceed 2**31 entries
            key = tl.load(keys + places * KEY_SIZE + key_axis, exists[:, None] & (key_axis < KEY_SIZE), 0.0)
            scores = _capped(tl.dot(queries, tl.trans(key), input_precision="ieee") * SCALE, SOFTCAP)
            scores = tl.where(exists[None, :], scores, _LOWEST)
            if WINDOW > 0:
                scores = tl.where(tokens[None, :] > (length + members // GROUP - WINDOW)[:, None], scores, _LOWEST)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            rescale = tl.exp(peak - new_peak)
            weights = tl.exp(scores - new_peak[:, None])
            value = tl.load(values + places * VALUE_SIZE + value_axis, exists[:, None] & (value_axis < VALUE_SIZE), 0.0)
            mixed = tl.dot(weights.to(value.dtype), value, mixed * rescale[:, None], input_precision="ieee")
            total = total * rescale + tl.sum(weights, 1)
            peak = new_peak
        at = (new_tokens * (HEADS * GROUP) + query_heads) * splits + split
        is_output = is_member[:, None] & (value_axis < VALUE_SIZE)
        tl.store(partial + at[:, None] * VALUE_SIZE + value_axis, mixed / total[:, None], is_output)
        tl.store(partial_lse + at, peak + tl.log(total), is_member)


@triton.jit(**_NOT_FIXED)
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
    width: tl.tensor,
    splits: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    query_head = tl.program_id(1)
    row = token // width
    head = query_head // GROUP
    length = tl.load(lengths + row).to(tl.int32)
    key_axis = tl.arange(0, KEY_BLOCK)
    value_axis = tl.arange(0, VALUE_BLOCK)
    in_key = key_axis < KEY_SIZE
    in_value = value_axis < VALUE_SIZE
    own_query = tl.load(query + token * query_row_stride + query_head * query_head_stride + key_axis, in_key, 0.0)
    key += head * key_head_stride + key_axis
    value += head * value_head_stride + value_axis

    peak = tl.load(sinks + query_head).to(tl.float32) if HAS_SINKS else tl.full([], _LOWEST, tl.float32)
    total = tl.full([], 1.0, tl.float32)
    mixed = tl.zeros([VALUE_BLOCK], tl.float32)
    first, span = _spans(length, splits, WINDOW)
    programs = tl.cdiv(length - first, span)
    for block in range(0, programs, _SPLIT_BLOCK):
        has_run = block + tl.arange(0, _SPLIT_BLOCK) < programs
        at = (token * (HEADS * GROUP) + query_head) * splits + block + tl.arange(0, _SPLIT_BLOCK)
        lse = tl.load(partial_lse + at, has_run, _LOWEST)
        means = tl.load(
            partial + at[:, None] * VALUE_SIZE + value_axis[None, :], has_run[:, None] & in_value[None, :], 0.0
        )
        new_peak = tl.maximum(peak, tl.max(lse, 0))
        weights = tl.exp(lse - new_peak)
        mixed = mixed * tl.exp(peak - new_peak) + tl.sum(means * weights[:, None], 0)
        total = total * tl.exp(peak - new_peak) + tl.sum(weights, 0)
        peak = new_peak
    for seen in range(tl.maximum(row * width, token - WINDOW + 1) if WINDOW > 0 else row * width, token + 1):
        seen_key = tl.load(key + seen * key_row_stride, in_key, 0.0).to(tl.float32)
        seen_value = tl.load(value + seen * value_row_stride, in_value, 0.0).to(tl.float32)
        score = _capped(tl.sum(own_query.to(tl.float32) * seen_key, 0) * SCALE, SOFTCAP)
        new_peak = tl.maximum(peak, score)
        mixed = mixed * tl.exp(peak - new_peak) + seen_value * tl.exp(score - new_peak)
        total = total * tl.exp(peak - new_peak) + tl.exp(score - new_peak)
        peak = new_peak
    tl.store(output + (token * (HEADS * GROUP) + query_head) * VALUE_SIZE + value_axis, mixed / total, in_value)

    if WRITES:  # noqa: SIM102  (this is decided as it compiles, and the next as it runs)
        if query_head % GROUP == 0:
            index = length + token % width
            page = tl.load(table + row * table_stride + index // PAGE).to(tl.int64)
            place = (page * HEADS + head) * PAGE + index % PAGE
            tl.store(keys + place * KEY_SIZE + key_axis, tl.load(key + token * key_row_stride, in_key), in_key)
            new_value = tl.load(value + token * value_row_stride, in_value)
            tl.store(values + place * VALUE_SIZE + value_axis, new_value, in_value)


def attend(
    query: Tensor,  # [new tokens, query heads, key size], like the result. Each row has as many, which stand together
    key: Tensor,  # [new tokens, heads, key size]
    value: Tensor,
    keys: Tensor,  # [pages, heads, page size, key size], contiguous
    values: Tensor,
    table: Tensor,  # [rows, pages a row]: where each row's tokens are
    lengths: Tensor,  # [rows]: how many are stored
    sinks: Tensor | None,  # [query heads]: a further score, which takes weight and has no value
    options: Options,
) -> Tensor:
    """Attends to each row's stored tokens and causally to its new ones, and stores those."""
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    tokens, query_heads, key_size = query.shape
    rows = len(lengths)
    _, heads, page_size, value_size = values.shape
    group = query_heads // heads
    splits = min(_MOST_SPLITS, max(2, power_of_two(_PROGRAMS // (rows * heads))))
    partial = query.new_empty(tokens, query_heads, splits, value_size, dtype=torch.float32)
    partial_lse = query.new_empty(tokens, query_heads, splits, dtype=torch.float32)
    output = value.new_empty(tokens, query_heads, value_size)
    blocks = {"KEY_BLOCK": max(16, power_of_two(key_size)), "VALUE_BLOCK": max(16, power_of_two(value_size))}
    shape = {"HEADS": heads, "GROUP": group, "PAGE": page_size, "KEY_SIZE": key_size, "VALUE_SIZE": value_size}
    common = {"SCALE": options.scale, "WINDOW": options.window or 0, "SOFTCAP": options.softcap or 0.0}
    common |= shape | blocks
    counts = table.stride(0), tokens // rows, splits
    # A block of keys has 16 KiB, so that it fits the registers and the shared memory of every card.
    key_bytes = max(blocks.values()) * value.element_size()
    most_tokens = 32 if value.dtype == torch.float32 else 64  # without tensor cores, a product takes more registers
    token_block = min(most_tokens, max(16, (16 << 10) // key_bytes))
    grid = rows, heads * triton.cdiv(group * tokens // rows, _QUERY_BLOCK.value), splits
    shared = keys, values, table, lengths, partial, partial_lse
    settings = {"num_warps": 4 if key_bytes <= 512 else 8, "num_stages": 2}
    arguments: tuple[object, ...] = query, *shared, *query.stride()[:2], *counts
    Launch(attend_to_stored, grid, arguments, common | {"TOKEN_BLOCK": token_block}, settings)()

    strides = *query.stride()[:2], *key.stride()[:2], *value.stride()[:2]
    arguments = query, key, value, *shared, output if sinks is None else sinks, output, *strides, *counts
    flags = {"HAS_SINKS": sinks is not None, "WRITES": options.writes}
    Launch(merge_and_store, (tokens, query_heads), arguments, common | flags, {"num_warps": 4, "num_stages": 1})()
    return output
