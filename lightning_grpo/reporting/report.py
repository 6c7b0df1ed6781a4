"""One HTML file, with no script and nothing to fetch."""

from importlib.resources import files
from statistics import fmean
from typing import Any

import jinja2

from lightning_grpo.errors import visible
from lightning_grpo.reporting.charts import BOX, History, charts, seconds_by_stage, values_of
from lightning_grpo.reporting.entries import number


def _summary(history: History) -> list[str]:
    """Is it learning, and where does the time go?"""
    lines = []
    for name, label in (("reward", "reward"), ("teacher_kl", "KL to the teacher")):
        if held_out := values_of(history, "val", name):
            when = [
                f"{v:.3g} {f'at step {s}' if s else 'before training'}"
                for s, v in dict([held_out[0], held_out[-1]]).items()
            ]
            lines.append(f"Held-out {label}: {', and '.join(when)}.")
        if len(values := [value for _, value in values_of(history, "train", name)]) > 1:
            count = max(1, len(values) // 5)
            steps = "step" if count == 1 else f"{count} steps"
            first = fmean(values[:count])
            last = fmean(values[-count:])
            lines.append(f"Training {label}: {first:.3g} in the first {steps}, and {last:.3g} in the last.")
    if seconds := seconds_by_stage(history):
        total = sum(seconds.values())
        shares = [f"{label} {value / total:.0%}" for label, value in seconds.items() if value >= total / 200]
        lines.append(f"The stages of training took {total:,.0f} s: {', '.join(shares)}.")
    return lines


def render(title: str, history: History, early: dict[str, list[Any]], late: dict[str, list[Any]]) -> str:
    """`early` and `late` hold, by stage, groups with their "entries" and "images"."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"visible": visible, "number": number}
    page = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    pairs = {key: list(zip(early[key], late[key], strict=False)) for key in ("val", "train") if early.get(key)}
    return page.render(title=title, summary=_summary(history), charts=charts(history), pairs=pairs, box=BOX)
