"""A mapping of names to sources: opening each, and giving every row its source's name and all sources' columns."""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from lightning_grpo.data.rows import Record, RowMaker, fold
from lightning_grpo.data.sources import Stream, Table, joined, names_data
from lightning_grpo.errors import DataError, require

Sources = dict[str, Table | Stream]

_PREFIXES = ("time", "rewards", "metrics", "episode", "sampler", "custom", "curriculum")  # of our own logged names


def is_named(given: Any) -> bool:
    datasets = sys.modules.get("datasets")
    has_splits = datasets and isinstance(given, datasets.DatasetDict | datasets.IterableDatasetDict)
    return isinstance(given, Mapping) and not has_splits


def check_weights(train: Any, weights: Mapping[str, float]) -> None:
    require(is_named(train), 'train_weights needs named sources, as in train={"sums": "a.jsonl", "code": "b.csv"}.')
    names = f"train has {', '.join(map(str, train))}, and train_weights has {', '.join(map(str, weights))}"
    require(weights.keys() == train.keys(), f"Give one weight for each source: {names}.")
    usable = all(0 <= weight < math.inf for weight in weights.values()) and any(weights.values())
    require(usable, f"train_weights={dict(weights)} must be 0 or more, and not all 0.")


def _is_row_or_file(item: Any) -> bool:
    return isinstance(item, Mapping) or names_data(item)


def open_named(given: Mapping[Any, Any], role: str, maker: RowMaker, open_one: Callable[[Any, str], Any]) -> Sources:
    columns = [cells for name, cells in given.items() if fold(str(name)) in map(fold, maker.needed_columns)]
    if not given or any(isinstance(cells, list) and not all(map(_is_row_or_file, cells)) for cells in columns):
        raise DataError(
            f"{role} is a dict of columns, or empty. Give a list of dicts, a Dataset, or a source for each name."
        )
    for name in given:
        usable = isinstance(name, str) and bool(name.strip()) and "/" not in name and name not in _PREFIXES
        require(
            usable,
            f"{role} has a source named {name!r}. Use text without a slash, and none of: {', '.join(_PREFIXES)}.",
        )
    return {name: _labelled(open_one(source, name), name) for name, source in given.items()}


def _labelled(source: Table | Stream, name: str) -> Table | Stream:
    if isinstance(source, Stream):
        first = list(islice(source.dataset, 16))
        if not first:
            raise DataError(f"{source.name} has no rows. It needs at least one prompt.")
        return replace(source, source=name, columns=dict.fromkeys(chain.from_iterable(first)))
    source.source = lambda _: name
    return source


def share_columns(opened: Collection[Table | Stream | Sources]) -> None:
    """Beside named sources, one without a name has None for that too."""
    named = [source for some in opened if isinstance(some, dict) for source in some.values()]
    plain = [some for some in opened if not isinstance(some, dict)]
    columns = dict.fromkeys(column for source in (*named, *plain) for column in source.columns)
    for source in named:
        source.columns.update(columns)
    if named:
        for source in plain:
            source.columns.update(columns | {"source": None, "source_name": None})


def table_of(stream: Stream, records: Iterable[Record], maker: RowMaker) -> Table:
    """Some records of a stream, kept in memory."""
    kept = list(map(maker.from_arrow, records))
    table = Table(stream.name, 0, kept.__getitem__, lambda index: f"{stream.name}, row {index}")
    table.columns = stream.columns
    table.source = lambda _: stream.source
    return table.check(maker, kept)


def as_one_table(role: str, sources: Sources, maker: RowMaker) -> Table:
    """A stream is read whole."""
    tables = [one if isinstance(one, Table) else table_of(one, one.dataset, maker) for one in sources.values()]
    return joined(role, tables, keep_all_longest=True)
