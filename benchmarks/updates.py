"""Times the update on a workload's completions, which are given, through this package or through TRL."""

from collections.abc import Callable

import trainers
from workloads import Workload

from lightning_grpo import Paths
from lightning_grpo.callbacks import MemoryAutotune
from lightning_grpo.rollout import Completion, Rollout

TRL_TOKENS = 16_384  # in a padded pass


def _completions(work: Workload) -> list[list[int]]:
    return [[10 + (n + 1) * i % 131 for i in range(length)] for n, length in enumerate(work.lengths())]


def _job(loader: Callable, work: Workload, device: str) -> trainers.Job:
    """The second step is timed."""
    rows = [{"prompt": " ".join(f"w{token % 131 + 4}" for token in ids)} for ids in work.prompt_ids()]
    return trainers.Job(loader, rows, work.cap, work.generations, steps=2, device=device, bf16=True)


def ours(loader: Callable, work: Workload, device: str, compile_layers: bool | None = None) -> float:
    class Given(Rollout):
        def generate(self, requests, sampling):
            given = (Completion(ids, [0.0] * len(ids), False) for ids in _completions(work))
            return [[next(given) for _ in request.seeds] for request in requests]

    paths = Paths(compile_layers=compile_layers)
    timing = trainers.ours(_job(loader, work, device), (MemoryAutotune(),), rollout=Given(), paths=paths)
    return timing.step - timing.rollout


def trl(loader: Callable, work: Workload, device: str, liger: bool = False) -> float:
    """With checkpointing, which is its default."""

    def given(prompts, trainer):
        prompt_ids = [[5] * len(prompt.split()) for prompt in prompts]
        return {"prompt_ids": prompt_ids, "completion_ids": _completions(work), "logprobs": None}

    rows = min(work.generations, max(1, TRL_TOKENS // work.cap))
    timing = trainers.trl(_job(loader, work, device), rows, checkpointing=True, liger=liger, rollout_func=given)
    return timing.step - timing.rollout
