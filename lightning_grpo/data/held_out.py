"""Splits the rows into those that train and those that validate, so that no prompt is on both sides."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

import lightning_grpo.data.named as named
from lightning_grpo.data.keys import decode_keys, encode_keys, row_key
from lightning_grpo.data.rows import Entry, RowMaker
from lightning_grpo.data.sources import Stream, Table
from lightning_grpo.errors import DataError, require

STREAM_ROWS = 10_000  # how far a stream is searched, since it may have no end
NOTHING_UNSEEN = (
    "No row of this data is known to be one that the checkpoint has not trained on, so val_size holds out none. To "
    "validate, give unseen rows as val, or use the data and the val_size that the run began with."
)

Part = tuple[Table | Stream, np.ndarray | None]  # a source and the indices of its rows, or None for all
SplitRule = Callable[[np.ndarray, float], np.ndarray]  # from the rows' keys and val_size to the keys to hold out


@dataclass(frozen=True)
class HeldOut:
    """What a checkpoint records of the split."""

    val_size: int | float | None
    whole_rows: bool
    keys: str = ""  # of the rows that `val_size` took, from `encode_keys`


@dataclass
class Split:
    """The rows that train, and those that `val_size` holds out."""

    held_out: HeldOut
    train: dict[str, Part] = field(default_factory=dict)  # by source where they have weights, else all under ""
    val: Part | None = None  # what `val_size` took
    # These wait until it is clear that no checkpoint brings another split.
    refusal: str | None = None
    validates_on_train: bool = False
    notes: list[tuple[int, str]] = field(default_factory=list)  # each with its level in the log


def val_count(val_size: int | float, total: int) -> int:
    return math.ceil(val_size * total) if val_size < 1 else int(val_size)


@dataclass
class Splitter:
    """Makes the `Split` of a run's sources: a new one, or the one that a checkpoint records."""

    train: Table | Stream | named.Sources
    val: Table | Stream | None
    val_size: int | float | None
    weights: Mapping[str, float] | None
    maker: RowMaker

    def __post_init__(self) -> None:
        train, weights, val_size = self.train, self.weights, self.val_size
        if isinstance(train, dict):
            for name, source in train.items():
                require(
                    isinstance(source, Table) or (weights is not None and val_size is None),
                    f"{name} is a stream of unknown length. Set train_weights, and give the held-out rows as val.",
                )
            # Without weights, the sources are drawn from as one table.
            self.sources = train if weights else {"": named.as_one_table("train", train)}
        else:
            self.sources = {"": train}
        tables: named.Sources = {name: source for name, source in self.sources.items() if isinstance(source, Table)}
        self.table = named.as_one_table("train", tables)  # the sources that are not streams, end to end
        self.streams = {name: source for name, source in self.sources.items() if isinstance(source, Stream)}
        self._table_keys: dict[bool, np.ndarray] = {}  # by `whole_rows`
        if val_size is not None and self.streams:
            require(isinstance(val_size, int), "A stream has no known length. Give val_size as a count.")
        elif val_size is not None:
            total = self.table.count
            require(val_count(val_size, total) < total, f"val_size={val_size} leaves no rows on one side of {total}.")

    def _keys_of(self, source: Table | Stream, whole_rows: bool, further: int = 0) -> Iterator[int]:
        """The key of each row of a table, or of a stream's start and so many `further` rows."""
        entries = islice(source.scan(), None if isinstance(source, Table) else STREAM_ROWS + further)
        return (row_key(self.maker, whole_rows, entry) for entry in entries)

    def _keys(self, whole_rows: bool) -> np.ndarray:
        """The key of each row of the tables, computed once."""
        if whole_rows not in self._table_keys:
            self._table_keys[whole_rows] = np.fromiter(self._keys_of(self.table, whole_rows), np.uint64)
        return self._table_keys[whole_rows]

    def split(self, saved: HeldOut | None, whole_rows: bool) -> Split:
        """The split that a checkpoint records, unless the user has set another."""
        if self.val is not None:
            return self._split_without_val(self.val, HeldOut(None, whole_rows))
        if saved is not None and saved.val_size is not None and self.val_size in (None, saved.val_size):
            if not saved.keys:
                split = self._all_for_training(saved)
                split.notes.append((logging.WARNING, NOTHING_UNSEEN))
                return split
            if (kept := self._split_by(saved)) is not None:
                return kept
        if self.val_size is None:
            return self._all_for_training(HeldOut(None, whole_rows))
        new = self._split_by(HeldOut(self.val_size, whole_rows, self._new_keys(self.val_size, whole_rows)))
        if new is None:
            raise DataError("train has no rows. It needs at least one prompt.")
        if saved is not None:
            note = "The checkpoint's held-out rows do not fit this data and val_size, so others are chosen. "
            new.notes.append((logging.WARNING, note + "If it has trained on those, their score is too high."))
        return new

    def _all_for_training(self, held_out: HeldOut) -> Split:
        return Split(held_out, {name: (source, None) for name, source in self.sources.items()})

    def _training_split(self, held_out: HeldOut, trains: np.ndarray, withheld: np.ndarray) -> Split:
        """A split's training side: the tables' rows where `trains` is true, and streams without the `withheld` keys."""
        split = Split(held_out)
        left_out = frozenset(withheld.tolist())

        def is_held_out(entry: Entry) -> bool:
            return row_key(self.maker, held_out.whole_rows, entry) in left_out

        start = 0
        for name, source in self.sources.items():
            if isinstance(source, Table):
                indices = np.flatnonzero(trains[start : start + source.count])
                start += source.count
                split.train[name] = (source, indices)
                has_rows = len(indices) > 0
            else:
                split.train[name] = (replace(source, is_held_out=is_held_out), None)
                has_rows = not left_out.issuperset(self._keys_of(source, held_out.whole_rows, len(left_out)))
            if not has_rows and (self.weights is None or self.weights[name] > 0):
                split.refusal = (
                    f"Every prompt of {name or source.name} is held out, so it has no rows to train on. Rows with the "
                    "same prompt stay together. Hold out fewer, by val_size or val."
                )
        return split

    def _split_without_val(self, val: Table | Stream, held_out: HeldOut) -> Split:
        """Leaves out of training the rows that repeat a prompt of `val`."""
        withheld = np.fromiter(self._keys_of(val, held_out.whole_rows), np.uint64)
        trains = ~np.isin(self._keys(held_out.whole_rows), withheld)
        split = self._training_split(held_out, trains, withheld)
        repeats = np.count_nonzero(~trains)
        mixes_tables_and_streams = 0 < len(self.streams) < len(self.sources)
        if split.refusal is not None and not trains.any() and not mixes_tables_and_streams:
            split = self._all_for_training(held_out)  # to validate on the training set itself is a choice, not a slip
            split.validates_on_train = True
            note = "Every prompt of train is also in val, so the validation score is not that of held-out rows."
            split.notes.append((logging.WARNING, note))
        elif repeats:
            note = f"GRPO data: {repeats:,} rows of train repeat a prompt of val, and are not trained on."
            split.notes.append((logging.INFO, note))
        return split

    def chosen_by(self, rule: SplitRule, whole_rows: bool) -> HeldOut:
        """The split that a rule makes of a table, or of a stream's start."""
        if self.val_size is None:
            return HeldOut(None, whole_rows)
        source = self.streams.get("", self.table)
        keys = np.fromiter(self._keys_of(source, whole_rows, int(self.val_size)), np.uint64)
        return HeldOut(self.val_size, whole_rows, encode_keys(rule(keys, self.val_size).tolist()))

    def _new_keys(self, val_size: int | float, whole_rows: bool) -> str:
        """The lowest keys of a table, or the first of a stream."""
        if not self.streams:
            distinct = np.unique(self._keys(whole_rows))
            return encode_keys(distinct[: val_count(val_size, len(distinct))].tolist())
        first: set[int] = set()
        for key in self._keys_of(self.streams[""], whole_rows, int(val_size)):
            first.add(key)
            if len(first) == val_size:
                break
        return encode_keys(first)

    def _split_by(self, held_out: HeldOut) -> Split | None:
        """The split that `held_out` describes, or None if the data has none of its rows."""
        withheld = decode_keys(held_out.keys)
        if self.streams:
            return self._split_stream(held_out, withheld)
        keys = self._keys(held_out.whole_rows)
        distinct, firsts = np.unique(keys, return_index=True)
        indices = np.sort(firsts[np.isin(distinct, withheld)])
        if not len(indices):
            return None
        trains = ~np.isin(keys, withheld)
        split = self._training_split(held_out, trains, withheld)
        split.val = (self.table, indices)
        if unused := np.count_nonzero(~trains) - len(indices):
            note = f"GRPO data: {len(indices):,} prompts are held out, and {unused:,} more rows are not trained on "
            split.notes.append((logging.INFO, note + "since they repeat one."))
        return split

    def _split_stream(self, held_out: HeldOut, withheld: np.ndarray) -> Split | None:
        stream = self.streams.get("")
        if stream is None:  # one among named sources
            return None
        wanted = set(withheld.tolist())
        found: dict[int, Entry] = {}
        for entry in islice(stream.scan(), STREAM_ROWS + len(wanted)):
            if (key := row_key(self.maker, held_out.whole_rows, entry)) in wanted:
                found.setdefault(key, entry)
            if len(found) == len(wanted):
                break
        if not found:
            return None
        split = self._training_split(held_out, np.zeros(0, bool), withheld)
        split.val = (named.table_of(stream, found.values()), None)
        return split
