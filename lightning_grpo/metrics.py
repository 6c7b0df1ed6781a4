"""A step's metrics by name, each kept by one of torchmetrics' aggregators."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor
from torchmetrics import MaxMetric, MeanMetric, SumMetric

from lightning_grpo.distributed import Ranks

Kind = Literal["mean", "max", "sum"]
State = tuple[str, Kind, float, float]  # a name, its kind, its value so far and that value's weight

# What this package logs by itself, beside each reward's mean and pass@k.
BUILT_IN = """
    reward reward_std frac_reward_zero_std missing_rewards completion_length truncated tokens tokens_per_second
    skipped_prompts resampled_prompts loss grad_norm clip_ratio non_finite_steps entropy kl router_loss
    time/rollout time/reward time/sync time/reference time/update time/wait_rollout time/wait_reward staleness
    sampler/gap sampler/weight sampler/weight_max sampler/capped
    episode/turns episode/tool_calls episode/malformed_calls episode/tool_errors episode/timeouts episode/failed
    episode/branches retried_rewards failed_rewards failed_share learning_rate teacher_kl time/teacher
    curriculum/skipped curriculum/resting reward_stderr decoding/steps decoding/fill decoding/tokens time/tail
""".split()  # noqa: SIM905

_AGGREGATORS = {"mean": MeanMetric, "max": MaxMetric, "sum": SumMetric}
_ON_DEVICE = {"mean": torch.mean, "max": torch.amax, "sum": torch.sum}


def _aggregate(kind: Kind, values: list[float], weights: list[float]) -> float:
    # A NaN must stay one, and the strategy "disable" would drop the weights too.
    aggregator = _AGGREGATORS[kind](nan_strategy=math.nan, sync_on_compute=False).set_dtype(torch.float64)
    columns = (values, weights) if kind == "mean" else (values,)
    aggregator.update(*torch.tensor(columns, dtype=torch.float64))
    return float(aggregator.compute())


class Metrics:
    """Collects values, and aggregates them when they are asked for.

    Torchmetrics' own sync needs every rank to have every name, and hangs otherwise. So ranks merge by name, in `drain`.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[str, Kind], list[tuple[float | Tensor, float]]] = defaultdict(list)

    def add(self, name: str, value: float | Sequence[float] | Tensor, kind: Kind = "mean", weight: float = 1.0) -> None:
        """Takes one number or several. Nothing moves to or from a device until `states`."""
        if isinstance(value, Sequence):
            for number in value:
                self.add(name, number, kind, weight)
        elif not isinstance(value, Tensor):
            self._entries[name, kind].append((value, weight))
        elif value.numel():
            reduced = _ON_DEVICE[kind](value.detach().float())  # type: ignore[operator]
            self._entries[name, kind].append((reduced, weight * value.numel()))

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(f"time/{phase}", time.perf_counter() - start, "sum")

    def states(self) -> list[State]:
        """This rank's values. It reads the device once."""
        every = [value for entries in self._entries.values() for value, _ in entries]
        on_device = [value for value in every if isinstance(value, Tensor) and not value.is_cpu]
        read = dict(zip(map(id, on_device), torch.stack(on_device).tolist(), strict=True)) if on_device else {}
        states: list[State] = []
        for (name, kind), entries in self._entries.items():
            values = [float(read.get(id(value), value)) for value, _ in entries]
            weights = [weight for _, weight in entries]
            states.append((name, kind, _aggregate(kind, values, weights), sum(weights)))
        return states

    def merge(self, other: "Metrics") -> None:
        for key, entries in other._entries.items():
            self._entries[key] += entries

    def load(self, states: list[State]) -> None:
        for name, kind, value, weight in states:
            self.add(name, value, kind, weight)

    def drain(self, ranks: Ranks) -> dict[str, float]:
        """The values over all ranks, which must all call it. Starts afresh."""
        states = self.states()
        self._entries.clear()
        if ranks.size > 1:
            merged = Metrics()
            for some in ranks.gather(states):
                for name, kind, value, weight in some:
                    # Ranks work side by side, so a phase takes as long as its slowest.
                    merged.add(name, value, "max" if name.startswith("time/") else kind, weight)
            states = merged.states()
        values = {name: value for name, _, value, _ in sorted(states)}
        if values.get("time/rollout"):
            drawn = values.get("decoding/tokens", values.get("tokens", 0.0))  # a full batch draws other steps' tokens
            values["tokens_per_second"] = drawn / values["time/rollout"]
        return values
