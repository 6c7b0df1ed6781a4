"""JSON Lines, a JSON array, or JSON objects one after another, read in flat memory whatever the extension says."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from lightning_grpo.data.messages import too_deep
from lightning_grpo.data.text import MAX_ROW_CHARACTERS, too_large
from lightning_grpo.errors import DataError

MAX_NESTING = 32
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_BLOCK = 1 << 20


def read_json(file: TextIO, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with the line on which it starts."""
    decode = json.JSONDecoder().raw_decode
    text = ""
    at = 0
    line = 1
    ended = False
    in_array = False
    while True:
        start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        at = start
        if at < len(text) and text[at] == ("]" if in_array else "["):
            at = at + 1
            in_array = not in_array
            continue
        if at == len(text) and ended:
            if in_array:
                raise DataError(f"{name} ends on line {line} before its closing ']'. It may have been cut off.")
            return
        try:
            value, end = decode(text, at)
        except RecursionError as error:
            raise _nested(name, line) from error
        except ValueError as error:
            stop = getattr(error, "pos", at)
            if ended or "\n" in text[stop:].rstrip():  # not a row that the block merely cut short
                fault = line + text.count("\n", at, stop)
                lines = f"line {line}" if fault == line else f"line {line} (seen on line {fault})"
                reason = getattr(error, "msg", error)
                raise DataError(f"{name}, {lines} is not valid JSON: {reason}. Mend or remove that row.") from error
            if len(text) - at > MAX_ROW_CHARACTERS:
                raise too_large(f"{name}, line {line}") from error
            block = file.read(_BLOCK)
            text = text[at:] + block
            at = 0
            ended = not block
            continue
        if not isinstance(value, dict):
            kind = type(value).__name__
            raise DataError(f'{name}, line {line} is a {kind}. Write rows as objects: {{"prompt": ...}}.')
        if end - at > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {line}")
        if text.count("{", at, end) + text.count("[", at, end) > MAX_NESTING and too_deep(value, MAX_NESTING):
            raise _nested(name, line)
        yield line, value
        line += text.count("\n", at, end)
        at = end


def _nested(name: str, line: int) -> DataError:
    return DataError(f"{name}, line {line} is nested over {MAX_NESTING} levels deep. Flatten or remove that row.")
