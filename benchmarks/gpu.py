"""Runs the tests that need a GPU, then times the start, whole steps, drafts and a full batch.

Its weights are random, so it needs no network. Each figure comes from a process of its own, and a failure does not
stop the others. TRL, Liger, Unsloth and vLLM run beside this package where they are installed.
"""

import argparse
import io
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions, version
from importlib.util import find_spec
from itertools import chain, pairwise
from pathlib import Path
from statistics import median
from typing import Any, TextIO

import full_batch
import random_models
import rollouts
import torch
import transformers
from measure import GIB, SUPPORT, clock, new_process, print_row
from workloads import ON_A_GPU, Workload, limit_bytes, read_rollouts

ROOT = SUPPORT.parents[1]
PARTS = ("tests", "start", "steps", "drafts", "full-batch")
LOGGED_ROLLOUTS = 3  # the first of a file


def bandwidth(device: str) -> float:
    """Bytes a second in a large copy, which reads and writes each byte."""
    source = torch.ones(1 << (26 if device == "cpu" else 30), dtype=torch.uint8, device=device)
    target, seconds = torch.empty_like(source), []
    for _ in range(5):
        start = clock(device)
        target.copy_(source)
        seconds.append(clock(device) - start)
    return 2 * len(source) / min(seconds)


def start(trainer: str, folder: str, steps: int, device: str, caches: str) -> list[float]:
    """Seconds until a new process has taken a step, for a later step, and until it has ended."""
    command = [sys.executable, ROOT / "benchmarks" / "start.py", trainer, folder, str(steps), device]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor", "TRITON_CACHE_DIR": f"{caches}/triton"}
    with tempfile.TemporaryDirectory() as here:
        began = time.time()
        done = subprocess.run(command, cwd=here, env=environment, capture_output=True, text=True)
        whole = time.time() - began
        if done.returncode:
            raise RuntimeError(done.stderr)
        ends = [float(line) for line in Path(here, "ends").read_text().split()]
    return [ends[0] - began, median(later - earlier for earlier, later in pairwise(ends)), whole]


def run_tests(device: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--show-capture=no", "--disable-warnings"]
    command += ["--confcutdir=tests/gpu", "tests/gpu"]  # the shared conftest needs hypothesis
    if device == "cuda" and find_spec("xdist"):  # most of their time is the host's compiling
        command += ["--dist=worksteal", f"--numprocesses={min(8, (os.cpu_count() or 1) // 2)}"]
    environment = os.environ | {"TEST_DEVICE": device, "OMP_NUM_THREADS": "1"}  # tiny models gain nothing from threads
    output = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(command, cwd=ROOT, env=environment, **output) as tests:
        for line in tests.stdout:
            print(line, end="", flush=True)
    return not tests.returncode


class Tee(io.TextIOBase):
    def __init__(self, *streams: TextIO) -> None:
        self.streams = streams

    def write(self, text: str) -> int:
        for stream in self.streams:
            stream.write(text)
            stream.flush()
        return len(text)


def describe_machine(device: str) -> None:
    if device == "cuda":
        card = torch.cuda.get_device_properties(0)
        print(f"{card.name}, {card.total_memory / GIB:.0f} GiB, sm{card.major}{card.minor}, CUDA {torch.version.cuda}")
    packages = "torch", "triton", "transformers", "peft", "lightning", "bitsandbytes", "fla-core"
    packages += "trl", "liger_kernel", "unsloth", "vllm"
    versions = (f"{name} {version(name)}" for name in packages if next(distributions(name=name), None))
    print(f"{platform.system()}, {os.cpu_count()} cores, Python {platform.python_version()}", *versions, sep=", ")


def cell(figure: float | None) -> str:
    return "" if figure is None else f"{figure:.2f}"


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.device = options.device
        self.failed: list[str] = []
        self.logged = []
        if options.completions is not None:  # now, so that a wrong file is refused before the slow work
            tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer, local_files_only=True)
            self.logged = read_rollouts(options.completions, tokenizer)[:LOGGED_ROLLOUTS]
        self._shared = new_process() if options.small else None  # its imports would take most of the time

    def attempt(self, part: str, work: Callable, *arguments: Any) -> Any:
        """Returns None after a failure."""
        with ExitStack() as stack:
            future = (self._shared or stack.enter_context(new_process())).submit(work, *arguments)
        if (error := future.exception()) is None:
            return future.result()
        self.failed.append(part)
        print(f"\n{part} failed:\n{''.join(traceback.format_exception(error))[-3000:]}")

    def close(self) -> None:
        if self._shared is not None:
            self._shared.shutdown()

    def sized(self, work: Workload) -> Workload:
        tiny = dict(tiny=True, median=6, cap=16, prompts=2, prompt_tokens=12, image_side=min(2, work.image_side))
        return replace(work, **tiny) if self.options.small else work

    @contextmanager
    def saved(self, work: Workload) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as folder:
            self.attempt(f"saving {work.model}", random_models.save, folder, work, self.device)
            yield folder

    def has(self, package: str) -> bool:
        """Of the peers, only TRL runs on a CPU as it is installed."""
        return find_spec(package) is not None and (self.device == "cuda" or package == "trl")

    def tests(self) -> None:
        if not run_tests(self.device):
            self.failed.append("the tests")

    def start(self) -> None:
        steps = 2 if self.options.small else 30
        print(f"\nA new process takes {steps} steps of the demo's sizes, in seconds. A first run has nothing cached.\n")
        print_row("trainer", "until the first step has ended", "a later step", "the process", header=True)
        runs = [("ours", "first run"), ("ours", "again")]
        runs += [(name, "first run") for name in ("TRL", "Unsloth") if self.has(name.lower())]
        with self.saved(self.sized(Workload("SmolLM2-135M", 15, 15))) as folder:
            for trainer, note in runs:
                arguments = trainer, folder, steps, self.device, f"{folder}/{trainer}"
                if figures := self.attempt(f"the start of {trainer}", start, *arguments):
                    print_row(f"{trainer}, {note}", *map(cell, figures))

    def _arms(self, work: Workload) -> dict[str, Callable]:
        arms = {"ours": random_models.ours}
        if self.has("vllm") and not work.image_side:
            arms["vLLM"] = random_models.vllm
        if self.has("trl"):
            # Long completions do not fit without checkpointing, which is TRL's default.
            arms["TRL, checkpointing"] = random_models.trl
        if self.has("trl") and self.has("liger_kernel"):
            arms["TRL with Liger, checkpointing"] = partial(random_models.trl, liger=True)
        if self.has("unsloth") and not work.all_weights:
            arms["Unsloth, checkpointing"] = random_models.unsloth
            if work.cap <= 1024 and not work.checkpointing:
                arms["Unsloth"] = partial(random_models.unsloth, checkpointing=False)
        return arms

    def steps(self) -> None:
        speed = self.attempt("the memory's speed", bandwidth, self.device)
        workloads = [self.sized(ON_A_GPU[index]) for index in self.options.workloads]
        rows = workloads[0].prompts * workloads[0].generations
        print(f"\nA step on {rows} completions of log-normal lengths, in bf16 with LoRA r=16, without drafts.")
        print("TRL and Unsloth draw a few tokens, and train on given completions of the same lengths.")
        print("The limit is the time to read the weights and the keys. The peak counts from the loaded model.\n")
        if self.device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
            print("This card emulates bf16, so a real run in 16-mixed is faster than these figures.\n")
        columns = "step, s", "rollout", "the rest", f"ms a token, {rows} rows", f"{rows // 8} rows", "peak, GiB"
        print_row("model; median and cap", "by", *columns, "paths", header=True)
        for work in dict.fromkeys(workloads):
            with self.saved(work) as folder:
                for name, arm in self._arms(work).items():
                    if result := self.attempt(f"{work} by {name}", arm, folder, work, self.device):
                        print_row(work, name, *map(cell, result[:-1]), result.paths)
            if speed and work.family == "qwen3" and not work.four_bit:
                limit = random_models.Figures(rollout=limit_bytes(work.shape, work) / speed)
                print_row(work, "the limit", *map(cell, limit[:-1]), f"at {speed / 1e12:.2f} TB/s")

    def drafts(self) -> None:
        work = self.sized(Workload("Qwen3-4B", 1000, 4096))
        given = self.logged or [work.samples()]
        text = "Synthetic text that repeats, which says nothing of a real model's gain,"
        if self.logged:
            text = f"The text of {self.options.completions.name}"
            work = replace(work, least_vocabulary=1 + max(max(s.prompt.ids + s.ids) for s in chain(*given)))
        print(f"\n{text} is forced through {work.model}: {sum(map(len, given))} completions.\n")
        print_row("`draft_tokens`", "passes", "tokens a pass, for a row", "seconds", header=True)
        with self.saved(work) as folder:
            loader = partial(random_models.load, folder, work, self.device)
            for most in (0, None if self.device == "cuda" else 3):
                run = partial(rollouts.timed, forces=True, draft_tokens=most)
                if result := self.attempt(f"draft_tokens={most}", run, loader, [given[0], *given], self.device):
                    seconds, usage = result
                    print_row(most, usage.steps, cell(usage.tokens / usage.row_passes), cell(seconds))

    def full_batch(self) -> None:
        work = self.sized(Workload("Qwen3-0.6B", 400, 3200))
        steps = 2 if self.options.small else 10
        print(f"\nRuns of {work.model} for {steps} steps, on geometric lengths with a mean of {work.median}.\n")
        print_row("`max_staleness`", "decoding steps", "rollout, s a step", "update, s a step", "step, s", header=True)
        with self.saved(work) as folder:
            for lag in full_batch.LAGS:
                arguments = partial(random_models.load, folder, work, self.device), lag, work, steps, self.device
                if means := self.attempt(f"a run with max_staleness={lag}", full_batch.geometric, *arguments):
                    print_row(lag, f"{means[0]:.0f}", *map(cell, means[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny models and jobs, to try this script on a CPU")
    every = range(len(ON_A_GPU))
    named = " | ".join(f"{index}: {work}" for index, work in enumerate(ON_A_GPU))
    parser.add_argument("--workloads", type=int, nargs="+", choices=every, default=every, metavar="N", help=named)
    parser.add_argument("--completions", type=Path, help="logged ones for the drafts, as `drafts.py` reads them")
    parser.add_argument("--tokenizer", default=rollouts.TEXT, help="for those: a folder, or a name that is cached")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"), help="gets all that is printed")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("Torch finds no GPU. `make gpu-small` runs the small form on a CPU.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    benchmark = Benchmark(options)
    with options.report.open("w", encoding="utf-8") as report, redirect_stdout(Tee(sys.stdout, report)):
        describe_machine(options.device)
        if options.small:
            print("The models are tiny, whatever their names, so the figures only show that this script runs.")
        for part in options.parts:
            getattr(benchmark, part.replace("-", "_"))()
        print(f"\nFailed: {'; '.join(benchmark.failed)}." if benchmark.failed else "\nNothing failed.")
    benchmark.close()
    print(f"All of this is in {options.report}.")
    sys.exit(bool(benchmark.failed))


if __name__ == "__main__":
    main()
