"""The plain way for one new token a row to attend to keys in pages. It is right for any mask, on any device.

The queries are gathered to the pages, so the work follows the pages that are in use, and not the longest row. A page
that several rows share is read once for all of them. The pages' results are then summed by row.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from lightning_grpo.ops.matmul import float32_bmm
from lightning_grpo.ops.packed_attention import MaskRule, additive

Array = np.ndarray
_FIXED_READERS = 8
_LEAST_FIXED_TILES = 64
_TILE_COST = 8  # of reading a tile's keys, in readers
_LOG2_E = math.log2(math.e)
_LOWEST = -1e30  # not -inf, whose difference from itself is NaN


def power_of_two(count: int) -> int:
    """The first that is at least `count`."""
    return 1 << max(0, count - 1).bit_length()


class Tiles(NamedTuple):
    """A tile is a page with some of the rows that read it. An unused place has the row one past the last."""

    pages: Tensor  # [tiles]; or empty, where the tiles are the pool's first pages as they lie
    rows: Tensor  # [tiles, readers]
    indices: Tensor  # [tiles]: of the page in its rows' tables

    def allowed(self, rule: MaskRule, lengths: Tensor, page_size: int) -> Tensor:
        """[tiles, readers, page size]."""
        now = torch.cat([lengths, lengths.new_full((1,), -1)])[self.rows].view(-1, 1)
        tokens = self.indices[:, None] * page_size + torch.arange(page_size, device=lengths.device)
        tokens = tokens.repeat_interleave(self.rows.shape[1], 0)
        return ((tokens <= now) & rule.allows(now.clamp(min=0), tokens)).view(*self.rows.shape, page_size)

    def of(self, pool: Tensor) -> Tensor:
        """With the tiles and the heads on one axis."""
        return (pool.index_select(0, self.pages) if len(self.pages) else pool[: len(self.rows)]).flatten(0, 1)


def _tiles(pages: Array, rows: Array, indices: Array, batch: int, pad: bool) -> list[Array]:
    if not (pad and len(pages)):
        return [pages, rows, indices]
    extra = (0, power_of_two(max(len(pages), _LEAST_FIXED_TILES)) - len(pages))
    return [np.pad(pages, extra), np.pad(rows, (extra, (0, 0)), constant_values=batch), np.pad(indices, extra)]


def _own_tiles(pages: Array, rows: Array, indices: Array, batch: int, fixed: bool) -> list[Array]:
    """Where most pages at the pool's start are in use, going over all of those is quicker than gathering."""
    if fixed or not len(pages) or (spanned := pages.max() + 1) > 1.5 * len(pages) + 1:
        return _tiles(pages, rows[:, None], indices, batch, fixed)
    all_rows = np.full((spanned, 1), batch)
    all_indices = np.zeros(spanned, np.int64)
    all_rows[pages, 0] = rows
    all_indices[pages] = indices
    return [pages[:0], all_rows, all_indices]


def _shared_tiles(pages: Array, rows: Array, indices: Array, batch: int, fixed: bool) -> list[Array]:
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

    `tables` has the pages of each row in use, where 0 is none. `fixed_shapes` pads them, so that a graph can be reused.
    """
    counts = np.array([len(table) for table in tables.values()])
    pages = np.fromiter(chain.from_iterable(tables.values()), np.int64, counts.sum())
    rows = np.repeat(np.array(list(tables)), counts)
    indices = np.arange(len(pages)) - np.repeat(counts.cumsum() - counts, counts)
    readers = np.bincount(pages)[pages] * (pages != 0)
    own = readers == 1
    shared = readers > 1
    return [
        *_own_tiles(pages[own], rows[own], indices[own], batch, fixed_shapes),
        *_shared_tiles(pages[shared], rows[shared], indices[shared], batch, fixed_shapes),
    ]


class Reading:
    """What the layers of one kind have in common in a step.

    An entry is one query head of one row, at one tile. Entries are in the order of tile, key head, reader, query head.
    """

    def __init__(
        self, planned: Sequence[Tensor], rule: MaskRule, lengths: Tensor, heads: int, query_heads: int, page_size: int
    ) -> None:
        """`planned` is what `plan` gave, on the device. `lengths` has the index of each row's new token."""
        self.tiles = [tiles for tiles in (Tiles(*planned[:3]), Tiles(*planned[3:])) if len(tiles.rows)]
        self.heads = heads
        self.queries = len(lengths) * query_heads
        of_head = torch.arange(query_heads, device=lengths.device).view(heads, 1, -1)
        by_tile = [tiles.rows[:, None, :, None] * query_heads + of_head for tiles in self.tiles]
        self.counts = [queries.numel() for queries in by_tile]
        self.query = torch.cat([queries.flatten() for queries in by_tile]).clamp_(max=self.queries)  # of each entry
        self.read_query = self.query.clamp(max=self.queries - 1)  # any will do for an unused entry
        ordered, self.by_query = self.query.sort(stable=True)
        self.starts = torch.searchsorted(ordered, torch.arange(self.queries + 1, device=lengths.device))
        allowed = [
            tiles.allowed(rule, lengths, page_size)[:, None, :, None].expand(*queries.shape, -1).flatten(0, 3)
            for tiles, queries in zip(self.tiles, by_tile, strict=True)
        ]
        self.mask = additive(torch.cat(allowed), torch.float32)  # [entries, page size]
        self._scratches: dict[tuple[str, int, torch.dtype], Tensor] = {}

    def _scratch(self, purpose: str, width: int, dtype: torch.dtype) -> Tensor:
        """[entries, width]. The layers take turns with it, since a CPU pays for each page of fresh memory."""
        if (key := (purpose, width, dtype)) not in self._scratches:
            self._scratches[key] = self.mask.new_empty(len(self.mask), width, dtype=dtype)
        return self._scratches[key]

    def at_entries(self, queries: Tensor) -> Tensor:
        scratch = self._scratch("queries", queries.shape[1], queries.dtype)
        return torch.index_select(queries, 0, self.read_query, out=scratch)

    def times_pages(self, entries: Tensor, pool: Tensor, purpose: str) -> Tensor:
        """Multiplies each entry by its page's matrix, into float32."""
        products = self._scratch(purpose, pool.shape[3], torch.float32)
        parts = entries.split_with_sizes(self.counts), products.split_with_sizes(self.counts)
        for tiles, own, product in zip(self.tiles, *parts, strict=True):
            own, product = (x.view(len(tiles.rows) * self.heads, -1, x.shape[1]) for x in (own, product))
            if own.dtype == torch.float32:
                torch.bmm(own, tiles.of(pool), out=product)
            else:
                product.copy_(float32_bmm(own, tiles.of(pool)))
        return products

    def sum_by_query(self, entries: Tensor) -> Tensor:
        """On a GPU, `index_add` would not repeat."""
        return embedding_bag(self.by_query, entries, self.starts, mode="sum")[:-1]


def attend(
    query: Tensor,  # [rows, query heads, key size], like the result
    keys: Tensor,  # [pages, heads, key size, page size]
    values: Tensor,  # [pages, heads, page size, value size]
    reading: Reading,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,  # [query heads]: a further score, which takes weight and has no value
) -> Tensor:
    """Autocast must be off. The softmax is in float32, and in base 2, which on a CPU is faster for masked scores."""
    rows, query_heads, _ = query.shape
    scores = reading.times_pages(reading.at_entries(query.flatten(0, 1)), keys, "scores")
    if softcap:
        scores = scores.mul_(scale / softcap).tanh_()
    torch.add(reading.mask, scores, alpha=(softcap or scale) * _LOG2_E, out=scores)

    peak = scores.new_full((reading.queries + 1,), _LOWEST)
    if sinks is not None:
        sinks = sinks.float().repeat(rows) * _LOG2_E
        peak[:-1] = sinks
    peak.scatter_reduce_(0, reading.query, scores.amax(1), "amax")
    weights = scores.sub_(peak.index_select(0, reading.query)[:, None]).exp2_()
    total = reading.sum_by_query(weights).sum(1, keepdim=True)
    if sinks is not None:
        total += (sinks - peak[:-1]).exp2()[:, None]

    mixed = reading.sum_by_query(reading.times_pages(weights.to(values.dtype), values, "values"))
    # A row in use has a weight of 1 at its peak. An idle one has no weight at all, and gets zeros.
    return mixed.div_(total.clamp_(min=1)).view(rows, query_heads, -1).to(values.dtype)
