"""A row's tests: Python source, or pairs of input and output. Those that cannot judge raise ValueError."""

import ast
import builtins
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lightning_grpo.rewards.sandbox.process import Result, run_program
from lightning_grpo.rewards.solutions import Definition, Function, first_line, parse

_PROOF_SECONDS = 30.0
_TOLERANCE = 1e-6
_CANNOT_FAIL = (
    "passes with a solution that does nothing, so it tests nothing. Give assert statements or test_ functions that use "
    "the solution and do not define it. A check(candidate) needs a call, or the row's entry point"
)
_STUB = """
class _Idle:
    __init__ = lambda *_, **__: None
    __getattr__ = lambda *_: lambda *_, **__: None
for _name in {}:
    globals().setdefault(_name, _Idle if _name[0].isupper() else lambda *_, **__: None)
"""
# Judges of functions supply these, so their published solutions do not import them.
_JUDGES_IMPORTS = """
import bisect, collections, functools, heapq, itertools, math, random, re, string, sys
from bisect import *; from collections import *; from functools import *; from heapq import *; from itertools import *
from math import ceil, exp, floor, gcd, inf, log, log2, sqrt
from typing import Dict, List, Optional, Set, Tuple
"""


def _imports(node: ast.AST) -> Iterator[str]:
    """The modules that the code cannot do without."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield node.module or "."
    elif not isinstance(node, ast.Try | ast.expr) and not (isinstance(node, ast.If) and node.orelse):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _judge(method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name("_judge", ast.Load()), method, ast.Load()), list(arguments), [])


def _is_test(node: ast.AST) -> bool:
    if isinstance(node, ast.ClassDef):
        return any(ast.unparse(base).endswith("TestCase") for base in node.bases)
    if not (isinstance(node, Function) and node.name.startswith("test")):
        return False
    return not any("fixture" in ast.unparse(item) for item in node.decorator_list)


def _called(node: ast.AST) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _as_step(statement: ast.stmt) -> ast.stmt:
    """The statement, with its outcome recorded. See `Judge.step`."""
    if isinstance(statement, ast.ImportFrom):  # one from __future__ must stay where it is
        return statement
    nodes = list(ast.walk(statement))
    asserts = any(isinstance(node, ast.Assert) or _called(node).startswith(("assert", "check")) for node in nodes)
    facts = statement.lineno, asserts and not isinstance(statement, Definition), any(map(_is_test, nodes))
    step = ast.withitem(_judge("step", *map(ast.Constant, facts)))
    return ast.copy_location(ast.With([step], [statement]), statement)


def _guard_comparisons(nodes: list[ast.AST]) -> None:
    def guarded(value: ast.expr) -> ast.expr:
        is_literal = isinstance(value, ast.Constant | ast.Starred)
        return value if is_literal else ast.copy_location(_judge("compared", value), value)

    for node in nodes:
        if isinstance(node, ast.Compare):
            node.left, *node.comparators = map(guarded, [node.left, *node.comparators])
        elif isinstance(node, ast.Call) and _called(node).startswith("assert"):
            node.args = list(map(guarded, node.args))


def _bound(nodes: list[ast.AST]) -> set[str]:
    names = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    names |= {node.name for node in nodes if isinstance(node, Definition | ast.ExceptHandler) and node.name}
    names |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return names | {node.arg for node in nodes if isinstance(node, ast.arg)} | {"__name__", "__file__"}


def _wanted(nodes: list[ast.AST], entry_point: str, given: set[str]) -> set[str]:
    """The names that the tests take from the solution. Builtins are among them only if it must supply no other."""
    dotted = [(n.value.id, n.attr) for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)]
    modules = {owner for owner, _ in dotted} & sys.stdlib_module_names
    free = {node.id for node in nodes if isinstance(node, ast.Name)} - _bound(nodes) - modules
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "solution"]
    wanted = {alias.name for node in imports for alias in node.names} - {"*"}
    wanted |= {name for owner, name in dotted if owner == "solution"}
    wanted |= {*re.findall(r"^\w+", entry_point), *(free - vars(builtins).keys())}
    return wanted if wanted - given else wanted | free


class Script:
    """Tests in Python. They run as a script, and then pytest runs those that the script only defines."""

    def __init__(self, source: str, setup: str, entry_point: str) -> None:
        self.setup = setup
        tree = parse(source)
        check = next((node for node in tree.body if isinstance(node, Function) and node.name == "check"), None)
        calls_check = check and not any(isinstance(node, ast.Name) and node.id == "check" for node in ast.walk(tree))
        if check and calls_check:
            if not entry_point and check.args.args:
                raise ValueError("never calls its check(candidate). Add a call, or name the entry_point_column")
            call = parse("\n" * (source.count("\n") + 1) + f"check({entry_point if check.args.args else ''})").body
            source += f"\n{ast.unparse(call[0])}"
            tree.body += call
        nodes = list(ast.walk(tree))
        setup_tree = parse(setup)
        self.wanted = _wanted(nodes, entry_point, given=_bound(list(ast.walk(setup_tree))))
        modules = {*_imports(tree), *_imports(setup_tree)} - {"solution"}
        tests = [node for node in nodes if isinstance(node, Definition) and _is_test(node)]
        self.with_pytest = bool(tests or modules & {"pytest", "unittest"})
        if not tests and not re.search("assert|raise|exit|fail", source + setup, re.IGNORECASE):
            raise ValueError(_CANNOT_FAIL)

        calls = [node for node in nodes if isinstance(node, ast.Call)]
        called = set(map(_called, calls))
        outer = [node for top in tree.body for node in (top.body if isinstance(top, ast.If) else [top])]
        direct = {_called(node.value) for node in outer if isinstance(node, ast.Expr)}
        returning = {test.name for test in tests if any(isinstance(node, ast.Return) for node in ast.walk(test))}
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        used = {node.attr for node in attributes} | {node.name for node in nodes if isinstance(node, ast.alias)}
        replaced = {node.attr for node in attributes if not isinstance(node.ctx, ast.Load)}
        self.suite: dict[str, Any] = {
            "lines": source.split("\n"),
            "wanted": self.wanted,
            "with_pytest": self.with_pytest,
            "modules": sorted(modules | {"math"}),
            "attributes": used - replaced,
            "exits": {call.lineno for call in calls if _called(call) in ("exit", "quit", "SystemExit")}
            | {node.lineno for node in nodes if isinstance(node, ast.Raise)},
            "tests": {first_line(t): t.name for t in tests if isinstance(t, Function) and t.name not in called},
            "run_by_script": (direct - returning) | {_called(call) for call in calls if call.args or call.keywords},
        }
        if not re.search(r"\bANY\b|__eq__", source):  # such tests have their own objects that equal anything
            _guard_comparisons(nodes)
        if check and calls_check:
            check.body = list(map(_as_step, check.body))
            tree.body[:-1] = map(_as_step, tree.body[:-1])
        else:
            tree.body = list(map(_as_step, tree.body))
        self.suite["code"] = compile(ast.fix_missing_locations(tree), "test_solution.py", "exec")

    def run(self, seconds: float, **program: Any) -> Result:
        return run_program(seconds, with_pytest=self.with_pytest, suite=self.suite, setup=self.setup, **program)

    def prove(self) -> None:
        """Runs the tests on a stub, which they must fail, and for no fault of their own."""
        result = self.run(_PROOF_SECONDS, code=_STUB.format(sorted(self.wanted - vars(builtins).keys())))
        if result.faults or result.failure is None:
            raise ValueError(result.faults[0] if result.faults else _CANNOT_FAIL)


class Cases:
    """A program's standard input and output, or with `fn_name` a function's arguments and results."""

    def __init__(self, cell: Mapping[str, Any], setup: str) -> None:
        self.setup = setup
        self.function = cell.get("fn_name")
        self.wanted = {self.function, "Solution"} if self.function else set()
        inputs, outputs = cell.get("inputs"), cell.get("outputs")
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise ValueError('is a mapping, which needs "inputs" and "outputs", as two lists of one length')
        self.cases = list(zip(inputs, outputs, strict=True))
        if not self.function:
            self.cases = [(_text(given), _text(expected)) for given, expected in self.cases]
        elif all(isinstance(given, str) for given in inputs):  # a line of JSON for each argument
            self.cases = [(list(map(json.loads, a.splitlines())), json.loads(b)) for a, b in self.cases]
        # APPS puts each result of some rows into a list of its own.
        self.may_be_wrapped = all(isinstance(expected, list) and len(expected) == 1 for expected in outputs)

    def run(self, seconds: float, runs_all: bool, **program: Any) -> Result:
        failures = []
        for number, (given, expected) in enumerate(self.cases, 1):
            if self.function:
                call = self.function, [_with_integer_keys(argument) for argument in given]
                result = run_program(seconds, setup=_JUDGES_IMPORTS + self.setup, call=call, **program)
            else:
                result = run_program(seconds, stdin=given, setup=self.setup, **program)
            if result.failure is None and not self._accepts(result.output, expected):
                result = replace(result, failure=f"gave {result.output!r:.60}, not {expected!r:.60}")
            if result.failure:
                failures.append(f"case {number}: {result.failure}")
                if not runs_all:
                    break
        return Result(failures[0] if failures else None, 1 - len(failures) / len(self.cases))

    def _accepts(self, output: str, expected: Any) -> bool:
        if not self.function:
            words, right = output.split(), expected.split()
            return len(words) == len(right) and all(map(_same_word, words, right))
        try:
            value = json.loads(output)
        except (ValueError, RecursionError):
            return False
        return _same(value, expected) or (self.may_be_wrapped and _same([value], expected))

    def prove(self) -> None:
        if all(self._accepts("null" if self.function else "", expected) for _, expected in self.cases):
            raise ValueError("expects no output in any case, so it tests nothing")
        if self.setup and (faults := run_program(_PROOF_SECONDS, code="", setup=self.setup).faults):
            raise ValueError(faults[0])


def _text(lines: Any) -> str:
    return "\n".join(map(str, lines)) + "\n" if isinstance(lines, list) else str(lines)


def _with_integer_keys(value: Any) -> Any:
    """JSON has turned them into texts."""
    has_such_keys = isinstance(value, dict) and all(re.fullmatch(r"-?\d+", str(key)) for key in value)
    return {int(key): item for key, item in value.items()} if has_such_keys else value


def _same_word(word: str, expected: str) -> bool:
    try:
        return word == expected or ("." in expected and _same(float(word), float(expected)))
    except ValueError:
        return False


def _same(value: Any, expected: Any) -> bool:
    if isinstance(expected, list) and isinstance(value, list):
        return len(value) == len(expected) and all(map(_same, value, expected))
    if isinstance(expected, float) and isinstance(value, int | float) and abs(value) < sys.float_info.max:
        return math.isclose(value, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(value == expected)
