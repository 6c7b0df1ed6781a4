"""Worked examples for a warm start, without those that would give away a held-out prompt's answer."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import lightning_grpo.data.named as named
from lightning_grpo.data.feed import Feed, StreamFeed
from lightning_grpo.data.held_out import STREAM_ROWS
from lightning_grpo.data.keys import other_cells, prompt_key, template_text
from lightning_grpo.data.messages import as_chat, text_of
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.data.replies import replies_of
from lightning_grpo.data.rows import Entry, RowMaker
from lightning_grpo.data.sources import Stream, Table, checked_table
from lightning_grpo.errors import require
from lightning_grpo.records import Messages


def _entries(feed: Feed) -> Iterator[Entry]:
    if isinstance(feed, StreamFeed):
        yield from islice(feed.stream.scan(), STREAM_ROWS)
    for part in feed.tables.values():
        yield from part.entries()


def _asked(maker: RowMaker, entry: Entry) -> Iterator[tuple[Messages, list[str]]]:
    """What a record asks, with and without `prompt_template`, each with the digests of its images.

    A system message and the assistant's own words are not part of what is asked, unless they come alone.
    """
    prompt, images, _ = maker.parts(entry)
    digests = [image.digest() for image in images]
    messages = as_chat(prompt)
    asked = [message for message in messages if message["role"] not in ("system", "developer", "assistant")]
    yield [{"role": "user", "content": text_of(message)} for message in asked or messages[:1]], digests
    if maker.prompt_template is not None:
        yield as_chat(template_text(maker, entry)), digests


class HeldOutPrompts:
    """The prompts that a data module holds out."""

    def __init__(self) -> None:
        self.lengths: set[tuple[int, int]] = set()  # in messages and in images
        # With episodes, rows on both sides may share a prompt. Such a key has the other cells of its held-out rows.
        self.cells: dict[int, list[dict[str, object]]] = {}

    @classmethod
    def of(cls, data: PromptDataModule, has_episodes: bool) -> "HeldOutPrompts":
        found = cls()
        if data.val is None and data.val_size is None:
            return found
        feeds = data.read_apart("fit" if has_episodes else "validate", has_episodes)
        training = _entries(feeds["train"]) if has_episodes else ()
        shared = {prompt_key(*asked) for entry in training for asked in _asked(data.maker, entry)}
        for entry in _entries(feeds["val"]):
            for messages, digests in _asked(data.maker, entry):
                found.lengths.add((len(messages), len(digests)))
                key = prompt_key(messages, digests)
                rows = found.cells.setdefault(key, [])
                if key in shared:
                    rows.append({name: str(cell) for name, cell in other_cells(data.maker, entry.record).items()})
        return found

    def has(self, maker: RowMaker, entry: Entry) -> bool:
        """Whether a record asks a held-out prompt, or its chat begins with one."""
        starts = {
            prompt_key(messages[:turns], digests[:images])
            for messages, digests in _asked(maker, entry)
            for turns, images in self.lengths
        }
        cells = other_cells(maker, entry.record)

        def is_same_task(held_out: dict[str, object]) -> bool:
            in_both = cells.keys() & held_out.keys()
            return bool(in_both) and all(str(cells[name]) == held_out[name] for name in in_both)

        return any(not self.cells[key] or any(map(is_same_task, self.cells[key])) for key in starts & self.cells.keys())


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
        table = named.as_one_table(role, sources)
        kept: list[int] = []
        self.removed_rows = []
        for index, entry in enumerate(table.scan()):
            replies_of(self.maker.row_of(entry))
            (self.removed_rows if self.held_out.has(self.maker, entry) else kept).append(index)
        self.kept = len(kept)
        require(bool(kept), "Every prompt of warm_start.train is held out. Give worked examples of other prompts.")
        return checked_table("warm_start.train", lambda place: table.entry(kept[place]), len(kept), self.maker)
