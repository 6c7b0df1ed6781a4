"""Rows from Lightning's batches, and the check of the data's prompts before a run starts."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import lightning as L

from lightning_grpo.collect.settings import StepSettings
from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.feed import Feed, PromptBatch
from lightning_grpo.data.hints import Hints, hinted_size
from lightning_grpo.data.rows import Entry, RowMaker, filled
from lightning_grpo.errors import DataError
from lightning_grpo.plugin.loops import is_fitting, prompt_data
from lightning_grpo.policy.teacher import Teacher
from lightning_grpo.records import Prompt, PromptFormat, Row
from lightning_grpo.rollout.base import Sampling

_ROWS_WITH_IMAGES = 4  # that are checked, since processing them is slow
_LARGEST_ROWS = 32


def feeds_of(trainer: L.Trainer) -> dict[str, Feed]:
    """For "train" and "val". A user's own DataLoader has none."""
    data = prompt_data(trainer)
    return {} if data is None else data.feeds


def preview(trainer: L.Trainer) -> dict[str, list[Row]]:
    """For "train" and "val": some rows, the longest among them."""
    return {role: feed.preview() for role, feed in feeds_of(trainer).items()}


def largest_rows(trainer: L.Trainer, size: Callable[[Row], int]) -> list[Row]:
    """Of the data that this call uses. `size` is given every row of a table, and so can refuse any."""
    feeds = [feed for role, feed in feeds_of(trainer).items() if role == "val" or is_fitting(trainer)]
    return [row for feed in feeds for row in heapq.nlargest(_LARGEST_ROWS, feed.known_rows(), key=size)]


def few_with_images(rows: list[Row]) -> list[Row]:
    """The rows to check at the start: all that have no images, and the first few that do."""
    with_images = [row for row in rows if row.images][:_ROWS_WITH_IMAGES]
    return [*with_images, *(row for row in rows if not row.images)]


def rows_of(batch: object, trainer: L.Trainer, batch_index: int, maker: RowMaker) -> list[Row]:
    """Also takes the batches of a user's own DataLoader."""
    if isinstance(batch, PromptBatch):
        return batch.rows
    if not (isinstance(batch, list) and all(isinstance(record, dict) for record in batch)):
        raise DataError("A batch must be a list of dicts. Use PromptDataModule, or a DataLoader with collate_fn=list.")
    number = trainer.fit_loop.total_batch_idx if trainer.training else batch_index
    rows = []
    for index, record in enumerate(batch):
        row_id = number, index * trainer.world_size + trainer.global_rank
        rows.append(maker.row_of(Entry(record, f"batch {batch_index}, row {index}"), row_id=row_id))
    return rows


def check_prompts(
    trainer: L.Trainer, settings: StepSettings, encoder: PromptEncoder, teacher: Teacher | None
) -> dict[Prompt, int]:
    """Encodes the previewed rows, which refuses those that are bad. Gives each length with its longest completion."""

    def encoded(rows: list[Row], sampling: Sampling) -> Iterator[tuple[Prompt, int]]:
        room = 1 if settings.has_agent else sampling.max_new_tokens  # an agent's requests are measured as they come
        for row in few_with_images(rows):
            if (prompt := encoder(settings.episodes.as_chat(row) if settings.episodes else row, room)) is not None:
                yield prompt, room

    if (data := prompt_data(trainer)) is not None:
        data.check(training=is_fitting(trainer))
    lengths = {}
    for role, rows in preview(trainer).items():
        for prompt, room in encoded(rows, settings.sampling if role == "train" else settings.val_sampling):
            lengths[prompt] = len(prompt.ids) + room
            if teacher is not None:
                teacher.check_reads(prompt, [], lengths[prompt])
    encoder.announce(prompt.row for prompt in lengths)
    if teacher is not None and (hint := settings.teacher_hint) is not None:
        teacher.add_hint = Hints(hint, encoder, has_episodes=settings.episodes is not None)
        for prompt, room in encoded(largest_rows(trainer, partial(hinted_size, hint)), settings.sampling):
            shown = teacher.add_hint(prompt, room)
            teacher.check_reads(shown, [], len(shown.ids) + room)
    return lengths


def settings_of(trainer: L.Trainer) -> dict[str, Any]:
    """How the data makes its prompts, in plain types."""
    data = prompt_data(trainer)
    if data is None:
        return {}
    names = ("prompt_column", "prompt_template", "system_prompt", "chat", "continue_final_message")
    settings = {name: getattr(data.maker, name) for name in names}
    return settings | {"chat_template_kwargs": dict(data.maker.format.chat_template_kwargs)}


def made_as(settings: dict[str, Any], prompts: Sequence[Any]) -> tuple[RowMaker, list[dict[str, Any]]]:
    """A maker and its records, by those settings. A dict is a row of the data, and anything else a whole prompt."""
    settings = dict(settings)
    prompt_format = PromptFormat(settings.pop("chat_template_kwargs", {}))
    maker = RowMaker(**settings, format=prompt_format)
    records = []
    for number, prompt in enumerate(prompts, 1):
        if isinstance(prompt, dict):
            cells = maker.template_cells(prompt, f"prompt {number}")
            text = filled(maker.prompt_template, cells) if maker.prompt_template else cells[maker.prompt_column]
            records.append(prompt | {"prompt": text})
        else:
            records.append({"prompt": prompt})
    return replace(maker, prompt_column="prompt", prompt_template=None), records
