"""From a record of any source to a checked `Row`."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_grpo.data.images import ImageSource
from lightning_grpo.data.messages import (
    as_chat,
    ends_with_reply,
    normal_form,
    parts_of,
    reply_text,
    text_of,
    tool_schemas,
    without_nulls,
)
from lightning_grpo.errors import DataError, SettingError
from lightning_grpo.records import Messages, PromptFormat, Row

Record = Mapping[str, Any]

# Only {name} is a field, so \boxed{} and JSON need no escaping. {{name}} is the text {name}.
_FIELD = re.compile(r"\{\{([^\W\d][\w -]*)\}\}|\{([^\W\d][\w -]*)\}")
# A field as the argument of a LaTeX command. In double quotes, the \b of \boxed or \t of \text is a control character.
_LATEX_FIELD = re.compile(r"((?:\\[A-Za-z]|[\b\f\t])[A-Za-z]+\*?(?:\{[^{}]+\}|\[\w+\])*)\{([^\W\d][\w -]*)\}")
IMAGE_COLUMNS = ("image", "images")
_IMAGE_KEYS = ("image", "path", "url")  # of a message's part
_MEDIA_COLUMNS = ("video", "videos", "audio", "audios")
_USUAL_PROMPT_COLUMNS = ("question", "problem", "messages", "instruction", "query")
MAX_ROW_CHARACTERS = 8_000_000
_IMAGE_SIZE = 2000  # the characters that an image counts as, in a row's rough size


class Entry(NamedTuple):
    """A record, and where it comes from."""

    record: Record
    where: str  # how messages name it
    folder: Path = Path()  # from which its image paths count
    source: str | None = None  # its source's name, where sources have names


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A column's name in the form in which names are compared: in lower case, without surrounding space."""
    return name.strip().lower()


def is_missing(cell: object) -> bool:
    """Whether a cell is empty. pandas writes NaN for one that is."""
    return cell is None or (isinstance(cell, float | np.floating) and math.isnan(cell))


def fields_of(template: str) -> list[str]:
    """The columns that a template names."""
    if latex := _LATEX_FIELD.search(template):
        command, name = latex.groups()
        raise SettingError(
            f"A template has {latex[0]}, where the column {name!r} would replace the braces and the word. For that "
            f"very text, write {command}{{{{{name}}}}}. To show the column there, write {command}{{ {{{name}}} }}."
        )
    return [match[2] for match in _FIELD.finditer(template) if match[2]]


def filled(template: str, cells: Mapping[str, object]) -> str | None:
    """The template with its fields' cells put in. None if all of those are empty."""
    texts = {name: "" if is_missing(value) else str(value) for name, value in cells.items()}
    if texts and not any(text.strip() for text in texts.values()):
        return None
    return _FIELD.sub(lambda match: texts[match[2]] if match[2] else f"{{{match[1]}}}", template)


def missing_column(where: str, column: str, present: Collection[str]) -> DataError:
    likely = [name for name in present if fold(name) in _USUAL_PROMPT_COLUMNS]
    suggestion = next(iter(likely or present), "...")
    advice = f'Set prompt_column="{suggestion}"'
    return DataError(
        f"{where} has no column {column!r} (it has: {', '.join(present)}). {advice}, or name those in prompt_template."
    )


def too_large(where: str) -> DataError:
    return DataError(f"{where}: a row has over {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it.")


def unsupported_media(where: str, column: str) -> DataError:
    return DataError(
        f"{where} has video or audio in the column {column!r}, but the model is shown only text and images. Drop the "
        "column. If it is a name or a path for the rewards alone, rename it."
    )


def _nonempty_values(cell: object) -> list[object]:
    """A cell's value, or the values of a list, without None and empty strings."""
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


def _columns(record: Record, names: Collection[str], source: str | None) -> dict[str, Any]:
    """The columns that rewards can ask for: each under its own name and its folded one, and all but the prompt."""
    columns: dict[str, Any] = dict.fromkeys(names)
    columns.update({fold(name): value for name, value in record.items()})
    columns.update(record)
    for name in names:
        columns.setdefault(fold(name), None)
    columns = {name: value for name, value in columns.items() if fold(name) != "prompt"}
    if source is not None:
        for name in ("source", "source_name"):
            if columns.get(name) is None:  # a value of the data's own comes first
                columns[name] = source
    return columns


@dataclass(frozen=True, slots=True)
class AnsweredRow(Row):
    """A row of data that has replies."""

    reply: object = None  # a cell of the reply column, or the message that was taken off the chat
    ends_chat: bool = False  # it is that message


@dataclass(frozen=True)
class RowMaker:
    """Turns a record into a `Row`. `PromptDataModule` documents the fields."""

    prompt_column: str = "prompt"
    prompt_template: str | None = None
    system_prompt: str | None = None
    chat: bool | None = None
    max_image_pixels: int = 40_000_000
    format: PromptFormat = field(default_factory=PromptFormat)
    reply_column: str | None = None
    continue_final_message: bool = False
    takes_replies: bool = False  # off their chats, though no column is named for them

    @property
    def choices(self) -> dict[str, Any]:
        """What a checkpoint records, so that a resumed run makes its prompts in the same way."""
        return {"chat": self.chat, "continue_final_message": self.continue_final_message}

    def resumed(self, choices: Mapping[str, Any]) -> "RowMaker":
        """This maker with a checkpoint's choices, in place of those that the user left open."""
        return replace(
            self,
            chat=choices["chat"] if self.chat is None else self.chat,
            continue_final_message=self.continue_final_message or choices["continue_final_message"],
        )

    @property
    def needed_columns(self) -> list[str]:
        if self.prompt_template is None:
            return [self.prompt_column]
        return fields_of(self.prompt_template)

    def template_cells(self, record: Record, where: str) -> dict[str, Any]:
        return {name: _cell(record, name, where) for name in self.needed_columns}

    def _prompt_column_of(self, record: Record) -> str:
        """The column with this record's prompt. ShareGPT's `conversations` serves where the default is missing."""
        is_sharegpt = self.prompt_column == "prompt" and "conversations" in record and "prompt" not in map(fold, record)
        return "conversations" if is_sharegpt else self.prompt_column

    def from_arrow(self, record: Record) -> Record:
        """The record without the nulls that Arrow adds to its messages and tools."""
        cleaned = [fold(self._prompt_column_of(record)), "tools"]
        if self.reply_column is not None:
            cleaned.append(fold(self.reply_column))
        return {name: without_nulls(cell) if fold(name) in cleaned else cell for name, cell in record.items()}

    def parts(self, entry: Entry) -> tuple[str | Messages, list[ImageSource], int]:
        """The prompt as the file has it, its images, and a rough size by which to find the longest rows."""
        record, where, folder, _ = entry
        if self.prompt_template is not None:
            cells = self.template_cells(record, where)
            if (given := filled(self.prompt_template, cells)) is None:
                raise DataError(f"{where}: the prompt is empty: nothing is in {', '.join(cells)}. Fill or remove it.")
        else:
            given = _cell(record, self._prompt_column_of(record), where)
        image_values = []
        for name, cell in record.items():
            if fold(name) in IMAGE_COLUMNS:
                image_values += _nonempty_values(cell)
            elif fold(name) in _MEDIA_COLUMNS and _nonempty_values(cell):
                raise unsupported_media(where, name)
        prompt: str | Messages
        if isinstance(given, str):
            prompt = given
            text = given
        else:
            prompt = normal_form([] if given is None else given, where)
            text = "".join(map(text_of, prompt))
            inner = [part for message in prompt for part in parts_of(message)]
            image_values = image_values or [part[key] for part in inner for key in _IMAGE_KEYS if key in part]
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_large(where)
        if not text.strip() and not image_values:
            raise DataError(f"{where}: the prompt is empty. Fill or remove that row.")
        images = [ImageSource(value, where, folder, self.max_image_pixels) for value in image_values]
        return prompt, images, len(text) + _IMAGE_SIZE * len(images)

    @property
    def _has_replies(self) -> bool:
        return self.reply_column is not None or self.takes_replies

    def without_reply(self, prompt: str | Messages) -> tuple[str | Messages, dict[str, Any] | None]:
        """The prompt less the message that is taken off it as the reply, and that message."""
        if not self._has_replies or isinstance(prompt, str) or len(prompt) == 1 or not ends_with_reply(prompt):
            return prompt, None
        return prompt[:-1], prompt[-1]

    def _ambiguous_reply(self, where: str) -> DataError:
        if self._has_replies:
            return DataError(
                f"{where}: the chat ends with a message of the assistant's that reply_column does not take off. Remove "
                "it, or set continue_final_message=True if the model is to go on from it."
            )
        return DataError(
            f"{where}: the chat ends with a message of the assistant's. If that is the reference answer, give "
            'PromptDataModule reply_column="answer", which hands it to the rewards. If the model is to go on from it, '
            "set continue_final_message=True."
        )

    def row_of(self, entry: Entry, names: Collection[str] = (), row_id: tuple[int, int] = (0, 0)) -> Row:
        """The record as a `Row`. `names` are the columns of all the data: one that this record lacks is None."""
        record, where, _, source = entry
        prompt, images, _ = self.parts(entry)
        prompt, message = self.without_reply(prompt)
        if ends_with_reply(prompt) and not self.continue_final_message:
            raise self._ambiguous_reply(where)
        prompt = with_system_column(prompt, record)
        reply: object = message
        if self.reply_column is not None:
            cell = _cell(record, self.reply_column, where) if fold(self.reply_column) in map(fold, record) else None
            if message is not None and not is_missing(cell):
                raise DataError(f"{where} already has a column {self.reply_column!r}. Give reply_column another name.")
            reply = cell if message is None else message
            record = {**record, self.reply_column: cell if message is None else reply_text(message)}
        if self.chat or self.system_prompt is not None:
            prompt = as_chat(prompt)
        if self.system_prompt is not None and not isinstance(prompt, str) and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": self.system_prompt}, *prompt]
        columns = _columns(record, names, source)
        # A template or another prompt_column hides this cell, which holds a code set's imports and helpers.
        if isinstance(cell := record.get("prompt"), str) and (self.prompt_template or self.prompt_column != "prompt"):
            columns["raw_prompt"] = cell
        tools = tool_schemas(columns.get("tools"))
        prompt_format = replace(self.format, template_strings=self.chat is None)
        parts = where, prompt, columns, images, prompt_format, row_id, tools, source, None, (self, entry)
        return AnsweredRow(*parts, reply=reply, ends_chat=message is not None) if self._has_replies else Row(*parts)
