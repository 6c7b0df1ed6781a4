"""What the command says: a mistake in a few lines, with the name that was probably meant, and no library's noise."""

import inspect
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import Any, NoReturn

import yaml
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser
from transformers.utils import logging as transformers_logging

from lightning_grpo.command.trainer import RunOptions
from lightning_grpo.command.warm_start import WarmStart
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.errors import SettingError, visible
from lightning_grpo.module import GRPOModule
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.redaction import masked, without_secrets
from lightning_grpo.rollout.base import Sampling
from lightning_grpo.settings import Memory, Paths

_LOGGERS = ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.seed", "bitsandbytes.backends.cpu.ops")
_LINES = re.compile(
    "[GT]PU available|💡 Tip|Seed set to|Restor(ing|ed all) states|Loaded model weights|`Trainer.fit` stopped: `max_"
    "|Failed to load CPU gemm_4bit|`Trainer.limit_[a-z]+_batches=1"
)
_WARNINGS = (
    "No seed found",
    "Checkpoint directory .* exists and is not empty",
    "Starting from v1.9.0, `tensorboardX` has been removed",
)
_SECTIONS: dict[str, type] = {
    "model": GRPOModule,
    "data": PromptDataModule,
    "trainer": Trainer,
    "model.loss": GRPOLoss,
    "model.sampling": Sampling,
    "model.episodes": Episodes,
    "model.memory": Memory,
    "model.paths": Paths,
    "model.val_sampling": Sampling,
    "warm_start": WarmStart,
}
_TOP_LEVEL = ("model", "data", "trainer", "seed_everything", "ckpt_path", *(field.name for field in fields(RunOptions)))
_REFUSED = re.compile(r"(?:does not accept option '|Option '|unrecognized arguments: --)([\w.]+)")
# The lines in which jsonargparse lists each type that it tried.
_TYPE_TRACE = re.compile(
    r"Does not validate|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>|Problem with given"
)
_MAX_LINES = 8
_MAX_LINE_LENGTH = 400
# TRL's and Unsloth's names, where ours differ. Those that are the same are found in their sections.
_FROM_OTHERS = {
    "max_completion_length": "model.sampling.max_new_tokens",
    "num_generations_eval": "model.val_sampling.num_generations",
    "reward_funcs": "model.rewards",
    "peft_config": "model.lora",
    "use_peft": "model.lora",
    "lora_r": "model.lora.r",
    "lora_dropout": "model.lora",
    "eval_strategy": "trainer.val_check_interval",
    "save_strategy": "trainer.callbacks",
    "lora_alpha": "model.lora.lora_alpha",
    "processing_class": "model.processor",
    "model_name_or_path": "model.model",
    "model_init_kwargs": "model.model_kwargs",
    "warmup_ratio": "model.warmup_steps",
    "optim": "model.optimizer",
    "use_vllm": "model.rollout",
    "vllm_mode": "model.rollout",
    "environment_factory": "model.episodes.environment",
    "max_tool_calling_iterations": "model.episodes.max_turns",
    "lr": "model.learning_rate",
    "model_name": "model.model",
    "target_modules": "model.lora.target_modules",
    "lora_target_modules": "model.lora.target_modules",
    "max_lora_rank": "model.lora.r",
    "max_seq_length": "data.max_prompt_length and model.sampling.max_new_tokens",
    "use_gradient_checkpointing": "model.memory.gradient_checkpointing",
    "random_state": "seed_everything",
    "run_name": "name",
    "generation_batch_size": "data.batch_size",
    "per_device_eval_batch_size": "data.val_batch_size",
    "train_dataset": "data.train",
    "dataset_name": "data.train",
    "eval_dataset": "data.val",
    "shuffle_dataset": "data.shuffle",
    "max_grad_norm": "trainer.gradient_clip_val",
    "num_train_epochs": "trainer.max_epochs",
    "bf16": "trainer.precision",
    "fp16": "trainer.precision",
    "output_dir": "trainer.default_root_dir",
    "logging_steps": "trainer.log_every_n_steps",
    "eval_steps": "trainer.val_check_interval",
    "report_to": "trainer.logger",
    "log_completions": "trainer.callbacks",
    "save_steps": "trainer.callbacks",
    "resume_from_checkpoint": "ckpt_path",
}


_A_STEP = "data.batch_size is the prompts of a whole step, which is cut into passes that fit the memory."
_QUANTISED = "Set model.model_kwargs: {quantization_config: {%s: true}}, with model.lora."
_NOT_NEEDED = {
    "gradient_accumulation_steps": _A_STEP,
    "per_device_train_batch_size": _A_STEP,
    "load_in_4bit": _QUANTISED % "load_in_4bit",
    "load_in_8bit": _QUANTISED % "load_in_8bit",
    "fast_inference": "The default engine is a fast one. For vLLM, set model.rollout.",
    "gpu_memory_utilization": "The memory is shared out by itself. With vLLM, set it in model.rollout.",
    "full_finetuning": "Leave model.lora unset to train every weight.",
}


def _matters(record: logging.LogRecord) -> bool:
    return not _LINES.match(record.getMessage())


def _one_line(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"Warning: {masked(str(message))}\n"


def silence() -> None:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_matters)
    for pattern in _WARNINGS:
        warnings.filterwarnings("ignore", pattern)
    warnings.formatwarning = _one_line
    if not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()


def _hint(path: str, name: str, siblings: list[str]) -> str:
    """That name in another section or library, or else the nearest name."""
    if name in _NOT_NEEDED:
        return _NOT_NEEDED[name]
    full_names: dict[str, str] = {}
    for section, cls in reversed(_SECTIONS.items()):  # the first section that has a name wins
        full_names |= {parameter: f"{section}.{parameter}" for parameter in inspect.signature(cls).parameters}
    full_names |= _FROM_OTHERS | {sibling: f"{path}.{sibling}".lstrip(".") for sibling in siblings}
    if name in full_names:
        return f"Did you mean {full_names[name]}?"
    nearest = get_close_matches(name, siblings, n=1, cutoff=0.75) or get_close_matches(name, full_names, n=1)
    return f"Did you mean {full_names[nearest[0]]}?" if nearest else ""


def _explained(message: str) -> str | None:
    """The parser's refusal of a name, with the name that was probably meant."""
    keys = re.findall(r'Parser key "([\w.]+)"', message)
    classes = re.findall(r"given class_path '([\w.]+)'", message)
    if missing := re.search(r"module '([\w.]+)' has no attribute '(\w+)'", message):
        nearest = get_close_matches(missing[2], dir(resolve_name(missing[1])), n=1)
        hint = f" Did you mean {missing[1]}.{nearest[0]}?" if nearest else ""
        return f"{'.'.join(keys)}: there is no {missing[1]}.{missing[2]}.{hint}"
    if not (refused := _REFUSED.search(message)):
        return None
    path, _, name = ".".join([*keys, refused[1]]).rpartition(".")
    if name == "class_path":
        return f"{path}: put a class's arguments under init_args, beside class_path."
    cls = resolve_name(classes[-1]) if classes else _SECTIONS.get(path)
    siblings = list(_TOP_LEVEL if cls is None else inspect.signature(cls).parameters)
    return f"{path}.{name} is not a setting. {_hint(path, name, siblings)}".lstrip(".").rstrip()


def _shortened(message: str) -> list[str]:
    """The lines of the parser's message, without its account of each type that it tried."""
    lines = []
    for line in masked(message).splitlines():
        line = line.strip().removeprefix("- ")
        if line and not _TYPE_TRACE.match(line):
            line = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", line)
            line = re.sub(r'Parser key ("[^"]*"):', r"In \1:", line)
            lines.append(line)
    distinct = list(dict.fromkeys(lines))
    return [line[:_MAX_LINE_LENGTH] for line in distinct[:_MAX_LINES]]


@contextmanager
def brief_refusals() -> Iterator[None]:
    """Around building the classes. The parser wraps a class's refusal in an account of every type that it tried."""
    try:
        yield
    except ValueError as error:
        raise SettingError("\n  ".join(_shortened(str(error)))) from None


class BriefParser(LightningArgumentParser):
    """A parser whose errors are a few lines, and which writes out no secret."""

    _place = ""  # of an error, while a file is being read

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        with shadow(self, _place=f" in {visible(str(path))}"):
            try:
                return super().parse_path(path, *args, **kwargs)
            except UnicodeDecodeError as error:
                self.error(f"It is not {error.encoding} text. Save it in that encoding.", error)

    def dump(self, *args: Any, **kwargs: Any) -> str:
        """For `--print_config` and the saved config."""
        text = super().dump(*args, **kwargs)
        settings = yaml.safe_load(text)
        shown = without_secrets(settings)
        return text if shown == settings else yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        explained = _explained(message)
        lines = [explained] if explained else _shortened(message.replace('in "<unicode string>", ', "at "))
        lines.append("For all settings: lightning-grpo fit --help")
        self.exit(2, f"Error{self._place}: " + "\n  ".join(map(visible, lines)) + "\n")
