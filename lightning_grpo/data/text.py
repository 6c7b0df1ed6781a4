"""Opens a text file, and reads it in lines of a bounded length."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from lightning_grpo.errors import DataError

MAX_ROW_CHARACTERS = 8_000_000


def open_text(path: Path, declared: str | None) -> TextIO:
    """Opens a file in the Unicode form that its first bytes state, else in the declared encoding, else as UTF-8."""
    with path.open("rb") as file:
        head = file.read(4)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise DataError(f"{path.name} is a workbook or an archive, not text. Unpack it, or save it as CSV (UTF-8).")
    encoding: str = json.detect_encoding(head)
    if encoding == "utf-8":
        encoding = declared or "UTF-8"
    line = 1
    try:
        with path.open(encoding=encoding) as text:
            for piece in iter(partial(text.readline, MAX_ROW_CHARACTERS), ""):
                if piece.endswith("\n"):
                    line += 1
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise DataError(
            f"{path.name}, line {line} is not valid {encoding}. Save the file as UTF-8, or name its encoding, as in "
            'encoding="cp1252".'
        ) from error
    return path.open(encoding=encoding)


def too_large(where: str) -> DataError:
    return DataError(f"{where}: a row has over {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it.")


def lines_of(file: TextIO, name: str) -> Iterator[str]:
    """The file's lines. One that is too long is refused before it is read whole."""
    read_line = partial(file.readline, MAX_ROW_CHARACTERS + 1)
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {number}")
        yield line
