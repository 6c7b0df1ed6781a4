"""Metrics by name. A name may appear on some ranks only, so states are merged by name in one exchange."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lightning_grpo.distributed.ranks import Ranks

State = tuple[str, str, float, float]  # name, kind ("mean", "max" or "sum"), value, weight

# What this package logs by itself, beside each reward's mean and pass@k.
BUILT_IN = """
    reward reward_std frac_reward_zero_std missing_rewards completion_length truncated tokens tokens_per_second
    skipped_prompts resampled_prompts loss grad_norm clip_ratio non_finite_steps entropy kl router_loss
    time/rollout time/reward time/sync time/reference time/update time/wait_rollout time/wait_reward staleness
    sampler/gap sampler/weight sampler/weight_max sampler/capped
    episode/turns episode/tool_calls episode/malformed_calls episode/tool_errors episode/timeouts episode/failed
    episode/branches retried_rewards failed_rewards failed_share learning_rate teacher_kl time/teacher
    curriculum/skipped curriculum/resting
""".split()  # noqa: SIM905


class Metrics:
    def __init__(self) -> None:
        self._values: dict[tuple[str, str], list[tuple[float | Tensor, float]]] = defaultdict(list)

    def add(self, name: str, value: float | Tensor, kind: str = "mean", weight: float = 1.0) -> None:
        """Takes a number or a tensor of them. Nothing moves to or from a device until `states`."""
        if isinstance(value, Tensor):
            if not value.numel():
                return
            reduce = {"mean": Tensor.mean, "max": Tensor.amax, "sum": Tensor.sum}[kind]
            value, weight = reduce(value.detach().float()), weight * value.numel()  # type: ignore[operator]
        elif np.ndim(value):
            return self.add(name, torch.tensor(value), kind, weight)
        self._values[name, kind].append((value, weight))

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(f"time/{phase}", time.perf_counter() - start, "sum")

    def states(self) -> list[State]:
        """Reads the device once."""
        on_device = [v for some in self._values.values() for v, _ in some if isinstance(v, Tensor) and not v.is_cpu]
        read = iter(torch.stack(on_device).tolist() if on_device else ())
        states = []
        for (name, kind), some in self._values.items():
            values = [next(read) if isinstance(v, Tensor) and not v.is_cpu else float(v) for v, _ in some]
            weights = [weight for _, weight in some]
            value = np.average(values, weights=weights) if kind == "mean" else getattr(np, kind)(values)
            states.append((name, kind, float(value), sum(weights)))
        return states

    def absorb(self, states: list[State]) -> None:
        for name, kind, value, weight in states:
            self.add(name, value, kind, weight)

    def drain(self, ranks: Ranks) -> dict[str, float]:
        """The values over all ranks, which must all call it. Starts afresh."""
        merged = Metrics()
        for states in ranks.gather(self.states()):
            # Ranks work side by side, so a phase takes as long as its slowest.
            merged.absorb([(name, "max" if name.startswith("time/") else kind, *rest) for name, kind, *rest in states])  # type: ignore[misc]
        self._values.clear()
        values = {name: value for name, _, value, _ in sorted(merged.states())}
        if values.get("time/rollout"):
            values["tokens_per_second"] = values.get("tokens", 0.0) / values["time/rollout"]
        return values
