"""Several models' scores on the same held-out rows: as a table, as JSON and as a page."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from lightning_grpo.errors import visible
from lightning_grpo.records import Row
from lightning_grpo.reporting.entries import Entry, Example, example_of, json_safe, thumbnails
from lightning_grpo.reporting.report import render_page
from lightning_grpo.reporting.scores import Gain, Interval, Scores, ScoreTable, Weights, gains, gaming
from lightning_grpo.reporting.settings import Settings

ROWS_EACH_WAY = 10  # on the page, for each model
TITLE = "Models on the held-out rows"


@dataclass(frozen=True)
class Scored:
    """One model's completions. The mappings are by each prompt's key."""

    name: str
    table: ScoreTable
    rows: dict[int, Row]
    entries: dict[int, list[Entry]]
    was_chosen_here: bool = False  # as the best of many validations on these rows, so partly by luck

    def example(self, key: int) -> Example:
        return example_of(self.entries[key], thumbnails(self.rows[key]))


def _span(interval: Interval | None, sign: str = "") -> str:
    return "–" if interval is None else f"{interval[0]:{sign}.3f} to {interval[1]:{sign}.3f}"


class Comparison:
    def __init__(self, models: list[Scored], weights: Weights) -> None:
        self.models = models
        self.weights = weights
        self.trained = sorted({key for model in models for key in model.table.trained})
        for model in models:
            model.table.trained = self.trained
        tables = [model.table for model in models]
        self.has_unseen = bool(tables[0].columns(weights))
        self.columns = [table.columns(weights, tables, with_trained=not self.has_unseen) for table in tables]
        self.gains = [gains(tables[0], table, weights, max(1, len(models) - 1)) for table in tables]

    def as_json(self) -> dict[str, Any]:
        def figures(scores: Scores, gain: Gain | None, is_first: bool) -> dict[str, Any]:
            difference = {"difference": gain and gain.difference, "difference_interval": gain and gain.interval}
            first = {"difference": 0.0, "difference_interval": (0.0, 0.0)}
            return {"mean": scores.mean, "interval": scores.interval} | (first if is_first else difference)

        records: list[dict[str, Any]] = []
        for model, columns, found in zip(self.models, self.columns, self.gains, strict=True):
            every = {name: figures(own, found.get(name), not records) for name, own in columns.items()}
            total = every.pop("reward")
            scores = {name: own for name, own in every.items() if not name.startswith("pass@")}
            records.append({"name": model.name, "reward": total.pop("mean"), **total, "scores": scores})
            records[-1]["unscored"] = model.table.failures
        return json_safe({"models": records, "trained_prompts": len(self.trained)})

    def table(self) -> list[list[str]]:
        """A header and a line for each model, with one more for each of several rewards and metrics."""
        lines = [["model", "reward", "95% interval", "cut off", "difference", "95% interval", "won", "lost", ""]]
        for model, columns, found in zip(self.models, self.columns, self.gains, strict=True):
            names = [name for name in columns if not name.startswith("pass@")]
            flags = [entry["truncated"] for entries in model.entries.values() for entry in entries]
            for name in names if len(names) > 2 else ["reward"]:
                label, cut_off = (model.name, f"{fmean(flags):.0%}") if name == "reward" else (f"  {name}", "")
                line = [visible(label), f"{columns[name].mean:.3f}", _span(columns[name].interval), cut_off]
                if (gain := found.get(name)) is not None and model is not self.models[0]:
                    line += [f"{gain.difference:+.3f}", _span(gain.interval, "+"), str(gain.won), str(gain.lost)]
                    line.append("chosen on these rows" if model.was_chosen_here else gain.verdict)
                lines.append(line + [""] * (len(lines[0]) - len(line)))
        return lines

    def warnings(self) -> list[str]:
        first, *others = self.models
        found = ((model, gaming(first.table, model.table, self.weights)) for model in others)
        return [line for model, lines in found if lines for line in [f"{visible(model.name)}:", *lines]]

    def notes(self) -> list[str]:
        count = len(self.columns[0]["reward"].by_prompt)
        notes = [f"Held-out prompts: {count:,}. Differences are from the first model."]
        if not self.has_unseen:
            notes.append("A model has trained on all of them, so there is no verdict. Give other rows as data.val.")
        elif self.trained:
            notes.append(f"Prompts that a model has trained on, and that are left out: {len(self.trained):,}.")
        for model in self.models:
            name = visible(model.name)
            if model.table.failures:
                notes.append(f"{model.table.failures:,} completions of {name} failed, and count as the worst.")
            if model.was_chosen_here:
                notes.append(f"{name} was chosen on these rows. For a verdict, give others as data.val.")
        return notes + self._ranking()

    def _ranking(self) -> list[str]:
        if len(self.models) < 3 or not self.has_unseen:
            return []
        best = max(zip(self.columns, self.models, strict=True), key=lambda pair: pair[0]["reward"].mean)[1]
        pairs = math.comb(len(self.models), 2)  # any of them might have come out on top
        found = ((model, gains(model.table, best.table, self.weights, pairs).get("reward")) for model in self.models)
        tied = [model.name for model, gain in found if model is not best and not (gain and gain.is_sure)]
        others = f"These cannot be told from it: {', '.join(tied)}." if tied else "It beats all others beyond noise."
        return [visible(f"The highest reward is that of {best.name}. {others}")]

    def __str__(self) -> str:
        lines = self.table()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        texts = []
        for name, *figures, verdict in lines:
            cells = [figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=False)]
            texts.append("  ".join([name.ljust(widths[0]), *cells, verdict]).rstrip())
        return "\n\n".join("\n".join(part) for part in (self.warnings(), texts, self.notes()) if part)

    def as_page(self, settings: Settings) -> str:
        first = self.models[0]
        before = self.columns[0]["reward"].by_prompt
        sections = []
        for model, columns in list(zip(self.models, self.columns, strict=True))[1:]:
            after = columns["reward"].by_prompt
            moves = {key: after[key] - before[key] for key in after if key in before}
            for outcome, sign in (("won", 1), ("lost", -1)):
                keys = sorted((key for key in moves if sign * moves[key] > 0), key=lambda key: -abs(moves[key]))
                shown = keys[:ROWS_EACH_WAY]
                rows = [(before[key], after[key], first.example(key), model.example(key)) for key in shown]
                sections.append({"name": model.name, "outcome": outcome, "count": len(keys), "rows": rows})
        content = {"table": self.table(), "warnings": self.warnings(), "notes": self.notes(), "sections": sections}
        return render_page("comparison.html", TITLE, settings, first=first.name, **content)
