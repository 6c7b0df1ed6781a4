import ast
import importlib
import inspect
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lightning_grpo import Environment, GRPOLoss, GRPOModule, Tokens, cli
from lightning_grpo.rollout import Rollout, Stream

ROOT = Path(__file__).parents[1]
PUBLIC = ["lightning_grpo", "lightning_grpo.callbacks", "lightning_grpo.rewards", "lightning_grpo.rollout"]
METHODS = {
    Rollout: "check check_model sync generate open_stream cancel",
    Stream: "submit advance",
    Environment: "reset step reward close",
    GRPOLoss: "group_advantages ratio token_loss denominator kl statistics",
    Tokens: "sequence_sum sequence_mean",
}


def public_api():
    """A line for each name, and for each argument with its place and its default."""
    modules = map(importlib.import_module, PUBLIC)
    items = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    items |= {"GRPOModule.save_pretrained": GRPOModule.save_pretrained, "lightning-grpo export": cli.export}
    for kind, names in METHODS.items():
        items |= {f"{kind.__name__}.{name}": getattr(kind, name) for name in names.split()}
    for name, item in items.items():
        yield name
        if not (inspect.isclass(item) and issubclass(item, Exception)):
            for place, argument in enumerate(inspect.signature(item).parameters.values()):
                default = getattr(argument.default, "__name__", repr(argument.default)).replace("_empty", "required")
                yield f"{name} {'*' if argument.kind is argument.KEYWORD_ONLY else place} {argument.name} {default}"


def test_public_names_and_arguments_stay():
    """Add a line to public_api.txt for anything new. To change or remove one, give the step in CHANGELOG.md."""
    assert set(public_api()) == set((ROOT / "tests" / "public_api.txt").read_text().splitlines())


def test_only_what_the_docs_show_is_pinned():
    docs = "".join(path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    names = {line.split()[0].rpartition(".")[2] for line in public_api()}
    assert not {name for name in names if not re.search(rf"\b{name}\b", docs)}


def test_every_import_is_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = chain(project["dependencies"], *(v for k, v in project["optional-dependencies"].items() if k != "dev"))
    declared = {canonicalize_name(Requirement(line).name) for line in required} | {"triton"}  # torch brings it
    providers = packages_distributions()
    for path in (ROOT / "lightning_grpo").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = (node.module if isinstance(node, ast.ImportFrom) else node.names[0].name).split(".")[0]
                if name not in sys.stdlib_module_names and name != "lightning_grpo":
                    assert declared & set(map(canonicalize_name, providers.get(name, [name]))), (path, name)
