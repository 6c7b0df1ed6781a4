"""From a record of any source to a checked `Row`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from lightning_grpo.data.images import ImageSource
from lightning_grpo.data.messages import normal_form, text_of, tool_schemas, without_nulls
from lightning_grpo.data.text import MAX_ROW_CHARACTERS, too_large
from lightning_grpo.errors import DataError
from lightning_grpo.records import Messages, PromptFormat, Row

Record = Mapping[str, Any]

# Only {name} is a field, so \boxed{} and JSON need no escaping. {{name}} is the text {name}.
_FIELD = re.compile(r"\{\{([^\W\d][\w -]*)\}\}|\{([^\W\d][\w -]*)\}")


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
    chat: bool = False
    max_image_pixels: int = 40_000_000
    format: PromptFormat = field(default_factory=PromptFormat)
    reply_column: str | None = None

    @property
    def needed_columns(self) -> list[str]:
        if self.prompt_template is None:
            return [self.prompt_column]
        return [match[2] for match in _FIELD.finditer(self.prompt_template) if match[2]]

    def _filled(self, record: Record, where: str) -> str:
        assert self.prompt_template is not None
        cells = {name: _cell(record, name, where) for name in self.needed_columns}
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
            if fold(name) in ("image", "images"):
                values += [v for v in (cell if isinstance(cell, list | tuple) else [cell]) if v is not None and v != ""]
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

    def __call__(
        self,
        record: Record,
        where: str,
        folder: Path,
        names: Collection[str] = (),
        serial: tuple[int, int] = (0, 0),
        source: str | None = None,
    ) -> Row:
        """`names` are the columns of all the data: one that this record lacks is None."""
        prompt, images, _ = self.parts(record, where, folder)
        if self.reply_column is not None:
            reply = None
            if not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
                prompt, reply = prompt[:-1], text_of(prompt[-1])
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
        return Row(where, prompt, columns, images, self.format, serial, tool_schemas(columns.get("tools")), source)
