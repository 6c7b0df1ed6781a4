"""The HTML pages, and a run's history as curves and sentences. A page is one file, with nothing to fetch or run."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import jinja2

from lightning_grpo.errors import visible
from lightning_grpo.reporting.entries import number
from lightning_grpo.reporting.scores import STDERR
from lightning_grpo.reporting.settings import Settings, as_yaml, shareable

History = list[dict[str, Any]]  # each a step's logged values, with its "stage" and its "step"
Curve = list[tuple[int, float]]  # steps with their values

# The plotting area.
LEFT = 48
RIGHT = 464
TOP = 34
BOTTOM = 204
BOX = (LEFT, RIGHT, TOP, BOTTOM)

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


def render_page(template: str, title: str, settings: Settings, **content: object) -> str:
    """One of the pages in `templates/`. All that goes in is escaped."""
    loader = jinja2.PackageLoader("lightning_grpo.reporting")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"visible": visible, "number": number}
    shown_settings = as_yaml(settings) if settings else None
    return environment.get_template(template).render(title=shareable(title), settings=shown_settings, **content)


def source_rewards(names: Iterable[str]) -> dict[str, str]:
    """Maps each logged name that is a named source's reward to that source."""
    return {name: match[1] for name in names if (match := re.fullmatch(r"(?!time/|rewards/)([^/]+)/reward", name))}


def is_charted(name: str) -> bool:
    name = name.removesuffix(STDERR)
    return name in _TITLES or name in _STAGES or bool(re.fullmatch(r"(rewards|metrics)/.*|([^/]+/)?reward", name))


@dataclass(frozen=True)
class Series:
    label: str
    colour: str
    points: list[tuple[float, float]]
    has_dots: bool
    error_bars: list[tuple[float, float, float]]  # each an x, and the y of its two ends


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def values_of(history: History, stage: str, name: str) -> Curve:
    """A metric's finite values, in the order of their steps. A step that was validated twice has its later value."""
    finite = (logged for logged in history if logged["stage"] == stage and math.isfinite(logged.get(name, math.nan)))
    return sorted({logged["step"]: logged[name] for logged in finite}.items())


def _ticks(low: float, high: float, least_gap: float = 0.0) -> list[float]:
    """Round values that enclose the range."""
    rough = max((high - low) / 5, least_gap) or abs(high) / 5 or 0.2
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor >= rough / power)
    first = math.floor(low / gap + 1e-9)
    last = math.ceil(high / gap - 1e-9)
    return [i * gap for i in range(first, max(last, first + 1) + 1)]


def _chart(title: str, curves: dict[str, Curve], held_out_errors: Curve) -> Chart | None:
    """A chart of the curves, or None if all are empty."""
    points = [point for curve in curves.values() for point in curve]
    if not points:
        return None
    steps, values = zip(*points, strict=True)
    step_ticks = _ticks(min(steps), max(steps), least_gap=1)
    errors = dict(held_out_errors)
    held_out = curves.get("held out", [])
    bars = [(step, value - errors[step], value + errors[step]) for step, value in held_out if step in errors]
    heights = [*values, *(end for _, *ends in bars for end in ends)]
    value_ticks = _ticks(min(0, *heights), max(heights))

    def x(step: float) -> float:
        share = (step - step_ticks[0]) / (step_ticks[-1] - step_ticks[0])
        return round(LEFT + share * (RIGHT - LEFT), 1)

    def y(value: float) -> float:
        share = (value - value_ticks[0]) / (value_ticks[-1] - value_ticks[0])
        return round(BOTTOM - share * (BOTTOM - TOP), 1)

    series = []
    for (label, curve), colour in zip(curves.items(), _COLOURS, strict=False):
        if curve:
            coordinates = [(x(step), y(value)) for step, value in curve]
            has_dots = label == "held out" or len(curve) == 1
            error_bars = [(x(step), y(low), y(high)) for step, low, high in bars] if label == "held out" else []
            series.append(Series(label, colour, coordinates, has_dots, error_bars))
    x_ticks = [(x(tick), f"{tick:g}") for tick in step_ticks]
    y_ticks = [(y(tick), f"{tick:g}") for tick in value_ticks]
    return Chart(title, series, x_ticks, y_ticks)


def _titles(history: History) -> dict[str, str]:
    """The title of each metric's chart, in the report's order."""
    names = list(dict.fromkeys(name for logged in history for name in logged if not name.endswith(STDERR)))
    titles = {"reward": "Reward"}
    for name, source in source_rewards(names).items():
        titles[name] = f"Reward on {source}"
    has_several_rewards = sum(name.startswith("rewards/") for name in names) > 1  # a lone one is the reward
    for name in names:
        if name.startswith("metrics/") or (name.startswith("rewards/") and has_several_rewards):
            titles[name] = f"Score of {name.partition('/')[2]}"
    return titles | _TITLES


def charts(history: History) -> list[Chart]:
    """A chart for each metric that the run has logged."""
    found = []
    for name, title in _titles(history).items():
        curves = {"training": values_of(history, "train", name), "held out": values_of(history, "val", name)}
        found.append(_chart(title, curves, values_of(history, "val", name + STDERR)))
    # The seconds of each stage, without the stages too short to see.
    seconds = {label: values_of(history, "train", name) for name, label in _STAGES.items()}
    peaks = {label: max(value for _, value in curve) for label, curve in seconds.items() if curve}
    longest = max(peaks.values(), default=0)
    noticeable = {label: seconds[label] for label, peak in peaks.items() if peak > longest / 100}
    found.append(_chart("Seconds by stage", noticeable, []))
    return [chart for chart in found if chart is not None]


def seconds_by_stage(history: History) -> dict[str, float]:
    """Each stage's seconds, summed over the training steps, the longest first."""
    totals = {label: sum(value for _, value in values_of(history, "train", name)) for name, label in _STAGES.items()}
    return {label: total for label, total in sorted(totals.items(), key=lambda item: -item[1]) if total}


def _summary(history: History, has_verdict: bool) -> list[str]:
    """The report's opening sentences: whether the model learns, and where the time goes."""
    lines = []
    for name, label in (("reward", "reward"), ("teacher_kl", "KL to the teacher")):
        held_out = values_of(history, "val", name)
        if held_out and not (has_verdict and name == "reward"):
            ends = [f"{value:.3g} at step {step}" for step, value in dict.fromkeys([held_out[0], held_out[-1]])]
            lines.append(f"Held-out {label}: {', and '.join(ends)}.")
        training = values_of(history, "train", name)
        if len(training) > 1:
            # A sentence that compares the first fifth of the steps with the last fifth.
            values = [value for _, value in training]
            count = max(1, len(values) // 5)
            steps = "step" if count == 1 else f"{count} steps"
            first = fmean(values[:count])
            last = fmean(values[-count:])
            lines.append(f"Training {label}: {first:.3g} in the first {steps}, and {last:.3g} in the last.")
    seconds = seconds_by_stage(history)
    if seconds:
        total = sum(seconds.values())
        shares = [f"{label} {value / total:.0%}" for label, value in seconds.items() if value >= total / 200]
        lines.append(f"The stages of training took {total:,.0f} s: {', '.join(shares)}.")
    return lines


def render(model: str, history: History, verdict: list[str], settings: Settings, **content: object) -> str:
    """The report's HTML. `content` has the `worst` prompts, their `breakdown`, and `pairs` of early and late groups."""
    content |= {"verdict": verdict, "summary": _summary(history, bool(verdict)), "charts": charts(history), "box": BOX}
    return render_page("report.html", f"GRPO report: {model}", settings, **content)
