"""A run's history as curves, in the coordinates of an SVG image."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

History = list[dict[str, Any]]  # each a step's logged values, with its "stage" and its "step"

BOX = LEFT, RIGHT, TOP, BOTTOM = 48, 464, 34, 204
_TITLES = {
    "frac_reward_zero_std": "Share of groups with no signal",
    "truncated": "Share of completions cut off",
    "completion_length": "Completion length",
    "teacher_kl": "KL to the teacher",
    "kl": "KL to the reference",
    "entropy": "Entropy",
}
_STAGES = {
    "time/rollout": "generation",
    "time/reward": "rewards",
    "time/update": "update",
    "time/reference": "reference",
    "time/teacher": "teacher",
    "time/sync": "weight sync",
}
_COLOURS = ("#0969da", "#bc4c00", "#1a7f37", "#8250df", "#bf3989", "#59636e")


def source_rewards(names: Iterable[str]) -> dict[str, str]:
    """Those logged names that are a named source's reward, each with that source."""
    return {name: found[1] for name in names if (found := re.fullmatch(r"(?!time/|rewards/)([^/]+)/reward", name))}


def is_charted(name: str) -> bool:
    return name in _TITLES or name in _STAGES or bool(re.fullmatch(r"(rewards|metrics)/.*|([^/]+/)?reward", name))


@dataclass(frozen=True)
class Series:
    label: str
    colour: str
    points: list[tuple[float, float]]
    has_dots: bool


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def values_of(history: History, stage: str, name: str) -> list[tuple[int, float]]:
    """By step. Of a step that was validated twice, the later."""
    found = {h["step"]: h[name] for h in history if h["stage"] == stage and math.isfinite(h.get(name, math.nan))}
    return sorted(found.items())


def _ticks(low: float, high: float, least_gap: float = 0.0) -> list[float]:
    """Round values that enclose the range."""
    rough = max((high - low) / 5, least_gap) or abs(high) / 5 or 0.2
    power = 10 ** math.floor(math.log10(rough))
    gap = next(m * power for m in (1, 2, 5, 10) if m >= rough / power)
    first = math.floor(low / gap + 1e-9)
    last = math.ceil(high / gap - 1e-9)
    return [i * gap for i in range(first, max(last, first + 1) + 1)]


def _chart(title: str, curves: dict[str, list[tuple[int, float]]]) -> Chart | None:
    if not (points := [point for curve in curves.values() for point in curve]):
        return None
    steps, values = zip(*points, strict=True)
    across = _ticks(min(steps), max(steps), least_gap=1)
    up = _ticks(min(0, *values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (step - across[0]) / (across[-1] - across[0]) * (RIGHT - LEFT), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (value - up[0]) / (up[-1] - up[0]) * (BOTTOM - TOP), 1)

    series = [
        Series(label, colour, [(x(step), y(value)) for step, value in curve], label == "held out" or len(curve) == 1)
        for (label, curve), colour in zip(curves.items(), _COLOURS, strict=False)
        if curve
    ]
    return Chart(title, series, [(x(t), f"{t:g}") for t in across], [(y(t), f"{t:g}") for t in up])


def charts(history: History) -> list[Chart]:
    """Only of what was measured."""
    names = list(dict.fromkeys(name for point in history for name in point))
    rewards = [name for name in names if name.startswith("rewards/")]
    rewards = rewards if len(rewards) > 1 else []  # a lone one is the reward
    titles = {"reward": "Reward"}
    titles |= {name: f"Reward on {source}" for name, source in source_rewards(names).items()}
    titles |= {name: f"Score of {name[8:]}" for name in names if name.startswith("metrics/") or name in rewards}
    found = [
        _chart(title, {"training": values_of(history, "train", name), "held out": values_of(history, "val", name)})
        for name, title in (titles | _TITLES).items()
    ]
    seconds = {label: values_of(history, "train", name) for name, label in _STAGES.items()}
    longest = max((value for curve in seconds.values() for _, value in curve), default=0)
    noticeable = {label: curve for label, curve in seconds.items() if any(value > longest / 100 for _, value in curve)}
    return list(filter(None, [*found, _chart("Seconds by stage", noticeable)]))


def seconds_by_stage(history: History) -> dict[str, float]:
    """Summed over the training steps, the longest first."""
    totals = {label: sum(value for _, value in values_of(history, "train", name)) for name, label in _STAGES.items()}
    return {label: totals[label] for label in sorted(totals, key=totals.__getitem__, reverse=True) if totals[label]}
