"""The reward that runs a completion's code against a row's tests."""

import math
import re
import textwrap
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from lightning_grpo.data.reasoning import after_reasoning
from lightning_grpo.errors import DataError, require_number, require_text, visible
from lightning_grpo.rewards.sandbox.check import require_sandbox
from lightning_grpo.rewards.sandbox.process import run_program
from lightning_grpo.rewards.suites import script_of

_OPENING_FENCE = re.compile(r"(?<!`)(`{3,})(?!`) ?[\w+#.-]*$")  # words may lead up to it, on the same line

_script_of = lru_cache(maxsize=64)(script_of)  # a group's completions share their tests


def code_of(text: str) -> str:
    """The last fenced block, or else the whole text. A block may lack its closing fence, which a stop string cuts."""
    blocks: list[list[str]] = [[]]  # the first is what stands before any fence
    fence = None
    for line in text.split("\n"):
        if fence is not None:
            if line.strip().startswith(fence) and not line.strip().strip("`"):
                fence = None
            else:
                blocks[-1].append(line)
        elif opening := _OPENING_FENCE.search(line.rstrip()):
            fence = opening[1]
            blocks.append([])
        elif len(blocks) == 1:
            blocks[0].append(line)
    if fence is not None and not "".join(blocks[-1]).strip():  # that fence closes a block which the prompt opened
        blocks.pop()
    return textwrap.dedent("\n".join(blocks[-1]))


class PythonTests:
    """1 if the completion's code passes all of the row's tests, else 0; None where the column is empty.

    The code is the last fenced block after any reasoning, or else all of that text. It runs in a sandbox.

    Args:
        column: Holds the tests: Python source, or a list of statements.
        timeout: Seconds for the code and its tests together.
    """

    def __init__(self, column: str = "tests", timeout: float = 10.0) -> None:
        require_text("column", column)
        require_number("timeout", timeout, above=0)
        require_sandbox()
        self.needs_columns = (column,)
        self.timeout = timeout

    def __call__(self, completion: str, prefill: str = "", **columns: Any) -> float | None:
        tests = self._tests(columns)
        if tests is None:
            return None
        require_sandbox()  # it may have been built on another machine
        code = code_of(after_reasoning(f"{prefill}{completion}"))
        result = run_program(code, tests, self.timeout)
        if "log_extra" in columns:
            columns["log_extra"](f"{self.needs_columns[0]}_failure", result.failure and visible(result.failure, 200))
        return float(result.passed)

    def check_row(self, columns: Mapping[str, Any]) -> None:
        self._tests(columns)

    def _tests(self, columns: Mapping[str, Any]) -> str | None:
        """The row's tests as one script, or None if its cell is empty."""
        (name,) = self.needs_columns
        cell = columns[name] if name in columns else columns[name.lower()]
        if hasattr(cell, "tolist"):
            cell = cell.tolist()
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return None
        statements = cell if isinstance(cell, list | tuple) else [cell]
        if not all(isinstance(statement, str) for statement in statements):
            raise DataError(f"The column {name} holds {cell!r:.80}. Give Python source, or a list of statements.")
        source = "\n".join(map(textwrap.dedent, statements))
        if not source.strip():
            return None
        try:
            return _script_of(source)
        except ValueError as error:
            raise DataError(f"The column {name} {error}.") from error
