"""CSV and TSV as spreadsheets save them. Every cell stays the text that was typed."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice, product
from typing import TextIO

from lightning_grpo.data.rows import fold, missing_column
from lightning_grpo.data.text import MAX_ROW_CHARACTERS, lines_of, too_large
from lightning_grpo.errors import DataError

_HEADER_WITHIN = 50  # lines


def _find_header(top: list[str], name: str, needed: Collection[str], delimiters: str) -> tuple[int, str]:
    """The line of the header, counted from 0, and its delimiter. A title may stand above it."""
    wanted = {fold(column) for column in needed}
    readings = [
        (index, delimiter, cells)
        for (index, line), delimiter in product(enumerate(top), delimiters)
        if any(cells := [c.strip() for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])])
        and not line.lower().startswith("sep=")
    ]
    if not readings:
        raise DataError(f"{name} is empty. It needs a header and at least one row.")
    found = [reading for reading in readings if wanted <= set(map(fold, reading[2]))]
    # The widest reading wins, then the first: a title may be the one word "Prompt".
    _, delimiter, cells = max(found or readings[: 5 * len(delimiters)], key=lambda reading: sum(map(bool, reading[2])))
    if not found:
        missing = next(column for column in needed if fold(column) not in map(fold, cells))
        raise missing_column(name, missing, list(filter(None, cells)))
    least = min(2, sum(map(bool, cells)))
    return min(i for i, d, c in found if d == delimiter and sum(map(bool, c)) >= least), delimiter


def read_table(
    file: TextIO, name: str, needed: Collection[str], delimiters: str
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with the line on which it starts."""
    limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    line = 1
    try:
        top = list(islice(lines_of(file, name), _HEADER_WITHIN))
        above, delimiter = _find_header(top, name, needed, delimiters)
        file.seek(0)
        spaced = f"{delimiter} " in top[above]
        lines = islice(lines_of(file, name), above, None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        header = [cell.strip() for cell in next(reader)]
        while not header[-1]:
            header.pop()
        named = [fold(cell) for cell in header if cell]
        if len(set(named)) < len(named):
            twice = next(cell for cell in named if named.count(cell) > 1)
            raise DataError(f"{name}, line {above + 1} has two columns named {twice!r}. Rename one.")
        line = above + reader.line_num + 1
        for cells in reader:
            if "".join(cells).strip(" \t\n\x1a") and cells[: len(header)] != header:
                if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
                    raise DataError(
                        f"{name}, line {line} has {len(cells)} cells, but the header has {len(header)}. Put double "
                        f"quotes around a cell that contains {delimiter!r} or a line break, and remove any notes."
                    )
                row = dict(zip(header, cells, strict=False))
                row.pop("", None)
                yield line, row
            line = above + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{name}, line {line}") from error
        raise DataError(
            f'{name}, line {line} has a stray or unclosed double quote ({error}). Quote the whole cell, and write "" '
            "for each quote in it."
        ) from error
    finally:
        csv.field_size_limit(limit)
