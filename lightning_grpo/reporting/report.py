"""One HTML file, with no script and nothing to fetch."""

import math
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2

from lightning_grpo.errors import visible
from lightning_grpo.reporting.entries import number

CURVES = {
    "reward": "Reward",
    "completion_length": "Completion length",
    "kl": "KL to the reference",
    "entropy": "Entropy",
}
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 464, 34, 204


@dataclass(frozen=True)
class Chart:
    title: str
    series: dict[str, list[tuple[float, float]]]  # by stage, in the image's coordinates
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _ticks(low: float, high: float, least_gap: float = 0.0) -> list[float]:
    """Round values that enclose the range."""
    rough = max((high - low) / 5, least_gap) or abs(high) / 5 or 0.2
    power = 10 ** math.floor(math.log10(rough))
    gap = next(m * power for m in (1, 2, 5, 10) if m >= rough / power)
    first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
    return [i * gap for i in range(first, max(last, first + 1) + 1)]


def chart(name: str, history: list[dict[str, Any]]) -> Chart:
    points = [(h["stage"], h["step"], h[name]) for h in history if math.isfinite(h.get(name, math.nan))]
    if not points:
        return Chart(CURVES[name], {}, [], [])
    _, steps, values = zip(*points, strict=True)
    across, up = _ticks(min(steps), max(steps), least_gap=1), _ticks(min(0, *values), max(values))

    def x(step: float) -> float:
        return round(_LEFT + (step - across[0]) / (across[-1] - across[0]) * (_RIGHT - _LEFT), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (value - up[0]) / (up[-1] - up[0]) * (_BOTTOM - _TOP), 1)

    series: dict[str, list[tuple[float, float]]] = {}
    for stage, step, value in points:
        series.setdefault(stage, []).append((x(step), y(value)))
    return Chart(CURVES[name], series, [(x(t), f"{t:g}") for t in across], [(y(t), f"{t:g}") for t in up])


def render(title: str, history: list[dict[str, Any]], early: dict[str, list[Any]], late: dict[str, list[Any]]) -> str:
    """`early` and `late` hold, by stage, groups with their "entries" and "images"."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"visible": visible, "number": number}
    page = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    pairs = {key: list(zip(early[key], late[key], strict=False)) for key in ("val", "train") if early.get(key)}
    charts = [chart(name, history) for name in CURVES]
    return page.render(title=title, charts=charts, pairs=pairs, box=(_LEFT, _RIGHT, _TOP, _BOTTOM))
