"""Opens whatever the user calls their data, and checks every row that can be checked ahead."""

import heapq
import marshal
import os
import re
import sys
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lightning_grpo.data.json_files import read_json
from lightning_grpo.data.messages import ends_with_reply
from lightning_grpo.data.rows import Record, RowMaker, unshown_media
from lightning_grpo.data.tables import read_table
from lightning_grpo.data.text import open_text
from lightning_grpo.errors import DataError

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".tab": "\t,;|", ".txt": "\t,;|"}
_JSON = (".jsonl", ".json", ".ndjson")
_SUFFIXES = (*_JSON, *_DELIMITERS, ".parquet", ".pq", ".xlsx")
_LONGEST_KEPT = 64
_IMAGES_OPENED_AHEAD = 2000


@dataclass(frozen=True)
class Reading:
    """The settings by which a source is opened."""

    maker: RowMaker
    encoding: str | None
    splits: Sequence[str]  # the first of these that a data set has is taken
    dataset_kwargs: dict[str, Any] = field(repr=False)  # may hold a token
    scratch: Path | None  # the folder for copies of text files; None for the system's


@dataclass
class Table:
    """Rows in any order, by index."""

    name: str
    count: int
    record: Callable[[int], Record]
    where: Callable[[int], str]
    folder: Callable[[int], Path] = lambda _: Path()  # from which a row's image paths count
    columns: dict[str, None] = field(default_factory=dict)
    longest: list[tuple[int, int]] = field(default_factory=list)  # size and index
    source: Callable[[int], str | None] = lambda _: None  # a row's, where sources have names
    first_reply: int | None = None  # the index of the first prompt that ends with a message of the assistant's
    scan: Callable[[], Iterable[Record]] | None = None  # all records in order, where that is faster than by index

    def records(self) -> Iterable[Record]:
        return map(self.record, range(self.count)) if self.scan is None else self.scan()

    def check(self, maker: RowMaker, records: Iterable[Record]) -> "Table":
        heap: list[tuple[int, int]] = []
        opened = 0
        self.count = 0
        for index, record in enumerate(records):
            prompt, images, size = maker.parts(record, self.where(index), self.folder(index))
            if self.first_reply is None and ends_with_reply(maker.without_reply(prompt)[0]):
                self.first_reply = index
            for image in images:
                image.check_exists()
                if (opened := opened + 1) <= _IMAGES_OPENED_AHEAD:
                    with image.opened():
                        pass
            if not record.keys() <= self.columns.keys():
                self.columns |= dict.fromkeys(record)
            (heapq.heappush if len(heap) < _LONGEST_KEPT else heapq.heappushpop)(heap, (size, -index))
            self.count += 1
        if not self.count:
            raise DataError(f"{self.name} has no rows. It needs at least one prompt.")
        self.longest = [(size, -index) for size, index in sorted(heap, reverse=True)]
        return self


def joined(name: str, tables: Sequence[Table], keep_all_longest: bool = False) -> Table:
    starts = [0, *accumulate(table.count for table in tables)]

    def ask(question: str, index: int) -> Any:
        number = bisect_right(starts, index) - 1
        return getattr(tables[number], question)(index - starts[number])

    longest = [
        (size, start + index) for table, start in zip(tables, starts, strict=False) for size, index in table.longest
    ]
    columns = dict.fromkeys(column for table in tables for column in table.columns)
    record, where, folder, source = (partial(ask, question) for question in ("record", "where", "folder", "source"))
    longest = heapq.nlargest(len(longest) if keep_all_longest else _LONGEST_KEPT, longest)
    whole = Table(name, starts[-1], record, where, folder, columns, longest, source)
    replies = (start + t.first_reply for t, start in zip(tables, starts, strict=False) if t.first_reply is not None)
    whole.first_reply = next(replies, None)
    whole.scan = lambda: chain.from_iterable(table.records() for table in tables)
    return whole


@dataclass(frozen=True)
class Stream:
    """Rows in one order, of unknown number."""

    name: str
    dataset: Any
    source: str | None = None
    columns: dict[str, None] = field(default_factory=dict)
    is_held_out: Callable[[Record, str], bool] | None = None  # takes a record, and how messages name it

    def where(self, place: int) -> str:
        return f"{self.name}, row {place} of the stream"


def scratch_folder(run_folder: str) -> Path | None:
    """The run's folder, or the nearest one above it that exists. None if it is read-only."""
    path = Path(run_folder).absolute()
    folder = next(folder for folder in (path, *path.parents) if folder.is_dir())
    return folder if os.access(folder, os.W_OK) else None


def _from_file(path: Path, reading: Reading) -> Table:
    """Reads the file once into a temporary one that can be read at any row. Memory holds 16 bytes a row."""
    maker = reading.maker
    spool = tempfile.TemporaryFile(dir=reading.scratch)  # noqa: SIM115 - it lives as long as the table
    offsets = array("q", [0])
    lines = array("q")

    def record(index: int) -> Record:
        spool.seek(offsets[index])
        return marshal.loads(spool.read(offsets[index + 1] - offsets[index]))

    def copied(rows: Iterator[tuple[int, Any]]) -> Iterator[Record]:
        for line, row in rows:
            offsets.append(offsets[-1] + spool.write(marshal.dumps(row)))
            lines.append(line)
            yield row

    name = path.name
    suffix = path.suffix.lower()
    table = Table(name, 0, record, lambda index: f"{name}, line {lines[index]}", lambda _: path.parent)
    weakref.finalize(table, spool.close)
    with open_text(path, reading.encoding) as file:
        is_json = suffix in _JSON
        rows = read_json(file, name) if is_json else read_table(file, name, maker.needed_columns, _DELIMITERS[suffix])
        return table.check(maker, copied(rows))


def _undecoded(feature: Any) -> Any:
    import datasets

    if isinstance(feature, datasets.Image):
        return datasets.Image(decode=False)
    if isinstance(getattr(feature, "feature", None), datasets.Image):
        return datasets.List(datasets.Image(decode=False))
    return feature


def _from_dataset(dataset: Any, name: str, folder: Path, reading: Reading) -> Table | Stream:
    import datasets

    maker = reading.maker
    splits = reading.splits
    if isinstance(dataset, Mapping):
        split = next((split for split in splits if split in dataset), None)
        if split is None:
            has = ", ".join(dataset)
            raise DataError(f"{name} has no split {splits[0]!r} (it has: {has}). Set train_split or val_split.")
        dataset = dataset[split]
    for column, feature in (dataset.features or {}).items():  # before a row is read, which would decode them
        if isinstance(getattr(feature, "feature", feature), datasets.Audio | datasets.Video):
            raise unshown_media(name, column)
    streamed = isinstance(dataset, datasets.IterableDataset)
    if streamed or dataset.format["type"] != "custom":  # a user's transform expects decoded images
        for column, feature in (dataset.features or {}).items():
            if _undecoded(feature) != feature:
                dataset = dataset.cast_column(column, _undecoded(feature))
        dataset = dataset.with_format(None)
    if streamed:
        return Stream(name, dataset)

    def scan() -> Iterator[Record]:
        for batch in dataset.iter(batch_size=256):
            for row in zip(*batch.values(), strict=True):
                yield maker.from_arrow(dict(zip(batch, row, strict=True)))

    table = Table(name, 0, lambda i: maker.from_arrow(dataset[i]), lambda i: f"{name}, row {i}", lambda _: folder)
    table.scan = scan
    return table.check(maker, scan())


def _from_name(source: str, reading: Reading) -> Any:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if path.is_file() and (suffix in _JSON or suffix in _DELIMITERS):
        return _from_file(path, reading)
    import datasets  # slow to import
    import pyarrow

    if path.is_file() and suffix in (".parquet", ".pq"):
        try:
            dataset = datasets.Dataset.from_parquet(str(path))
        except (pyarrow.ArrowException, datasets.exceptions.DatasetGenerationError) as error:
            raise DataError(f"{path.name} is not a readable Parquet file: {error}") from error
        return _from_dataset(dataset, path.name, path.parent, reading)
    if path.is_file():
        raise DataError(f"{path.name} is of an unknown kind. Save it as .jsonl, .json, .csv, .tsv or .parquet.")
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return _from_dataset(datasets.load_from_disk(str(path)), path.name, path, reading)
    if not path.is_dir() and (suffix in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)):
        raise DataError(f"{source} does not exist. Paths count from {Path.cwd()}.")
    try:
        dataset = datasets.load_dataset(source, **reading.dataset_kwargs)
    except OSError as error:
        raise DataError(f"{source} is neither a file nor a data set that can be loaded: {error}") from error
    return _from_dataset(dataset, source, path if path.is_dir() else Path(), reading)


def names_data(item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, PathLike)
    return os.path.exists(os.path.expanduser(item)) or item.lower().endswith(_SUFFIXES)


def _lists_files(source: Any) -> bool:
    return isinstance(source, list | tuple) and bool(source) and all(map(names_data, source))


def _locations(files: Any) -> str:
    """The `data_files` or `data_dir` of a data set. A URL loses its user and its query, which may hold a token."""
    if isinstance(files, Mapping):
        return ",".join(f"{split}:{_locations(files[split])}" for split in sorted(files))
    if isinstance(files, list | tuple):
        return ",".join(map(_locations, files))
    if "://" not in str(files):
        return str(files)
    url = urlsplit(str(files).rpartition("::")[2])
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def source_paths(source: Any, split: str, dataset_kwargs: Mapping[str, Any]) -> list[str]:
    """Where a source's rows come from, without reading them. Data in memory has no path."""
    if _lists_files(source):
        return [path for item in source for path in source_paths(item, split, dataset_kwargs)]
    if not isinstance(source, str | PathLike):
        return []
    path = Path(source).expanduser().resolve()
    if names_data(source) and not path.is_dir():
        return [str(path)]
    chosen = [name for name in ("name", "data_dir", "data_files") if dataset_kwargs.get(name)]
    options = [f"split={split}", *(f"{name}={_locations(dataset_kwargs[name])}" for name in chosen)]
    return [f"{path if path.is_dir() else source} ({', '.join(options)})"]


def open_source(source: Any, role: str, reading: Reading) -> Table | Stream:
    """`role` is "train" or "val": the name of a source that has none."""
    if isinstance(source, str | PathLike):
        return _from_name(str(source), reading)
    if _lists_files(source):
        tables = [_from_name(str(item), reading) for item in source]
        if any(isinstance(table, Stream) for table in tables):
            raise DataError(f"{role} lists several streams. Join them with datasets.concatenate_datasets.")
        return joined(role, tables)
    datasets = sys.modules.get("datasets")  # whoever has one of its objects has imported it
    if datasets and isinstance(
        source, datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict | datasets.IterableDatasetDict
    ):
        return _from_dataset(source, role, Path(), reading)
    if isinstance(source, Mapping) or hasattr(source, "iloc") or not hasattr(source, "__getitem__"):
        raise DataError(f"{role} is a {type(source).__name__}. Give a file, a hub name, a list of dicts or a Dataset.")

    maker = reading.maker

    def record(index: int) -> Record:
        row = source[index]
        if not isinstance(row, Mapping | str):
            raise DataError(f'{role}, row {index} is a {type(row).__name__}. Write rows as dicts: {{"prompt": ...}}.')
        if isinstance(row, str) and row.lower().endswith(_SUFFIXES) and os.path.isfile(row):
            raise DataError(f'{role} mixes prompts with the file {row}. List only files, or write {{"prompt": ...}}.')
        return {maker.prompt_column: row} if isinstance(row, str) else row

    return Table(role, 0, record, lambda index: f"{role}, row {index}").check(maker, map(record, range(len(source))))
