"""Turns a row's tests into one script that raises unless they all pass."""

import ast
import threading
from collections.abc import Iterator

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_PARSING = threading.Lock()  # in some releases of Python, threads share the parser's count of its depth

# A skip counts as a failure, since the code under test can raise one.
_RUN_TEST_CASE = """
import unittest as _unittest
_result = _unittest.TestResult()
_unittest.defaultTestLoader.loadTestsFromTestCase({name}).run(_result)
assert _result.wasSuccessful() and not _result.skipped
"""


def script_of(source: str) -> str:
    """The source, and then calls of the tests that it only defines. Raises ValueError if that would test nothing."""
    try:
        with _PARSING:
            tree = ast.parse(source, "<tests>")
            compile(tree, "<tests>", "exec")
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"is not Python: {error}") from error

    tree = _WithoutRunners().visit(tree)
    runs = list(_runs_of_defined_tests(tree))
    if not runs and not any(map(_can_fail, tree.body)):
        raise ValueError(
            "runs no test, so any code would pass. Give assert statements or test_ functions, or end it with a call "
            "such as check(my_function)"
        )
    return "\n".join([ast.unparse(tree), *runs])


class _WithoutRunners(ast.NodeTransformer):
    """Removes `unittest.main()`, which exits, and would also run the tests that a completion defines."""

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        is_runner = isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == "unittest.main"
        return ast.Pass() if is_runner else node


def _can_fail(statement: ast.stmt) -> bool:
    """Whether it asserts, raises, or calls something for its effect."""
    if isinstance(statement, _Function | ast.ClassDef):
        return False
    nodes = list(ast.walk(statement))
    has_call = any(isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) for node in nodes)
    return has_call or any(isinstance(node, ast.Assert | ast.Raise) for node in nodes)


def _runs_of_defined_tests(tree: ast.Module) -> Iterator[str]:
    """Source that runs each test function and class. A function that the tests use themselves is left to them."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    test_cases: set[str] = set()
    for node in tree.body:
        if isinstance(node, _Function) and node.name.startswith("test") and node.name not in used:
            yield _call_of(node, node.name, own_parameters=0)
        elif isinstance(node, ast.ClassDef):
            if any(base.endswith("TestCase") or base in test_cases for base in map(ast.unparse, node.bases)):
                test_cases.add(node.name)
                yield _RUN_TEST_CASE.format(name=node.name)
            elif node.name.startswith("Test"):
                yield from _runs_of_methods(node)


def _runs_of_methods(owner: ast.ClassDef) -> Iterator[str]:
    methods = {node.name: node for node in owner.body if isinstance(node, _Function)}
    for name, method in methods.items():
        if name in ("setup_method", "setup_class"):
            raise ValueError(f"has {owner.name}.{name}, which needs pytest. Use unittest.TestCase and setUp")
        if name.startswith("test"):
            yield _call_of(method, f"{owner.name}().{name}", own_parameters=1)


def _call_of(test: _Function, target: str, own_parameters: int) -> str:
    required = len(test.args.posonlyargs) + len(test.args.args) - len(test.args.defaults)
    if required > own_parameters:
        raise ValueError(f"never calls {test.name}, which takes arguments. Call it there: pytest's fixtures do not run")
    if isinstance(test, ast.AsyncFunctionDef):
        return f"__import__('asyncio').run({target}())"
    return f"{target}()"
