"""Named sources, drawn in fixed shares."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction

from lightning_grpo.data.feed import Feed, TableFeed
from lightning_grpo.data.rows import RowMaker
from lightning_grpo.records import Row, RowId


def _seek_row(feed: Feed, seed: int, rows_before: int) -> None:
    """Moves a feed to where it is after so many rows, counted over all its passes."""
    if feed.size:
        epoch, offset = divmod(rows_before, feed.size)
        feed.seek(seed, epoch, offset)
        return
    feed.seek(seed, 0, 0)
    while feed.size is None and rows_before:  # a stream's length is not known, so its rows are read
        rows_before -= len(feed.read(min(rows_before, 1000)))


class MixedFeed(Feed):
    """A feed that interleaves the feeds of named sources by their weights.

    Each source goes through passes of its own, and a source with share w has its k-th row at place (k + ½) / w.
    So every stretch of rows has each share to within a row or so, and the position alone says where each source is.
    """

    def __init__(self, feeds: Mapping[str, Feed], weights: Mapping[str, float]) -> None:
        first = next(iter(feeds.values()))
        super().__init__(first.maker, first.shuffle)
        self.feeds = {name: feed for name, feed in feeds.items() if weights[name] > 0}
        total = sum(Fraction(weights[name]) for name in self.feeds)
        self._shares = {name: Fraction(weights[name]) / total for name in self.feeds}
        sizes = [feed.size for feed in self.feeds.values()]
        self.size = None if None in sizes else sum(filter(None, sizes))  # with a stream, the one pass has no end
        self._taken: dict[str, int] = {}  # rows read from each source
        self._seed_of_sources: int | None = None  # the seed with which the sources were last positioned

    @property
    def tables(self) -> dict[str, TableFeed]:
        return {name: feed for name, feed in self.feeds.items() if isinstance(feed, TableFeed)}

    @property
    def first_repeat(self) -> float:
        return min(feed.first_repeat / float(self._shares[name]) for name, feed in self.feeds.items())

    def _next_source(self) -> str:
        """Picks the source of the next row, and counts that row as taken."""
        taken = self._taken
        name = min(taken, key=lambda name: (taken[name] + Fraction(1, 2)) / self._shares[name])
        taken[name] += 1
        return name

    def _go_to(self, epoch: int, offset: int) -> None:
        super()._go_to(epoch, offset)
        place = epoch * (self.size or 0) + offset
        if self._seed_of_sources == self.seed and sum(self._taken.values()) == place:
            return
        # The shares give each source's count at a slightly earlier place. The last few rows are picked one by one.
        earlier = max(0, place - len(self.feeds))
        self._taken = {name: math.ceil(earlier * share - Fraction(1, 2)) for name, share in self._shares.items()}
        while sum(self._taken.values()) < place:
            self._next_source()
        for name, feed in self.feeds.items():
            _seek_row(feed, self.seed + zlib.crc32(name.encode()), self._taken[name])
        self._seed_of_sources = self.seed

    def _unread(self, limit: int) -> int:
        return limit if self.size is None else min(limit, self.size - self.offset)

    def _take(self, row_id: RowId) -> Callable[[], Row]:
        feed = self.feeds[self._next_source()]
        (make,) = feed.read(1).values()
        return lambda: replace(make(), row_id=row_id)

    def sample(self, maker: RowMaker) -> list[Row]:
        return [row for feed in self.feeds.values() for row in feed.sample(maker)]
