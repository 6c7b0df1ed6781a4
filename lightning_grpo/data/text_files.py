"""Reads text files: JSON of any layout, and CSV and TSV as spreadsheets save them, whose cells stay text."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from lightning_grpo.data.messages import json_or_text, too_deep
from lightning_grpo.data.rows import MAX_ROW_CHARACTERS, fold, missing_column, too_large
from lightning_grpo.errors import DataError

MAX_NESTING = 32
_PADDING = " \t\n,\ufeff\x1a"
# Neither can match inside a string, which holds no line break and ends with a quote.
_MISSING_COMMA = re.compile(r"(?<=[}\]])(?=[ \t]*\n\s*[{\[])")
_LAST_COMMA = re.compile(r",(?=\s*\]\Z)")
_HEADER_WITHIN = 50  # lines


def _open_zstandard(path: Path) -> Any:
    import pyarrow  # slow to import

    return pyarrow.input_stream(path, compression="zstd")


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def _open_bytes(path: Path) -> Any:
    unpack = COMPRESSIONS.get(path.suffix.lower())
    return unpack(path) if unpack else path.open("rb")


def open_text(path: Path, declared: str | None) -> TextIO:
    """Opens a file in the Unicode form that its first bytes state, else in the declared encoding, else as UTF-8."""
    line = 1
    try:
        with _open_bytes(path) as file:
            head = file.read(4)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise DataError(f"{path.name} is a workbook or an archive, not text. Unpack it, or save it as CSV (UTF-8).")
        encoding: str = json.detect_encoding(head)
        if encoding == "utf-8":
            encoding = declared or "UTF-8"
        with io.TextIOWrapper(_open_bytes(path), encoding) as text:
            for piece in iter(partial(text.readline, MAX_ROW_CHARACTERS), ""):
                line += piece.endswith("\n")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise DataError(
            f"{path.name}, line {line} is not valid {encoding}. Save the file as UTF-8, or name its encoding, as in "
            'encoding="cp1252".'
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"{path.name} cannot be read: {error}. Is it whole, and what its name says?") from error
    return io.TextIOWrapper(_open_bytes(path), encoding)


def lines_of(file: TextIO, name: str, first: int = 1) -> Iterator[str]:
    """The file's lines. One that is too long is refused before it is read whole."""
    read_line = partial(file.readline, MAX_ROW_CHARACTERS + 1)
    for number, line in enumerate(iter(read_line, ""), first):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {number}")
        yield line


def read_json(file: TextIO, name: str) -> Iterator[tuple[int | None, dict[str, Any]]]:
    """Yields each object of the file after its line, or after None if the file is not JSON Lines."""
    line = ""
    first_line = 0
    while not line.strip(_PADDING) and (line := file.readline(MAX_ROW_CHARACTERS + 1)):
        first_line += 1
    first = line.strip(_PADDING)
    if first.startswith("{") and len(first) > MAX_ROW_CHARACTERS:
        raise too_large(f"{name}, line {first_line}")
    if isinstance(json_or_text(first), dict):
        yield from ((first_line, row) for row in _objects(first, name, first_line))
        for number, line in enumerate(lines_of(file, name, first_line + 1), first_line + 1):
            yield from ((number, row) for row in _objects(line, name, number))
    else:
        text = (line + file.read()).lstrip(_PADDING)
        yield from ((None, row) for row in _objects(_MISSING_COMMA.sub(",", text), name, first_line))


def _objects(text: str, name: str, line: int) -> list[dict[str, Any]]:
    """The objects in a text that begins on this line. They may stand in an array, or side by side."""
    too_nested = f"{name}, line {line} is nested over {MAX_NESTING} levels deep. Flatten or remove that row."
    text = _LAST_COMMA.sub("", text.strip(_PADDING))
    try:
        values = json.loads(f"[{text}]")
    except RecursionError as error:
        raise DataError(too_nested) from error
    except json.JSONDecodeError as error:
        where = f"{name}, line {line + error.lineno - 1}"
        reason = "it ends before its closing bracket" if error.pos > len(text) else error.msg
        raise DataError(f"{where} is not valid JSON: {reason}. Mend or remove that row.") from error
    except ValueError as error:  # an integer of thousands of digits
        raise DataError(f"{name}, line {line} is not valid JSON: {error}.") from error
    rows = [row for value in values for row in (value if isinstance(value, list) else [value])]
    may_be_deep = text.count("{") + text.count("[") > MAX_NESTING
    for row in rows:
        if not isinstance(row, dict):
            raise DataError(f'{name}, line {line} has a {type(row).__name__}. Write rows as {{"prompt": ...}}.')
        if may_be_deep and too_deep(row, MAX_NESTING):
            raise DataError(too_nested)
    return rows


def _header(top: list[str], name: str, needed: Collection[str], delimiters: str) -> tuple[int, str]:
    """The index and the delimiter of the first line that names the needed columns. A title may stand above it."""
    names = {
        (index, delimiter): [cell.strip() for cell in cells if cell.strip()]
        for index, line in enumerate(top)
        if not line.lower().startswith("sep=")
        for delimiter in delimiters
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    }

    def fit(place: tuple[int, str]) -> tuple[bool, bool, bool, int, int]:
        count = len(names[place])
        has_needed = set(map(fold, needed)) <= set(map(fold, names[place]))
        return has_needed, count > 1, count > 0, -place[0], count  # a title may be the one word "Prompt"

    if not any(names.values()):
        raise DataError(f"{name} is empty. It needs a header and at least one row.")
    header = max(names, key=fit)
    for column in needed:
        if fold(column) not in map(fold, names[header]):
            raise missing_column(name, column, names[header])
    return header


def _column_names(cells: list[str], where: str) -> list[str]:
    """The header's cells, without the empty ones at its end. Two of one name are refused."""
    header = [cell.strip() for cell in cells]
    while not header[-1]:
        header.pop()
    names = [fold(cell) for cell in header if cell]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise DataError(f"{where} has two columns named {repeated!r}. Rename one.")
    return header


def read_table(
    file: TextIO, name: str, needed: Collection[str], delimiters: str
) -> Iterator[tuple[int | None, dict[str, str]]]:
    """Yields each row of the file, after the line on which it starts. The header must have the `needed` columns."""
    previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    line = 1
    try:
        lines = lines_of(file, name)
        top = list(islice(lines, _HEADER_WITHIN))
        header_line, delimiter = _header(top, name, needed, delimiters)
        spaced = f"{delimiter} " in top[header_line]
        lines = chain(top[header_line:], lines)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        header = _column_names(next(reader), f"{name}, line {header_line + 1}")
        line = header_line + reader.line_num + 1
        for cells in reader:
            is_blank = not "".join(cells).strip(" \t\n\x1a")
            repeats_header = cells[: len(header)] == header
            if not is_blank and not repeats_header:
                if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
                    raise DataError(
                        f"{name}, line {line} has {len(cells)} cells, but the header has {len(header)}. Put double "
                        f"quotes around a cell that contains {delimiter!r} or a line break, and remove any notes."
                    )
                row = dict(zip(header, cells, strict=False))
                row.pop("", None)
                yield line, row
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{name}, line {line}") from error
        raise DataError(
            f'{name}, line {line} has a stray or unclosed double quote ({error}). Quote the whole cell, and write "" '
            "for each quote in it."
        ) from error
    finally:
        csv.field_size_limit(previous_limit)
