"""Several models' scores on the same held-out rows: as a table, as JSON and as a page."""

from dataclasses import dataclass
from typing import Any

from lightning_grpo.errors import visible
from lightning_grpo.records import Row
from lightning_grpo.reporting.changed_rows import most_changed
from lightning_grpo.reporting.entries import Entry, Example, example_of, json_safe, thumbnails
from lightning_grpo.reporting.intervals import Gain, Interval, PromptScores, changes, interval_of, mean_of
from lightning_grpo.reporting.pages import render_page
from lightning_grpo.reporting.settings import Settings

ROWS_EACH_WAY = 10  # on the page, for each model


@dataclass(frozen=True)
class Scored:
    """One model's completions. The mappings are by each prompt's key."""

    name: str
    rewards: PromptScores
    rows: dict[int, Row]
    entries: dict[int, list[Entry]]

    @property
    def truncated_share(self) -> float:
        flags = [entry["truncated"] for entries in self.entries.values() for entry in entries]
        return sum(flags) / len(flags)

    @property
    def unscored(self) -> int:
        return sum(entry["reward"] is None for entries in self.entries.values() for entry in entries)

    def example(self, key: int) -> Example:
        return example_of(self.entries[key], thumbnails(self.rows[key]))


def as_json(models: list[Scored]) -> dict[str, Any]:
    records = []
    for model in models:
        gain = Gain.between(models[0].rewards, model.rewards)
        record = {
            "name": model.name,
            "reward": mean_of(model.rewards),
            "interval": interval_of(model.rewards),
            "difference": None if gain is None else gain.difference,
            "difference_interval": None if gain is None else gain.interval,
        }
        records.append(record)
    return json_safe({"models": records})


def _span(interval: Interval | None, sign: str = "") -> str:
    return "–" if interval is None else f"{interval[0]:{sign}.3f} to {interval[1]:{sign}.3f}"


def table_of(models: list[Scored]) -> list[list[str]]:
    """A header, and a line for each model."""
    lines = [["model", "reward", "95% interval", "cut off", "difference", "95% interval", "won", "lost", ""]]
    for model in models:
        line = [visible(model.name), f"{mean_of(model.rewards):.3f}", _span(interval_of(model.rewards))]
        line.append(f"{model.truncated_share:.0%}")
        gain = None if model is models[0] else Gain.between(models[0].rewards, model.rewards)
        if gain is None:
            line += [""] * 5
        else:
            line += [f"{gain.difference:+.3f}", _span(gain.interval, "+"), str(gain.won), str(gain.lost), gain.verdict]
        lines.append(line)
    return lines


def notes_of(models: list[Scored]) -> list[str]:
    first = models[0]
    completions = max(len(entries) for entries in first.entries.values())
    counts = f"Held-out prompts: {len(first.entries):,}. Completions for each: {completions}."
    notes = [f"{counts} Each difference is from the first model, prompt by prompt."]
    for model in models:
        if model.unscored:
            notes.append(f"{model.unscored:,} completions of {visible(model.name)} have no score, and are left out.")
    return notes


def as_text(models: list[Scored]) -> str:
    lines = table_of(models)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    texts = []
    for name, *figures, verdict in lines:
        cells = [figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=False)]
        texts.append("  ".join([name.ljust(widths[0]), *cells, verdict]).rstrip())
    return "\n".join([*texts, "", *notes_of(models)])


@dataclass(frozen=True)
class _ShownRow:
    first_mean: float
    mean: float
    first: Example
    other: Example


@dataclass(frozen=True)
class _Section:
    """The rows that one model won against the first, or those that it lost."""

    name: str
    outcome: str
    count: int
    rows: list[_ShownRow]


def _sections(first: Scored, model: Scored) -> list[_Section]:
    moves = changes(first.rewards, model.rewards)
    sections = []
    for outcome, keys in zip(("won", "lost"), most_changed(moves, len(moves)), strict=True):
        rows = [
            _ShownRow(first.rewards[key][0], model.rewards[key][0], first.example(key), model.example(key))
            for key in keys[:ROWS_EACH_WAY]
        ]
        sections.append(_Section(model.name, outcome, len(keys), rows))
    return sections


def as_page(models: list[Scored], settings: Settings) -> str:
    first, *others = models
    sections = [section for model in others for section in _sections(first, model)]
    content = {"table": table_of(models), "notes": notes_of(models), "first": first.name, "sections": sections}
    return render_page("comparison.html", "Models on the held-out rows", settings, **content)
