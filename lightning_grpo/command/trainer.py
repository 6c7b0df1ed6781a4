"""`make_trainer`: a Trainer that keeps a run in one folder, and goes on in it."""

import copy
import csv
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_grpo.callbacks import CompletionLogger, DtypeAlignment, ExportModel, MemoryAutotune
from lightning_grpo.checkpoint import folders
from lightning_grpo.checkpoint.format import header, plain
from lightning_grpo.checkpoint.values import digest
from lightning_grpo.command import warm_start
from lightning_grpo.command.last import last_checkpoints, record_finish, save_beside, starting_model, why_finished
from lightning_grpo.command.warm_start import WarmStart
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import require
from lightning_grpo.log import log
from lightning_grpo.module import GRPOModule
from lightning_grpo.plugin.callback import GRPOCallback
from lightning_grpo.plugin.checkpoint_io import read_ahead
from lightning_grpo.plugin.last_checkpoint import RecentCheckpoint
from lightning_grpo.plugin.loops import all_callbacks, callbacks_of, checkpointers, prompt_data
from lightning_grpo.plugin.ownership import Locks
from lightning_grpo.plugin.sizing import Sizing
from lightning_grpo.plugin.trainers import as_list, precision_for, quiet_trainer
from lightning_grpo.plugin.training_module import TrainingModule, setting
from lightning_grpo.reporting.settings import data_settings

# A step is a whole rollout. The sanity check, in full, is the held-out score before training.
TRAINER_DEFAULTS: dict[str, Any] = {
    "log_every_n_steps": 1,
    "num_sanity_val_steps": -1,
    "enable_model_summary": False,
    "gradient_clip_val": 1.0,
}
# These shape the weights, so a checkpoint holds them, and a resumed run keeps its own.
_DEFAULTS = {"gradient_clip_val": 1.0, "max_epochs": 1, "autotune": True}
_LIMITS = ("trainer.max_steps", "trainer.max_epochs", "trainer.max_time")
_NO_SETTINGS = (
    "config",
    "ckpt_path",
    "name",
    "weights_only",
    "trainer.enable_progress_bar",
    "trainer.default_root_dir",
)


@dataclass(frozen=True)
class RunOptions:
    """What stands at the top of a YAML, beside `model`, `data` and `trainer`.

    Args:
        name: The run's folder is lightning_logs/NAME, and the same command goes on in it.
        start_from: A run's folder, a checkpoint or an export, from whose trained weights a new run starts.
        warm_start: Train on worked examples before GRPO.
        export: Write the trained model: true, false, or ExportModel's arguments.
        report: Write the report and the completions: true, false, or CompletionLogger's arguments.
        autotune: Add MemoryAutotune. By default a new run has it.
    """

    name: str | None = None
    start_from: str | None = None
    warm_start: WarmStart | None = None
    export: bool | ExportModel = True
    report: bool | CompletionLogger = True
    autotune: bool | None = None


def _flat(settings: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(settings, Mapping):
        yield name, settings
        return
    for key, value in settings.items():
        yield from _flat(value, name if key == "init_args" else f"{name}.{key}".lstrip("."))


def _keep_rows(logger: CSVLogger, step: int) -> None:
    """A CSVLogger deletes the file that it finds."""
    path = Path(logger.log_dir, "metrics.csv")
    rows = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
    with warnings.catch_warnings(action="ignore"):
        logger.experiment.metrics += [row for row in rows if float(row["step"]) <= step]
    logger.experiment.save()


class _SetUp(L.Callback):
    """Marks a named folder. In a new run, whose prompts no checkpoint will change, it refuses bad rows early."""

    def setup(self, trainer: "RunTrainer", pl_module: TrainingModule, stage: str) -> None:  # type: ignore[override]
        data = prompt_data(trainer)
        if data is not None and stage == "fit" and pl_module.resumed.header is None:
            data.check(training=True)
        if isinstance(trainer, RunTrainer) and trainer.folder is not None:
            pl_module.results_folder()


class RunTrainer(L.Trainer):
    """`make_trainer` documents it."""

    def __init__(self, options: RunOptions, arguments: dict[str, Any]) -> None:
        self.options = options
        self.folder: Path | None = None  # the run's, where it is not the next numbered one
        self.command_settings: dict[str, Any] | None = None  # all that a YAML and its flags say
        self._given: dict[str, Any] = arguments | {"precision": precision_for(arguments)}
        # A strategy or a plugin serves one Trainer, so the others get copies of them as they are now.
        self._unused = copy.deepcopy({name: self._given[name] for name in ("strategy", "plugins") if name in arguments})
        own: dict[str, Any] = {"callbacks": [*as_list(arguments.get("callbacks")), _SetUp()]}
        super().__init__(**TRAINER_DEFAULTS | self._given | own)
        if options.name is not None:
            is_name = options.name == Path(options.name).name and options.name not in ("", "..")
            require(is_name, f"name={options.name!r} must be one folder's name. For a path, set default_root_dir.")
            self._named_folder = Path(self.default_root_dir, "lightning_logs", options.name)
            for callback in checkpointers(self):
                callback.dirpath = callback.dirpath or os.path.realpath(self._named_folder / "checkpoints")

    @property
    def log_dir(self) -> str | None:
        return super().log_dir if self.folder is None else str(self.folder)

    def say(self, message: str) -> None:
        if self.is_global_zero:
            log.info(message)

    # Other Trainers on the same devices

    def arguments(self) -> dict[str, Any]:
        """With only those callbacks that take part in a step, since any other may write or upload."""
        self._add_callbacks(self.options.autotune is not False, report=False, export=False)
        kept = [*callbacks_of(self, GRPOCallback), *callbacks_of(self, GradientAccumulationScheduler)]
        return TRAINER_DEFAULTS | self._given | copy.deepcopy(self._unused | {"callbacks": kept})

    def quiet(self, *callbacks: L.Callback, **changes: Any) -> L.Trainer:
        """A Trainer that keeps nothing."""
        arguments = self.arguments()
        arguments["callbacks"] += [*callbacks, _SetUp()]
        return quiet_trainer(**arguments | changes)

    # Lightning's entry points

    def fit(  # type: ignore[override]
        self,
        model: TrainingModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        weights_only: bool | None = None,
    ) -> None:
        data = train_dataloaders if isinstance(train_dataloaders, L.LightningDataModule) else datamodule
        wants_last = ckpt_path == "last" or (ckpt_path is None and self.options.name is not None)
        self.name_start(model)
        if wants_last:
            ckpt_path = self.find_last(model, data, weights_only)
        else:
            ckpt_path = model.after_requeue(self, data, ckpt_path, weights_only)
        checkpoint = None if ckpt_path in ("best", "hpc") else read_ahead(self, ckpt_path, weights_only)
        record = self._apply_defaults(model, checkpoint)
        earlier_settings = record.get("settings", {})
        record["settings"] = self._settings(model, data)
        self.start_from(model, checkpoint)
        if wants_last and checkpoint is not None:
            if self._is_finished(model, ckpt_path, checkpoint, self._changes(earlier_settings, record["settings"])):
                return
            save_beside(self, ckpt_path)
        self._check_log_folders()
        is_warming = checkpoint is not None and header(checkpoint)["stage"] != model.stage
        if self.has_warm_start and (is_warming or (ckpt_path is None and not model.steps_trained)):
            record["warm_start"] = self.warm_up(model, data, ckpt_path, weights_only)
            ckpt_path = checkpoint = None
        if wants_last:
            self._settle(model, ckpt_path, checkpoint)
        if ckpt_path is not None:
            self.say(f"Going on from {ckpt_path}.")
        del checkpoint  # it keeps the file open
        callbacks = all_callbacks(self)
        callbacks[:] = [callback for callback in callbacks if not isinstance(callback, RecentCheckpoint)]
        callbacks.insert(0, RecentCheckpoint(record, wants_last))
        super().fit(model, train_dataloaders, val_dataloaders, datamodule, ckpt_path, weights_only)
        for callback in checkpointers(self)[:1]:
            last = model.latest_results.checkpoint = callback.last_model_path
            if self.is_global_zero and last and "://" not in last:
                record_finish(self, Path(last))

    def validate(  # type: ignore[override]
        self, model: TrainingModule, dataloaders: Any = None, ckpt_path: Any = None, **arguments: Any
    ) -> Any:
        data = dataloaders if isinstance(dataloaders, L.LightningDataModule) else arguments.get("datamodule")
        self.name_start(model)
        if ckpt_path == "last":
            ckpt_path = self.find_last(model, data, arguments.get("weights_only"))
            require(ckpt_path is not None, "This job has no checkpoint here. Name one, or drop --ckpt_path.")
        if self.options.start_from is not None:
            self.start_from(model, read_ahead(self, ckpt_path, arguments.get("weights_only")))
        self._check_log_folders()
        report = isinstance(model, GRPOModule) and (self.options.report or True)
        self._add_callbacks(self.options.autotune is not False, report, export=False)
        return super().validate(model, dataloaders, ckpt_path, **arguments)

    # Where a run starts

    @property
    def has_warm_start(self) -> bool:
        """Weights that a run starts from have had theirs."""
        return self.options.warm_start is not None and self.options.start_from is None

    def name_start(self, module: TrainingModule) -> None:
        """What comes before a run is part of its job."""
        if self.options.start_from is not None:
            module.start_paths = [f"start_from: {os.path.realpath(self.options.start_from)}"]
        elif self.options.warm_start is not None:
            module.start_paths = self.options.warm_start.paths()

    def start_from(self, module: TrainingModule, checkpoint: Mapping[str, Any] | None) -> None:
        if self.options.start_from is None or module.has_started_from:
            return
        is_new = module.policy is None
        require(is_new, "start_from replaces the model, and this module has loaded its own. Make a new one.")
        if checkpoint is None:
            shared = Path(self.default_root_dir, warm_start.FOLDER)
            module.start_from(starting_model(self.options.start_from, module.source, shared))
        else:
            module.start_from(header(checkpoint)["source"]["model"])

    def warm_up(self, module: TrainingModule, data: Any, ckpt_path: Any, weights_only: bool | None) -> str:
        """Trains the warm start, or loads an equal one, and returns its checkpoint."""
        is_usual = isinstance(module, GRPOModule) and isinstance(data, PromptDataModule)
        require(is_usual, "warm_start needs a GRPOModule and a PromptDataModule. Without them, fit an SFTModule first.")
        assert self.options.warm_start is not None and isinstance(module, GRPOModule)
        stage = warm_start.WarmStage(self.options.warm_start, module, data, self, self.arguments, self.say)
        return stage.run(ckpt_path, weights_only)

    def find_last(self, module: TrainingModule, data: Any, weights_only: bool | None = None) -> Path | None:
        """The named run's newest checkpoint, or without a name this job's."""
        found = last_checkpoints(self, module.job_on(data), weights_only)
        if self.options.name is not None:
            folder = self._named_folder
            for path, saved, differences in found:
                if saved["run"] == folders.results_owner(folder) or path.resolve().is_relative_to(folder.resolve()):
                    way_out = "Give this one another name, and start_from for that one's weights."
                    other = f"{folder} holds a run with a different {' and '.join(differences)}."
                    require(not differences, f"{other} {way_out}")
                    return path
            return None
        others = []
        for path, _, differences in found:
            if not differences:
                return path
            others.append(f"{path} is of another job, with a different {' and '.join(differences)}, and is left alone.")
        if others:
            self.say(f"{others[0]} To go on from it, name it as ckpt_path.")
        return None

    # Going on

    def _settings(self, module: TrainingModule, data: Any) -> dict[str, dict[str, str]]:
        """A digest of each setting. Python's and the command's have other forms, so they are kept apart."""
        form, settings = "command", self.command_settings
        if settings is None:
            trainer = {name: value for name, value in self._given.items() if isinstance(value, int | float | str)}
            warm_start = self.options.warm_start and vars(self.options.warm_start) | {"train": None}
            model = module.given_settings | {"optimizer": module.optimizer_settings}
            form = "python"
            settings = dict(model=model, data=data_settings(data, True), trainer=trainer, warm_start=warm_start)
        digests = {name: digest(plain(value))[:8] for name, value in _flat(settings) if value is not None}
        return {form: {name: value for name, value in digests.items() if name not in _NO_SETTINGS}}

    @staticmethod
    def _changes(earlier: dict[str, dict[str, str]], now: dict[str, dict[str, str]]) -> list[str]:
        pairs = [earlier[form].items() ^ now[form].items() for form in now.keys() & earlier.keys()]
        return sorted({name for changed in pairs for name, _ in changed})

    def _is_finished(
        self, module: TrainingModule, last: Path, checkpoint: Mapping[str, Any], changes: list[str]
    ) -> bool:
        """A run that goes on with other settings keeps its checkpoint from before them."""
        step = checkpoint["global_step"]
        reason = why_finished(self, last, checkpoint)
        if reason is None:
            changes = [name for name in changes if name not in _LIMITS]
            kept = last.with_name(f"before-change-at-step-{step}.ckpt")
            if changes and self.is_global_zero and not kept.exists():
                (shutil.copytree if last.is_dir() else shutil.copyfile)(last, kept)
                log.info("These settings have changed: %s. The run until now is kept in %s.", ", ".join(changes), kept)
            return False
        require(
            not changes,
            f"The run in {last} is finished, and had other settings: {', '.join(changes)}. For a new run, give it "
            f"another name, as with --name. As for that one, {reason}.",
        )
        self.say(f"The run in {last} is finished, so nothing is changed: {reason}.")
        module.latest_results.checkpoint = str(last)
        if self.command_settings is None and module.steps_trained != step:  # a program goes on to use the model
            module.load_weights(last)
        return True

    def _settle(self, module: TrainingModule, last: Path | None, checkpoint: Mapping[str, Any] | None) -> None:
        """Sends the logs and the results to the run's folder."""
        loggers = [logger for logger in self.loggers if isinstance(logger, CSVLogger | TensorBoardLogger)]
        if self.options.name is not None:
            self.folder = self._named_folder
        elif last is not None and checkpoint is not None and loggers:
            numbered = sorted(Path(loggers[0].root_dir).glob("*"))
            own = [folder for folder in numbered if folders.results_owner(folder) == header(checkpoint)["run"]]
            holding = [folder for folder in numbered if last.resolve().is_relative_to(folder.resolve())]
            self.folder = next(iter(holding + own), None)
        if self.folder is None:
            return
        if checkpoint is None:  # a run that failed before it saved leaves its folder to the next
            is_free = not folders.model_files(self.folder / "export")
            require(is_free, f"{self.folder} holds a model, but no checkpoint to go on from. Give another name.")
            module.run_id = folders.results_owner(self.folder) or module.run_id
        for logger in loggers:
            if not isinstance(logger._version, str):
                logger._version = self.folder.name
        if not self.is_global_zero:
            return
        probe = Locks()  # for a live run, before a logger touches its files
        probe.take(Ranks(), self.folder / "checkpoints", "checkpoints", "name")
        probe.release()
        if checkpoint is not None and folders.results_owner(self.folder) is None:
            folders.mark_results(self.folder, header(checkpoint)["run"], module.job.digest)
        for logger in loggers:
            if isinstance(logger, CSVLogger):
                _keep_rows(logger, -1 if checkpoint is None else checkpoint["global_step"])

    # Defaults

    def _apply_defaults(self, module: TrainingModule, checkpoint: Mapping[str, Any] | None) -> dict[str, Any]:
        """Returns what each checkpoint is to record of them."""
        record = {} if checkpoint is None else dict(header(checkpoint)["command"])
        defaults = record["defaults"] = _DEFAULTS | record.get("defaults", {})
        self.gradient_clip_val = self._given.get("gradient_clip_val", defaults["gradient_clip_val"])
        if self.max_steps == -1 and self.max_epochs is None and self._given.get("max_time") is None:
            self.fit_loop.max_epochs = defaults["max_epochs"]
        options = self.options
        keeps_results = not self.fast_dev_run  # type: ignore[attr-defined]
        autotune = defaults["autotune"] if options.autotune is None else options.autotune
        report = keeps_results and isinstance(module, GRPOModule) and options.report
        self._add_callbacks(autotune, report, keeps_results and options.export)
        return record

    def _add_callbacks(self, autotune: bool, report: bool | CompletionLogger, export: bool | ExportModel) -> None:
        """`True` adds a callback only if the Trainer has none of its kind."""
        callbacks = all_callbacks(self)
        wanted = [
            (self.precision == "16-mixed", DtypeAlignment, DtypeAlignment()),
            (autotune, Sizing, MemoryAutotune()),
            (report, CompletionLogger, CompletionLogger(terminal=False)),
            (export, ExportModel, ExportModel()),
        ]
        for given, kind, default in wanted:
            if given is True and not callbacks_of(self, kind):
                callbacks.append(default)
            elif isinstance(given, L.Callback) and given not in callbacks:
                callbacks.append(given)

    def _check_log_folders(self) -> None:
        """A logger makes its folder before any hook of ours runs."""
        for logger in self.loggers:
            if logger.save_dir and "://" not in str(logger.save_dir):
                folders.check_writable(Path(logger.save_dir, logger.name or ""), "the Trainer's default_root_dir")


def make_trainer(**arguments: Any) -> RunTrainer:
    """A Trainer with the command's defaults: it validates, clips, fits the memory, saves, reports and exports.

    It takes any argument of Lightning's Trainer, and those of `RunOptions`, with a dict in the place of an object.
    """
    options = {field.name: arguments.pop(field.name) for field in fields(RunOptions) if field.name in arguments}
    for name, kind in (("warm_start", WarmStart), ("export", ExportModel), ("report", CompletionLogger)):
        if isinstance(options.get(name), dict):
            options[name] = setting(kind, options[name])
    return RunTrainer(RunOptions(**options), arguments)
