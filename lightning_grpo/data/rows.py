"""From a record of any source to a checked `Row`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from lightning_grpo.data.images import ImageSource
from lightning_grpo.data.messages import (
    ends_with_reply,
    normal_form,
    reply_text,
    text_of,
    tool_schemas,
    without_nulls,
    wrapped_tool,
)
from lightning_grpo.data.text import MAX_ROW_CHARACTERS, too_large
from lightning_grpo.errors import DataError
from lightning_grpo.records import Messages, PromptFormat, Row

Record = Mapping[str, Any]

# Only {name} is a field, so \boxed{} and JSON need no escaping. {{name}} is the text {name}.
_FIELD = re.compile(r"\{\{([^\W\d][\w -]*)\}\}|\{([^\W\d][\w -]*)\}")
IMAGE_COLUMNS = ("image", "images")
_UNSHOWN_COLUMNS = ("video", "videos", "audio", "audios")
# What a run goes on with if its checkpoint records no choices.
_LEGACY_CHOICES = {"chat": False, "continue_final_message": True, "legacy": True}


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Column names match whatever their letter case and surrounding space."""
    return name.strip().lower()


def missing_column(where: str, column: str, present: Collection[str]) -> DataError:
    likely = next((c for c in present if fold(c) in ("question", "problem", "messages", "instruction", "query")), None)
    advice = f'Set prompt_column="{likely or next(iter(present), "...")}"'
    return DataError(
        f"{where} has no column {column!r} (it has: {', '.join(present)}). {advice}, or name those in prompt_template."
    )


def unshown_media(where: str, column: str) -> DataError:
    return DataError(
        f"{where} has video or audio in the column {column!r}, but the model is shown only text and images. Drop the "
        "column. If it is a name or a path for the rewards alone, rename it."
    )


def _filled_values(cell: Any) -> list[Any]:
    values = cell if isinstance(cell, list | tuple) else [cell]
    return [value for value in values if value is not None and not (isinstance(value, str) and not value)]


def with_system_column(prompt: str | Messages, record: Record) -> str | Messages:
    """A chat with the system message that ShareGPT keeps in a column."""
    if isinstance(prompt, str) or prompt[0]["role"] == "system":
        return prompt
    system = next((cell for name, cell in record.items() if fold(name) == "system"), None)
    if isinstance(system, str) and system.strip():
        return [{"role": "system", "content": system}, *prompt]
    return prompt


def _cell(record: Record, column: str, where: str) -> Any:
    if column in record:
        return record[column]
    for name, value in record.items():
        if fold(name) == fold(column):
            return value
    raise missing_column(where, column, record.keys())


@dataclass(frozen=True)
class RowMaker:
    prompt_column: str = "prompt"
    prompt_template: str | None = None
    system_prompt: str | None = None
    chat: bool | None = None
    max_image_pixels: int = 40_000_000
    format: PromptFormat = field(default_factory=PromptFormat)
    reply_column: str | None = None
    continue_final_message: bool = False

    @property
    def choices(self) -> dict[str, Any]:
        """What a checkpoint records, so that a resumed run makes its prompts in the same way."""
        return {"chat": self.chat, "continue_final_message": self.continue_final_message, "legacy": self.format.legacy}

    def resumed(self, choices: Mapping[str, Any] | None) -> "RowMaker":
        """This maker with a checkpoint's choices, in place of those that the user left open."""
        choices = choices or _LEGACY_CHOICES
        return replace(
            self,
            chat=choices["chat"] if self.chat is None else self.chat,
            continue_final_message=self.continue_final_message or choices["continue_final_message"],
            format=replace(self.format, legacy=choices["legacy"]),
        )

    @property
    def needed_columns(self) -> list[str]:
        if self.prompt_template is None:
            return [self.prompt_column]
        return [match[2] for match in _FIELD.finditer(self.prompt_template) if match[2]]

    def template_cells(self, record: Record, where: str) -> dict[str, Any]:
        return {name: _cell(record, name, where) for name in self.needed_columns}

    def _filled(self, record: Record, where: str) -> str:
        assert self.prompt_template is not None
        cells = self.template_cells(record, where)
        if cells and all(value is None or not str(value).strip() for value in cells.values()):
            raise DataError(f"{where}: the prompt is empty: nothing is in {', '.join(cells)}. Fill or remove that row.")
        texts = {name: "" if value is None else str(value) for name, value in cells.items()}
        return _FIELD.sub(lambda match: texts[match[2]] if match[2] else f"{{{match[1]}}}", self.prompt_template)

    def _column_of(self, record: Record) -> str:
        """ShareGPT's name serves where the default is missing."""
        is_sharegpt = self.prompt_column == "prompt" and "conversations" in record and "prompt" not in map(fold, record)
        return "conversations" if is_sharegpt else self.prompt_column

    def from_arrow(self, record: Record) -> Record:
        cleaned = (fold(self._column_of(record)), "tools")
        return {name: without_nulls(cell) if fold(name) in cleaned else cell for name, cell in record.items()}

    def parts(self, record: Record, where: str, folder: Path) -> tuple[str | Messages, list[ImageSource], int]:
        """The prompt as the file has it, its images, and a rough size by which to find the longest rows."""
        templated = self.prompt_template is not None
        given = self._filled(record, where) if templated else _cell(record, self._column_of(record), where)
        values = []
        for name, cell in record.items():
            if fold(name) in IMAGE_COLUMNS:
                values += _filled_values(cell)
            elif fold(name) in _UNSHOWN_COLUMNS and _filled_values(cell):
                raise unshown_media(where, name)
        prompt = given if isinstance(given, str) else normal_form([] if given is None else given, where)
        if not isinstance(prompt, str) and not values:  # images may also stand inside the messages
            parts = (part for m in prompt if isinstance(m.get("content"), list) for part in m["content"])
            values = [part[key] for part in parts for key in ("image", "path", "url") if key in part]
        text = prompt if isinstance(prompt, str) else "".join(map(text_of, prompt))
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_large(where)
        if not text.strip() and not values:
            raise DataError(f"{where}: the prompt is empty. Fill or remove that row.")
        images = [ImageSource(value, where, folder, self.max_image_pixels) for value in values]
        return prompt, images, len(text) + 2000 * len(images)

    def without_reply(self, prompt: str | Messages) -> tuple[str | Messages, str | None]:
        """The prompt less the message that `reply_column` takes off it, and that message's text."""
        if self.reply_column is None or isinstance(prompt, str) or len(prompt) == 1 or not ends_with_reply(prompt):
            return prompt, None
        return prompt[:-1], reply_text(prompt[-1])

    def _unclear_reply(self, where: str) -> DataError:
        if self.reply_column is not None:
            return DataError(
                f"{where}: the chat ends with a message of the assistant's that reply_column does not take off. Remove "
                "it, or set continue_final_message=True if the model is to go on from it."
            )
        return DataError(
            f"{where}: the chat ends with a message of the assistant's. If that is the reference answer, give "
            'PromptDataModule reply_column="answer", which hands it to the rewards. If the model is to go on from it, '
            "set continue_final_message=True."
        )

    def __call__(
        self,
        record: Record,
        where: str,
        folder: Path,
        names: Collection[str] = (),
        row_id: tuple[int, int] = (0, 0),
        source: str | None = None,
    ) -> Row:
        """`names` are the columns of all the data: one that this record lacks is None."""
        prompt, images, _ = self.parts(record, where, folder)
        prompt, reply = self.without_reply(prompt)
        if ends_with_reply(prompt) and not self.continue_final_message:
            raise self._unclear_reply(where)
        if not self.format.legacy:
            prompt = with_system_column(prompt, record)
        if self.reply_column is not None:
            if fold(self.reply_column) in map(fold, record):
                raise DataError(f"{where} already has a column {self.reply_column!r}. Give reply_column another name.")
            record = {**record, self.reply_column: reply}
        if isinstance(prompt, str) and (self.chat or self.system_prompt is not None):
            prompt = [{"role": "user", "content": prompt}]
        if self.system_prompt is not None and not isinstance(prompt, str) and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": self.system_prompt}, *prompt]
        columns = dict.fromkeys(names) | {fold(name): value for name, value in record.items()} | dict(record)
        for name in names:
            columns.setdefault(fold(name), None)
        columns = {name: value for name, value in columns.items() if fold(name) != "prompt"}
        if source is not None:  # a value of the data's own comes first
            columns |= {name: source for name in ("source", "source_name") if columns.get(name) is None}
        tools = tool_schemas(columns.get("tools"))
        if not self.format.legacy:
            tools = list(map(wrapped_tool, tools))
        form = replace(self.format, template_strings=self.chat is None)
        return Row(where, prompt, columns, images, form, row_id, tools, source)
