"""Named sources, drawn in fixed shares."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction

from lightning_grpo.data.feed import Feed, TableFeed
from lightning_grpo.data.rows import RowMaker
from lightning_grpo.records import Row, RowId


class MixedFeed(Feed):
    """Each source goes through passes of its own, and a source with share w has its k-th row at place (k + ½) / w.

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
        self._taken: dict[str, int] = {}
        self._seed_of_sources: int | None = None

    @property
    def tables(self) -> dict[str, TableFeed]:
        return {name: feed for name, feed in self.feeds.items() if isinstance(feed, TableFeed)}

    @property
    def first_repeat(self) -> float:
        return min(feed.first_repeat / float(self._shares[name]) for name, feed in self.feeds.items())

    def _next_source(self, taken: dict[str, int]) -> str:
        name = min(taken, key=lambda name: (taken[name] + Fraction(1, 2)) / self._shares[name])
        taken[name] += 1
        return name

    def _go_to(self, epoch: int, offset: int) -> None:
        super()._go_to(epoch, offset)
        place = epoch * (self.size or 0) + offset
        if (self._seed_of_sources, sum(self._taken.values())) == (self.seed, place):
            return
        surely = max(0, place - len(self.feeds))
        self._taken = {name: math.ceil(surely * share - Fraction(1, 2)) for name, share in self._shares.items()}
        while sum(self._taken.values()) < place:
            self._next_source(self._taken)
        for name, feed in self.feeds.items():
            seed = self.seed + zlib.crc32(name.encode())
            left = self._taken[name]
            feed.seek(seed, *(divmod(left, feed.size) if feed.size else (0, 0)))
            while feed.size is None and left:  # a stream's length is not known
                left -= len(feed.read(min(left, 1000)))
        self._seed_of_sources = self.seed

    def _unread(self, limit: int) -> int:
        return limit if self.size is None else min(limit, self.size - self.offset)

    def _take(self, row_id: RowId) -> Callable[[], Row]:
        (make,) = self.feeds[self._next_source(self._taken)].read(1).values()
        return lambda: replace(make(), row_id=row_id)

    def sample(self, maker: RowMaker) -> list[Row]:
        return [row for feed in self.feeds.values() for row in feed.sample(maker)]
