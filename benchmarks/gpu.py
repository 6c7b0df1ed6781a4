"""Runs the tests that need a GPU, then times whole steps, and rollouts and updates of unequal lengths.

Its weights are random, so it needs no network. Each part runs in a process of its own, and a failure does not stop
the others.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import rollouts
import torch
import trainers
import transformers
import updates
from measure import GIB, SUPPORT, apart, clock, print_row
from workloads import ON_A_GPU, QWEN3_0_6B, SHAPES, Workload, limit_bytes, weight_bytes

ROOT = SUPPORT.parents[1]
TEST_SECONDS = 540  # on Hopper or later
OLDER_TEST_SECONDS = 1200  # an older card often comes with two cores to compile on
SMALL = QWEN3_0_6B | dict(vocab_size=256, hidden_size=64, intermediate_size=96, num_hidden_layers=2, head_dim=8)


def load(shape: dict, device: str):
    from tiny_vlms import word_tokenizer

    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**shape))
    return model.bfloat16(), word_tokenizer()


def bandwidth(device: str) -> float:
    """Bytes a second in a large copy, which reads and writes each byte."""
    source = torch.ones(1 << (26 if device == "cpu" else 30), dtype=torch.uint8, device=device)
    target, seconds = torch.empty_like(source), []
    for _ in range(5):
        start = clock(device)
        target.copy_(source)
        seconds.append(clock(device) - start)
    return 2 * len(source) / min(seconds)


def vllm_seconds(shape: dict, work: Workload) -> float:
    with tempfile.TemporaryDirectory() as folder:
        transformers.Qwen3Config(**shape, architectures=["Qwen3ForCausalLM"]).save_pretrained(folder)
        options = dict(load_format="dummy", skip_tokenizer_init=True)
        return rollouts.vllm_with(sys.executable, folder, work, "bfloat16", **options)


def time_rollouts(attempt: Callable, workloads: list[tuple[dict, Workload]], speed: float, device: str) -> list:
    """The workloads of `roofline.py`. Returns our seconds for each, or None."""
    seconds = []
    print("\n128 completions of log-normal lengths, in seconds.\n")
    print_row("model; median and cap", "ours", "vLLM", "reading the weights and keys", header=True)
    for shape, work in workloads:
        ours = attempt(f"our rollout of {work}", rollouts.ours, partial(load, shape, device), work, device)
        theirs = find_spec("vllm") and attempt(f"vLLM's rollout of {work}", vllm_seconds, shape, work)
        figures = ours, theirs, speed and limit_bytes(shape, work) / speed
        print_row(work, *(f"{figure:.2f}" if figure else "" for figure in figures))
        seconds.append(ours)
    return seconds


def has_liger(device: str) -> bool:
    return device == "cuda" and bool(find_spec("trl") and find_spec("liger_kernel"))


def time_updates(attempt: Callable, workloads: list[tuple[dict, Workload]], rollouts: list, device: str) -> None:
    """On the same completions. Our step is our rollout and our update together."""
    runs = {"ours": updates.ours, "ours, unfused": partial(updates.ours, compile_layers=False)}
    if find_spec("trl"):
        runs["TRL"] = updates.trl
    if has_liger(device):
        runs["TRL with Liger"] = partial(updates.trl, liger=True)
    print("\nThe update on those completions, in seconds.\n")
    print_row("model; median and cap", *runs, "our whole step", header=True)
    for (shape, work), rollout in zip(workloads, rollouts, strict=True):
        job = partial(load, shape, device), work, device
        seconds = [attempt(f"the update of {work} by {name}", run, *job) for name, run in runs.items()]
        step = rollout and seconds[0] and rollout + seconds[0]
        print_row(work, *(f"{figure:.2f}" if figure else "" for figure in (*seconds, step)))


def run_tests(device: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--show-capture=no", "--disable-warnings"]
    command += ["--confcutdir=tests/gpu", "tests/gpu"]  # the shared conftest needs hypothesis
    environment = os.environ | {"TEST_DEVICE": device, "OMP_NUM_THREADS": "1"}  # tiny models gain nothing from threads
    limit = None
    if device == "cuda":
        limit = TEST_SECONDS if torch.cuda.get_device_capability() >= (9, 0) else OLDER_TEST_SECONDS
    try:
        return not subprocess.run(command, cwd=ROOT, env=environment, timeout=limit).returncode
    except subprocess.TimeoutExpired:
        print(f"\nThe tests were stopped after {limit} s.")
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="a tiny model and job, to try this script on a CPU")
    parser.add_argument("--workloads", type=int, default=len(ON_A_GPU), help="how many rollouts and updates to time")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("Torch finds no GPU. `make gpu-small` runs the small form on a CPU.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    name = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    failed = [] if run_tests(options.device) else ["the tests"]

    def attempt(part: str, *work):
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(apart, *work)
        if (error := future.exception()) is None:
            return future.result()
        failed.append(part)
        print(f"\n{part} failed:\n{''.join(traceback.format_exception(error))[-3000:]}", flush=True)

    shape, prompt, new, widths = (SMALL, 12, 8, [2]) if options.small else (QWEN3_0_6B, 128, 256, [8, 32])
    speed, paths = attempt("the memory's speed", bandwidth, options.device), {}
    limit = speed and weight_bytes(shape) / speed
    print(f"\nbf16, LoRA r=16, prompts of {prompt} tokens, {new} new ones. The third step is timed.\n")
    if options.device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        print("This card emulates bf16, so a real run in 16-mixed is faster than these figures.\n")
    columns = "ms a token", "reading the weights, ms", "update, completion tokens a second", "step, s", "peak, GiB"
    print_row("trainer", "rows", *columns, header=True)
    for prompts in widths:
        rows = [{"prompt": " ".join(f"w{4 + (n + 1) * i % 131}" for i in range(1, prompt + 1))} for n in range(prompts)]
        job = trainers.Job(partial(load, shape, options.device), rows, new, steps=3, device=options.device, bf16=True)
        runs = {"ours": (trainers.ours, job)}
        if find_spec("trl") and prompts == widths[-1]:
            runs["TRL"] = trainers.trl, job, 16
        if has_liger(options.device) and prompts == widths[-1]:
            runs["TRL with Liger"] = partial(trainers.trl, liger=True), job, 16
        for trainer, work in runs.items():
            if timing := attempt(f"{trainer} at {8 * prompts} rows", *work):
                token, update = (
                    timing.rollout / max(timing.lengths),
                    sum(timing.lengths) / (timing.step - timing.rollout),
                )
                figures = f"{token * 1e3:.2f}", f"{limit * 1e3:.2f}" if limit else "", f"{update:,.0f}"
                print_row(trainer, 8 * prompts, *figures, f"{timing.step:.2f}", f"{timing.peak / GIB:.2f}")
                paths = timing.details.get("paths", {}) | timing.details.get("sizes", {}) or paths
    print("", *(f"{name}: {value}" for name, value in paths.items()), sep="\n")
    workloads = [(SHAPES[work.model], work) for work in ON_A_GPU[: options.workloads]]
    if options.small:
        workloads = [(SMALL, Workload("tiny", 4, 16, prompt_tokens=12))]
    time_updates(attempt, workloads, time_rollouts(attempt, workloads, speed, options.device), options.device)
    sys.exit(f"\nFailed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
