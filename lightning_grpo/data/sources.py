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
from itertools import accumulate, chain, count, islice, starmap
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from lightning_grpo.data.messages import ends_with_reply
from lightning_grpo.data.rows import Entry, Record, RowMaker, unsupported_media
from lightning_grpo.data.text_files import COMPRESSIONS, open_text, read_json, read_table
from lightning_grpo.errors import DataError
from lightning_grpo.files import nearest_existing

if TYPE_CHECKING:
    from datasets import IterableDataset

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".tab": "\t,;|", ".txt": "\t,;|"}
_JSON = (".jsonl", ".json", ".ndjson")
_TEXT = tuple(kind + packing for kind in (*_JSON, *_DELIMITERS) for packing in ("", *COMPRESSIONS))
_SUFFIXES = (*_TEXT, ".parquet", ".pq", ".xlsx")
Scan = Callable[[], Iterable[Entry]]
_LONGEST_KEPT = 64
_IMAGES_OPENED_AHEAD = 2000


@dataclass(frozen=True)
class ReadOptions:
    """The settings by which a source is opened."""

    maker: RowMaker
    encoding: str | None
    splits: Sequence[str]  # the first of these that a data set has is taken
    dataset_kwargs: dict[str, Any] = field(repr=False)  # may hold a token
    scratch: Path | None  # the folder for copies of text files; None for the system's


@dataclass
class Table:
    """A source whose rows can be read in any order, by index."""

    name: str
    count: int
    entry: Callable[[int], Entry]
    scan: Scan  # all entries in order, which may be faster than by index
    columns: dict[str, None]
    longest: list[tuple[int, int]]  # size and index
    first_reply: int | None  # the index of the first prompt that ends with a message of the assistant's


def checked_table(
    name: str, entry: Callable[[int], Entry], size: int, maker: RowMaker, scan: Scan | None = None
) -> Table:
    """A table whose every record has been checked."""
    table = Table(name, size, entry, scan or (lambda: map(entry, range(size))), {}, [], None)
    images_seen = count(1)

    def checked_size(index: int, entry: Entry) -> tuple[int, int]:
        prompt, images, length = maker.parts(entry)
        if table.first_reply is None and ends_with_reply(maker.without_reply(prompt)[0]):
            table.first_reply = index
        for image in images:
            image.check_exists()
            if next(images_seen) <= _IMAGES_OPENED_AHEAD:
                with image.opened():
                    pass
        table.columns |= dict.fromkeys(entry.record)
        return length, index

    table.longest = heapq.nlargest(_LONGEST_KEPT, starmap(checked_size, enumerate(table.scan())), key=itemgetter(0))
    if not table.count:
        raise no_rows(name)
    return table


def no_rows(name: str) -> DataError:
    return DataError(f"{name} has no rows. It needs at least one prompt.")


def joined(name: str, tables: Sequence[Table], keep_all_longest: bool = False) -> Table:
    """One table with the rows of all these, end to end."""
    starts = [0, *accumulate(table.count for table in tables)]

    def entry(index: int) -> Entry:
        number = bisect_right(starts, index) - 1
        return tables[number].entry(index - starts[number])

    whole = Table(name, starts[-1], entry, lambda: chain.from_iterable(table.scan() for table in tables), {}, [], None)
    for table, start in zip(tables, starts, strict=False):
        whole.columns |= table.columns
        whole.longest += [(size, start + index) for size, index in table.longest]
        if whole.first_reply is None and table.first_reply is not None:
            whole.first_reply = start + table.first_reply
    whole.longest = sorted(whole.longest, reverse=True)[: None if keep_all_longest else _LONGEST_KEPT]
    return whole


@dataclass(frozen=True)
class Stream:
    """A source whose rows come in one order, and whose length is not known."""

    name: str
    dataset: "IterableDataset"
    maker: RowMaker
    source: str | None = None
    columns: dict[str, None] = field(default_factory=dict)
    is_held_out: Callable[[Entry], bool] = lambda _: False

    def scan(self) -> Iterator[Entry]:
        for place, record in enumerate(self.dataset):
            yield Entry(self.maker.from_arrow(record), f"{self.name}, row {place} of the stream", source=self.source)

    def start(self) -> list[Entry]:
        """The first few entries. A stream that has none is refused."""
        entries = list(islice(self.scan(), 16))
        if not entries:
            raise no_rows(self.name)
        return entries


def scratch_folder(run_folder: str) -> Path | None:
    """The run's folder, or the nearest one above it that exists. None if nothing can be written there."""
    folder = nearest_existing(Path(run_folder).absolute())
    return folder if folder.is_dir() and os.access(folder, os.W_OK) else None


def _from_file(path: Path, options: ReadOptions) -> Table:
    """Reads the file once into a temporary one that can be read at any row. Memory holds 8 bytes a row."""
    maker = options.maker
    spool = tempfile.TemporaryFile(dir=options.scratch)  # noqa: SIM115 - it lives as long as the table
    offsets = array("q", [0])
    name = path.name
    suffix = next(suffix.lower() for suffix in reversed(path.suffixes) if suffix.lower() not in COMPRESSIONS)

    def entry(index: int) -> Entry:
        spool.seek(offsets[index])
        line, record = marshal.loads(spool.read(offsets[index + 1] - offsets[index]))
        return Entry(record, f"{name}, row {index}" if line is None else f"{name}, line {line}", path.parent)

    weakref.finalize(entry, spool.close)
    with open_text(path, options.encoding) as file:
        if suffix in _JSON:
            rows = read_json(file, name)
        else:
            rows = read_table(file, name, maker.needed_columns, _DELIMITERS[suffix])
        for row in rows:
            offsets.append(offsets[-1] + spool.write(marshal.dumps(row)))
    return checked_table(name, entry, len(offsets) - 1, maker)


def _without_decoding(feature: Any) -> Any:
    """A column's type with its images left as bytes, so that their size can be checked before they are decoded."""
    import datasets

    if isinstance(feature, datasets.Image):
        return datasets.Image(decode=False)
    if isinstance(getattr(feature, "feature", None), datasets.Image):
        return datasets.List(datasets.Image(decode=False))
    return feature


def _from_dataset(dataset: Any, name: str, folder: Path, options: ReadOptions) -> Table | Stream:
    """Opens a `datasets` object. Of one with splits, it takes the first that `options` names."""
    import datasets

    maker = options.maker
    splits = options.splits
    if isinstance(dataset, Mapping):
        split = next((split for split in splits if split in dataset), None)
        if split is None:
            has = ", ".join(dataset)
            raise DataError(f"{name} has no split {splits[0]!r} (it has: {has}). Set train_split or val_split.")
        dataset = dataset[split]
    for column, feature in (dataset.features or {}).items():  # before a row is read, which would decode them
        if isinstance(getattr(feature, "feature", feature), datasets.Audio | datasets.Video):
            raise unsupported_media(name, column)
    streamed = isinstance(dataset, datasets.IterableDataset)
    if streamed or dataset.format["type"] != "custom":  # a user's transform expects decoded images
        for column, feature in (dataset.features or {}).items():
            if _without_decoding(feature) != feature:
                dataset = dataset.cast_column(column, _without_decoding(feature))
        dataset = dataset.with_format(None)
    if streamed:
        return Stream(name, dataset, maker)

    def entry_of(index: int, record: Record) -> Entry:
        return Entry(maker.from_arrow(record), f"{name}, row {index}", folder)

    def scan() -> Iterator[Entry]:
        batches = dataset.iter(batch_size=256)  # several times as fast as row by row
        records = (dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True))
        return starmap(entry_of, enumerate(records))

    return checked_table(name, lambda index: entry_of(index, dataset[index]), len(dataset), maker, scan)


def _from_name(source: str, options: ReadOptions) -> Table | Stream:
    """Opens a file, a folder or a data set of the hub."""
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if path.is_file() and "".join(path.suffixes).lower().endswith(_TEXT):
        return _from_file(path, options)
    import datasets  # slow to import
    import pyarrow

    if path.is_file() and suffix in (".parquet", ".pq"):
        try:
            dataset = datasets.Dataset.from_parquet(str(path))
        except (pyarrow.ArrowException, datasets.exceptions.DatasetGenerationError) as error:
            raise DataError(f"{path.name} is not a readable Parquet file: {error}") from error
        return _from_dataset(dataset, path.name, path.parent, options)
    if path.is_file():
        raise DataError(f"{path.name} is of an unknown kind. Save it as .jsonl, .json, .csv, .tsv or .parquet.")
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return _from_dataset(datasets.load_from_disk(str(path)), path.name, path, options)
    may_be_hub_name = not source.lower().endswith(_SUFFIXES) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
    if not path.is_dir() and not may_be_hub_name:
        raise DataError(f"{source} does not exist. Paths count from {Path.cwd()}.")
    try:
        dataset = datasets.load_dataset(source, **options.dataset_kwargs)
    except OSError as error:
        raise DataError(f"{source} is neither a file nor a data set that can be loaded: {error}") from error
    return _from_dataset(dataset, source, path if path.is_dir() else Path(), options)


def is_path(item: object) -> bool:
    """Whether an item of a list names a file or a folder, and is not a prompt."""
    if not isinstance(item, str):
        return isinstance(item, PathLike)
    return os.path.exists(os.path.expanduser(item)) or item.lower().endswith(_SUFFIXES)


def has_splits(source: object) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict)


def _lists_files(source: object) -> bool:
    return isinstance(source, list | tuple) and bool(source) and all(map(is_path, source))


def _locations(files: object) -> str:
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
    if is_path(source) and not path.is_dir():
        return [str(path)]
    chosen = [name for name in ("name", "data_dir", "data_files") if dataset_kwargs.get(name)]
    options = [f"split={split}", *(f"{name}={_locations(dataset_kwargs[name])}" for name in chosen)]
    return [f"{path if path.is_dir() else source} ({', '.join(options)})"]


def open_source(source: Any, role: str, options: ReadOptions) -> Table | Stream:
    """Opens any one source that a user may give. Messages call it `role` if it has no name of its own."""
    if isinstance(source, str | PathLike):
        return _from_name(str(source), options)
    if _lists_files(source):
        opened = [_from_name(str(item), options) for item in source]
        tables = [table for table in opened if isinstance(table, Table)]
        if len(tables) < len(opened):
            raise DataError(f"{role} lists several streams. Join them with datasets.concatenate_datasets.")
        return joined(role, tables)
    datasets = sys.modules.get("datasets")  # whoever has one of its objects has imported it
    if has_splits(source) or (datasets and isinstance(source, datasets.Dataset | datasets.IterableDataset)):
        return _from_dataset(source, role, Path(), options)
    if isinstance(source, Mapping) or hasattr(source, "iloc") or not hasattr(source, "__getitem__"):
        raise DataError(f"{role} is a {type(source).__name__}. Give a file, a hub name, a list of dicts or a Dataset.")
    return _from_sequence(source, role, options.maker)


def _from_sequence(source: Sequence[object], role: str, maker: RowMaker) -> Table:
    """Opens rows that are in memory: dicts, or strings that are prompts."""

    def entry(index: int) -> Entry:
        row = source[index]
        if not isinstance(row, Mapping | str):
            raise DataError(f'{role}, row {index} is a {type(row).__name__}. Write rows as dicts: {{"prompt": ...}}.')
        if isinstance(row, str) and row.lower().endswith(_SUFFIXES) and os.path.isfile(row):
            raise DataError(f'{role} mixes prompts with the file {row}. List only files, or write {{"prompt": ...}}.')
        return Entry({maker.prompt_column: row} if isinstance(row, str) else row, f"{role}, row {index}")

    return checked_table(role, entry, len(source), maker)
