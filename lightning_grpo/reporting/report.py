"""The report of a run: one HTML file, with no script and nothing to fetch."""

from statistics import fmean

from lightning_grpo.reporting.charts import BOX, Curve, History, charts, seconds_by_stage, values_of
from lightning_grpo.reporting.entries import Example
from lightning_grpo.reporting.intervals import STDERR
from lightning_grpo.reporting.pages import render_page
from lightning_grpo.reporting.settings import Settings

Examples = dict[str, list[Example]]  # by stage


def _score_at(step: int, value: float) -> str:
    return f"{value:.3g} at step {step}" if step else f"{value:.3g} before training"


def _held_out_summary(label: str, curve: Curve, errors: Curve) -> str:
    scores = _score_at(*curve[0])
    if len(curve) > 1:
        scores += f", and {_score_at(*curve[-1])}"
    shown_steps = {curve[0][0], curve[-1][0]}
    shown_errors = " and ".join(f"{error:.2g}" for step, error in errors if step in shown_steps)
    return f"Held-out {label}: {scores}." + (f" Standard error over prompts: {shown_errors}." if shown_errors else "")


def _training_summary(label: str, curve: Curve) -> str:
    """A sentence that compares the first fifth of the steps with the last fifth."""
    values = [value for _, value in curve]
    count = max(1, len(values) // 5)
    steps = "step" if count == 1 else f"{count} steps"
    first = fmean(values[:count])
    last = fmean(values[-count:])
    return f"Training {label}: {first:.3g} in the first {steps}, and {last:.3g} in the last."


def _summary(history: History, gain: str | None) -> list[str]:
    """The report's opening sentences: whether the model learns, and where the time goes."""
    lines = [] if gain is None else [gain]
    for name, label in (("reward", "reward"), ("teacher_kl", "KL to the teacher")):
        held_out = values_of(history, "val", name)
        if held_out:
            lines.append(_held_out_summary(label, held_out, values_of(history, "val", name + STDERR)))
        training = values_of(history, "train", name)
        if len(training) > 1:
            lines.append(_training_summary(label, training))
    seconds = seconds_by_stage(history)
    if seconds:
        total = sum(seconds.values())
        shares = [f"{label} {value / total:.0%}" for label, value in seconds.items() if value >= total / 200]
        lines.append(f"The stages of training took {total:,.0f} s: {', '.join(shares)}.")
    return lines


def render(model: str, history: History, gain: str | None, early: Examples, late: Examples, settings: Settings) -> str:
    """The report's HTML. It shows the `early` and the `late` groups side by side. `gain` is its first line."""
    pairs = {key: list(zip(early[key], late[key], strict=False)) for key in ("val", "train") if early.get(key)}
    content = {"summary": _summary(history, gain), "charts": charts(history), "pairs": pairs, "box": BOX}
    return render_page("report.html", f"GRPO report: {model}", settings, **content)
