"""`PromptDataModule`: it opens the data, splits it, and saves the position in it."""

import codecs
import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Literal, Self

import lightning as L
import numpy as np

import lightning_grpo.data.named as named
from lightning_grpo.data.curriculum import CurriculumSampler
from lightning_grpo.data.feed import Feed, Loader, SizedLoader, StreamFeed, TableFeed
from lightning_grpo.data.held_out import NOTHING_UNSEEN, HeldOut, Split, Splitter
from lightning_grpo.data.mixture import MixedFeed
from lightning_grpo.data.rows import RowMaker
from lightning_grpo.data.sources import ReadOptions, Stream, Table, open_source, scratch_folder, source_paths
from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import SettingError, require, require_choice, require_counts, warn
from lightning_grpo.log import log
from lightning_grpo.records import PromptFormat


class PromptDataModule(L.LightningDataModule):
    """Prompts, with any other columns for the rewards.

    Args:
        train: A file (.jsonl, .json, .csv, .tsv, each also compressed, or .parquet), a saved data set, a hub name, a
            list of those, a list of dicts or a `datasets` object, streamed or not. Or a mapping of names to such.
        val: Likewise.
        batch_size: Prompts a step on each rank.
        shuffle: Take the training rows in a new order on each pass.
        prompt_column: Holds a string, or a list of chat messages.
        prompt_template: Makes the prompt from columns instead, as in "Solve: {question}".
        system_prompt: Put before each prompt that has none. It makes string prompts chats.
        chat: By default a string prompt gets the model's chat template, if there is one and the text does not hold its
            markup. False gives it to the model as it is. True also hands it to the rewards as a list of messages.
        chat_template_kwargs: For the chat template, such as enable_thinking.
        max_prompt_length: In tokens. The model's context, less max_new_tokens, is a limit too.
        long_prompts: For a prompt past the limit: "error", "skip", or "truncate" to keep its end.
        val_size: Hold this many distinct training prompts, or this share of them, out for validation.
        val_batch_size: By default batch_size.
        train_split: The split to take where `train` has several.
        val_split: Likewise for `val`; by default "validation" or else "test".
        dataset_kwargs: For `datasets.load_dataset`, such as name, revision or streaming.
        encoding: Of text files that are not UTF-8 and have no byte-order mark.
        max_image_pixels: A larger image is refused before it is decoded.
        seed: Of the shuffle; by default torch's.
        reply_column: Holds the worked reply. A chat's last message, if the assistant's, is moved into that column.
        train_weights: Each named source's share of the prompts drawn. By default every row is equally likely.
        continue_final_message: Have the model go on from the assistant's message with which a chat ends.
        publish_prompts: Show system_prompt and prompt_template in the model card, the report and the loggers.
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
        chat: bool | None = None,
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
        continue_final_message: bool = False,
        publish_prompts: bool = False,
    ) -> None:
        super().__init__()
        require_counts(batch_size=batch_size, val_batch_size=val_batch_size, max_prompt_length=max_prompt_length)
        require_counts(max_image_pixels=max_image_pixels)
        require_choice("long_prompts", long_prompts, ("error", "skip", "truncate"))
        require(train is not None or val is not None, "There is no data. Set train to a file, a hub name or a list.")
        require(val is None or val_size is None, "val and val_size both give validation rows. Set one of them.")
        require(val_size is None or 0 < val_size < math.inf, f"val_size={val_size} must be a count or a share above 0.")
        try:
            codecs.lookup(encoding or "utf-8")
        except LookupError as error:
            raise SettingError(f'encoding={encoding!r} is unknown. Use a name of Python\'s, like "cp1252".') from error
        if train_weights is not None:
            named.check_weights(train, train_weights)
        self.train = train
        self.val = val
        self.train_weights = train_weights
        self.batch_size = batch_size
        self.val_batch_size = val_batch_size
        self.val_size = val_size
        self.shuffle = shuffle
        self.seed = seed
        self.encoding = encoding
        self.publish_prompts = publish_prompts
        self.splits = {"train": [train_split], "val": [val_split] if val_split else ["validation", "test"]}
        self.dataset_kwargs = dataset_kwargs or {}
        prompt_format = PromptFormat(chat_template_kwargs or {}, max_prompt_length, long_prompts)
        self._given_maker = RowMaker(
            prompt_column,
            prompt_template,
            system_prompt,
            chat,
            max_image_pixels,
            prompt_format,
            reply_column,
            continue_final_message,
        )
        self._module_id: object = None
        self._has_episodes = False
        self._expected: dict[str, Any] | None = None  # the state in the checkpoint that this call will load
        self._forget_data()

    def _forget_data(self) -> None:
        """Leaves the data to be read anew."""
        self.maker = self._given_maker  # with a checkpoint's choices, once one has loaded
        self.feeds: dict[str, Feed] = {}
        self._sources: dict[str, Table | Stream | named.Sources] = {}  # by role
        self._val: Table | Stream | None = None  # all that `val` gives
        self._splitter: Splitter | None = None
        self._split: Split | None = None
        self._curricula: dict[str, CurriculumSampler] = {}
        self._position_owner: object = None  # the id of the module that the position belongs to
        self._resumed = False  # whether a checkpoint has changed the prompts or the split
        self._resumed_module: object = None  # the id of the module that it was loaded for

    @property
    def _ranks(self) -> Ranks:
        return Ranks() if self.trainer is None else Ranks(self.trainer.global_rank, self.trainer.world_size)

    def read_for(self, module_id: object, has_episodes: bool, takes_replies: bool = False) -> None:
        """Before `setup`. The same module goes on where it stopped, and with episodes whole rows are held out."""
        self._module_id = module_id
        self._has_episodes = has_episodes
        maker = self._given_maker
        if maker.reply_column is None and takes_replies != maker.takes_replies:  # a column takes them anyway
            self._given_maker = replace(maker, takes_replies=takes_replies)
            self._forget_data()

    def expect(self, checkpoint: Mapping[str, Any] | None) -> None:
        """Before `setup`, which then makes the checkpoint's prompts and split. FSDP2 loads it only after the checks."""
        self._expected = None if checkpoint is None else checkpoint.get(type(self).__qualname__)

    @property
    def validates_on_train(self) -> bool:
        """Whether every training prompt is in `val`, as the user is taken to mean."""
        return self._split is not None and self._split.validates_on_train

    def twin(self, **choices: Any) -> Self:
        """A data module with these settings, which has read nothing. `choices` are some that a checkpoint records."""
        twin = copy.copy(self)
        twin._given_maker = replace(self._given_maker, **choices)
        twin._forget_data()
        return twin

    def read_apart(self, stage: str, has_episodes: bool) -> dict[str, Feed]:
        """The feeds that a new run would have. This module stays as it is."""
        twin = self.twin()
        twin._has_episodes = has_episodes
        twin._read(stage)
        return twin.feeds

    def paths(self) -> list[str]:
        """The resolved paths or hub names of the training sources. It reads no data, and holds no token."""
        split = self.splits["train"][0]
        if not named.is_named(self.train):
            return source_paths(self.train, split, self.dataset_kwargs)
        paths = {name: source_paths(source, split, self.dataset_kwargs) for name, source in self.train.items()}
        return [f"{name}: {path}" for name in paths for path in paths[name]]

    def setup(self, stage: str = "fit") -> None:
        """Reads and checks the data, before the model loads."""
        require(stage != "fit" or self.train is not None, "There is nothing to train on. Set train.")
        has_val = self.val is not None or self.val_size is not None
        require(stage != "validate" or has_val, "There is nothing to validate on. Set val or val_size.")
        self._read(stage)
        if stage == "fit":
            self._begin_fit()
        if self._expected:
            self._load_choices(self._expected)
            self._expected = None
        if self.trainer is None:  # else a checkpoint may follow
            self.check(training=stage == "fit")

    def _read(self, stage: str) -> None:
        """Opens the sources that a stage needs, once, and makes their feeds."""
        if self.val is not None and "val" not in self._sources:
            self._sources["val"] = self._open(self.val, "val")
        # Only the training sources can tell a column that the held-out ones lack from a misspelt one.
        has_names = self.train is not None and (named.is_named(self.train) or named.is_named(self.val))
        needs_train = stage == "fit" or self.val_size is not None or has_names
        if needs_train and "train" not in self._sources:
            self._sources["train"] = self._open(self.train, "train")
        if not self.feeds.keys() >= self._sources.keys():
            named.share_columns(self._sources.values())
            val = self._sources.get("val")
            self._val = named.as_one_table("val", val) if isinstance(val, dict) else val
            if (train := self._sources.get("train")) is not None:
                self._splitter = Splitter(train, self._val, self.val_size, self.train_weights, self.maker)
            self._make_feeds(None)
        elif self._split and self._has_episodes and not (self._split.held_out.whole_rows or self._resumed):
            self._make_feeds(None)  # an earlier call knew of no episodes

    def _begin_fit(self) -> None:
        """Puts the training feed at its start, unless the module that last read it is fitted again."""
        module_id = self._module_id
        if module_id is None or module_id != self._position_owner:
            if self._resumed and self._resumed_module not in (None, module_id):  # a new run takes the defaults
                self.maker = self._given_maker
                self._resumed = False
                self._make_feeds(None)
            self.feeds["train"].seek(self._ranks.seed(self.seed), 0, 0)
            self._curricula = {}
        for feed in self.feeds["train"].tables.values():
            feed.curriculum = None  # until this run's Curriculum asks
        self._position_owner = module_id

    def _open(self, given: Any, role: str) -> Table | Stream | named.Sources:
        scratch = scratch_folder("." if self.trainer is None else self.trainer.default_root_dir)
        options = ReadOptions(self.maker, self.encoding, self.splits[role], self.dataset_kwargs, scratch)
        return named.open_named(given, role, options) if named.is_named(given) else open_source(given, role, options)

    def _make_feeds(self, saved: HeldOut | None) -> None:
        self.feeds = {}
        self._curricula = {}
        if self._val is not None:
            self.feeds["val"] = self._feed(self._val, None, shuffle=False)
        if self._splitter is None:
            return
        split = self._splitter.split(saved, self._has_episodes)
        self._split = split
        if split.val is not None:
            self.feeds["val"] = self._feed(*split.val, shuffle=False)
        feeds = {name: self._feed(*part, shuffle=self.shuffle) for name, part in split.train.items()}
        self.feeds["train"] = feeds[""] if self.train_weights is None else MixedFeed(feeds, self.train_weights)

    def _feed(self, source: Table | Stream, indices: np.ndarray | None, shuffle: bool) -> Feed:
        if isinstance(source, Table):
            return TableFeed(source, self.maker, shuffle, indices)
        return StreamFeed(source, self.maker, shuffle)

    def check(self, training: bool) -> None:
        """Checks the split and a sample of rows. A checkpoint can change both, so call it after any has loaded."""
        split = self._split
        if split is not None:
            if split.refusal is not None:
                raise SettingError(split.refusal)
            if self._ranks.rank == 0:
                for level, note in split.notes:
                    log.log(level, note)
            split.notes.clear()
        require(training or self.val_size is None or "val" in self.feeds, NOTHING_UNSEEN)
        for name, feed in self.feeds.items():
            if training or name == "val":
                feed.sample(self.maker)

    def start_curriculum(self) -> list[str]:
        """Gives each training table a curriculum. Returns the names of the streams, which cannot have one."""
        feed = self.feeds["train"]
        for name, table in feed.tables.items():
            table.curriculum = self._curricula.setdefault(name, CurriculumSampler(len(table.indices), table.shuffle))
        parts = feed.feeds.values() if isinstance(feed, MixedFeed) else [feed]
        return [part.stream.name for part in parts if isinstance(part, StreamFeed)]

    def _loader(self, role: str, batch_size: int) -> Loader:
        self.check(training=role == "train")
        feed = self.feeds[role]
        loader_class = Loader if feed.size is None else SizedLoader
        return loader_class(feed, batch_size, self._ranks, restart=role == "val")

    def train_dataloader(self) -> Loader:
        return self._loader("train", self.batch_size)

    def val_dataloader(self) -> Loader | list[Loader]:
        if "val" in self.feeds:
            return self._loader("val", self.val_batch_size or self.batch_size)
        warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")  # no validation was asked for
        return []

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"prompts": self.maker.choices}
        feed = self.feeds.get("train")
        if feed is None or self._split is None:
            return state
        return state | {
            "held_out": asdict(self._split.held_out),
            "seed": feed.seed,
            "epoch": feed.epoch,
            "offset": feed.offset,
            "held": list(feed.held),
            "rows": feed.size,
            "rows_a_step": self.batch_size * self._ranks.size,
            "weights": self.train_weights and dict(self.train_weights),
            "curriculum": {name: part.curriculum.state_dict() for name, part in feed.tables.items() if part.curriculum},
        }

    def _load_choices(self, state_dict: dict[str, Any]) -> None:
        """Makes the prompts and the split as the checkpoint's run did. A state gives its split, or a rule for it."""
        maker = self._given_maker.resumed(state_dict["prompts"])
        saved = HeldOut(**state_dict["held_out"]) if "held_out" in state_dict else None
        if "split_rule" in state_dict and self._splitter is not None:
            saved = self._splitter.chosen_by(state_dict["split_rule"], self._has_episodes)
        if maker == self.maker and (self._split is None or saved == self._split.held_out):
            return
        earlier = self.feeds.get("train")
        self.maker = maker
        self._resumed = True
        self._resumed_module = self._module_id
        self._make_feeds(saved)
        if earlier is not None:
            self.feeds["train"].seek(earlier.seed, 0, 0)
            if earlier.has_curriculum:
                self.start_curriculum()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:
            return
        self._load_choices(state_dict)
        if "rows" not in state_dict or "train" not in self.feeds:
            return
        current = self.state_dict()
        if state_dict["weights"] != current["weights"]:
            warn("train_weights have changed, so a source may skip or repeat some rows.")
        rows = current["rows"]
        if state_dict["rows"] == rows:
            position = state_dict["seed"], state_dict["epoch"], state_dict["offset"]
            for name, feed in self.feeds["train"].tables.items():
                saved = state_dict["curriculum"].get(name)
                if feed.curriculum is not None and saved and len(saved["flat_runs"]) == feed.size:
                    feed.curriculum.load_state_dict(saved)
            self.feeds["train"].seek(*position, state_dict["held"])
        else:
            warn(f"The data had {state_dict['rows']} rows, now {rows}, so a new pass begins.")
            self.feeds["train"].seek(state_dict["seed"], state_dict["epoch"] + 1, 0)

    def recounted_batches(self, checkpoint: dict[str, Any]) -> int | None:
        """The batches done in a checkpoint's epoch, from its rows left. None unless the rows a step have changed."""
        saved = checkpoint.get(type(self).__qualname__)
        if not saved or "rows" not in saved:
            return None
        self._load_choices(saved)  # Lightning has not loaded the data module yet, and the split decides the rows
        current = self.state_dict()
        rows = current.get("rows")
        if rows is None or saved["rows"] != rows or saved["rows_a_step"] == current["rows_a_step"]:
            return None
        offset = saved["held"][0][1] if saved["held"] else saved["offset"]  # of the next row to be drawn
        rows_left = rows - offset if offset else 0
        return math.ceil(rows / current["rows_a_step"]) - math.ceil(rows_left / current["rows_a_step"])
