"""Worked examples for a warm start, without those that would give away a held-out prompt's answer."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import lightning_grpo.data.named as named
from lightning_grpo.data.feed import Feed, StreamFeed
from lightning_grpo.data.held_out import STREAM_ROWS
from lightning_grpo.data.keys import RowKeys
from lightning_grpo.data.messages import text_of
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.data.replies import replies_of
from lightning_grpo.data.rows import Record, RowMaker, fold
from lightning_grpo.data.sources import Stream, Table
from lightning_grpo.errors import require

Located = tuple[Record, str, Path]  # a record, how messages name it, and the folder of its images


def _located(table: Table, index: int) -> Located:
    return table.record(index), table.where(index), table.folder(index)


def _records(feed: Feed) -> Iterator[Located]:
    if isinstance(feed, StreamFeed):
        for place, record in enumerate(islice(feed.stream.dataset, STREAM_ROWS)):
            yield feed.maker.from_arrow(record), feed.stream.where(place), Path()
    for part in feed.tables.values():
        yield from (_located(part.table, int(index)) for index in part.indices)


def _keys(maker: RowMaker, located: Located) -> list[str]:
    """Keys of a record's prompt: one for each start of its chat, as the model reads it, and one as the file has it.

    So a prompt is known again in a longer chat, and in a file with other columns. The last two are of all of it.
    """
    row = replace(maker, continue_final_message=True)(*located)
    messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    digest = hashlib.sha256(json.dumps([load.digest() for load in maker.parts(*located)[1]]).encode())
    keys = []
    for message in messages:
        if message["role"] != "system":
            digest.update(json.dumps([message["role"], text_of(message).strip()]).encode())
            keys.append(digest.hexdigest())
    return [*keys, str(RowKeys(maker, whole_rows=False).of_record(*located))]


def _other_cells(maker: RowMaker, record: Record) -> dict[str, str]:
    prompt_columns = set(map(fold, maker.needed_columns))
    return {fold(name): str(cell) for name, cell in record.items() if fold(name) not in prompt_columns}


@dataclass(frozen=True)
class HeldOutPrompts:
    """The prompts that a data module holds out."""

    keys: set[str]
    # With episodes, rows on both sides may share a prompt. For each such key: the other cells of its held-out rows.
    shared: dict[str, list[dict[str, str]]]

    @classmethod
    def of(cls, data: PromptDataModule, has_episodes: bool) -> Self:
        if data.val is None and data.val_size is None:
            return cls(set(), {})
        feeds = data.read_apart("fit" if has_episodes else "validate", has_episodes)
        in_training: set[str] = set()
        if has_episodes:
            in_training = {key for located in _records(feeds["train"]) for key in _keys(data.maker, located)[-2:]}
        found = cls(set(), {})
        for located in _records(feeds["val"]):
            for key in _keys(data.maker, located)[-2:]:
                if key in in_training:
                    found.shared.setdefault(key, []).append(_other_cells(data.maker, located[0]))
                else:
                    found.keys.add(key)
        return found

    def has(self, maker: RowMaker, located: Located) -> bool:
        keys = _keys(maker, located)
        if not self.keys.isdisjoint(keys):
            return True
        cells = _other_cells(maker, located[0])
        for held_out in (one for key in keys for one in self.shared.get(key, ())):
            in_both = cells.keys() & held_out.keys()
            if in_both and all(cells[name] == held_out[name] for name in in_both):
                return True
        return False


class WorkedExamples(PromptDataModule):
    """Rows with replies, made by `maker`. Once they are read, `removed_rows` are the indices of the held-out ones."""

    def __init__(self, maker: RowMaker, held_out: HeldOutPrompts, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._given_maker = maker
        self.maker = maker
        self.held_out = held_out
        self.kept = 0
        self.removed_rows: list[int] = []

    @property
    def removed(self) -> int:
        return len(self.removed_rows)

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles it to spawn ranks, which then read the files for themselves."""
        unread = object.__new__(type(self))
        vars(unread).update(vars(self))
        unread._forget_data()
        return vars(unread)

    def _open(self, given: Any, role: str) -> Table:
        opened = super()._open(given, role)
        sources: named.Sources = opened if isinstance(opened, dict) else {"": opened}
        has_stream = any(isinstance(source, Stream) for source in sources.values())
        require(not has_stream, "warm_start.train is a stream. Give a file or a data set whose rows can be counted.")
        table = named.as_one_table(role, sources, self.maker)
        kept: list[int] = []
        self.removed_rows = []
        for index in range(table.count):
            located = _located(table, index)
            replies_of(self.maker(*located))
            (self.removed_rows if self.held_out.has(self.maker, located) else kept).append(index)
        self.kept = len(kept)
        require(bool(kept), "Every prompt of warm_start.train is held out. Give worked examples of other prompts.")
        rest = Table(
            "warm_start.train",
            count=len(kept),
            record=lambda place: table.record(kept[place]),
            where=lambda place: table.where(kept[place]),
            folder=lambda place: table.folder(kept[place]),
        )
        return rest.check(self.maker, rest.records())
