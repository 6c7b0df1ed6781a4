"""A YAML's `warm_start`: its settings, the digest by which it is known, and its training on the module's own model."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from transformers.utils import cached_file

from lightning_grpo.callbacks import ExportModel
from lightning_grpo.checkpoint import folders
from lightning_grpo.checkpoint.format import plain
from lightning_grpo.checkpoint.job import Job
from lightning_grpo.checkpoint.values import digest
from lightning_grpo.command.last import last_checkpoints
from lightning_grpo.data.images import ImageSource
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.data.rows import AnsweredRow
from lightning_grpo.data.sources import source_paths
from lightning_grpo.data.worked import HeldOutPrompts, WorkedExamples
from lightning_grpo.errors import require, require_counts, require_number
from lightning_grpo.model.loading import file_options, is_adapter
from lightning_grpo.module import GRPOModule
from lightning_grpo.plugin import loops
from lightning_grpo.plugin.callback import GRPOCallback
from lightning_grpo.plugin.last_checkpoint import RecentCheckpoint
from lightning_grpo.records import Row
from lightning_grpo.redaction import without_secrets
from lightning_grpo.sft import SFTModule

_BLOCKS = 256  # that are read of a file, so that a large model costs no more than a small one
_BLOCK_BYTES = 4096
FOLDER = "warm_start"
# The Trainer's arguments that hold in every stage. The others, such as limits and loggers, are GRPO's.
_OF_EVERY_STAGE = (
    *("accelerator", "strategy", "devices", "num_nodes", "precision", "plugins", "deterministic", "benchmark"),
    *("gradient_clip_val", "gradient_clip_algorithm", "log_every_n_steps", "fast_dev_run", "limit_val_batches"),
    *("enable_progress_bar", "enable_model_summary", "inference_mode"),
)


@dataclass(frozen=True)
class WarmStart:
    """Supervised training on worked examples, before GRPO. Prompts are made as in `data`.

    Args:
        train: The worked examples, in any form that data.train takes, except a stream.
        reply_column: Holds the replies. Chats that end with the assistant's message need none.
        max_epochs: Passes over the examples.
        learning_rate: By default 1e-2 / lora_alpha, or without an adapter 1e-5.
        weight_decay: Of this stage's optimizer.
        max_steps: Ends the stage sooner.
        batch_size: Examples a step on each rank; by default data.batch_size.
        lr_scheduler_type: One of transformers' schedules, over this stage's steps.
        warmup_steps: Steps, or below 1 a share of the stage, in which the learning rate rises from 0.
        prompt_column: Where these rows have their prompts, if not as in `data`.
        prompt_template: Likewise.
        train_split: The split to take where `train` has several.
        dataset_kwargs: For `datasets.load_dataset`.
        encoding: Of text files that are not UTF-8; by default data.encoding.
    """

    train: Any
    reply_column: str | None = None
    max_epochs: int = 2
    learning_rate: float | None = None
    weight_decay: float = 0.0
    max_steps: int | None = None
    batch_size: int | None = None
    lr_scheduler_type: str = "constant"
    warmup_steps: float = 0
    prompt_column: str | None = None
    prompt_template: str | None = None
    train_split: str = "train"
    dataset_kwargs: dict[str, Any] | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        require(self.train is not None, "warm_start has no rows. Set warm_start.train to a file of worked examples.")
        counts = {"max_epochs": self.max_epochs, "max_steps": self.max_steps, "batch_size": self.batch_size}
        require_counts(1, **{f"warm_start.{name}": count for name, count in counts.items()})
        require_number("warm_start.learning_rate", self.learning_rate, at_least=0, optional=True)
        require_number("warm_start.weight_decay", self.weight_decay, at_least=0)

    def paths(self) -> list[str]:
        """What the stage adds to its job's data. It reads none."""
        sources = self.train.values() if isinstance(self.train, dict) else [self.train]
        options = self.train_split, self.dataset_kwargs or {}
        return [f"warm_start: {path}" for source in sources for path in source_paths(source, *options)]


def read_warm_start(settings: WarmStart, data: PromptDataModule, has_episodes: bool = False) -> WorkedExamples:
    """Reads and checks the worked examples, and removes those whose prompts `data` holds out. No model is loaded.

    The result's `kept` and `removed` count them, and `feeds["train"].known_rows()` gives those that are kept.
    `data` is left as it is.
    """
    maker = replace(data.maker, reply_column=settings.reply_column, takes_replies=True)
    if settings.prompt_column is not None or settings.prompt_template is not None:
        column = settings.prompt_column or "prompt"
        maker = replace(maker, prompt_column=column, prompt_template=settings.prompt_template)
    examples = WorkedExamples(
        maker,
        HeldOutPrompts.of(data, has_episodes),
        train=settings.train,
        batch_size=settings.batch_size or data.batch_size,
        train_split=settings.train_split,
        dataset_kwargs=settings.dataset_kwargs,
        encoding=settings.encoding or data.encoding,
        seed=data.seed,
    )
    examples.setup("fit")
    return examples


def digest_of_rows(rows: Iterable[Row]) -> str:
    """Of what the model is shown and taught, wherever the files lie."""
    digests = []
    for row in rows:
        assert isinstance(row, AnsweredRow)
        images = [image.digest() for image in row.images if isinstance(image, ImageSource)]
        digests.append(digest([row.prompt, row.reply, row.tools, asdict(row.format), images]))
    return digest(digests)


def _sampled(path: Path) -> str:
    size = path.stat().st_size
    content = hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
            file.seek(start)
            content.update(file.read(_BLOCK_BYTES))
    return f"{path.name} {size} {content.hexdigest()}"


def digest_of_model(name: str, options: dict[str, Any]) -> str:
    """Of a folder's files, or of the commit that a hub name stands for now."""
    if Path(name).is_dir():
        folder = Path(name, options.get("subfolder", ""))
        return digest([_sampled(path) for path in sorted(folder.iterdir()) if path.is_file()])
    config = "adapter_config.json" if is_adapter(name, options) else "config.json"
    return str(cached_file(name, config, **file_options(options))).partition("snapshots")[2]


class _StageModule(SFTModule):
    """Its job is known by a digest, and not by the paths of its data."""

    def job_on(self, data: L.LightningDataModule | None) -> Job:
        return self.job


def _log_both(trainer: L.Trainer, module: GRPOModule) -> None:
    """GRPO's sanity check is the held-out score after the warm start."""
    base = module.latest_results.base
    if base is not None and "reward" in base.values and "reward" in module.logged:
        both = {"warm_start/reward_before": base.values["reward"], "warm_start/reward_after": module.logged["reward"]}
        for logger in trainer.loggers:
            logger.log_metrics(both, 0)


@dataclass
class WarmStage:
    """Each part has a Trainer of its own, on the same devices. `trainer` is GRPO's, and has yet to run."""

    settings: WarmStart
    module: GRPOModule
    data: PromptDataModule
    trainer: L.Trainer
    trainer_arguments: Callable[[], dict[str, Any]]  # made anew, since a strategy or a callback serves one Trainer
    say: Callable[[str], None]

    def run(self, ckpt_path: Any, weights_only: bool | None) -> str:
        """Leaves the warmed model in the module, and returns its checkpoint. Any run's equal warm start is used."""
        examples = read_warm_start(self.settings, self.data, self.module.episodes is not None)

        # What GRPO would refuse only once the warm start is over.
        self.module.check_job(self.data.read_apart("fit", self.module.episodes is not None))
        for callback in loops.callbacks_of(self.trainer, ExportModel):
            if callback.dirpath is not None:
                refusal = folders.refusal(Path(callback.dirpath).expanduser(), self.module.run_id)
                require(refusal is None, str(refusal))
        sft = self._supervised_module(examples, ckpt_path)
        saves = bool(loops.checkpointers(self.trainer))
        exporters = loops.callbacks_of(self.trainer, ExportModel)
        merge_checks = [LambdaCallback(on_fit_start=exporter.on_fit_start) for exporter in exporters]
        trainer = self._new_trainer(
            [*merge_checks, ModelCheckpoint(save_top_k=0)] if saves else [*merge_checks],
            enable_checkpointing=saves,
            logger=bool(self.trainer.loggers),
            max_epochs=self.settings.max_epochs,
            max_steps=self.settings.max_steps or -1,
            num_sanity_val_steps=0,
        )
        loops.all_callbacks(trainer).insert(0, RecentCheckpoint({}, resumes_last=False))
        if ckpt_path is None and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            found = last_checkpoints(trainer, sft.job, weights_only)
            ckpt_path = next((path for path, _, differences in found if not differences), None)
        removed = f"{examples.removed:,} more have a held-out prompt and are removed"
        self.say(f"Warm start: {examples.kept:,} rows. {removed}.")
        self._score_before()
        if ckpt_path is not None:
            self.say(f"The warm start goes on from {ckpt_path}.")
        sft.take_policy_from(self.module)
        trainer.fit(sft, datamodule=examples, ckpt_path=ckpt_path, weights_only=weights_only)
        self.module.take_policy_from(sft)
        written = [callback.last_model_path for callback in loops.checkpointers(trainer)]
        return os.path.realpath(path) if (path := next(filter(None, [*written, ckpt_path]), None)) else ""

    def _supervised_module(self, examples: WorkedExamples, ckpt_path: Any) -> SFTModule:
        settings = self.settings
        sft = _StageModule(
            self.module.source.model,
            learning_rate=settings.learning_rate,
            weight_decay=settings.weight_decay,
            lr_scheduler_type=settings.lr_scheduler_type,
            warmup_steps=settings.warmup_steps,
        )
        sft.take_settings_from(self.module)
        sft.hands_on = True
        sft.tool_schemas = self._tool_schemas
        sft.job = Job.of(self.module.source, [], [self._digest(examples, ckpt_path)])
        return sft

    def _digest(self, examples: WorkedExamples, ckpt_path: Any) -> str:
        """Of all that shapes the warmed weights: the rows as the model sees them, the settings and the model."""
        source = self.module.source
        require(source.name is not None, "warm_start knows its model by its files. Give the model's name or folder.")
        assert source.name is not None
        rows = digest_of_rows(examples.feeds["train"].known_rows())
        order = [examples.batch_size, examples.seed, torch.initial_seed()]
        settings = [asdict(self.settings) | {"train": None}, plain(self._tool_schemas)]
        trainer = [self.trainer.precision, self.trainer.gradient_clip_val, self.trainer.gradient_clip_algorithm]
        model = [digest_of_model(source.name, source.options), without_secrets(plain(source.options))]
        trained = [plain(source.lora), source.train_vision, self.module.given_settings["processor"]]
        return digest([rows, order, settings, trainer, model, trained, ckpt_path and str(ckpt_path)])

    @property
    def _tool_schemas(self) -> Sequence[dict[str, Any]]:
        return self.module.episodes.schemas if self.module.episodes else ()

    def _new_trainer(self, callbacks: list[L.Callback], **own: Any) -> L.Trainer:
        given = self.trainer_arguments()
        common = {name: given[name] for name in _OF_EVERY_STAGE if name in given}
        ours = [callback for callback in given["callbacks"] if isinstance(callback, GRPOCallback)]
        root = f"{self.trainer.default_root_dir}/{FOLDER}"
        return L.Trainer(**common, **own, callbacks=[*ours, *callbacks], default_root_dir=root)

    def _score_before(self) -> None:
        has_held_out = self.data.val is not None or self.data.val_size is not None
        if not (has_held_out and self.trainer.num_sanity_val_steps and self.trainer.limit_val_batches):
            return
        trainer = self._new_trainer([], enable_checkpointing=False, logger=False)
        self.module.hands_on = True
        trainer.validate(self.module, datamodule=self.data, verbose=False)
        self.module.hands_on = False
        self.module.latest_results.base = self.module.latest_results.validation
        if "reward" in self.module.logged:
            self.say(f"Held-out reward before the warm start: {self.module.logged['reward']:.3f}.")
        self.trainer.num_sanity_val_steps = float("inf")  # the same rows as before
        loops.all_callbacks(self.trainer).append(LambdaCallback(on_sanity_check_end=_log_both))
