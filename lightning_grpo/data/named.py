"""A mapping of names to sources: opening each, and giving every row its source's name and all sources' columns."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from lightning_grpo.data.rows import Entry, fold
from lightning_grpo.data.sources import (
    ReadOptions,
    Stream,
    Table,
    checked_table,
    has_splits,
    is_path,
    joined,
    open_source,
)
from lightning_grpo.errors import DataError, require

Sources = dict[str, Table | Stream]

_RESERVED = ("time", "rewards", "metrics", "episode", "sampler", "custom", "curriculum")  # prefixes in the logs


def is_named(given: object) -> bool:
    """Whether this maps names to sources. A `DatasetDict` does not: its keys are splits."""
    return isinstance(given, Mapping) and not has_splits(given)


def check_weights(train: Any, weights: Mapping[str, float]) -> None:
    require(is_named(train), 'train_weights needs named sources, as in train={"sums": "a.jsonl", "code": "b.csv"}.')
    names = f"train has {', '.join(map(str, train))}, and train_weights has {', '.join(map(str, weights))}"
    require(weights.keys() == train.keys(), f"Give one weight for each source: {names}.")
    usable = all(0 <= weight < math.inf for weight in weights.values()) and any(weights.values())
    require(usable, f"train_weights={dict(weights)} must be 0 or more, and not all 0.")


def open_named(given: Mapping[str, Any], role: str, options: ReadOptions) -> Sources:
    """Opens each source, and gives its rows its name."""
    needed = set(map(fold, options.maker.needed_columns))
    lists = (cells for name, cells in given.items() if fold(str(name)) in needed and isinstance(cells, list))
    has_prompts = any(not (isinstance(cell, Mapping) or is_path(cell)) for cells in lists for cell in cells)
    if not given or has_prompts:  # as in {"prompt": ["a", "b"]}
        raise DataError(f"{role} is a dict of columns, or empty. Give a list of dicts, a Dataset, or named sources.")
    for name in given:
        usable = isinstance(name, str) and bool(name.strip()) and "/" not in name and name not in _RESERVED
        advice = f"Use text without a slash, and none of: {', '.join(_RESERVED)}."
        require(usable, f"{role} has a source named {name!r}. {advice}")
    return {name: _labelled(open_source(source, name, options), name) for name, source in given.items()}


def _labelled(source: Table | Stream, name: str) -> Table | Stream:
    if isinstance(source, Stream):
        columns = dict.fromkeys(chain.from_iterable(entry.record for entry in source.start()))
        return replace(source, source=name, columns=columns)
    return replace(source, entry=lambda index: source.entry(index)._replace(source=name))


def share_columns(opened: Collection[Table | Stream | Sources]) -> None:
    """Gives every source the columns of all, if any has a name. A source without a name has None as its name."""
    named = [source for given in opened if isinstance(given, dict) for source in given.values()]
    unnamed = [given for given in opened if not isinstance(given, dict)]
    if not named:
        return
    columns = {column: None for source in named + unnamed for column in source.columns}
    for source in named:
        source.columns.update(columns)
    for source in unnamed:
        source.columns.update(columns | {"source": None, "source_name": None})


def table_of(stream: Stream, entries: Iterable[Entry]) -> Table:
    """A table of these entries of a stream, kept in memory."""
    kept = list(entries)
    table = checked_table(stream.name, kept.__getitem__, len(kept), stream.maker)
    stream.columns.update(table.columns)
    return replace(table, columns=stream.columns)


def as_one_table(role: str, sources: Sources) -> Table:
    """Joins named sources into one table. A stream among them is read whole."""
    tables = [source if isinstance(source, Table) else table_of(source, source.scan()) for source in sources.values()]
    return joined(role, tables, keep_all_longest=True)
