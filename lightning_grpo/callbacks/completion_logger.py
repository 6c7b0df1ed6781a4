"""Shows what the model writes."""

import json
import math
from pathlib import Path
from typing import Any

import lightning as L

from lightning_grpo import files
from lightning_grpo.errors import require, require_choice, require_counts
from lightning_grpo.log import log
from lightning_grpo.module import GRPOModule
from lightning_grpo.plugin.loops import is_fitting
from lightning_grpo.plugin.prompts import preview
from lightning_grpo.records import Row
from lightning_grpo.reporting import report
from lightning_grpo.reporting.entries import (
    ROWS_ON_PAGE,
    Entry,
    Example,
    as_line,
    breakdown,
    entries_of,
    example_of,
    json_safe,
    log_table,
    print_group,
    thumbnails,
    worst_completion,
    worst_first,
)
from lightning_grpo.reporting.report import is_charted

GROUPS_IN_REPORT = 3  # of training


class CompletionLogger(L.Callback):
    """Appends every completion to `completions.jsonl`, shows a group now and then, and writes `report.html`.

    The report is written at each validation and at the end. A validation before training, or by itself, also gets a
    file of its own, such as `validation-step-0.json`.

    Args:
        dirpath: For the files; by default the Trainer's log folder.
        every_n_steps: How often a group is printed, and the batch sent to TensorBoard or W&B. Validation always is.
        terminal: Whether to print.
        max_characters: A longer text loses its middle in the terminal.
        by_column: A column of the held-out rows, by which the report breaks the scores down.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        every_n_steps: int = 10,
        terminal: bool = True,
        max_characters: int = 600,
        by_column: str | None = None,
    ) -> None:
        require_counts(every_n_steps=every_n_steps, max_characters=max_characters)
        self.dirpath = dirpath
        self.every_n_steps = every_n_steps
        self.terminal = terminal
        self.max_characters = max_characters
        self.history: list[dict[str, Any]] = []
        self.by_column = by_column
        self.early: dict[str, list[Example]] = {}  # under "train"
        self.late: dict[str, list[Example]] = {}
        self.folder: Path | None = None
        self._held_out: list[Entry] = []
        self._rows: dict[int, tuple[Row, list[Entry]]] = {}  # this rank's, in the validation under way
        self._failing: dict[str, Any] = {}  # for the report
        self._found_report = False  # in the folder, before this call of the Trainer

    def setup(self, trainer: L.Trainer, pl_module: GRPOModule, stage: str) -> None:
        require(isinstance(pl_module, GRPOModule), "Only GRPOModule writes completions. Remove CompletionLogger.")
        for role, rows in preview(trainer).items():
            if self.by_column is not None and role == "val":
                require_choice("by_column", self.by_column, list(rows[0].columns))
        self.folder = pl_module.results_folder(self.dirpath)
        self._found_report = (self.folder / "report.html").exists()
        if trainer.num_sanity_val_steps:  # in full, the sanity check is the score before training
            trainer.num_sanity_val_steps = math.inf

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: GRPOModule, *_: Any, **__: Any) -> None:
        self._step = trainer.global_step + 1

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: GRPOModule, *_: Any, **__: Any) -> None:
        stepped = trainer.global_step >= self._step
        due = stepped and (self._step == 1 or self._step % self.every_n_steps == 0)
        own = self._take(trainer, pl_module, "train", self._step, show=due)
        if own and trainer.is_global_zero:
            pairs = zip(own[:GROUPS_IN_REPORT], pl_module.groups, strict=False)
            self.late["train"] = [example_of(entries, thumbnails(group.prompt.row)) for entries, group in pairs]
            self.early.setdefault("train", self.late["train"])
        if stepped:
            self._record(pl_module, "train", self._step)

    def on_validation_start(self, trainer: L.Trainer, pl_module: GRPOModule) -> None:
        self._held_out = []
        self._rows = {}

    def on_validation_batch_end(
        self, trainer: L.Trainer, pl_module: GRPOModule, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        own = self._take(trainer, pl_module, "val", pl_module.steps_trained, show=batch_idx == 0)
        for entries, group in zip(own, pl_module.groups, strict=True):
            self._rows[pl_module.key_of(group.prompt.row)] = group.prompt.row, entries

    def on_validation_end(self, trainer: L.Trainer, pl_module: GRPOModule) -> None:
        self._record(pl_module, "val", step := pl_module.steps_trained)
        if self._held_out and self.folder:
            figures = {f"val/{name}": value for name, value in pl_module.logged.items()}
            whole = {"step": step, "checkpoint": trainer.ckpt_path, "metrics": figures, "completions": self._held_out}
            path = self.folder / f"validation-step-{step}.json"
            files.write_text(path, json.dumps(json_safe(whole), indent=1))
            log.info("The held-out figures and completions are in %s.", path)
        self._held_out = []
        self._find_failing(pl_module)
        self._write_report(trainer, pl_module)

    def _find_failing(self, module: GRPOModule) -> None:
        """Also writes those rows. All ranks must call it."""
        results = module.latest_results
        scores = {} if results.validation is None else results.validation.table.columns(results.weights, (), True)
        if "reward" not in scores or self.folder is None:
            return
        keys = worst_first(scores, results.weights)
        means = scores["reward"].by_prompt
        own: dict[int, dict[str, Any]] = {}
        for key, (row, entries) in self._rows.items():
            own[key] = {"line": as_line(row), "value": str(row.columns.get(self.by_column or ""))}
            if key in keys[:ROWS_ON_PAGE]:
                own[key]["shown"] = worst_completion(row, entries, means[key])
        self._rows = {}
        every = {key: found for part in module.ranks.gather(own) for key, found in part.items()}
        self._failing = {"worst": [every[key]["shown"] for key in keys[:ROWS_ON_PAGE]]}
        if self.by_column is not None:
            values = {key: found["value"] for key, found in every.items()}
            self._failing["breakdown"] = breakdown(self.by_column, values, scores)
        if module.ranks.rank == 0:
            files.write_text(self.folder / "failing.jsonl", "".join(every[key]["line"] for key in keys))

    def _record(self, module: GRPOModule, stage: str, step: int) -> None:
        values = {name: value for name, value in module.logged.items() if is_charted(name)}
        self.history.append({"stage": stage, "step": step, **values})

    def _take(self, trainer: L.Trainer, module: GRPOModule, stage: str, step: int, show: bool) -> list[list[Entry]]:
        """Writes and shows the latest batch's completions, and returns this rank's. All ranks must call it."""
        own = [entries_of(group, stage, step, module.scorer) for group in module.groups]
        groups = [group for some in module.ranks.gather(own) for group in some]
        if not (trainer.is_global_zero and groups and self.folder):
            return own
        entries = [entry for group in groups for entry in group]
        if trainer.sanity_checking or trainer.state.fn == "validate":
            self._held_out += entries
        if not trainer.sanity_checking:
            files.append(self.folder / "completions.jsonl", "".join(json.dumps(entry) + "\n" for entry in entries))
        if show:
            for logger in trainer.loggers:
                log_table(logger, entries)
            if self.terminal:  # a group with signal says more
                telling = next((group for group in groups if any(entry["advantage"] for entry in group)), groups[0])
                print_group(telling, self.max_characters)
        return own

    def _write_report(self, trainer: L.Trainer, module: GRPOModule) -> Path | None:
        if not (self.history and self.folder and trainer.is_global_zero and module.policy is not None):
            return None
        base = module.policy.network.base
        model = str(base.name_or_path or type(base).__name__)
        results = module.latest_results
        pairs = list(zip(self.early.get("train", ()), self.late.get("train", ()), strict=False))
        page = report.render(model, self.history, results.verdict(), results.settings, pairs=pairs, **self._failing)
        has_trained = is_fitting(trainer) or any(point["stage"] == "train" for point in self.history)
        is_another_runs = self._found_report and not has_trained
        path = self.folder / ("validation.html" if is_another_runs else "report.html")
        files.write_text(path, page)
        return path

    def teardown(self, trainer: L.Trainer, pl_module: GRPOModule, stage: str) -> None:
        path = self._write_report(trainer, pl_module)
        if path is not None:
            log.info("The report is in %s.", path)

    def on_exception(self, trainer: L.Trainer, pl_module: GRPOModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, trainer.state.fn or "fit")

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "early": self.early, "late": self.late}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]
        self.early = state_dict["early"]
        self.late = state_dict["late"]
