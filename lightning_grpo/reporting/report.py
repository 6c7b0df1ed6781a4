"""The report of a run: one HTML file, with no script and nothing to fetch."""

from importlib.resources import files
from statistics import fmean
from typing import Any

import jinja2

from lightning_grpo.errors import visible
from lightning_grpo.reporting.charts import BOX, Curve, History, charts, seconds_by_stage, values_of
from lightning_grpo.reporting.entries import number

Examples = dict[str, list[dict[str, Any]]]  # by stage, groups with their "entries" and "images"


def _score_at(step: int, value: float) -> str:
    return f"{value:.3g} at step {step}" if step else f"{value:.3g} before training"


def _held_out_summary(label: str, curve: Curve) -> str:
    scores = _score_at(*curve[0])
    if len(curve) > 1:
        scores += f", and {_score_at(*curve[-1])}"
    return f"Held-out {label}: {scores}."


def _training_summary(label: str, curve: Curve) -> str:
    """A sentence that compares the first fifth of the steps with the last fifth."""
    values = [value for _, value in curve]
    count = max(1, len(values) // 5)
    steps = "step" if count == 1 else f"{count} steps"
    first = fmean(values[:count])
    last = fmean(values[-count:])
    return f"Training {label}: {first:.3g} in the first {steps}, and {last:.3g} in the last."


def _summary(history: History) -> list[str]:
    """The report's opening sentences: whether the model learns, and where the time goes."""
    lines = []
    for name, label in (("reward", "reward"), ("teacher_kl", "KL to the teacher")):
        held_out = values_of(history, "val", name)
        if held_out:
            lines.append(_held_out_summary(label, held_out))
        training = values_of(history, "train", name)
        if len(training) > 1:
            lines.append(_training_summary(label, training))
    seconds = seconds_by_stage(history)
    if seconds:
        total = sum(seconds.values())
        shares = [f"{label} {value / total:.0%}" for label, value in seconds.items() if value >= total / 200]
        lines.append(f"The stages of training took {total:,.0f} s: {', '.join(shares)}.")
    return lines


def render(title: str, history: History, early: Examples, late: Examples) -> str:
    """The report's HTML. It shows the `early` and the `late` groups side by side."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"visible": visible, "number": number}
    page = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    pairs = {key: list(zip(early[key], late[key], strict=False)) for key in ("val", "train") if early.get(key)}
    return page.render(title=title, summary=_summary(history), charts=charts(history), pairs=pairs, box=BOX)
