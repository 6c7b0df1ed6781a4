"""The `lightning-grpo` command: it reads a YAML and flags, and calls `make_trainer`, `check` or `compare`."""

import errno
import os
import signal
import sys
import warnings
from collections.abc import Callable
from dataclasses import fields
from typing import Any, Literal

import lightning as L
import torch
import yaml
from jsonargparse import auto_cli
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_grpo import files
from lightning_grpo.checkpoint import storage
from lightning_grpo.command.check import check
from lightning_grpo.command.compare import compare
from lightning_grpo.command.messages import BriefParser, brief_refusals, silence
from lightning_grpo.command.trainer import TRAINER_DEFAULTS, RunOptions, RunTrainer, make_trainer
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.errors import DataError, EngineError, RewardError, SettingError
from lightning_grpo.module import GRPOModule
from lightning_grpo.plugin.loops import all_callbacks
from lightning_grpo.plugin.trainer_call import TERMINATED
from lightning_grpo.redaction import masked

NAME = "config.yaml"
_FIRST_LINE = "# lightning.pytorch=="
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


class SavedConfig(SaveConfigCallback):
    """`BriefParser` leaves the secrets out. It is written only once the run's folders are known to be its own."""

    def setup(self, trainer: L.Trainer, pl_module: GRPOModule, stage: str) -> None:  # type: ignore[override]
        self._path = pl_module.results_folder() / NAME

    def settings(self) -> dict[str, Any]:
        return yaml.safe_load(self.parser.dump(self.config, skip_unset=False, format="yaml"))

    def _write(self, trainer: L.Trainer) -> None:
        if trainer.is_global_zero:
            text = yaml.safe_dump(self.settings(), sort_keys=False, allow_unicode=True)
            files.write_text(self._path, f"{_FIRST_LINE}{L.__version__}\n{text}")

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        path = self._path
        is_ours = path.is_file() and path.read_bytes().startswith(_FIRST_LINE.encode())  # and not the user's own
        if is_ours or not path.exists():
            self._write(trainer)

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not self._path.exists():
            self._write(trainer)


class GRPOCommand(LightningCLI):
    """GRPO fine-tuning for Hugging Face models."""

    trainer: RunTrainer

    def __init__(self, args: list[str] | None = None, run: bool = True) -> None:
        if os.getcwd() not in sys.path:  # so that `rewards: [my_rewards.correct]` finds my_rewards.py
            sys.path.insert(0, os.getcwd())
        self._args = sys.argv[1:] if args is None else args
        super().__init__(
            GRPOModule,
            PromptDataModule,
            args=args,
            run=run,
            trainer_defaults=TRAINER_DEFAULTS,
            parser_kwargs={"prog": "lightning-grpo"},
            parser_class=BriefParser,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name in ("fit", "validate")}

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        """`run` hands the other commands to parsers of their own. These entries list them in the help."""
        super()._add_subcommands(parser, **kwargs)
        for command in (check, compare, export):
            summary = str(command.__doc__).splitlines()[0]
            parser._subcommands_action.add_subcommand(command.__name__, LightningArgumentParser(), help=summary)  # type: ignore[union-attr]

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(RunOptions, instantiate=False, as_group=False)

    def _parse_ckpt_path(self) -> None:
        """Lightning would read the whole checkpoint here, for settings that ours do not hold."""

    def instantiate_classes(self) -> None:
        with brief_refusals():
            super().instantiate_classes()

    def trainer_arguments(self) -> dict[str, Any]:
        """For `make_trainer`. Clipping that is left unset stays as a resumed run began."""
        built = self.config_init.get(str(self.subcommand), self.config_init)
        arguments = dict(built["trainer"]) | {field.name: built[field.name] for field in fields(RunOptions)}
        if self.subcommand == "fit" and not self._is_set("trainer.gradient_clip_val"):
            del arguments["gradient_clip_val"]
        return arguments

    def instantiate_trainer(self, **kwargs: Any) -> RunTrainer:
        trainer = make_trainer(**self.trainer_arguments() | kwargs)
        config = SavedConfig(self._parser(self.subcommand), self.config.get(str(self.subcommand), self.config))
        trainer.command_settings = config.settings()
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            all_callbacks(trainer).append(config)
        return trainer

    def validate(self, ckpt_path: Any = None, **arguments: Any) -> None:
        """A YAML's `ckpt_path: last` is there for `fit`. Only the flag makes this command look for that checkpoint."""
        has_flag = any(str(word).startswith("--ckpt_path") for word in self._args)
        if not has_flag and (ckpt_path == "last" or (ckpt_path is None and self.trainer.options.name)):
            ckpt_path = None
            self.trainer.say("Scoring the untrained model. For the trained one, add --ckpt_path last.")
        self.trainer.validate(ckpt_path=ckpt_path, **arguments)

    def _is_set(self, name: str) -> bool:
        """Whether a file or a flag gives this setting."""
        parse = self.parser.parse_args if isinstance(self._args, list) else self.parser.parse_object
        return f"{self.subcommand}.{name}" in parse(self._args, defaults=False)  # type: ignore[arg-type]


class _Job(GRPOCommand):
    """Reads a job's settings as `fit` does, for `check` or `compare`, which make their own Trainers."""

    def __init__(self, command: Callable[..., Any], words: list[str]) -> None:
        self._command = command
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")  # they are the command line's
            super().__init__(words, run=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.prog = f"lightning-grpo {self._command.__name__}"
        parser.description = str(self._command.__doc__).splitlines()[0]
        parser.add_argument("--ckpt_path", type=str | None, help="For fit. This command does not use it.")
        parser.add_argument("--weights_only", type=bool | None, help="Likewise.")
        if self._command is compare:
            parser.add_argument("--output", type=str, default="compare.json", help="The page goes beside this file.")
            parser.add_argument("--api_key", type=dict[str, str] | str | None, help="A server's, or {URL: key, ...}.")
            parser.add_argument("--requests", type=int, default=8, help="Requests that a server gets at once.")
            each = "Each a hub name, a folder, a checkpoint, last, or a server's URL. By default the run's stages."
            parser.add_argument("models", nargs="*", help=each)

    def instantiate_trainer(self, **kwargs: Any) -> None:  # type: ignore[override]
        """The command does this."""


def export(
    ckpt_path: str,
    output_dir: str,
    merge: bool = False,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    model: str | None = None,
    processor: str | None = None,
    model_kwargs: dict[str, Any] | None = None,
) -> None:
    """Write a checkpoint as a folder that plain transformers or peft opens.

    Args:
        ckpt_path: A checkpoint file, or the folder of a sharded one.
        output_dir: Where to write.
        merge: Fold the adapter into the base model.
        dtype: Of the weights written. In half precision a small update may round away.
        model: The base model, if it has moved or the checkpoint does not name it.
        processor: Likewise.
        model_kwargs: For from_pretrained, in place of those recorded.
    """
    given = {"model": model, "processor": processor, "model_kwargs": model_kwargs}
    module = GRPOModule.load_from_checkpoint(ckpt_path, **{name: value for name, value in given.items() if value})
    module.save_pretrained(output_dir, merge, getattr(torch, dtype))
    print(f"Wrote {output_dir}")


def run(args: list[str] | None = None) -> GRPOCommand | None:
    words = sys.argv[1:] if args is None else args
    if words[:1] == ["export"]:
        flags = [
            "--merge=true" if word == "--merge" and after[:2] in ("", "--") else word
            for word, after in zip(words, [*words[1:], ""], strict=True)
        ]
        return auto_cli(export, flags[1:], as_positional=False, prog="lightning-grpo export")
    if words[:1] == ["check"]:
        job = _Job(check, words[1:])
        result = check(job.model, job.datamodule, **job.trainer_arguments())
        if result.text:  # the first rank speaks for all. Lightning takes another's exit code for a crash.
            print(f"\n{result}", flush=True)
            if not result.can_learn:
                sys.exit(1)
        return None
    if words[:1] == ["compare"]:
        job = _Job(compare, words[1:])
        own = {name: job.config[name] for name in ("output", "api_key", "requests")}
        compare(job.model, job.datamodule, job.config["models"] or (), **own, **job.trainer_arguments())
        return None
    return GRPOCommand(args)


def _terminate(*_: object) -> None:
    raise SIGTERMException(TERMINATED)


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)  # while a run trains, this waits for a whole step
    silence()
    try:
        run()
    except (DataError, EngineError, SettingError) as error:  # the message says it all; a traceback would bury it
        sys.exit(f"Error: {masked(str(error))}")
    except RewardError as error:
        sys.exit(masked(error.report()))
    except OSError as error:
        if error.errno not in _DISK_FAULTS and not isinstance(error, storage.MissingCheckpointError):
            raise
        sys.exit(f"Error: {error}")
