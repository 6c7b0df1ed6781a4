"""The order of the rows, and one position in it that all ranks share."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, KeysView, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lightning_grpo.data.chooser import Chooser, row_order
from lightning_grpo.data.rows import Record, RowMaker
from lightning_grpo.data.sources import Stream, Table
from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import DataError
from lightning_grpo.records import Row, RowId

_SHUFFLE_BUFFER = 1000

Entries = dict[RowId, Callable[[], Row]]  # of all ranks; each makes only its own rows
Outcome = tuple[RowId, str | None, int | None, bool]  # of a group: its row's id, source and index, and its signal


class Feed(ABC):
    """The position is that of the next row to be read. `held` are rows before it, read ahead and not yet drawn."""

    size: int | None = None  # the rows in a pass, where that is known

    def __init__(self, maker: RowMaker, shuffle: bool) -> None:
        self.maker = maker
        self.shuffle = shuffle
        self.seed = self.epoch = self.offset = 0
        self.held: Entries = {}

    def seek(self, seed: int, epoch: int, offset: int, held: Sequence[RowId] = ()) -> None:
        self.seed = seed
        self.held = {}
        wanted = set(held)
        self._go_to(*(held[0] if held else (epoch, offset)))
        while (self.epoch, self.offset) < (epoch, offset):
            self.held |= {row_id: make for row_id, make in self.read(1).items() if row_id in wanted}

    def _go_to(self, epoch: int, offset: int) -> None:
        self.epoch = epoch
        self.offset = offset

    @abstractmethod
    def _unread(self, limit: int) -> int:
        """Rows past the position in its pass, counted no further than `limit`."""

    @abstractmethod
    def _take(self, row_id: RowId) -> Callable[[], Row]: ...

    @abstractmethod
    def sample(self, maker: RowMaker) -> list[Row]:
        """Some rows. Where all are known, these are the longest and the first to end with a reply. It moves nothing."""

    def preview(self) -> list[Row]:
        """Rows for the start-up checks. None is refused for its reply, which a checkpoint yet to load may allow."""
        return self.sample(replace(self.maker, continue_final_message=True))

    @property
    def tables(self) -> dict[str, "TableFeed"]:
        """The feeds inside it whose rows can be known again: by their source's name, or by "" for all sources."""
        return {}

    @property
    def first_repeat(self) -> float:
        """How many rows are drawn before one comes again."""
        return self.size or math.inf

    def learn(self, outcomes: list[Outcome]) -> dict[str, float]:
        """Tells a curriculum of a whole step's groups, and returns what there is to log."""
        choosers = {name: feed.chooser for name, feed in self.tables.items() if feed.chooser is not None}
        for _, source, index, has_signal in sorted(outcomes):
            if (chooser := choosers.get("") or choosers.get(source or "")) is not None and index is not None:
                chooser.observe(index, has_signal)
        (epoch, offset) = self.next_serial
        skipped = 0
        for chooser in choosers.values():
            chooser.forget_all_but((self.epoch - epoch) * (self.size or 0) + self.offset - offset)
            skipped = skipped + chooser.skipped
            chooser.skipped = 0
        resting = sum(np.count_nonzero(chooser.flat_runs) for chooser in choosers.values())
        known = sum(len(chooser.flat_runs) for chooser in choosers.values())
        return {"curriculum/skipped": skipped, "curriculum/resting": resting / known}

    @property
    def has_curriculum(self) -> bool:
        return any(feed.chooser is not None for feed in self.tables.values())

    @property
    def next_serial(self) -> RowId:
        """Of the next row to be drawn."""
        return next(iter(self.held), (self.epoch, self.offset))

    def remaining(self, limit: int, start: int = 0, epoch: int | None = None) -> int:
        """Rows left to draw in a pass, by default this one, after `start` held ones and no further than `limit`."""
        epoch = self.next_serial[0] if epoch is None else epoch
        held = sum(row_id[0] == epoch for row_id in islice(self.held, start, None))
        return min(limit, held + (self._unread(limit) if epoch == self.epoch else 0))

    def read(self, count: int) -> Entries:
        """The next rows past those that are held. It stops at the end of a pass, so it repeats no row."""
        row_ids = [(self.epoch, self.offset + index) for index in range(self._unread(count))]
        entries = {row_id: self._take(row_id) for row_id in row_ids}
        self.offset += len(entries)
        if not self._unread(1):
            self._go_to(self.epoch + 1, 0)
        return entries

    def peek(self, count: int, start: int) -> Entries:
        """The batch that a draw will give once `start` rows are gone. Its rows are held from now on."""
        found = list(islice(self.held, start, start + count))
        epoch = found[0][0] if found else self.epoch
        if len(found) < count and epoch == self.epoch:
            self.held |= self.read(count - len(found))
        return {row_id: make for row_id, make in islice(self.held.items(), start, start + count) if row_id[0] == epoch}

    def draw(self, count: int) -> Entries:
        return {row_id: self.held.pop(row_id) for row_id in self.peek(count, 0)}


class TableFeed(Feed):
    def __init__(self, table: Table, maker: RowMaker, shuffle: bool, indices: Sequence[int] | None = None) -> None:
        super().__init__(maker, shuffle)
        self.table = table
        self.indices: Any = range(table.count) if indices is None else indices
        self.size = len(self.indices)
        self.chooser: Chooser | None = None
        self._order: Any = None

    @property
    def tables(self) -> dict[str, "TableFeed"]:
        return {"": self}

    def _go_to(self, epoch: int, offset: int) -> None:
        super()._go_to(epoch, offset)
        self._order = None

    def _unread(self, limit: int) -> int:
        return min(limit, len(self.indices) - self.offset)

    def _row(self, maker: RowMaker, index: int, row_id: RowId = (0, 0)) -> Row:
        table = self.table
        record = table.record(index)
        where = table.where(index)
        folder = table.folder(index)
        return maker(record, where, folder, table.columns, row_id, table.source(index))

    def _take(self, row_id: RowId) -> Callable[[], Row]:
        if self._order is None and self.chooser is None:
            self._order = row_order(self.seed, self.epoch, len(self.indices), self.shuffle)
        place = int(self._order[row_id[1]]) if self.chooser is None else self.chooser.choose(row_id, self.seed)
        return lambda: replace(self._row(self.maker, int(self.indices[place]), row_id), index=place)

    def sample(self, maker: RowMaker) -> list[Row]:
        indices = [index for _, index in self.table.longest]
        if self.table.first_reply is not None and self.table.first_reply not in indices:
            indices.append(self.table.first_reply)
        return [self._row(maker, index) for index in indices]


class StreamFeed(Feed):
    """Every rank reads the whole stream and keeps its share, which needs no shards and repeats nothing."""

    def __init__(self, stream: Stream, maker: RowMaker, shuffle: bool) -> None:
        super().__init__(maker, shuffle)
        self.stream = stream
        self._records: Iterator[Record] | None = None
        self._ahead: deque[Record] = deque()

    def _go_to(self, epoch: int, offset: int) -> None:
        super()._go_to(epoch, offset)
        self._records = None
        self._ahead = deque()

    def _unread(self, limit: int) -> int:
        if self._records is None:
            dataset = self.stream.dataset
            if self.shuffle:
                dataset = dataset.shuffle(seed=self.seed % 2**32 + self.epoch, buffer_size=_SHUFFLE_BUFFER)
            self._records = islice(self._kept(dataset), self.offset, None)
        self._ahead.extend(islice(self._records, max(0, limit - len(self._ahead))))
        return min(limit, len(self._ahead))

    def _kept(self, dataset: Iterable[Record]) -> Iterator[Record]:
        is_held_out = self.stream.is_held_out
        for place, record in enumerate(dataset):
            if is_held_out is None or not is_held_out(record, self.stream.where(place)):
                yield record

    def _row(self, maker: RowMaker, record: Record, row_id: RowId) -> Row:
        stream = self.stream
        return maker(maker.from_arrow(record), stream.where(row_id[1]), Path(), stream.columns, row_id, stream.source)

    def _take(self, row_id: RowId) -> Callable[[], Row]:
        return partial(self._row, self.maker, self._ahead.popleft(), row_id)

    def sample(self, maker: RowMaker) -> list[Row]:
        rows = [self._row(maker, record, (0, place)) for place, record in enumerate(islice(self.stream.dataset, 16))]
        if not rows:
            raise DataError(f"{self.stream.name} has no rows. It needs at least one prompt.")
        return rows


class PromptBatch:
    """One step's prompts. They are drawn when first read, so a batch that Lightning fetches ahead moves nothing."""

    def __init__(self, feed: Feed, count: int, ranks: Ranks, entries: Entries | None = None) -> None:
        self.feed = feed
        self.count = count
        self.ranks = ranks
        self.entries = entries

    def _drawn(self) -> Entries:
        if self.entries is None:
            self.entries = self.feed.draw(self.count)
        return self.entries

    def _share(self, entries: Entries) -> list[Row]:
        return [make() for make in islice(entries.values(), self.ranks.rank, None, self.ranks.size)]

    @property
    def row_ids(self) -> KeysView[RowId]:
        """Of all ranks' rows."""
        return self._drawn().keys()

    @cached_property
    def rows(self) -> list[Row]:
        return self._share(self._drawn())

    def more(self, count: int) -> list[Row]:
        """This rank's share of `count` fresh rows. All ranks must call it with the same count."""
        return self._share(self.feed.read(count))

    def following(self) -> Iterator[tuple["PromptBatch", bool]]:
        """The batches that will be drawn after this one, each with whether it ends a pass."""
        start = 0
        feed = self.feed
        self._drawn()
        while entries := feed.peek(self.count, start):
            start += len(entries)
            yield (
                PromptBatch(feed, self.count, self.ranks, entries),
                not feed.remaining(1, start, next(iter(entries))[0]),
            )


class Loader:
    """Batches of a stream, until its pass ends. Every rank gets equally many, though a last one may be empty."""

    def __init__(self, feed: Feed, batch_size: int, ranks: Ranks, restart: bool) -> None:
        self.feed = feed
        self.count = batch_size * ranks.size
        self.ranks = ranks
        self.restart = restart

    def __iter__(self) -> Iterator[PromptBatch]:
        if self.restart:
            self.feed.seek(0, 0, 0)
        return self._batches()

    def _batches(self) -> Iterator[PromptBatch]:
        epoch = self.feed.next_serial[0]
        batch = None
        while self.feed.next_serial[0] == epoch:
            promised = self.count if batch is not None and batch.entries is None else 0
            if self.feed.remaining(promised + 1) <= promised:
                return
            yield (batch := PromptBatch(self.feed, self.count, self.ranks))

    # The data module saves the position. These tell Lightning that a resume in mid-epoch is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class SizedLoader(Loader):
    def __len__(self) -> int:
        return math.ceil((self.feed.size or 0) / self.count)

    def _batches(self) -> Iterator[PromptBatch]:
        return (PromptBatch(self.feed, self.count, self.ranks) for _ in range(len(self)))
