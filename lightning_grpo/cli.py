"""The `lightning-grpo` command."""

import os
import sys
from functools import partial
from pkgutil import resolve_name
from typing import Any, Literal

import torch
from jsonargparse import auto_cli
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import Precision

from lightning_grpo.callbacks import CompletionLogger
from lightning_grpo.command.mistakes import BriefParser, shortened
from lightning_grpo.command.noise import silence
from lightning_grpo.data import PromptDataModule
from lightning_grpo.errors import DataError, EngineError, SettingError
from lightning_grpo.log import log
from lightning_grpo.module import GRPOModule
from lightning_grpo.training.recent import RecentCheckpoint, checkpointers, find_last


class GRPOCommand(LightningCLI):
    """GRPO fine-tuning. See also `lightning-grpo export --help`."""

    def __init__(self, args: list[str] | None = None, run: bool = True) -> None:
        if os.getcwd() not in sys.path:  # so that `rewards: [my_rewards.correct]` finds my_rewards.py
            sys.path.insert(0, os.getcwd())
        words = sys.argv[1:] if args is None else args
        super().__init__(
            GRPOModule,
            PromptDataModule,
            args=args,
            run=run,
            # A step is a whole rollout. The sanity check, in full, is the held-out score before training.
            trainer_defaults={"log_every_n_steps": 1, "num_sanity_val_steps": -1, "enable_model_summary": False},
            save_config_kwargs={"overwrite": True},
            parser_kwargs={"prog": "lightning-grpo"},
            parser_class=partial(BriefParser, words=words if isinstance(words, list) else []),  # type: ignore[arg-type]
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def before_instantiate_classes(self) -> None:
        """Takes bf16-mixed on a GPU that has it, unless a precision was given."""
        trainer = self.config.get(str(self.subcommand), self.config)["trainer"]
        on_cuda = trainer["accelerator"] in ("auto", "gpu", "cuda") and torch.cuda.is_available()
        plugins = trainer["plugins"] if isinstance(trainer["plugins"], list) else [trainer["plugins"]]
        has_plugin = any(issubclass(resolve_name(plugin["class_path"]), Precision) for plugin in plugins if plugin)
        if on_cuda and trainer["precision"] is None and not has_plugin and torch.cuda.get_device_capability()[0] >= 8:
            trainer["precision"] = "bf16-mixed"

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:  # the parser wraps a class's refusal in an account of every type that it tried
            raise SettingError("\n  ".join(shortened(str(error)))) from error

    def fit(self, ckpt_path: Any = None, **arguments: Any) -> None:
        trainer: Any = self.trainer
        trainer.callbacks.insert(0, RecentCheckpoint())
        if ckpt_path == "last" and (last := find_last(trainer)) is not None:
            ckpt_path = last
            for callback in checkpointers(trainer):  # they go on where they were, and so remember their best
                callback.dirpath = callback.dirpath or os.path.realpath(last.parent)
                if callback.dirpath == os.path.realpath(last.parent) and callback is checkpointers(trainer)[0]:
                    callback.last_model_path = os.path.join(callback.dirpath, last.name)
        if ckpt_path is not None and trainer.is_global_zero:
            log.info("There is no checkpoint here yet." if ckpt_path == "last" else f"Going on from {ckpt_path}.")
        trainer.fit(ckpt_path=ckpt_path, **arguments)

    def validate(self, ckpt_path: Any = None, **arguments: Any) -> None:
        trainer: Any = self.trainer
        if not any(isinstance(callback, CompletionLogger) for callback in trainer.callbacks):
            trainer.callbacks.append(CompletionLogger(terminal=False))
        trainer.validate(ckpt_path=(ckpt_path == "last" and find_last(trainer)) or ckpt_path, **arguments)

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name in ("fit", "validate")}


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
    return GRPOCommand(args)


def main() -> None:
    silence()
    try:
        run()
    except (DataError, EngineError, SettingError) as error:  # the message says it all; a traceback would bury it
        sys.exit(f"Error: {error}")
