"""The order of the rows, and one position in it that all ranks share."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, KeysView, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import filterfalse, islice
from typing import Any

import numpy as np

from lightning_grpo.data.curriculum import CurriculumSampler, Indices, row_order
from lightning_grpo.data.rows import Entry, RowMaker
from lightning_grpo.data.sources import Stream, Table
from lightning_grpo.distributed import Ranks
from lightning_grpo.records import Row, RowId

_SHUFFLE_BUFFER = 1000

# The rows of all ranks, each as a function that builds it. A rank builds only its own.
LazyRows = dict[RowId, Callable[[], Row]]
# A scored group: its row's id, source and index, and whether its rewards differed.
Outcome = tuple[RowId, str | None, int | None, bool]


class Feed(ABC):
    """A source's rows in their order, pass after pass.

    `epoch` and `offset` are the position of the next row to be read. `held` are the rows before that position which
    were read ahead, and which no batch has drawn yet.
    """

    size: int | None = None  # the rows in a pass, where that is known

    def __init__(self, maker: RowMaker, shuffle: bool) -> None:
        self.maker = maker
        self.shuffle = shuffle
        self.seed = 0
        self.epoch = 0
        self.offset = 0
        self.held: LazyRows = {}

    def seek(self, seed: int, epoch: int, offset: int, held: Sequence[RowId] = ()) -> None:
        """Moves to a position, and reads the `held` rows before it again."""
        self.seed = seed
        self.held = {}
        wanted = set(held)
        start = held[0] if held else (epoch, offset)
        self._go_to(*start)
        while (self.epoch, self.offset) < (epoch, offset):
            self.held |= {row_id: make for row_id, make in self.read(1).items() if row_id in wanted}

    def _go_to(self, epoch: int, offset: int) -> None:
        self.epoch = epoch
        self.offset = offset

    @abstractmethod
    def _unread(self, limit: int) -> int:
        """The number of rows that this pass has past the position, counted no further than `limit`."""

    @abstractmethod
    def _take(self, row_id: RowId) -> Callable[[], Row]:
        """Takes the next row, and returns the function that builds it."""

    @abstractmethod
    def sample(self, maker: RowMaker) -> list[Row]:
        """Rows to check, without moving the position. A table gives its longest, and its first that ends in a reply."""

    def preview(self) -> list[Row]:
        """Rows for the start-up checks. None is refused for its reply, which a checkpoint yet to load may allow."""
        return self.sample(replace(self.maker, continue_final_message=True))

    def known_rows(self) -> Iterator[Row]:
        """Every row of its tables, and the first of its streams. As there, none is refused for its reply."""
        if self.size is None:
            yield from self.preview()
        maker = replace(self.maker, continue_final_message=True)
        for feed in self.tables.values():
            yield from (maker.row_of(entry, feed.table.columns) for entry in feed.entries())

    @property
    def tables(self) -> dict[str, "TableFeed"]:
        """The table feeds in this feed, by their source's name. One that holds all sources is under the empty name."""
        return {}

    @property
    def first_repeat(self) -> float:
        """How many rows are drawn before one comes again."""
        return self.size or math.inf

    def learn(self, outcomes: list[Outcome]) -> dict[str, float]:
        """Updates the curriculum with a whole step's groups, and returns its metrics."""
        curricula = {name: feed.curriculum for name, feed in self.tables.items() if feed.curriculum is not None}
        for _, source, index, has_signal in sorted(outcomes):
            curriculum = curricula.get("") or curricula.get(source or "")
            if curriculum is not None and index is not None:
                curriculum.observe(index, has_signal)
        epoch, offset = self.next_row_id
        read_ahead = (self.epoch - epoch) * (self.size or 0) + self.offset - offset
        skipped = 0
        for curriculum in curricula.values():
            curriculum.forget_all_but(read_ahead)
            skipped += curriculum.skipped
            curriculum.skipped = 0
        resting = sum(np.count_nonzero(curriculum.flat_runs) for curriculum in curricula.values())
        total = sum(len(curriculum.flat_runs) for curriculum in curricula.values())
        return {"curriculum/skipped": skipped, "curriculum/resting": resting / total}

    @property
    def has_curriculum(self) -> bool:
        return any(feed.curriculum is not None for feed in self.tables.values())

    @property
    def next_row_id(self) -> RowId:
        """The id of the next row to be drawn."""
        return next(iter(self.held), (self.epoch, self.offset))

    def remaining(self, limit: int, start: int = 0, epoch: int | None = None) -> int:
        """Rows left to draw in a pass, by default this one, after `start` held ones and no further than `limit`."""
        if epoch is None:
            epoch, _ = self.next_row_id
        held = sum(row_id[0] == epoch for row_id in islice(self.held, start, None))
        unread = self._unread(limit) if epoch == self.epoch else 0
        return min(limit, held + unread)

    def read(self, count: int) -> LazyRows:
        """The next rows past those that are held. It stops at the end of a pass, so it repeats no row."""
        row_ids = [(self.epoch, self.offset + index) for index in range(self._unread(count))]
        entries = {row_id: self._take(row_id) for row_id in row_ids}
        self.offset += len(entries)
        if not self._unread(1):
            self._go_to(self.epoch + 1, 0)
        return entries

    def peek(self, count: int, start: int) -> LazyRows:
        """The batch that a draw will give once `start` rows are gone. Its rows are held from now on."""
        found = list(islice(self.held, start, start + count))
        epoch = found[0][0] if found else self.epoch
        if len(found) < count and epoch == self.epoch:
            self.held |= self.read(count - len(found))
        batch = islice(self.held.items(), start, start + count)
        return {row_id: make for row_id, make in batch if row_id[0] == epoch}

    def draw(self, count: int) -> LazyRows:
        """Takes the next batch out of the feed."""
        return {row_id: self.held.pop(row_id) for row_id in self.peek(count, 0)}


class TableFeed(Feed):
    """The rows of a table, or those at `indices`, in a new order on each pass if it shuffles."""

    def __init__(self, table: Table, maker: RowMaker, shuffle: bool, indices: np.ndarray | None = None) -> None:
        super().__init__(maker, shuffle)
        self.table = table
        self.indices: Indices = range(table.count) if indices is None else indices
        self.size = len(self.indices)
        self.curriculum: CurriculumSampler | None = None
        self._order: Indices | None = None  # of this pass

    @property
    def tables(self) -> dict[str, "TableFeed"]:
        return {"": self}

    def _go_to(self, epoch: int, offset: int) -> None:
        super()._go_to(epoch, offset)
        self._order = None

    def _unread(self, limit: int) -> int:
        return min(limit, len(self.indices) - self.offset)

    def entries(self) -> Iterator[Entry]:
        return (self.table.entry(int(index)) for index in self.indices)

    def _take(self, row_id: RowId) -> Callable[[], Row]:
        if self.curriculum is not None:
            place = self.curriculum.choose(row_id, self.seed)
        else:
            if self._order is None:
                self._order = row_order(self.seed, self.epoch, len(self.indices), self.shuffle)
            place = int(self._order[row_id[1]])
        index = int(self.indices[place])
        return lambda: replace(self.maker.row_of(self.table.entry(index), self.table.columns, row_id), index=place)

    def sample(self, maker: RowMaker) -> list[Row]:
        indices = [index for _, index in self.table.longest]
        if self.table.first_reply is not None and self.table.first_reply not in indices:
            indices.append(self.table.first_reply)
        return [maker.row_of(self.table.entry(index), self.table.columns) for index in indices]


class StreamFeed(Feed):
    """The rows of a stream. Every rank reads all and keeps its share, which needs no shards and repeats nothing."""

    def __init__(self, stream: Stream, maker: RowMaker, shuffle: bool) -> None:
        super().__init__(maker, shuffle)
        self.stream = stream
        self._entries: Iterator[Entry] | None = None
        self._buffer: deque[Entry] = deque()

    def _go_to(self, epoch: int, offset: int) -> None:
        super()._go_to(epoch, offset)
        self._entries = None
        self._buffer = deque()

    def _unread(self, limit: int) -> int:
        if self._entries is None:
            dataset = self.stream.dataset
            if self.shuffle:
                dataset = dataset.shuffle(seed=self.seed % 2**32 + self.epoch, buffer_size=_SHUFFLE_BUFFER)
            entries = filterfalse(self.stream.is_held_out, replace(self.stream, dataset=dataset).scan())
            self._entries = islice(entries, self.offset, None)
        self._buffer.extend(islice(self._entries, max(0, limit - len(self._buffer))))
        return min(limit, len(self._buffer))

    def _take(self, row_id: RowId) -> Callable[[], Row]:
        return partial(self.maker.row_of, self._buffer.popleft(), self.stream.columns, row_id)

    def sample(self, maker: RowMaker) -> list[Row]:
        return [maker.row_of(entry, self.stream.columns, (0, place)) for place, entry in enumerate(self.stream.start())]


class PromptBatch:
    """One step's prompts. They are drawn when first read, so a batch that Lightning fetches ahead moves nothing."""

    def __init__(self, feed: Feed, count: int, ranks: Ranks, entries: LazyRows | None = None) -> None:
        self.feed = feed
        self.count = count
        self.ranks = ranks
        self.entries = entries

    def _drawn(self) -> LazyRows:
        if self.entries is None:
            self.entries = self.feed.draw(self.count)
        return self.entries

    def _local_rows(self, entries: LazyRows) -> list[Row]:
        return [make() for make in islice(entries.values(), self.ranks.rank, None, self.ranks.size)]

    @property
    def row_ids(self) -> KeysView[RowId]:
        """The ids of this batch's rows on all ranks."""
        return self._drawn().keys()

    @cached_property
    def rows(self) -> list[Row]:
        """This rank's rows."""
        return self._local_rows(self._drawn())

    def more(self, count: int) -> list[Row]:
        """This rank's share of `count` fresh rows. All ranks must call it with the same count."""
        return self._local_rows(self.feed.read(count))

    def following(self) -> Iterator[tuple["PromptBatch", bool]]:
        """The batches that will be drawn after this one, each with whether it ends a pass."""
        self._drawn()
        start = 0
        while entries := self.feed.peek(self.count, start):
            start += len(entries)
            epoch, _ = next(iter(entries))
            ends_pass = not self.feed.remaining(1, start, epoch)
            yield PromptBatch(self.feed, self.count, self.ranks, entries), ends_pass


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
        epoch = self.feed.next_row_id[0]
        batch = None
        while self.feed.next_row_id[0] == epoch:
            # Lightning fetches ahead, so the previous batch may have yet to draw its rows.
            reserved = self.count if batch is not None and batch.entries is None else 0
            if self.feed.remaining(reserved + 1) <= reserved:
                return
            batch = PromptBatch(self.feed, self.count, self.ranks)
            yield batch

    # The data module saves the position. These tell Lightning that a resume in mid-epoch is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class SizedLoader(Loader):
    """Batches of a feed whose length is known."""

    def __len__(self) -> int:
        return math.ceil((self.feed.size or 0) / self.count)

    def _batches(self) -> Iterator[PromptBatch]:
        return (PromptBatch(self.feed, self.count, self.ranks) for _ in range(len(self)))
