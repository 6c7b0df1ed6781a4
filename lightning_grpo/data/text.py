"""Opens a text file in the encoding that it was saved in."""

import codecs
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from lightning_grpo.errors import DataError

MAX_ROW_CHARACTERS = 8_000_000
_BLOCK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# In Western text, accented letters stand among plain ones. Long runs, or UTF-8 sequences, mean something else.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xc3][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}|[\x81\x8d\x8f\x90\x9d]")


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with path.open("rb") as file:
        try:
            while block := file.read(_BLOCK):
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
    return None


def _encoding_of(path: Path, declared: str | None) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise DataError(f"{path.name} is a workbook or an archive, not text. Unpack it, or save it as CSV (UTF-8).")
    known = next((name for mark, name in _MARKS if head.startswith(mark)), declared)
    if known is None and head.count(0) > len(head) // 8:
        known = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if (line := _first_bad_line(path, known or "utf-8")) is None:
        return known or "utf-8"
    with path.open("rb") as file:
        if known or any(_NOT_WESTERN.search(block) for block in iter(lambda: file.read(_BLOCK), b"")):
            raise DataError(
                f"{path.name}, line {line} is not valid {known or 'UTF-8'}, and the file's encoding is unclear. "
                'Save it as UTF-8, or name it, as in encoding="cp1251".'
            )
    warnings.warn(
        f"{path.name} is not UTF-8, so it is read as Windows-1252. If that is wrong, set encoding=.", stacklevel=1
    )
    return "cp1252"


def open_text(path: Path, encoding: str | None) -> TextIO:
    """Every kind of line end reads as a plain new line."""
    return path.open(encoding=_encoding_of(path, encoding))


def too_large(name: str, line: int) -> DataError:
    return DataError(f"{name}, line {line}: a row has over {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it.")


def lines_of(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(name, number)
        yield line
