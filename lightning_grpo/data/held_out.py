"""Splits the rows into those that train and those that validate, so that no prompt is on both sides."""

import logging
import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

import lightning_grpo.data.named as named
from lightning_grpo.data.keys import RowKeys, decode_keys, encode_keys, fingerprint
from lightning_grpo.data.rows import Record, RowMaker
from lightning_grpo.data.sources import Stream, Table
from lightning_grpo.errors import DataError, require

STREAM_ROWS = 10_000  # how far a stream is searched, since it may have no end

Part = tuple[Table | Stream, np.ndarray | None]  # a source and the indices of its rows, or None for all


@dataclass(frozen=True)
class HeldOut:
    """What a checkpoint records of the split. Sets of keys are strings from `encode_keys`."""

    val_size: int | float | None = None
    whole_rows: bool = False
    keys: str = ""  # of the rows that `val_size` took
    unused_keys: str = ""  # of rows on neither side, since it is not known which side they were on
    # A run whose checkpoint recorded no split had chosen it by position, and never compared `train` with `val`.
    legacy: bool = False
    fingerprint: str | None = None  # of the data to which those positions apply


@dataclass
class Split:
    """The rows that train, and those that `val_size` holds out."""

    held_out: HeldOut
    train: dict[str, Part] = field(default_factory=dict)  # by source where they have weights, else all under ""
    val: Part | None = None  # what `val_size` took
    # These wait until it is clear that no checkpoint brings another split.
    refusal: str | None = None
    notes: list[tuple[int, str]] = field(default_factory=list)  # each with its level in the log


def _val_count(val_size: int | float, total: int) -> int:
    return math.ceil(val_size * total) if val_size < 1 else int(val_size)


def _by_position(val_size: int | float, total: int) -> np.ndarray:
    """The indices of the held-out rows, in a run whose checkpoint recorded no split."""
    return np.sort(np.random.RandomState(0).permutation(total)[: _val_count(val_size, total)])


class Splitter:
    """Makes the `Split` of a run's sources: a new one, or the one that a checkpoint records."""

    def __init__(
        self,
        train: Table | Stream | named.Sources,
        val: Table | Stream | None,
        val_size: int | float | None,
        weights: Mapping[str, float] | None,
        maker: RowMaker,
    ) -> None:
        self.val = val
        self.val_size = val_size
        self.weights = weights or {"": 1.0}
        self.maker = maker
        if isinstance(train, dict):
            for name, source in train.items():
                require(
                    isinstance(source, Table) or (weights is not None and val_size is None),
                    f"{name} is a stream of unknown length. Set train_weights, and give the held-out rows as val.",
                )
            # Without weights, the sources are drawn from as one table.
            self.sources = train if weights else {"": named.as_one_table("train", train, maker)}
        else:
            self.sources = {"": train}
        tables: named.Sources = {name: one for name, one in self.sources.items() if isinstance(one, Table)}
        self.table = named.as_one_table("train", tables, maker)  # the sources that are not streams, end to end
        self.streams = {name: source for name, source in self.sources.items() if isinstance(source, Stream)}
        self._table_keys: dict[bool, np.ndarray] = {}  # by `whole_rows`
        if val_size is not None and self.streams:
            require(isinstance(val_size, int), "A stream has no known length. Give val_size as a count.")
        elif val_size is not None:
            total = self.table.count
            require(_val_count(val_size, total) < total, f"val_size={val_size} leaves no rows on one side of {total}.")

    def _keys(self, whole_rows: bool) -> np.ndarray:
        """The key of each row of the tables, computed once."""
        if whole_rows not in self._table_keys:
            self._table_keys[whole_rows] = RowKeys(self.maker, whole_rows).of_table(self.table)
        return self._table_keys[whole_rows]

    def split(self, saved: HeldOut | None, whole_rows: bool) -> Split:
        """The split that a checkpoint records, unless the user has set another."""
        if self.val is not None:
            if saved is not None and saved.legacy and not saved.keys:
                return self._all_for_training(HeldOut(None, whole_rows, legacy=True))
            return self._split_without_val(self.val, HeldOut(None, whole_rows))
        if saved is not None and saved.keys and self.val_size in (None, saved.val_size):
            kept = self._split_stream(saved) if self.streams else self._split_table(saved)
            if kept is not None:
                return kept
        if self.val_size is None:
            return self._all_for_training(HeldOut(None, whole_rows))
        split = self._new_split(self.val_size, whole_rows)
        if saved is not None:
            note = "The checkpoint's held-out rows do not fit this data and val_size, so others are chosen. "
            split.notes.append((logging.WARNING, note + "If it has trained on those, their score is too high."))
        return split

    def _all_for_training(self, held_out: HeldOut) -> Split:
        return Split(held_out, {name: (source, None) for name, source in self.sources.items()})

    def _training_split(self, held_out: HeldOut, trains: np.ndarray, withheld: np.ndarray) -> Split:
        """A split's training side: the tables' rows where `trains` is true, and streams without the `withheld` keys."""
        split = Split(held_out)
        row_keys = RowKeys(self.maker, held_out.whole_rows)
        left_out = frozenset(withheld.tolist())

        def is_held_out(record: Record, where: str) -> bool:
            return row_keys.of_streamed(record, where) in left_out

        start = 0
        for name, source in self.sources.items():
            if isinstance(source, Table):
                indices = np.flatnonzero(trains[start : start + source.count])
                start += source.count
                split.train[name] = (source, indices)
                has_rows = len(indices) > 0
            else:
                split.train[name] = (replace(source, is_held_out=is_held_out), None)
                first_rows = row_keys.of_stream(source, len(left_out) + STREAM_ROWS)
                has_rows = any(key not in left_out for key, _ in first_rows)
            if not has_rows and self.weights[name] > 0:
                split.refusal = (
                    f"Every prompt of {name or source.name} is held out, so it has no rows to train on. Rows with the "
                    "same prompt stay together. Hold out fewer, by val_size or val."
                )
        return split

    def _split_without_val(self, val: Table | Stream, held_out: HeldOut) -> Split:
        """Leaves out of training the rows that repeat a prompt of `val`."""
        row_keys = RowKeys(self.maker, held_out.whole_rows)
        if isinstance(val, Table):
            withheld = row_keys.of_table(val)
        else:
            withheld = np.array([key for key, _ in row_keys.of_stream(val, STREAM_ROWS)], np.uint64)
        trains = ~np.isin(self._keys(held_out.whole_rows), withheld)
        split = self._training_split(held_out, trains, withheld)
        repeats = np.count_nonzero(~trains)
        mixes_tables_and_streams = 0 < len(self.streams) < len(self.sources)
        if split.refusal is not None and not trains.any() and not mixes_tables_and_streams:
            split = self._all_for_training(held_out)  # to validate on the training set itself is a choice, not a slip
            note = "Every prompt of train is also in val, so the validation score is not that of held-out rows."
            split.notes.append((logging.WARNING, note))
        elif repeats:
            note = f"GRPO data: {repeats:,} rows of train repeat a prompt of val, and are not trained on."
            split.notes.append((logging.INFO, note))
        return split

    def _new_split(self, val_size: int | float, whole_rows: bool) -> Split:
        """Holds out the lowest keys of a table, and the first of a stream."""
        if self.streams:
            first: set[int] = set()
            for key, _ in RowKeys(self.maker, whole_rows).of_stream(self.streams[""], int(val_size) + STREAM_ROWS):
                first.add(key)
                if len(first) == val_size:
                    break
            split = self._split_stream(HeldOut(val_size, whole_rows, encode_keys(first)))
        else:
            distinct = np.unique(self._keys(whole_rows))
            lowest = distinct[: _val_count(val_size, len(distinct))]
            split = self._split_table(HeldOut(val_size, whole_rows, encode_keys(lowest.tolist())))
        if split is None:
            raise DataError("train has no rows. It needs at least one prompt.")
        return split

    def _split_table(self, held_out: HeldOut) -> Split | None:
        """The split of the tables that `held_out` describes, or None if they have none of its rows."""
        keys = self._keys(held_out.whole_rows)
        withheld = decode_keys(held_out.keys + held_out.unused_keys)
        if held_out.val_size is not None and held_out.fingerprint == fingerprint(keys):
            indices = _by_position(held_out.val_size, len(keys))
            trains = ~np.isin(np.arange(len(keys)), indices)
        else:
            distinct, firsts = np.unique(keys, return_index=True)
            indices = np.sort(firsts[np.isin(distinct, decode_keys(held_out.keys))])
            trains = ~np.isin(keys, withheld)
        if not len(indices):
            return None
        split = self._training_split(held_out, trains, withheld)
        split.val = (self.table, indices)
        unused = np.count_nonzero(~trains) - len(indices)
        if unused:
            note = f"GRPO data: {len(indices):,} prompts are held out, and {unused:,} more rows are not trained on "
            why = "since they repeat one." if not held_out.unused_keys else "since they may have been held out before."
            split.notes.append((logging.INFO, note + why))
        return split

    def _split_stream(self, held_out: HeldOut) -> Split | None:
        """The split of the stream that `held_out` describes, or None if its start has none of those rows."""
        stream = self.streams.get("")
        if stream is None:  # one among named sources
            return None
        if held_out.val_size is not None and held_out.fingerprint is not None:
            size = int(held_out.val_size)
            if held_out.fingerprint == fingerprint(self._first_keys(size, held_out.whole_rows)):
                val = replace(stream, dataset=stream.dataset.take(size))
                train = replace(stream, dataset=stream.dataset.skip(size))
                return Split(held_out, train={"": (train, None)}, val=(val, None))
        withheld = decode_keys(held_out.keys)
        missing = set(withheld.tolist())
        records: list[Record] = []
        for key, record in RowKeys(self.maker, held_out.whole_rows).of_stream(stream, len(missing) + STREAM_ROWS):
            if key in missing:
                missing.remove(key)
                records.append(record)
            if not missing:
                break
        if not records:
            return None
        split = self._training_split(held_out, np.zeros(0, bool), withheld)
        split.val = (named.table_of(stream, records, self.maker), None)
        return split

    def _first_keys(self, count: int, whole_rows: bool) -> np.ndarray:
        rows = RowKeys(self.maker, whole_rows).of_stream(self.streams[""], count)
        return np.array([key for key, _ in rows], np.uint64)

    def legacy_split(self, trained_rows: int | None, whole_rows: bool) -> HeldOut:
        """The split of a run whose checkpoint records only how many rows it trained on."""
        size = self.val_size
        held_out = HeldOut(size, whole_rows, legacy=True)
        if size is None:
            return held_out
        if self.streams:
            keys = self._first_keys(int(size), whole_rows)
            return replace(held_out, keys=encode_keys(keys.tolist()), fingerprint=fingerprint(keys))
        keys = self._keys(whole_rows)
        indices = _by_position(size, len(keys))
        counts = [source.count for source in self.sources.values() if isinstance(source, Table)]
        is_drawn = np.repeat([self.weights[name] > 0 for name in self.sources], counts)
        if np.count_nonzero(np.delete(is_drawn, indices)) == trained_rows:
            return replace(held_out, keys=encode_keys(keys[indices].tolist()), fingerprint=fingerprint(keys))

        # Rows were added, presumably at the end. A share is rounded, so the data may have had one of several lengths.
        def left_for_training(total: int) -> int:
            return total - _val_count(size, total)

        shortest = bisect_left(range(len(keys)), trained_rows or 0, key=left_for_training)
        longest = bisect_right(range(len(keys)), trained_rows or 0, key=left_for_training)
        splits = [set(keys[_by_position(size, total)].tolist()) for total in range(shortest, longest)]
        if not splits:
            return held_out
        in_every_split = set.intersection(*splits)
        uncertain = set.union(*splits) - in_every_split
        return replace(held_out, keys=encode_keys(in_every_split), unused_keys=encode_keys(uncertain))
