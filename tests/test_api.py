import ast
import importlib
import inspect
from pathlib import Path

from lightning_grpo import GRPOModule, cli

ROOT = Path(__file__).parents[1]
PUBLIC = ["lightning_grpo", "lightning_grpo.callbacks", "lightning_grpo.rewards", "lightning_grpo.rollout"]
ORDER = "errors messages ranks records ops objective policy data rewards rollout "
    "memory reporting training module callbacks cli"


def public_api():
    """A line for each name, and for each argument with its place and its default."""
    modules = map(importlib.import_module, PUBLIC)
    items = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    items |= {"GRPOModule.save_pretrained": GRPOModule.save_pretrained, "lightning-grpo export": cli.export}
    for name, item in items.items():
        yield name
        if not (inspect.isclass(item) and issubclass(item, Exception)):
            for place, argument in enumerate(inspect.signature(item).parameters.values()):
                default = getattr(argument.default, "__name__", repr(argument.default)).replace("_empty", "required")
                yield f"{name} {'*' if argument.kind is argument.KEYWORD_ONLY else place} {argument.name} {default}"


def test_public_names_and_arguments_stay():
    """Add a line to public_api.txt for anything new. Never change or remove one."""
    assert set(public_api()) == set((ROOT / "tests" / "public_api.txt").read_text().splitlines())


def test_imports_go_one_way():
    rank = {name: place for place, name in enumerate(ORDER.split())}
    for path in (ROOT / "lightning_grpo").rglob("*.py"):
        own = path.relative_to(ROOT / "lightning_grpo").parts[0].removesuffix(".py")
        statements = [
            node for node in ast.parse(path.read_text()).body if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        for node in statements if own in rank else ():
            package, *inner = (node.module if isinstance(node, ast.ImportFrom) else node.names[0].name).split(".")
            assert package != "lightning_grpo" or rank[inner[0]] <= rank[own], (path, node.module)
            assert package != "lightning" or own not in ("policy", "objective"), path
