"""JSON Lines, a JSON array, or JSON objects one after another, read in flat memory whatever the extension says."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from lightning_grpo.data.messages import too_deep
from lightning_grpo.data.text import MAX_ROW_CHARACTERS, too_large
from lightning_grpo.errors import DataError

MAX_NESTING = 32
_SEPARATORS = re.compile(r"[\s,\ufeff\x1a]*")
_BLOCK_CHARACTERS = 1 << 20


def read_json(file: TextIO, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object of the file, after the line on which it starts. It reads a block at a time."""
    decode = json.JSONDecoder().raw_decode
    text = ""
    position = 0
    line = 1
    at_eof = False
    in_array = False
    while True:
        start = _SEPARATORS.match(text, position).end()  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        position = start
        bracket = "]" if in_array else "["
        if text.startswith(bracket, position):
            position += 1
            in_array = not in_array
            continue
        if position == len(text) and at_eof:
            if in_array:
                raise DataError(f"{name} ends on line {line} before its closing ']'. It may have been cut off.")
            return
        try:
            value, end = decode(text, position)
        except RecursionError as error:
            raise _nesting_error(name, line) from error
        except ValueError as error:
            error_position = getattr(error, "pos", position)
            if at_eof or "\n" in text[error_position:].rstrip():  # not a row that the block merely cut short
                error_line = line + text.count("\n", position, error_position)
                lines = f"line {line}" if error_line == line else f"line {line} (seen on line {error_line})"
                reason = getattr(error, "msg", error)
                raise DataError(f"{name}, {lines} is not valid JSON: {reason}. Mend or remove that row.") from error
            if len(text) - position > MAX_ROW_CHARACTERS:
                raise too_large(f"{name}, line {line}") from error
            block = file.read(_BLOCK_CHARACTERS)
            text = text[position:] + block
            position = 0
            at_eof = not block
            continue
        if not isinstance(value, dict):
            kind = type(value).__name__
            raise DataError(f'{name}, line {line} is a {kind}. Write rows as objects: {{"prompt": ...}}.')
        if end - position > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {line}")
        brackets = text.count("{", position, end) + text.count("[", position, end)  # a quick bound on the depth
        if brackets > MAX_NESTING and too_deep(value, MAX_NESTING):
            raise _nesting_error(name, line)
        yield line, value
        line += text.count("\n", position, end)
        position = end


def _nesting_error(name: str, line: int) -> DataError:
    return DataError(f"{name}, line {line} is nested over {MAX_NESTING} levels deep. Flatten or remove that row.")
