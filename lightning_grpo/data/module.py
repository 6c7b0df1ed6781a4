"""The data module."""

import math
import warnings
from dataclasses import replace
from typing import Any, Literal

import lightning as L
import numpy as np

import lightning_grpo.data.named as named
from lightning_grpo.data.chooser import Chooser
from lightning_grpo.data.feed import Feed, Loader, SizedLoader, StreamFeed, TableFeed
from lightning_grpo.data.messages import text_of
from lightning_grpo.data.mixture import MixedFeed
from lightning_grpo.data.rows import RowMaker
from lightning_grpo.data.sources import Stream, Table, open_source
from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import require, require_choice, require_counts
from lightning_grpo.records import PromptFormat, Row


def _warn_of_replies(rows: list[Row]) -> None:
    """One ending that different chats share is a prefill."""
    chats = [row.prompt for row in rows if not isinstance(row.prompt, str) and row.prompt[-1]["role"] == "assistant"]
    is_prefill = len({text_of(chat[-1]) for chat in chats}) == 1 < len({repr(chat) for chat in chats})
    if len(chats) == len(rows) and not is_prefill:
        warnings.warn(
            "The chats end with a message of the assistant's, which the model will continue. If that is the reference "
            'answer, set reply_column="answer" to give it to the rewards instead.',
            stacklevel=1,
        )


class PromptDataModule(L.LightningDataModule):
    """Prompts, with any other columns for the rewards.

    Args:
        train: A file (.jsonl, .json, .csv, .tsv, .parquet), a saved data set, a hub name, a list of those, a list of
            dicts or a `datasets` object, streamed or not. Or a mapping of names to such sources.
        val: Likewise.
        batch_size: Prompts a step on each rank.
        shuffle: Take the training rows in a new order on each pass.
        prompt_column: Holds a string, or a list of chat messages.
        prompt_template: Makes the prompt from columns instead, as in "Solve: {question}".
        system_prompt: Put before each prompt that has none. It makes string prompts chats.
        chat: Make each string prompt a user's message, so that the model's chat template applies.
        chat_template_kwargs: For the chat template, such as enable_thinking.
        max_prompt_length: In tokens. The model's context, less max_new_tokens, is a limit too.
        long_prompts: For a prompt past the limit: "error", "skip", or "truncate" to keep its end.
        val_size: Hold this many training rows, or this share of them, out for validation.
        val_batch_size: By default batch_size.
        train_split: The split to take where `train` has several.
        val_split: Likewise for `val`; by default "validation" or else "test".
        dataset_kwargs: For `datasets.load_dataset`, such as name, revision or streaming.
        encoding: Of text files, where it cannot be detected.
        max_image_pixels: A larger image is refused before it is decoded.
        seed: Of the shuffle; by default torch's.
        reply_column: Take the assistant's last message off each chat, and give it to the rewards under this name.
        train_weights: Each named source's share of the prompts drawn. By default every row is equally likely.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        batch_size: int = 8,
        shuffle: bool = True,
        prompt_column: str = "prompt",
        *,
        prompt_template: str | None = None,
        system_prompt: str | None = None,
        chat: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        max_prompt_length: int | None = None,
        long_prompts: Literal["error", "skip", "truncate"] = "error",
        val_size: int | float | None = None,
        val_batch_size: int | None = None,
        train_split: str = "train",
        val_split: str | None = None,
        dataset_kwargs: dict[str, Any] | None = None,
        encoding: str | None = None,
        max_image_pixels: int = 40_000_000,
        seed: int | None = None,
        reply_column: str | None = None,
        train_weights: dict[str, float] | None = None,
    ) -> None:
        super().__init__()
        require_counts(batch_size=batch_size, val_batch_size=val_batch_size, max_prompt_length=max_prompt_length)
        require_counts(max_image_pixels=max_image_pixels)
        require_choice("long_prompts", long_prompts, ("error", "skip", "truncate"))
        require(train is not None or val is not None, "There is no data. Set train to a file, a hub name or a list.")
        require(val is None or val_size is None, "val and val_size both give validation rows. Set one of them.")
        if train_weights is not None:
            named.check_weights(train, train_weights)
        self.train, self.val, self.train_weights = train, val, train_weights
        self.batch_size, self.val_batch_size, self.val_size = batch_size, val_batch_size, val_size
        self.shuffle, self.seed, self.encoding = shuffle, seed, encoding
        self.splits = {"train": [train_split], "val": [val_split] if val_split else ["validation", "test"]}
        self.dataset_kwargs = dataset_kwargs or {}
        form = PromptFormat(chat_template_kwargs or {}, max_prompt_length, long_prompts)
        self.maker = RowMaker(prompt_column, prompt_template, system_prompt, chat, max_image_pixels, form, reply_column)
        self.feeds: dict[str, Feed] = {}
        self._sources: dict[str, Table | Stream | named.Sources] = {}  # by role
        self._choosers: dict[str, Chooser] = {}
        self._reader: object = None  # of the module that the position belongs to

    @property
    def _ranks(self) -> Ranks:
        return Ranks() if self.trainer is None else Ranks(self.trainer.global_rank, self.trainer.world_size)

    def setup(self, stage: str = "fit") -> None:
        """Reads and checks the data, before the model loads."""
        require(stage != "fit" or self.train is not None, "There is nothing to train on. Set train.")
        has_val = self.val is not None or self.val_size is not None
        require(stage != "validate" or has_val, "There is nothing to validate on. Set val or val_size.")
        if self.val is not None and "val" not in self._sources:
            self._sources["val"] = self._open(self.val, "val")
        # Only the training sources can tell a column that the held-out ones lack from a misspelt one.
        has_names = self.train is not None and (named.is_named(self.train) or named.is_named(self.val))
        needs_train = stage == "fit" or self.val_size is not None or has_names
        if needs_train and "train" not in self._sources:
            self._sources["train"] = self._open(self.train, "train")
        if not self.feeds.keys() >= self._sources.keys():
            self._make_feeds()
        if stage == "fit":
            reader = self.trainer and vars(self.trainer.lightning_module).get("instance_id")
            if reader is None or reader != self._reader:  # the same module goes on where it stopped
                self.feeds["train"].seek(self._ranks.seed(self.seed), 0, 0)
                self._choosers = {}
            for feed in self.feeds["train"].tables.values():
                feed.chooser = None  # until this run's Curriculum asks
            self._reader = reader
            _warn_of_replies(self.feeds["train"].preview())

    def _open(self, given: Any, role: str) -> Table | Stream | named.Sources:
        def open_one(source: Any, name: str) -> Table | Stream:
            return open_source(source, name, self.maker, self.encoding, self.splits[role], self.dataset_kwargs)

        return named.open_named(given, role, self.maker, open_one) if named.is_named(given) else open_one(given, role)

    def _make_feeds(self) -> None:
        named.share_columns(self._sources.values())
        if (val := self._sources.get("val")) is not None:
            self.feeds["val"] = self._feed(
                named.as_one_table("val", val, self.maker) if isinstance(val, dict) else val, False
            )
        if isinstance(train := self._sources.get("train"), dict):
            self._mix(train)
        elif train is not None:
            self._split(train)

    def _mix(self, sources: named.Sources) -> None:
        if streams := [name for name, source in sources.items() if isinstance(source, Stream)]:
            way_out = "Set train_weights, and give the held-out rows as val."
            require(
                bool(self.train_weights) and self.val_size is None,
                f"{streams[0]} is a stream of unknown length. {way_out}",
            )
        else:
            self._split(named.as_one_table("train", sources, self.maker))
        if self.train_weights is None:
            return
        feeds, start = {name: self._feed(source, self.shuffle) for name, source in sources.items()}, 0
        for name, feed in feeds.items() if self.val_size is not None else ():
            whole = self.feeds["train"]
            assert isinstance(feed, TableFeed) and isinstance(whole, TableFeed)
            own = whole.indices[(start <= whole.indices) & (whole.indices < start + feed.table.count)] - start
            require(len(own) > 0, f"val_size={self.val_size} holds out every row of {name}. Give val instead.")
            feeds[name], start = TableFeed(feed.table, self.maker, self.shuffle, own), start + feed.table.count
        self.feeds["train"] = MixedFeed(feeds, self.train_weights)

    def _feed(self, source: Table | Stream, shuffle: bool) -> Feed:
        if isinstance(source, Table):
            return TableFeed(source, self.maker, shuffle)
        return StreamFeed(source, self.maker, shuffle)

    def _split(self, source: Table | Stream) -> None:
        size = self.val_size
        if size is None:
            self.feeds["train"] = self._feed(source, self.shuffle)
        elif isinstance(source, Stream):
            require(isinstance(size, int) and size > 0, "A stream has no known length. Give val_size as a count.")
            self.feeds["val"] = self._feed(replace(source, dataset=source.dataset.take(size)), shuffle=False)
            self.feeds["train"] = self._feed(replace(source, dataset=source.dataset.skip(size)), self.shuffle)
        else:
            held = math.ceil(size * source.count) if size < 1 else int(size)
            require(0 < held < source.count, f"val_size={size} leaves no rows on one side of {source.count}.")
            order: Any = np.random.RandomState(0).permutation(source.count)  # the same rows in every run
            self.feeds["val"] = TableFeed(source, self.maker, False, np.sort(order[:held]))  # type: ignore[arg-type]
            self.feeds["train"] = TableFeed(source, self.maker, self.shuffle, np.sort(order[held:]))  # type: ignore[arg-type]

    def start_curriculum(self) -> list[str]:
        """Returns the names of the sources that it cannot serve."""
        feed = self.feeds["train"]
        for name, table in feed.tables.items():
            table.chooser = self._choosers.setdefault(name, Chooser(len(table.indices), table.shuffle))
        parts = feed.feeds.values() if isinstance(feed, MixedFeed) else [feed]
        return [part.stream.name for part in parts if isinstance(part, StreamFeed)]

    def _loader(self, role: str, batch_size: int) -> Loader:
        feed = self.feeds[role]
        return (Loader if feed.size is None else SizedLoader)(feed, batch_size, self._ranks, role == "val")

    def train_dataloader(self) -> Loader:
        return self._loader("train", self.batch_size)

    def val_dataloader(self) -> Loader | list[Loader]:
        if "val" in self.feeds:
            return self._loader("val", self.val_batch_size or self.batch_size)
        warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")  # no validation was asked for
        return []

    def state_dict(self) -> dict[str, Any]:
        if (feed := self.feeds.get("train")) is None:
            return {}
        step = self.batch_size * self._ranks.size
        state = {"seed": feed.seed, "epoch": feed.epoch, "offset": feed.offset, "rows": feed.size, "rows_a_step": step}
        state |= {"weights": dict(self.train_weights)} if self.train_weights else {}  # type: ignore[dict-item]
        if curriculum := {name: table.chooser.state_dict() for name, table in feed.tables.items() if table.chooser}:
            state["curriculum"] = curriculum  # type: ignore[assignment]
        return state | ({"held": list(feed.held)} if feed.held else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict or "train" not in self.feeds:
            return
        if state_dict.get("weights") != self.state_dict().get("weights"):
            warnings.warn("train_weights have changed, so a source may skip or repeat some rows.", stacklevel=1)
        if state_dict["rows"] == (rows := self.state_dict()["rows"]):
            position = state_dict["seed"], state_dict["epoch"], state_dict["offset"]
            self._load_curriculum(state_dict)  # first, since it knows which rows were held
            self.feeds["train"].seek(*position, state_dict.get("held", ()))
        else:
            warnings.warn(f"The data had {state_dict['rows']} rows, now {rows}, so a new pass begins.", stacklevel=1)
            self.feeds["train"].seek(state_dict["seed"], state_dict["epoch"] + 1, 0)

    def _load_curriculum(self, state_dict: dict[str, Any]) -> None:
        for name, feed in self.feeds["train"].tables.items():
            saved = state_dict.get("curriculum", {}).get(name)
            if feed.chooser is not None and saved and len(saved["flat_runs"]) == feed.size:
                feed.chooser.load_state_dict(saved)

    def realign_epoch(self, checkpoint: dict[str, Any]) -> None:
        """Lightning counts an epoch in batches. With other ranks or batch sizes, recount it from the rows left."""
        saved, now = checkpoint.get(type(self).__qualname__), self.state_dict()
        if not saved or not now or now["rows"] is None or saved["rows"] != now["rows"]:
            return
        if saved["rows_a_step"] != now["rows_a_step"]:
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
            offset = saved["held"][0][1] if "held" in saved else saved["offset"]
            left = now["rows"] - offset if offset else 0
            done = math.ceil(now["rows"] / now["rows_a_step"]) - math.ceil(left / now["rows_a_step"])
            shift = done - progress["processed"] if progress["processed"] else 0
            progress.update({name: count + shift for name, count in progress.items()})
