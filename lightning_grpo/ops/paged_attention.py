"""The plain way for one new token a row to attend to keys in pages. It is right for any mask, on any device.

The queries are gathered to the pages, so the work follows the pages that are in use, and not the longest row. A page
that several rows share is read once for all of them. The pages' results are then summed by row.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from lightning_grpo.ops.matmul import float32_bmm
from lightning_grpo.ops.packed_attention import Rule, additive

_FIXED_READERS = 8
_LEAST_FIXED_TILES = 64
_TILE_COST = 8  # of reading a tile's keys, in readers
_LOWEST = -1e30  # not -inf, whose difference from itself is NaN


def power_of_two(count: int) -> int:
    """The first that is at least `count`."""
    return 1 << max(0, count - 1).bit_length()


class Tiles(NamedTuple):
    """A tile is a page with some of the rows that read it. An unused place has the row one past the last."""

    pages: Tensor  # [tiles]; or empty, where the tiles are the pool's first pages as they lie
    rows: Tensor  # [tiles, readers]
    indices: Tensor  # [tiles]: of the page in its rows' tables
    by_row: Tensor  # [tiles × readers]: the places in `rows`, sorted by row
    row_starts: Tensor  # [rows + 1]: in `by_row`

    def mask(self, rule: Rule, lengths: Tensor, page_size: int) -> Tensor:
        """[tiles, 1, readers, 1, page size], to be added to the scores."""
        now = torch.cat([lengths, lengths.new_full((1,), -1)])[self.rows].view(-1, 1)
        tokens = self.indices[:, None] * page_size + torch.arange(page_size, device=lengths.device)
        tokens = tokens.repeat_interleave(self.rows.shape[1], 0)
        allowed = (tokens <= now) & rule.allows(now.clamp(min=0), tokens)
        return additive(allowed, torch.float32).view(len(self.rows), 1, -1, 1, page_size)

    def of(self, pool: Tensor) -> Tensor:
        """[tiles × heads, page size, head size]."""
        return (pool.index_select(0, self.pages) if len(self.pages) else pool[: len(self.rows)]).flatten(0, 1)

    def sum_by_row(self, values: Tensor) -> Tensor:
        """From [tiles, heads, readers, size] to [rows, heads × size]. On a GPU, `index_add` would not repeat."""
        by_reader = values.transpose(1, 2).reshape(self.rows.numel(), -1)
        return embedding_bag(self.by_row, by_reader, self.row_starts, mode="sum")[:-1]


def _tiles(pages: np.ndarray, rows: np.ndarray, indices: np.ndarray, batch: int, pad: bool) -> list[np.ndarray]:
    if pad and len(pages):
        extra = power_of_two(max(len(pages), _LEAST_FIXED_TILES)) - len(pages)
        pages, indices = np.pad(pages, (0, extra)), np.pad(indices, (0, extra))
        rows = np.pad(rows, ((0, extra), (0, 0)), constant_values=batch)
    by_row = np.argsort(rows.ravel(), kind="stable")
    return [pages, rows, indices, by_row, np.searchsorted(rows.ravel()[by_row], np.arange(batch + 1))]


def _own_tiles(pages: np.ndarray, rows: np.ndarray, indices: np.ndarray, batch: int, fixed: bool) -> list[np.ndarray]:
    """Where most pages at the pool's start are in use, going over all of those is quicker than gathering."""
    if fixed or not len(pages) or (spanned := pages.max() + 1) > 1.5 * len(pages) + 1:
        return _tiles(pages, rows[:, None], indices, batch, fixed)
    all_rows, all_indices = np.full((spanned, 1), batch), np.zeros(spanned, np.int64)
    all_rows[pages, 0] = rows
    all_indices[pages] = indices
    return _tiles(pages[:0], all_rows, all_indices, batch, pad=False)


def _shared_tiles(
    pages: np.ndarray, rows: np.ndarray, indices: np.ndarray, batch: int, fixed: bool
) -> list[np.ndarray]:
    order = np.argsort(pages, kind="stable")
    distinct, firsts, counts = np.unique(pages[order], return_index=True, return_counts=True)

    def cost(readers: int) -> int:
        return int((-(-counts // readers)).sum()) * (readers + _TILE_COST)

    readers = _FIXED_READERS if fixed else min((2, 4, 8, 16, 32), key=cost)
    tiles = -(-counts // readers)  # of each page
    places = np.repeat((tiles.cumsum() - tiles) * readers - firsts, counts) + np.arange(len(pages))
    tile_rows = np.full(tiles.sum() * readers, batch)
    tile_rows[places] = rows[order]
    tile_indices = np.repeat(indices[order][firsts], tiles)
    return _tiles(np.repeat(distinct, tiles), tile_rows.reshape(-1, readers), tile_indices, batch, fixed)


def plan(tables: Mapping[int, Sequence[int]], batch: int, fixed_shapes: bool) -> list[np.ndarray]:
    """On the host: the fields of two `Tiles`, for pages with one reader and for shared ones.

    Args:
        tables: The pages of each row that is in use, by row. Page 0 is none.
        batch: How many rows there are.
        fixed_shapes: Pads to a few sizes, so that a graph can be used again.
    """
    counts = np.array([len(table) for table in tables.values()])
    pages = np.fromiter(chain.from_iterable(tables.values()), np.int64, counts.sum())
    rows = np.repeat(np.array(list(tables)), counts)
    indices = np.arange(len(pages)) - np.repeat(counts.cumsum() - counts, counts)
    readers = np.bincount(pages)[pages] * (pages != 0)
    own, shared = readers == 1, readers > 1
    return [
        *_own_tiles(pages[own], rows[own], indices[own], batch, fixed_shapes),
        *_shared_tiles(pages[shared], rows[shared], indices[shared], batch, fixed_shapes),
    ]


def tiles_in(planned: Sequence[Tensor]) -> list[Tiles]:
    """From what `plan` gave, on the device."""
    size = len(Tiles._fields)
    both = Tiles(*planned[:size]), Tiles(*planned[size:])
    return [tiles for tiles in both if len(tiles.rows)]


def _at_tiles(by_row: Tensor, tiles: Tiles) -> Tensor:
    """From [rows + 1, heads, ...] to [tiles, heads, readers, ...]."""
    return by_row.index_select(0, tiles.rows.flatten()).unflatten(0, tiles.rows.shape).transpose(1, 2)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    masked_tiles: list[tuple[Tiles, Tensor]],
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`query` and the result are [rows, heads, size], and a pool is [pages, its own heads, page size, size].

    The softmax is in float32. Autocast must be off.
    """
    (batch, _, size), (_, heads, page_size, _) = query.shape, keys.shape
    query = torch.cat([query, query[:1]]).view(batch + 1, heads, -1, size)
    groups = query.shape[2]
    peak = query.new_full((batch + 1, heads, groups), _LOWEST, dtype=torch.float32)
    if sinks is not None:
        peak[:] = sinks.view(heads, groups)

    all_scores = []
    for tiles, mask in masked_tiles:
        count, readers = tiles.rows.shape
        queries = _at_tiles(query, tiles).reshape(count * heads, readers * groups, size)
        scores = float32_bmm(queries, tiles.of(keys).mT).view(count, heads, readers, groups, page_size)
        if softcap:
            scores = scores.mul_(scale / softcap).tanh_()
        all_scores.append(torch.add(mask, scores, alpha=softcap or scale))
        peaks = all_scores[-1].amax(-1).transpose(1, 2).flatten(0, 1)
        peak.scatter_reduce_(0, tiles.rows.view(-1, 1, 1).expand_as(peaks), peaks, "amax")

    totals = [] if sinks is None else [(sinks.view(heads, groups) - peak[:-1]).exp().flatten(1)]
    sums = []
    for (tiles, _), scores in zip(masked_tiles, all_scores, strict=True):
        count, readers = tiles.rows.shape
        weights = scores.sub_(_at_tiles(peak, tiles)[..., None]).exp_()
        totals.append(tiles.sum_by_row(weights.sum(-1)))
        mixed = float32_bmm(weights.view(count * heads, -1, page_size).to(values.dtype), tiles.of(values))
        sums.append(tiles.sum_by_row(mixed.view(count, heads, readers, -1)))
    # A row in use has a weight of 1 at its peak. An idle one has no weight at all, and gets zeros.
    total = sum(totals[1:], totals[0]).clamp(min=1)
    return (sum(sums[1:], sums[0]).view(batch, heads * groups, -1) / total[..., None]).to(values.dtype)
