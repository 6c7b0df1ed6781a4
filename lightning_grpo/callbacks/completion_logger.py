"""Shows what the model writes."""

import json
import math
from pathlib import Path
from typing import Any

import lightning as L

from lightning_grpo import files
from lightning_grpo.errors import require, require_counts
from lightning_grpo.log import log
from lightning_grpo.module import GRPOModule
from lightning_grpo.plugin.ownership import results_folder
from lightning_grpo.reporting import report, tables
from lightning_grpo.reporting.charts import is_charted
from lightning_grpo.reporting.entries import Entry, entries_of, json_safe, thumbnails

GROUPS_IN_REPORT = 3
COMPLETIONS_IN_REPORT = 8


class CompletionLogger(L.Callback):
    """Appends every completion to `completions.jsonl`, shows a group now and then, and writes `report.html` at the end.

    A validation before training, or by itself, also gets a file of its own, such as `validation-step-0.json`.

    Args:
        dirpath: For the files; by default the Trainer's log folder.
        every_n_steps: How often a group is printed, and the batch sent to TensorBoard or W&B. Validation always is.
        terminal: Whether to print.
        max_characters: A longer text loses its middle in the terminal.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        every_n_steps: int = 10,
        terminal: bool = True,
        max_characters: int = 600,
    ) -> None:
        require_counts(every_n_steps=every_n_steps, max_characters=max_characters)
        self.dirpath = dirpath
        self.every_n_steps = every_n_steps
        self.terminal = terminal
        self.max_characters = max_characters
        self.history: list[dict[str, Any]] = []
        self.early: dict[str, list[Any]] = {}
        self.late: dict[str, list[Any]] = {}
        self.folder: Path | None = None
        self._held_out: list[Entry] = []

    def setup(self, trainer: L.Trainer, pl_module: GRPOModule, stage: str) -> None:
        require(isinstance(pl_module, GRPOModule), "Only GRPOModule writes completions. Remove CompletionLogger.")
        self.folder = results_folder(trainer, pl_module.job, bool(pl_module.began_unmarked), self.dirpath)
        if trainer.num_sanity_val_steps:  # in full, the sanity check is the score before training
            trainer.num_sanity_val_steps = math.inf

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: GRPOModule, *_: Any, **__: Any) -> None:
        self._step = trainer.global_step + 1

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: GRPOModule, *_: Any, **__: Any) -> None:
        stepped = trainer.global_step >= self._step
        due = stepped and (self._step == 1 or self._step % self.every_n_steps == 0)
        self._take(trainer, pl_module, "train", self._step, show=due, keep=True)
        if stepped:
            self._record(pl_module, "train", self._step)

    def on_validation_start(self, trainer: L.Trainer, pl_module: GRPOModule) -> None:
        self._held_out = []

    def on_validation_batch_end(
        self, trainer: L.Trainer, pl_module: GRPOModule, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        first = batch_idx == 0
        self._take(trainer, pl_module, "val", pl_module.steps_trained, show=first, keep=first)

    def on_validation_end(self, trainer: L.Trainer, pl_module: GRPOModule) -> None:
        self._record(pl_module, "val", step := pl_module.steps_trained)
        if self._held_out and self.folder:
            figures = {f"val/{name}": value for name, value in pl_module.logged.items()}
            whole = {"step": step, "checkpoint": trainer.ckpt_path, "metrics": figures, "completions": self._held_out}
            with files.replacing(path := self.folder / f"validation-step-{step}.json") as draft:
                draft.write_text(json.dumps(json_safe(whole), indent=1))
            log.info("The held-out figures and completions are in %s.", path)
        self._held_out = []

    def _record(self, module: GRPOModule, stage: str, step: int) -> None:
        values = {name: value for name, value in module.logged.items() if is_charted(name)}
        self.history.append({"stage": stage, "step": step, **values})

    def _take(self, trainer: L.Trainer, module: GRPOModule, stage: str, step: int, show: bool, keep: bool) -> None:
        """Writes and shows the latest batch's completions. All ranks must call it."""
        columns = dict.fromkeys(name for function in module.scorer.functions for name in function.columns)
        own = [entries_of(group, stage, step, columns) for group in module.groups]
        groups = [group for some in module.ranks.gather(own) for group in some]
        if not (trainer.is_global_zero and groups and self.folder):
            return
        entries = [entry for group in groups for entry in group]
        if trainer.sanity_checking or trainer.state.fn == "validate":
            self._held_out += entries
        if not trainer.sanity_checking:
            files.append(self.folder / "completions.jsonl", "".join(json.dumps(entry) + "\n" for entry in entries))
        if keep and own:
            pairs = zip(own[:GROUPS_IN_REPORT], module.groups, strict=False)
            self.late[stage] = [{"entries": e[:COMPLETIONS_IN_REPORT], "images": thumbnails(g)} for e, g in pairs]
            self.early.setdefault(stage, self.late[stage])
        if show:
            for logger in trainer.loggers:
                tables.log_table(logger, entries)
            if self.terminal:  # a group with signal says more
                telling = next((group for group in groups if any(entry["advantage"] for entry in group)), groups[0])
                tables.print_group(telling, self.max_characters)

    def teardown(self, trainer: L.Trainer, pl_module: GRPOModule, stage: str) -> None:
        if self.history and self.folder and trainer.is_global_zero and pl_module.policy is not None:
            base = pl_module.policy.network.base
            page = report.render(str(base.name_or_path or type(base).__name__), self.history, self.early, self.late)
            path = self.folder / "report.html"
            if stage != "fit" and path.exists() and not any(point["stage"] == "train" for point in self.history):
                path = self.folder / "validation.html"  # the report there is another run's
            with files.replacing(path) as draft:
                draft.write_text(page, encoding="utf-8")
            log.info("The report is in %s.", path)

    def on_exception(self, trainer: L.Trainer, pl_module: GRPOModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, trainer.state.fn or "fit")

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "early": self.early, "late": self.late}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]
        self.early = state_dict["early"]
        self.late = state_dict["late"]
