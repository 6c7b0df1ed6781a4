"""The order of the rows, and one position in it that all ranks share. That position is all that a resume needs."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lightning_grpo.data.rows import Record, RowMaker
from lightning_grpo.data.sources import Stream, Table
from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import DataError
from lightning_grpo.records import Row

_SHUFFLE_BUFFER = 1000


class Feed(ABC):
    def __init__(self, maker: RowMaker, shuffle: bool) -> None:
        self.maker, self.shuffle = maker, shuffle
        self.seed = self.epoch = self.offset = 0

    def seek(self, seed: int, epoch: int, offset: int) -> None:
        self.seed, self.epoch, self.offset = seed, epoch, offset

    @abstractmethod
    def remaining(self, limit: int) -> int:
        """Rows left in this pass, counted no further than `limit`."""

    @abstractmethod
    def _take(self, count: int, ranks: Ranks) -> list[Row]: ...

    @abstractmethod
    def preview(self) -> list[Row]:
        """Some rows, the longest among them where that is known. It moves nothing."""

    def draw(self, count: int, ranks: Ranks) -> list[Row]:
        """This rank's share of the next `count` rows. A draw stops at the end of a pass, so it repeats no row."""
        count = self.remaining(count)
        rows = self._take(count, ranks)
        self.offset += count
        if not self.remaining(1):
            self.seek(self.seed, self.epoch + 1, 0)
        return rows


class TableFeed(Feed):
    def __init__(self, table: Table, maker: RowMaker, shuffle: bool, indices: Sequence[int] | None = None) -> None:
        super().__init__(maker, shuffle)
        self.table = table
        self.indices: Any = range(table.count) if indices is None else indices
        self._order: Any = None

    def seek(self, seed: int, epoch: int, offset: int) -> None:
        super().seek(seed, epoch, offset)
        self._order = None

    def remaining(self, limit: int) -> int:
        return min(limit, len(self.indices) - self.offset)

    def _row(self, index: int, serial: tuple[int, int] = (0, 0)) -> Row:
        table = self.table
        return self.maker(table.record(index), table.where(index), table.folder(index), table.columns, serial)

    def _take(self, count: int, ranks: Ranks) -> list[Row]:
        if self._order is None:
            # RandomState, unlike Generator, promises the same stream in every release of NumPy.
            shuffled = np.random.RandomState([self.seed % 2**32, self.epoch]).permutation
            self._order = shuffled(len(self.indices)) if self.shuffle else range(len(self.indices))
        places = range(self.offset + ranks.rank, self.offset + count, ranks.size)
        return [self._row(int(self.indices[self._order[place]]), (self.epoch, place)) for place in places]

    def preview(self) -> list[Row]:
        return [self._row(index) for _, index in self.table.longest]


class StreamFeed(Feed):
    """Every rank reads the whole stream and keeps its share, which needs no shards and repeats nothing."""

    def __init__(self, stream: Stream, maker: RowMaker, shuffle: bool) -> None:
        super().__init__(maker, shuffle)
        self.stream = stream
        self._records: Iterator[Record] | None = None
        self._ahead: deque[Record] = deque()

    def seek(self, seed: int, epoch: int, offset: int) -> None:
        super().seek(seed, epoch, offset)
        self._records, self._ahead = None, deque()

    def remaining(self, limit: int) -> int:
        if self._records is None:
            dataset = self.stream.dataset
            if self.shuffle:
                dataset = dataset.shuffle(seed=self.seed % 2**32 + self.epoch, buffer_size=_SHUFFLE_BUFFER)
            self._records = islice(dataset, self.offset, None)
        self._ahead.extend(islice(self._records, max(0, limit - len(self._ahead))))
        return min(limit, len(self._ahead))

    def _row(self, record: Record, place: int) -> Row:
        where = f"{self.stream.name}, row {place} of the stream"
        return self.maker(self.maker.from_arrow(record), where, Path(), serial=(self.epoch, place))

    def _take(self, count: int, ranks: Ranks) -> list[Row]:
        records = list(enumerate((self._ahead.popleft() for _ in range(count)), self.offset))
        return [self._row(record, place) for place, record in records[ranks.rank :: ranks.size]]

    def preview(self) -> list[Row]:
        rows = [self._row(record, place) for place, record in enumerate(islice(self.stream.dataset, 16))]
        if not rows:
            raise DataError(f"{self.stream.name} has no rows. It needs at least one prompt.")
        return rows


class PromptBatch:
    """One step's prompts. They are drawn when first read, so a batch that Lightning fetches ahead moves nothing."""

    def __init__(self, feed: Feed, count: int, ranks: Ranks) -> None:
        self.feed, self.count, self.ranks = feed, count, ranks

    @cached_property
    def rows(self) -> list[Row]:
        return self.more(self.count)

    def more(self, count: int) -> list[Row]:
        """This rank's share of `count` fresh rows. All ranks must call it with the same count."""
        return self.feed.draw(count, self.ranks)


class Loader:
    """Batches of a stream, until its pass ends. Every rank gets equally many, though a last one may be empty."""

    def __init__(self, feed: Feed, batch_size: int, ranks: Ranks, restart: bool) -> None:
        self.feed, self.count, self.ranks, self.restart = feed, batch_size * ranks.size, ranks, restart

    def __iter__(self) -> Iterator[PromptBatch]:
        if self.restart:
            self.feed.seek(0, 0, 0)
        return self._batches()

    def _batches(self) -> Iterator[PromptBatch]:
        epoch, batch = self.feed.epoch, None
        while self.feed.epoch == epoch:
            promised = self.count if batch is not None and "rows" not in vars(batch) else 0
            if self.feed.remaining(promised + 1) <= promised:
                return
            yield (batch := PromptBatch(self.feed, self.count, self.ranks))

    # The data module saves the position. These tell Lightning that a resume in mid-epoch is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class SizedLoader(Loader):
    feed: TableFeed

    def __len__(self) -> int:
        return math.ceil(len(self.feed.indices) / self.count)

    def _batches(self) -> Iterator[PromptBatch]:
        return (PromptBatch(self.feed, self.count, self.ranks) for _ in range(len(self)))
