"""The reward that runs a completion's code against a row's tests."""

import json
import math
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from lightning_grpo.data.messages import after_reasoning
from lightning_grpo.errors import DataError, require_number, require_text, visible
from lightning_grpo.rewards.sandbox.process import Result, require_sandbox
from lightning_grpo.rewards.solutions import begun_by, solution_in
from lightning_grpo.rewards.suites import Cases, Script

_proven: set[int] = set()  # a hash for each row whose tests have been seen to fail


def _cell(columns: Mapping[str, Any], name: str | None) -> Any:
    """A column's value, with JSON text read. None if it is absent or empty."""
    cell = None if name is None else columns.get(name, columns.get(name.lower()))
    if isinstance(cell, str) and cell.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return json.loads(cell)
    if isinstance(cell, float) and math.isnan(cell):
        return None
    return cell.tolist() if cell is not None and hasattr(cell, "tolist") else cell


def _source(cell: Any, name: str | None) -> str:
    statements = cell if isinstance(cell, list | tuple) else [cell or ""]
    if not all(isinstance(statement, str) for statement in statements):
        raise DataError(
            f"The column {name} holds {cell!r:.80}. Give Python source, a list of statements, or for tests a mapping "
            'with "inputs" and "outputs".'
        )
    return "\n".join(textwrap.dedent(text.replace("\r\n", "\n").replace("\r", "\n")) for text in statements)


@lru_cache(maxsize=64)  # a group's completions share their tests
def _suite(tests: str, is_json: bool, setup: str, entry_point: str) -> Script | Cases:
    suite = Cases(json.loads(tests), setup) if is_json else Script(tests, setup, entry_point)
    if (key := hash((tests, setup, entry_point))) not in _proven:
        suite.prove()
        _proven.add(key)
    return suite


class PythonTests:
    """1 if the completion's code passes all of the row's tests in a sandbox, else 0; None where the row has none.

    Args:
        column: Holds the tests: Python source, a list of statements, or `{"inputs": [...], "outputs": [...]}`.
            By default it is `test`, or else `tests`.
        timeout: Seconds of processor time for the code and its tests together, or for each pair of input and output.
        setup_column: Holds code that runs before the solution, such as imports.
        entry_point_column: Names what a `check(candidate)` is called with. It is read where a row has it.
        solution_column: Holds reference solutions, which `check` runs.
        partial_credit: Score the share of the tests that pass.
    """

    def __init__(
        self,
        column: str | None = None,
        timeout: float = 10.0,
        setup_column: str | None = None,
        entry_point_column: str | None = "entry_point",
        solution_column: str | None = None,
        partial_credit: bool = False,
    ) -> None:
        named = {"column": column, "setup_column": setup_column, "solution_column": solution_column}
        for setting, name in (named | {"entry_point_column": entry_point_column}).items():
            if name is not None:
                require_text(setting, name)
        require_number("timeout", timeout, above=0)
        require_sandbox()
        self.column = column
        self.timeout = timeout
        self.setup_column = setup_column
        self.entry_point_column = entry_point_column
        self.solution_column = solution_column
        self.partial_credit = partial_credit
        self.needs_columns = tuple(filter(None, named.values()))

    def __call__(self, completion: str, prefill: str = "", prompt: Any = "", **columns: Any) -> float | None:
        result = self._run(after_reasoning(f"{prefill}{completion}"), prompt, columns)
        if result is None:
            return None
        if "log_extra" in columns:
            columns["log_extra"](f"{self._column(columns)}_failure", result.failure and visible(result.failure, 200))
        return result.share if self.partial_credit else float(result.failure is None)

    def check_row(self, columns: Mapping[str, Any]) -> None:
        self._suite_of(columns)

    def run_reference(self, prompt: Any, columns: Mapping[str, Any]) -> Result | None:
        """How the row's reference solution fares, or the first of several. None if it has none."""
        cell = _cell(columns, self.solution_column)
        reference = cell[0] if cell and isinstance(cell, list) else cell
        return self._run(str(reference), prompt, columns) if reference else None

    def _run(self, reply: str, prompt: Any, columns: Mapping[str, Any]) -> Result | None:
        prompt = columns.get("raw_prompt", prompt)
        suite = self._suite_of({"raw_prompt": prompt, **columns})
        if suite is None:
            return None
        code, context = solution_in(reply, suite.wanted, begun_by(prompt))
        return suite.run(self.timeout, code=code, context=context, runs_all=self.partial_credit)

    def _column(self, columns: Mapping[str, Any]) -> str:
        names = [self.column] if self.column else ["test", "tests"]
        present = [name for name in names if name in columns or name.lower() in columns]
        if not present:
            raise DataError(f"There is no column {names[0]!r} (there are: {', '.join(columns)}). Set `column`.")
        return next((name for name in present[:-1] if columns[name] is not None), present[-1])

    def _suite_of(self, columns: Mapping[str, Any]) -> Script | Cases | None:
        require_sandbox()  # it may have been built on another machine
        name = self._column(columns)
        cell = _cell(columns, name)
        is_json = isinstance(cell, Mapping)
        tests = json.dumps(dict(cell), default=lambda array: array.tolist()) if is_json else _source(cell, name)
        if not tests.strip() or (is_json and json.loads(tests).get("inputs") == []):
            return None
        setup_column = "raw_prompt" if self.setup_column == "prompt" else self.setup_column
        setup = _source(_cell(columns, setup_column), self.setup_column)
        try:
            return _suite(tests, is_json, setup, str(_cell(columns, self.entry_point_column) or ""))
        except SyntaxError as error:
            raise DataError(f"The column {name} (with its set-up) is not Python: {error}.") from error
        except ValueError as error:
            raise DataError(f"The column {name} {error}.") from error
