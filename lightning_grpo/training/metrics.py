"""Metrics by name. A name may appear on some ranks only, so states are merged by name in one exchange."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MaxMetric, MeanMetric, SumMetric

from lightning_grpo.policy.dtypes import default_float32
from lightning_grpo.ranks import Ranks

_KINDS: dict[str, Any] = {"mean": MeanMetric, "max": MaxMetric, "sum": SumMetric}

State = tuple[str, str, float, float]  # name, kind, value, weight


class Metrics:
    def __init__(self) -> None:
        self._metrics: dict[tuple[str, str], Any] = {}

    def add(self, name: str, value: float | Tensor, kind: str = "mean", weight: float = 1.0) -> None:
        """Takes a number or a tensor of them, and never waits for the device."""
        value = value.detach().float() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float32)
        if (name, kind) not in self._metrics:
            with default_float32():
                self._metrics[name, kind] = _KINDS[kind](nan_strategy="disable", sync_on_compute=False).to(value.device)
        metric = self._metrics[name, kind]
        metric.update(value.to(metric.device), *([weight] if kind == "mean" else []))

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(f"time/{phase}", time.perf_counter() - start, "sum")

    def states(self) -> list[State]:
        return [
            (name, kind, float(metric.compute()), float(metric.weight) if kind == "mean" else 1.0)
            for (name, kind), metric in self._metrics.items()
        ]

    def absorb(self, states: list[State]) -> None:
        for name, kind, value, weight in states:
            self.add(name, value, kind, weight)

    def drain(self, ranks: Ranks) -> dict[str, float]:
        """The values over all ranks, which must all call it. Starts afresh."""
        merged = Metrics()
        for states in ranks.gather(self.states()):
            # Ranks work side by side, so a phase takes as long as its slowest.
            merged.absorb([(name, "max" if name.startswith("time/") else kind, *rest) for name, kind, *rest in states])  # type: ignore[misc]
        self._metrics = {}
        values = {name: value for name, _, value, _ in sorted(merged.states())}
        if values.get("time/rollout"):
            values["tokens_per_second"] = values.get("tokens", 0.0) / values["time/rollout"]
        return values
