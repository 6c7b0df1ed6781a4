"""Trains a tiny version of every causal architecture for one step, and compares the gradient with a dense one.

Each runs in a process of its own, under a memory limit. With --write, the result replaces the table in docs/models.md.
"""

import argparse
import json
import multiprocessing
import os
import re
import resource
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests" / "support"))

import dense  # noqa: E402
import harness  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from tiny_models import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, tiny_model  # noqa: E402

from lightning_grpo import UnsupportedModelError  # noqa: E402

TOLERANCE = 1e-4
MARK = "<!-- sweep -->"


def plain_pass(name: str) -> None:
    """Fails for an architecture that does not shrink, or that cannot train at all."""
    line = dense.Line(list(range(10, 30)), [31, 32, 33], advantage=1.0)
    dense.gradient(tiny_model(name), [line])


def trial(name: str, checkpointing: bool) -> dict[str, object]:
    run = harness.fit(tiny_model(name), memory={"gradient_checkpointing": checkpointing}, micro_batch_tokens=96)
    lines = harness.lines_of(run.steps[0].groups)
    with torch.no_grad():
        plain = torch.cat([dense.scores(run.plain, line)[0] for line in lines])
    sampled = torch.tensor([p for group in run.steps[0].groups for c in group.completions for p in c.logprobs])
    paths = {**run.module.policy.chosen, "generation": run.module.rollout.describe()}
    # Without a cache the sampler is the model's own forward pass, even where top-k ties make that depend on length.
    gap = 0.0 if paths["generation"].startswith("uncached") else float((sampled - plain).abs().max())
    if paths["generation"].startswith("shared"):
        paths["generation"] = "shared" if paths["generation"] == "shared" else "shared, uncaptured"
    return {"error": harness.error_of(run), "sampler": gap, **paths}


def in_child(limit: int, function, *arguments):
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    torch.set_num_threads(1)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    return function(*arguments)


def examine(name: str, limit: int) -> dict[str, object]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as child:
        if child.submit(in_child, limit, plain_pass, name).exception():
            return {"name": name, "verdict": "no tiny version"}
        results = []
        for checkpointing in (False, True):
            future = child.submit(in_child, limit, trial, name, checkpointing)
            if error := future.exception():
                verdict = "is refused" if isinstance(error, UnsupportedModelError) else "raises"
                return {"name": name, "verdict": verdict, "why": re.split(r"[:\n]", str(error))[0]}
            results.append(future.result())
    worst = {key: max(result[key] for result in results) for key in ("error", "sampler")}
    right = worst["error"] < TOLERANCE and worst["sampler"] < 1e-3
    return {"name": name, "verdict": "right" if right else "WRONG"} | results[0] | worst


def table(results: list[dict]) -> str:
    right = [result for result in results if result["verdict"] == "right"]
    families = defaultdict(list)
    for result in right:
        families[tuple(result[path].split(" (")[0] for path in ("layout", "head", "generation"))].append(result["name"])
    shared = sum(len(names) for paths, names in families.items() if paths[0] != "padded")
    built = [result for result in results if result["verdict"] != "no tiny version"]
    lines = [
        f"With transformers {transformers.__version__}, {len(built)} architectures have a tiny version that trains. "
        f"**{len(right)} are right, {shared} of them with the prompt shared, and "
        f"{sum(result['verdict'] == 'WRONG' for result in results)} are silently wrong.** "
        f"The largest relative error is {max(result['error'] for result in right):.0e}.",
        "",
        "| layout | head | generation | architectures |",
        "|---|---|---|---|",
        *(
            f"| {' | '.join(paths)} | {', '.join(names)} |"
            for paths, names in sorted(families.items(), key=lambda item: -len(item[1]))
        ),
        "",
    ]
    for result in built:
        if result["verdict"] != "right":
            lines.append(f"- `{result['name']}` {result['verdict']}: {result.get('why', result.get('error'))}")
    untried = ", ".join(result["name"] for result in results if result not in built)
    return "\n".join([*lines, "", f"Not tried, for want of a tiny version: {untried or 'none'}."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--memory-gib", type=float, default=5)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # so that the fork server can import once for all children
    multiprocessing.set_forkserver_preload(["harness"])
    results = []
    with ThreadPoolExecutor(options.jobs) as pool:
        for result in pool.map(lambda name: examine(name, int(options.memory_gib * 2**30)), options.names):
            print(json.dumps(result), file=sys.stderr, flush=True)
            results.append(result)
    print(text := table(results))
    if options.write:
        page = ROOT / "docs" / "models.md"
        page.write_text(f"{page.read_text().partition(MARK)[0]}{MARK}\n{text}\n")
    sys.exit(any(result["verdict"] == "WRONG" for result in results))


if __name__ == "__main__":
    main()
