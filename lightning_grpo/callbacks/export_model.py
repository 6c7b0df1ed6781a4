"""Writes the trained model for plain transformers or peft."""

import json
from functools import partial
from pathlib import Path
from typing import Any, Literal

import lightning as L
import torch

from lightning_grpo import files
from lightning_grpo.checkpoint import folders, old_formats
from lightning_grpo.errors import require, require_choice, require_counts
from lightning_grpo.log import log
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.plugin.loops import is_fitting, prompt_data, ranks_of, validates_all_rows
from lightning_grpo.plugin.models import check_merge
from lightning_grpo.plugin.ownership import Locks, on_first_rank
from lightning_grpo.plugin.training_module import TrainingModule
from lightning_grpo.reporting.results import MOST_UNSCORED, Validation
from lightning_grpo.reporting.scores import STDERR

_RECORD = "best.json"
_SETTING = "ExportModel's dirpath"


def _describe_best(best: dict[str, Any], first: Validation | None, sign: int) -> str:
    """It gives no verdict: the best of many validations is partly the luckiest."""
    score = "of step {step} with {monitor} {value:.4g}".format(**best)
    score += f" ± {best['stderr']:.2g}" if "stderr" in best else ""
    at_first = first and first.step < best["step"] and first.values.get(best["monitor"].removeprefix("val/"))
    if first is not None and isinstance(at_first, float) and sign * at_first >= sign * best["value"]:
        return f"No step beat step {first.step}. The best of the later models, {score},"
    return f"The best model, {score} on the rows that chose it,"


class ExportModel(L.Callback):
    """Calls `save_pretrained` when training ends, or whenever a held-out value is at its best.

    Args:
        dirpath: The folder; by default `export` in the Trainer's log folder.
        merge: Fold the adapter into a copy of the base model.
        dtype: Of the weights written. In half precision a small update may round away.
        every_n_steps: Also export this often, into a `step-N` folder inside.
        monitor: A held-out value, such as "val/reward". The folder then holds the step at which that was best.
        mode: Whether the best is its "max" or its "min".
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        merge: bool = False,
        dtype: Literal["float32", "bfloat16", "float16"] = "float32",
        every_n_steps: int | None = None,
        monitor: str | None = None,
        mode: Literal["max", "min"] = "max",
    ) -> None:
        require_counts(every_n_steps=every_n_steps)
        require_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
        require_choice("mode", mode, ("max", "min"))
        require(monitor is None or monitor.startswith("val/"), f"monitor={monitor!r} must begin with val/.")
        self.dirpath = dirpath
        self.merge = merge
        self.dtype = dtype
        self.every_n_steps = every_n_steps
        self.monitor = monitor
        self.mode = mode
        self._sign = 1 if mode == "max" else -1
        self.best: dict[str, Any] | None = None  # as `best.json` has it
        self.folder = Path(dirpath or "export").expanduser()  # `setup` settles it
        self._locks = Locks()

    @property
    def state_key(self) -> str:
        return f"ExportModel({self.dirpath})"

    def setup(self, trainer: L.Trainer, pl_module: TrainingModule, stage: str) -> None:
        if stage != "fit":
            return
        if self.monitor is not None:
            data = prompt_data(trainer)
            has_rows = data is None or "val" in data.feeds
            validates = has_rows and trainer.limit_val_batches != 0
            require(validates, f"ExportModel watches {self.monitor}, but nothing is validated. Set val or val_size.")
        self.folder = pl_module.results_folder() / "export" if self.dirpath is None else Path(self.dirpath).expanduser()
        self.folder = on_first_rank(ranks_of(trainer), partial(self._own_folder, pl_module))
        self._locks.take(ranks_of(trainer), self.folder, "export", _SETTING)

    def _own_folder(self, module: TrainingModule) -> Path:
        """The one with the run's best so far, unless this is a branch under another root. It refuses another's."""
        own = self.folder
        header = module.resumed.header
        if header is not None and self.monitor and (state := module.resumed.callbacks.get(self.state_key)):
            saved = Path(state["folder"])
            if saved.absolute().parent.parent == own.absolute().parent.parent:
                old_formats.mark_export(saved, header)
                own = saved if folders.export_owner(saved) == module.run_id else own
        for folder in [own, *(sorted(own.glob("step-*")) if self.every_n_steps else ())]:
            folders.check_writable(folder, _SETTING)
            if header is not None:
                old_formats.mark_export(folder, header)
            refusal = folders.refusal(folder, module.run_id)
            require(refusal is None, str(refusal))
        return own

    def on_fit_start(self, trainer: L.Trainer, pl_module: TrainingModule) -> None:
        if self.merge:
            check_merge(pl_module.model, pl_module.ranks)

    def on_train_start(self, trainer: L.Trainer, pl_module: TrainingModule) -> None:
        """A resume makes up for an export of its step that was cut short."""
        self._last_step = step = trainer.global_step
        self.best = on_first_rank(pl_module.ranks, self._read_record)
        if (periodic := self._periodic_folder(step)) is not None:
            is_whole = on_first_rank(pl_module.ranks, lambda: folders.exported_step(periodic) == step)
            if not is_whole:
                self._export(pl_module, periodic)
        validation = pl_module.latest_results.validation
        if step and validation is not None and validation.step == step:
            self._export_if_best(pl_module, validation)

    def _read_record(self) -> dict[str, Any] | None:
        """The folder has the last word: a killed run may have exported after its last checkpoint."""
        record = self.folder / _RECORD
        if not folders.model_files(self.folder):  # its model has been taken away
            files.remove(record)
        best = files.read_json(record)
        return best if best and best["monitor"] == self.monitor else None

    def _periodic_folder(self, step: int) -> Path | None:
        is_due = self.every_n_steps and step > 0 and step % self.every_n_steps == 0
        return self.folder / f"step-{step}" if is_due else None

    def _export(self, module: TrainingModule, folder: Path) -> None:
        module.save_pretrained(folder, self.merge, getattr(torch, self.dtype))

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: TrainingModule, *_: Any, **__: Any) -> None:
        step = trainer.global_step
        if step != self._last_step and (periodic := self._periodic_folder(step)) is not None:
            self._export(pl_module, periodic)
        self._last_step = step

    def on_validation_end(self, trainer: L.Trainer, pl_module: TrainingModule) -> None:
        validation = pl_module.latest_results.validation
        if self.monitor is None or validation is None or not (is_fitting(trainer) and validates_all_rows(trainer)):
            return
        if not validation.has_gaps:  # so a name that is missing is misspelt
            require_choice("ExportModel's monitor", self.monitor, [f"val/{name}" for name in pl_module.logged])
        if not trainer.sanity_checking:
            self._export_if_best(pl_module, validation)

    def _export_if_best(self, module: TrainingModule, validation: Validation) -> None:
        if self.monitor is None:
            return
        name = self.monitor.removeprefix("val/")
        scored = validation.coverage(name)
        scored_at_best = self.best.get("scored", scored) if self.best else scored
        flaw = validation.flaw(name)
        if flaw is None and scored < (1 - MOST_UNSCORED) * scored_at_best:
            flaw = f"only {scored} completions have a score, and {scored_at_best} had one at the best step"
        if flaw is not None:
            if module.ranks.rank == 0:
                log.warning("The validation of step %d is passed over for the best model: %s.", validation.step, flaw)
            return
        value = validation.values[name]
        sign = self._sign
        best_is_thin = scored_at_best < (1 - MOST_UNSCORED) * scored
        if self.best is None or best_is_thin or not sign * value <= sign * self.best["value"]:  # an old one may be NaN
            best = {"monitor": self.monitor, "value": value, "step": validation.step, "scored": scored}
            if name + STDERR in validation.values:
                best["stderr"] = validation.values[name + STDERR]
            with shadow(module.latest_results, is_chosen=True):
                self._export(module, self.folder)
            self.best = best
            if module.ranks.rank == 0:
                files.write_text(self.folder / _RECORD, json.dumps(best))

    def on_train_end(self, trainer: L.Trainer, pl_module: TrainingModule) -> None:
        what = f"The model of step {trainer.global_step}"
        if self.best is None:
            self._export(pl_module, self.folder)
            what += ", which no usable validation came before," if self.monitor else ""
        else:
            what = _describe_best(self.best, pl_module.latest_results.first_validation, self._sign)
        if trainer.is_global_zero:
            if self.best is None:
                files.remove(self.folder / _RECORD)
            log.info("%s is in %s.", what, self.folder)

    def teardown(self, trainer: L.Trainer, pl_module: TrainingModule, stage: str) -> None:
        self._locks.release()

    def on_exception(self, trainer: L.Trainer, pl_module: TrainingModule, exception: BaseException) -> None:
        self._locks.release()

    def state_dict(self) -> dict[str, Any]:
        """A resumed run logs into a new folder, and must still compare with the best so far."""
        is_settled = self.monitor and self.dirpath is None and self.folder != Path("export")
        return {"folder": str(self.folder)} if is_settled else {}
