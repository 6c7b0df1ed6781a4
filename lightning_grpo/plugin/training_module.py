"""The one class under both modules: loading, the hooks that they share, checkpoints and export."""

import copy
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import lightning as L
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_grpo.checkpoint import defaults, folders, storage
from lightning_grpo.checkpoint import format as checkpoints
from lightning_grpo.checkpoint.folders import read_prompts, write_prompts
from lightning_grpo.checkpoint.job import Job
from lightning_grpo.checkpoint.values import digest
from lightning_grpo.data.keys import decode_keys, encode_keys, key_of
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.data.rows import RowMaker
from lightning_grpo.distributed import Ranks
from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.errors import require, require_counts
from lightning_grpo.log import log
from lightning_grpo.model import origin
from lightning_grpo.model.dtypes import Precision
from lightning_grpo.model.export import export
from lightning_grpo.model.loading import ModelSource, elsewhere, is_adapter, load_processor, lora_config
from lightning_grpo.model.origin import has_edited_weights, was_resized
from lightning_grpo.ops import compiling
from lightning_grpo.plugin import checkpoint_io, loops, ownership, progress, prompts
from lightning_grpo.plugin.checkpoint_io import guard_checkpoints
from lightning_grpo.plugin.last_checkpoint import RecentCheckpoint
from lightning_grpo.plugin.models import build_policy
from lightning_grpo.plugin.optimization import Optimization
from lightning_grpo.plugin.progress import replace_default_bar
from lightning_grpo.plugin.sizing import Sizing
from lightning_grpo.plugin.trainer_call import TrainerCall
from lightning_grpo.plugin.trainers import FailureWatch, check_strategy
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import Row
from lightning_grpo.reporting.model_card import may_write_card, render_card
from lightning_grpo.reporting.results import Results, Validation
from lightning_grpo.reporting.scores import ScoreTable
from lightning_grpo.reporting.settings import described, log_settings, settings_of
from lightning_grpo.rollout.base import Sampling
from lightning_grpo.settings import Memory, Paths, Sizes

R = TypeVar("R", bound=TrainerCall)
T = TypeVar("T")


def setting(kind: Callable[..., T], given: T | dict[str, Any] | None) -> T:
    """A settings object, from itself, from a dict of its arguments, or by default."""
    if given is None:
        return kind()
    return kind(**given) if isinstance(given, dict) else given


def _new_run_id() -> str:
    return uuid.uuid4().hex[:12]


class TrainingModule(L.LightningModule, Generic[R]):
    """`given` are a subclass's arguments, which `GRPOModule` documents. It makes its run in `setup`."""

    stage: ClassVar[str]
    headline: ClassVar[dict[str, str]]  # the metrics on the progress bar, with their labels. The first is the aim.
    episodes: Episodes | None = None
    sampling = Sampling()
    _run: R

    def __init__(self, given: dict[str, Any]) -> None:
        super().__init__()
        require_counts(micro_batch_tokens=given["micro_batch_tokens"])
        model = given["model"]
        lora = given["lora"]
        takes_options = isinstance(model, str | PathLike) or not given["model_kwargs"]
        require(takes_options, "model_kwargs go to from_pretrained, but this model is loaded. Drop them.")
        self._has_default_targets = defaults.names_no_targets(lora)
        if self._has_default_targets:
            lora = lora | {"target_modules": "all-linear"}
        self.source = ModelSource(model, given["model_kwargs"] or {}, lora_config(lora), given["train_vision"])
        self.processor = given["processor"]
        self.learning_rate = given["learning_rate"]
        self.paths = setting(Paths, given["paths"])
        self.job = self._named_job = Job.of(self.source, [], [])
        self.start_paths: list[str] = []  # of a warm start or of `start_from`, which are part of the job
        self.has_started_from = False
        self.given_settings = described(given)
        self.strict_loading = False  # `on_load_checkpoint` checks the weights, with a better message
        self._optimization = Optimization.of(given)
        memory = asdict(setting(Memory, given["memory"]))
        self._first_sizes = Sizes().pinned(micro_batch_tokens=given["micro_batch_tokens"], **memory)
        self._processor_name = str(self.processor) if isinstance(self.processor, str | PathLike) else None
        self._prompt_settings: dict[str, Any] = {}  # of the latest data, for `generate`
        self._forget_run()

    def _forget_run(self) -> None:
        self.policy: Policy | None = None
        self.ranks = Ranks()
        self.latest_results = Results()
        self.run_id = _new_run_id()  # a run replaces only what was written under its id
        self.instance_id = uuid.uuid4()  # a data module goes on where it stopped if this is the same
        self.resumed = defaults.Resumed()
        self.non_finite_steps = 0
        self.moves_weights = True  # which `check` does not
        self.hands_on = False  # another module takes the model when this call ends, so it stays on its device
        self._is_handed_over = False  # the model comes from a module that has compared it with its files
        self._optimization = replace(self._optimization, schedule=None)
        self._steps_trained = 0
        self._row_maker = RowMaker()  # for a user's own DataLoader
        self._seed = 0  # of the sampling, where there is any

    def twin(self) -> Self:
        """A module with these settings, which has neither loaded its model nor run."""
        twin = copy.copy(self)
        twin._modules = dict(self._modules)
        twin._forget_run()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Without the parts of one call of the Trainer, which `setup` makes again."""
        return {name: value for name, value in super().__getstate__().items() if name != "_run"}

    @property
    def logged(self) -> dict[str, float]:
        """The metrics of the latest step or validation."""
        return self.latest_results.logged

    @property
    def optimizer_settings(self) -> Any:
        """What can be told of a user's optimizer without building it."""
        make = self._optimization.make_optimizer
        return make.keywords if isinstance(make, partial) else self.given_settings["optimizer"]

    @property
    def sizes(self) -> Sizes:
        """The sizes of batches and chunks that are in force."""
        return self._first_sizes if self.policy is None else self.policy.network.sizes

    @property
    def steps_trained(self) -> int:
        """The steps behind the weights. In `validate`, a new Trainer's own count is 0 whatever the checkpoint."""
        return self.global_step if loops.is_fitting(self._trainer) else self._steps_trained

    @property
    def model(self) -> Any:
        """The transformers or peft model."""
        return self.loaded_policy().model

    def loaded_policy(self) -> Policy:
        if self.policy is None:
            self.configure_model()
        assert self.policy is not None
        return self.policy

    # Set-up

    @property
    def trainer(self) -> L.Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: L.Trainer | None) -> None:
        """Lightning sets this at the very start of each call."""
        self._trainer = trainer
        if trainer is not None:
            checkpoint_io.intercept(trainer, self._begin_call)

    def job_on(self, data: L.LightningDataModule | None) -> Job:
        paths = data.paths() if isinstance(data, PromptDataModule) else []
        return replace(self._named_job, data=sorted([*paths, *self.start_paths]))

    def start_from(self, folder: str | Path) -> None:
        """Trains the export in this folder, in the place of the model that was given."""
        options = elsewhere(self.source.options)
        lora = None if is_adapter(str(folder), options) else self.source.lora
        self.source = replace(self.source, model=str(folder), options=options, lora=lora)
        self.has_started_from = True

    def _begin_call(self, path: Any, weights_only: bool | None) -> Any:
        """Settles which run this call of the Trainer belongs to, and returns the checkpoint to load."""
        trainer = self.trainer
        data = loops.data_module(trainer)
        is_fitting = loops.is_fitting(trainer)
        if is_fitting and not self._steps_trained:
            path = self.after_requeue(trainer, data, path, weights_only)
        if is_fitting or not self._steps_trained:
            self.job = self.job_on(data)
        if is_fitting and path is None and loops.has_reached_limit(trainer):
            log.warning("This Trainer has taken all its steps. To train on, fit the same module with a new Trainer.")
        self.resumed = defaults.Resumed()
        checkpoint = checkpoint_io.read_ahead(trainer, path, weights_only)
        if checkpoint is not None:
            self._take_up(checkpoint)
        if (prompt_data := loops.prompt_data(trainer)) is not None:
            prompt_data.expect(checkpoint)
        return path

    def _launch(self, is_fitting: bool) -> str:
        """Is the same when SLURM has requeued a job, and differs between the runs of one job's script."""
        return digest([os.environ.get("SLURM_JOB_ID"), sys.argv, self.given_settings, is_fitting])

    def after_requeue(self, trainer: L.Trainer, data: Any, path: Any, weights_only: bool | None) -> Any:
        """The checkpoint that this very run wrote on SLURM's signal, if that is newer than `path`. Else `path`."""
        launch = self._launch(is_fitting=True)

        def is_own(checkpoint: Mapping[str, Any]) -> bool:
            saved = checkpoints.header(checkpoint)
            is_launch = saved["launch"] == launch or (saved["launch"] is None and path is None)
            return is_launch and not self.job_on(data).differences(saved["job"])

        return checkpoint_io.after_requeue(trainer, path, weights_only, is_own)

    def _take_up(self, checkpoint: Mapping[str, Any]) -> None:
        """Goes on with the checkpoint's run, and with its defaults. Under another job, a new run branches off."""
        saved = checkpoints.header(checkpoint)
        is_fitting = loops.is_fitting(self._trainer)
        require(
            saved["stage"] == self.stage or not is_fitting,  # its steps, optimizer and rate would mean nothing here
            f"This checkpoint is of {saved['stage']} training, so {self.stage} cannot go on from it. To start from its "
            "weights, give it as start_from.",
        )
        if not is_fitting:
            self.job = replace(self.job, **saved["job"])
        self.run_id = _new_run_id() if self.job.differences(saved["job"]) else saved["run"]
        self.resumed = defaults.Resumed.of(checkpoint, self.source.lora if self._has_default_targets else None)

    def results_folder(self, wanted: str | Path | None = None) -> Path:
        """Where the report, the export and the config go: by default the log folder. All ranks must call it."""
        wanted = str(wanted or self.trainer.log_dir or "")
        folder = Path("lightning_logs" if "://" in wanted else wanted)

        def claim() -> Path:
            folders.check_writable(folder, "that folder, or the Trainer's default_root_dir")
            trains = loops.is_fitting(self.trainer)
            return folders.claim_for_results(folder, self.run_id, self.job.digest, trains)

        return ownership.on_first_rank(loops.ranks_of(self.trainer), claim)

    def configure_callbacks(self) -> list[L.Callback]:
        """Lightning calls this before any other hook, the data module's too."""
        if (data := loops.prompt_data(self.trainer)) is not None:
            data.read_for(self.instance_id, self.episodes is not None, takes_replies=self.stage == "SFT")
        replace_default_bar(self.trainer, self.latest_results, self.headline)
        return [kind() for kind in (FailureWatch, Sizing) if not loops.callbacks_of(self.trainer, kind)]

    def setup(self, stage: str) -> None:
        check_strategy(self.trainer)
        Precision.named(self.trainer.precision)
        self.ranks = loops.ranks_of(self.trainer)
        self._optimization.saved = None
        guard_checkpoints(self.trainer.strategy, self._check_fits)

    def configure_model(self) -> None:
        self._load_policy(router_loss=False)

    def _load_policy(self, router_loss: bool) -> Policy:
        user_had_it = self.source.name is None or self.policy is not None
        lora = self.resumed.lora
        source = self.source if lora is None else replace(self.source, lora=lora, from_checkpoint=True)
        self.policy = build_policy(source, self.policy, self._trainer, self.sizes, self.paths, router_loss)
        if loops.is_fitting(self._trainer) and self.trainer.strategy.root_device.type in compiling.FUSED_DEVICES:
            self.policy.compiled.update((self.resumed.header or {}).get("compiled", ()))  # it moves the last bits
        self.processor = load_processor(self.processor, self.policy.model, self.source)
        if not self._is_handed_over:
            self.policy.trained_prompts |= read_prompts(self.source.name)["trained"] if self.source.name else set()
            self._resized = was_resized(self.policy.model, self.source.options)
            self._edited = user_had_it and has_edited_weights(self.policy.model, self.source.options)
        self._is_handed_over = False
        self._identity = checkpoints.identity(self.policy, self._resized)
        return self.policy

    def take_settings_from(self, other: "TrainingModule") -> None:
        """Takes the arguments that say which model to train, and in what memory."""
        self.source = other.source
        self.processor = other.processor
        self.paths = other.paths
        self._first_sizes = other._first_sizes
        self._processor_name = other._processor_name
        self._has_default_targets = other._has_default_targets

    def take_policy_from(self, other: "TrainingModule") -> None:
        """Goes on with another module's model, sharded or not. This module's own sizes and paths apply to it."""
        self.policy = other.policy
        self.processor = other.processor
        if self.policy is not None:
            self.policy.network.sizes = self._first_sizes
            self._resized = other._resized
            self._edited = other._edited
            self._is_handed_over = True

    def cpu(self) -> Self:
        """Lightning calls this at the end of each call of a Trainer."""
        return self if self.hands_on else super().cpu()

    def _default_rate(self) -> float:
        return defaults.learning_rate(self.model)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        rates = self.learning_rate, self.resumed.learning_rate, self._default_rate()
        rate = next(rate for rate in rates if rate is not None)
        return self._optimization.build(self._trainer, list(self.loaded_policy().trainable().values()), rate)

    def _attach(self, run: R) -> None:
        self._run = run
        run.attach(self._optimization)
        self._prompt_settings = prompts.settings_of(self.trainer) or self._prompt_settings
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # dropout is off on purpose
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`")  # Lightning's own use of torch
        # On one device, Lightning takes the process group that vLLM starts for its own.
        warnings.filterwarnings("ignore", r"It is recommended to use `self.log\('(val/|step|epoch)")
        if loops.is_fitting(self.trainer):
            self.latest_results.validation = None
            if self._steps_trained != self.global_step:  # a new Trainer counts its steps from 0
                self.latest_results.first_validation = self.latest_results.base = None
        else:
            self._log_settings()

    def _settings_in_force(self) -> dict[str, Any]:
        """Those that may differ from what the user gave."""
        if not self.trainer.optimizers:
            return {}
        group = self.trainer.optimizers[0].param_groups[0]
        rate = float(group.get("initial_lr", group["lr"]))
        return {"learning_rate": rate, "lora": self.resumed.lora or self.source.lora}

    def _log_settings(self) -> None:
        settings = settings_of(self.trainer, self.given_settings | described(self._settings_in_force()))
        log_settings(self.trainer, settings)
        if loops.is_fitting(self.trainer) or not self.latest_results.settings:
            self.latest_results.settings = settings

    def _start(self) -> None:
        """Starts the run, unless it has started."""
        raise NotImplementedError

    def on_fit_start(self) -> None:
        self._start()
        self._log_settings()

    def on_train_start(self) -> None:
        for keeper in loops.callbacks_of(self.trainer, RecentCheckpoint):
            keeper.catch_up(self.trainer)

    # A step

    @property
    def _scaler(self) -> GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def _scale(self, loss: Tensor) -> Tensor:
        return loss if self._scaler is None else self._scaler.scale(loss)

    def optimizer_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Lightning calls this after `training_step`, where it would wipe the gradients just made."""

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        scaler_can_shrink = self._scaler is not None and self._scaler.get_scale() > 1
        if not self._run.updater.check_gradients(scaler_can_shrink):
            self.non_finite_steps += 1
        self._run.is_moving_weights = True

    def key_of(self, row: Row) -> int:
        """With episodes, any column may set the task."""
        return key_of(row, whole_rows=self.episodes is not None)

    def _note_trained(self, rows: list[Row]) -> None:
        """So that no held-out score counts them. All ranks must call it."""
        if self.moves_weights:
            self.loaded_policy().trained_prompts.update(*self.ranks.gather(list(map(self.key_of, rows))))

    def _log_step(self, values: dict[str, float], rate: float) -> None:
        """Ends `optimizer_step`."""
        self._steps_trained = self.global_step + 1  # Lightning counts this step once the hook returns
        self.latest_results.logged = values | {"non_finite_steps": self.non_finite_steps, "learning_rate": rate}
        progress.log_step(self, self.logged, self._steps_trained)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
            return
        metric = self.logged.get(next(iter(self.headline))) if metric is None else metric
        if metric is not None:
            scheduler.step(metric)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._run.signals.act()

    def on_train_end(self) -> None:
        self._run.signals.act()

    # Validation

    def on_validation_model_eval(self) -> None:
        """The last hook before the callbacks hear of a validation. In `validate`, the run starts here."""
        super().on_validation_model_eval()
        self._run.signals.listen()
        with self._run.signals.interruptible():
            self._start()

    def on_validation_end(self) -> None:
        self._run.signals.act()

    def _log_validation(self, values: dict[str, float], table: ScoreTable) -> None:
        self.latest_results.logged = values
        validation = Validation(self.steps_trained, values, table)
        progress.log_validation(self, validation)
        if loops.validates_all_rows(self.trainer):
            self.latest_results.validation = validation
            if self.latest_results.first_validation is None or validation.step == 0:
                self.latest_results.first_validation = validation
            if self.trainer.sanity_checking and values:  # Lightning logs no sanity check
                progress.log_directly(self.trainer, values, self.global_step)

    def teardown(self, stage: str) -> None:
        self._run.close()

    # Saving

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if self.policy is not None:
            checkpoints.drop_frozen(state, kwargs.get("prefix", ""), self.policy, self._identity["kept"])
        return state

    @property
    def _stop_ids(self) -> list[int]:
        return self.sampling.stop_token_ids or []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._run.rewind(checkpoint)
        schedule = self._optimization.schedule
        keepers = loops.callbacks_of(self.trainer, RecentCheckpoint)
        checkpoint[checkpoints.KEY] = self.latest_results.state_dict() | {
            "format": checkpoints.FORMAT,
            "identity": self._identity,
            "source": checkpoints.recipe(self.source, self._processor_name or self.processor),
            "changes": origin.record_changes(self.model, self.source.options, self._edited, self._stop_ids),
            "tokenizer": checkpoints.tokenizer_changes(self.processor),
            "schedule": None if schedule is None else schedule.settings,
            "job": asdict(self.job),
            "run": self.run_id,
            "launch": self._launch(loops.is_fitting(self._trainer)) if "SLURM_JOB_ID" in os.environ else None,
            "command": dict(keepers[0].record) if keepers else {},
            "compiled": sorted(self.loaded_policy().compiled),
            "trained": encode_keys(self.loaded_policy().trained_prompts),
            "stage": self.stage,
            "seed": self._seed,
            "prompts": self._row_maker.choices,
            "generate": checkpoints.plain(self._prompt_settings),
            "non_finite_steps": self.non_finite_steps,
        }

    def save_pretrained(self, path: str | PathLike[str], merge: bool = False, dtype: torch.dtype | None = None) -> None:
        """Writes the model, or its adapter, and the processor. Under FSDP2 all ranks must call it.

        Args:
            path: The folder. It may hold an earlier export of this run's, but no other model.
            merge: Fold the adapter into a copy of the base model.
            dtype: By default float32, since a small update rounds away in half precision.
        """
        wanted = Path(path).expanduser()
        writes = self.ranks.rank == 0
        refusal = ownership.on_first_rank(self.ranks, partial(folders.refusal, wanted, self.run_id))
        # A model that was trained in this process may exist nowhere else, so it is written before the refusal.
        require(refusal is None or self._optimization.schedule is not None, str(refusal))
        folder = wanted if refusal is None else folders.folder_beside(wanted, self.run_id)
        if writes and folders.export_owner(folder) != self.run_id:
            folders.mark_export(folder, self.run_id)
        model = self.model  # which loads it, if no Trainer has
        card = None
        if writes and may_write_card(folder):
            card = render_card(model, merge, self.steps_trained, self.job.rewards, self.latest_results)
        extras: dict[str, Any] = {"edited": self._edited, "options": self.source.options, "stop_ids": self._stop_ids}
        export(model, self.processor, folder, merge, dtype, self._resized, writes, card=card, **extras)
        if writes:
            results = self.latest_results
            choices = {name: self._prompt_settings[name] for name in RowMaker().choices if self._prompt_settings}
            chosen_on = results.validation.table.scored if results.is_chosen and results.validation else ()
            write_prompts(folder, choices, self.loaded_policy().trained_prompts, chosen_on)
            folders.mark_export(folder, self.run_id, self.steps_trained)
        require(refusal is None, f"{refusal} This model is in {folder} instead.")

    # Loading

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self.loaded_policy().network.weights_changed()
        if strict:
            checkpoints.check_keys(state_dict, self.state_dict(), super().state_dict())
        return super().load_state_dict(state_dict, strict=False, assign=assign)

    def _check_fits(self, checkpoint: Mapping[str, Any]) -> None:
        self.loaded_policy()
        checkpoints.check_fits(checkpoint, self._identity)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_fits(checkpoint)
        saved = checkpoints.header(checkpoint)
        self._steps_trained = checkpoint.get("global_step", 0)
        if saved["stage"] == self.stage:
            self._seed = saved["seed"]
        self.loaded_policy().trained_prompts = set(decode_keys(saved["trained"]).tolist())
        self.non_finite_steps = saved["non_finite_steps"]
        self._row_maker = RowMaker().resumed(saved["prompts"])
        if self._trainer is None:  # for the model card of an export, and for `generate`
            self.latest_results.load_validations(saved)
            self.latest_results.settings = saved["settings"]
            self._prompt_settings = saved["generate"]
        if not loops.is_fitting(self._trainer):
            return
        if self.job.differences(saved["job"]):
            # These states hold the other run's paths, which they would write to and delete, and its best scores.
            for callback in [*loops.checkpointers(self.trainer), *self.trainer.early_stopping_callbacks]:
                checkpoint.get("callbacks", {}).pop(callback.state_key, None)
        else:
            self.latest_results.load_validations(saved)
        if "lr_schedulers" not in checkpoint:  # it holds only weights
            return
        if type(self).configure_optimizers is TrainingModule.configure_optimizers:  # a subclass's are Lightning's job
            self._optimization.saved = saved["schedule"], checkpoint["lr_schedulers"]
            checkpoint["lr_schedulers"] = []  # Lightning would load the scheduler's state with its old settings
        data = loops.prompt_data(self.trainer)
        if data is not None and (batches_done := data.recounted_batches(checkpoint)) is not None:
            loops.recount_batches(checkpoint, batches_done)

    def load_weights(self, checkpoint: Any) -> None:
        """Takes the weights of a checkpoint, or of its path, outside any Trainer."""
        checkpoint = checkpoint if isinstance(checkpoint, dict) else storage.read_checkpoint(checkpoint)
        self._trainer = None
        self._take_up(checkpoint)
        self.on_load_checkpoint(checkpoint)
        self.load_state_dict(checkpoint["state_dict"], strict=False)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = None, **arguments: Any) -> Self:  # type: ignore[override]
        """Builds the module that a checkpoint names, sharded or not. `arguments` add to or replace what it records."""
        checkpoint = storage.read_checkpoint(checkpoint_path)
        module = cls(**checkpoints.arguments_for(checkpoint, arguments))
        saved = checkpoints.header(checkpoint)
        source = replace(module.source, vocabulary=saved["identity"]["vocabulary"], from_checkpoint=True)
        module.source = origin.source_for(source, saved["changes"], given_again="model" in arguments)
        module.load_weights(checkpoint)
        origin.restore_generation_config(module.model, saved["changes"])
        if saved["tokenizer"] is not None and "processor" not in arguments:
            checkpoints.restore_tokenizer(module.processor, saved["tokenizer"])
        return module if map_location is None else module.to(map_location)
