"""Opens a text file in the encoding that it was saved in."""

import json
import re
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from lightning_grpo.errors import DataError

MAX_ROW_CHARACTERS = 8_000_000
# In Western text, accented letters stand among plain ones. Long runs, or UTF-8 sequences, mean something else.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xc3][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}|[\x81\x8d\x8f\x90\x9d]")


def open_text(path: Path, declared: str | None) -> TextIO:
    """Every kind of line end reads as a plain new line."""
    with path.open("rb") as file:
        head = file.read(4)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise DataError(f"{path.name} is a workbook or an archive, not text. Unpack it, or save it as CSV (UTF-8).")
    marked, lines = json.detect_encoding(head), 0  # among the forms of Unicode, with or without a byte-order mark
    known = declared if marked == "utf-8" else marked
    try:
        with path.open(encoding=known or marked) as text:
            for piece in iter(partial(text.readline, MAX_ROW_CHARACTERS), ""):
                lines += piece.endswith("\n")
    except UnicodeDecodeError as error:
        line = lines + error.object[: error.start].count(b"\n") + 1
        with path.open("rb") as file:
            if known or any(map(_NOT_WESTERN.search, file)):
                raise DataError(
                    f"{path.name}, line {line} is not valid {known or 'UTF-8'}, and the file's encoding is unclear. "
                    'Save it as UTF-8, or name it, as in encoding="cp1251".'
                ) from error
        warnings.warn(f"{path.name} is not UTF-8, and is read as Windows-1252. Or set encoding=.", stacklevel=1)
        known = "cp1252"
    return path.open(encoding=known or marked)


def too_large(where: str) -> DataError:
    return DataError(f"{where}: a row has over {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it.")


def lines_of(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {number}")
        yield line
