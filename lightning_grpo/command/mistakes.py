"""A mistake in a YAML or a flag, in a few lines and with the name that was probably meant."""

import inspect
import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

import yaml
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.errors import visible
from lightning_grpo.module import GRPOModule
from lightning_grpo.objective.loss import GRPOLoss
from lightning_grpo.redaction import masked
from lightning_grpo.rollout.sampling import Sampling
from lightning_grpo.settings import Memory, Paths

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
}
_CONFIG_FLAGS = ("--config", "-c")
_UNKNOWN = " is not a setting."
_OF_A_COMMAND = ("seed_everything", "ckpt_path", "export", "report", "autotune", "weights_only", "verbose")
_TOP = ("model", "data", "trainer", *_OF_A_COMMAND, "config", "print_config")
# TRL's names, where ours differ. Those that are the same are found in their sections.
_FROM_TRL = {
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
    "weight_decay": "model.optimizer",
    "use_vllm": "model.rollout",
    "vllm_mode": "model.rollout",
    "environment_factory": "model.episodes.environment",
    "max_tool_calling_iterations": "model.episodes.max_turns",
    "per_device_train_batch_size": "model.micro_batch_tokens",
    "gradient_accumulation_steps": "model.micro_batch_tokens",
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


def _parameters(kind: Any) -> list[str] | None:
    """None where it takes any name."""
    parameters = inspect.signature(kind).parameters.values()
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters) else [p.name for p in parameters]


def _unknown(path: str, name: str, siblings: list[str]) -> str:
    elsewhere = {key: f"{at}.{key}" for at, kind in reversed(_SECTIONS.items()) for key in _parameters(kind) or ()}
    own = {sibling: f"{path}.{sibling}".lstrip(".") for sibling in siblings}
    places = elsewhere | _FROM_TRL | own
    near = [name] if name in places else get_close_matches(name, own, 1, 0.75) or get_close_matches(name, places, 1)
    hint = f" Did you mean {places[near[0]]}?" if near else ""
    return f"{f'{path}.{name}'.lstrip('.')}{_UNKNOWN}{hint}"


def _in_class(path: str, given: dict[str, Any]) -> Iterator[str]:
    name = str(given["class_path"])
    package, _, last = name.rpartition(".")
    try:
        names = dir(module := resolve_name(package))
    except (ImportError, AttributeError, ValueError):  # a short name, or the parser's own message says it
        return
    if not hasattr(module, last):
        hint = "".join(f" Did you mean {package}.{near}?" for near in get_close_matches(last, names, 1))
        yield f"{path}: there is no class {name}.{hint}"
    elif inspect.isclass(kind := getattr(module, last)):
        yield from _misspelt(path, given.get("init_args"), _parameters(kind))
        others = given.keys() - {"class_path", "init_args", "dict_kwargs"}
        yield from (f"{path}: put {other} under init_args, beside class_path." for other in sorted(map(str, others)))


def _misspelt(path: str, given: Any, known: list[str] | None) -> Iterator[str]:
    if isinstance(given, list):
        yield from (line for item in given for line in _misspelt(path, item, None))
    elif isinstance(given, dict) and "class_path" in given:
        yield from _in_class(path, given)
    if isinstance(given, dict) and "class_path" not in given:
        for key, value in given.items():
            name, _, rest = str(key).rstrip("+").partition(".")
            inner = f"{path}.{name}".lstrip(".")
            value = {rest: value} if rest else value
            if name == "init_args":
                yield from _misspelt(path, value, known)
            elif known is not None and name not in known:
                yield _unknown(path, name, known)
            else:
                yield from _misspelt(inner, value, _parameters(_SECTIONS[inner]) if inner in _SECTIONS else None)


def _flags(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each word with the value that it would have as a flag."""
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        yield flag, value if equals else following


def unknown_settings(words: list[str]) -> list[str]:
    """In these command-line words, and in the files that they name."""
    lines: list[str] = []
    for flag, value in _flags(words):
        try:
            if flag in _CONFIG_FLAGS:
                lines += _misspelt("", yaml.safe_load(Path(value).read_bytes()), list(_TOP))
            elif flag.startswith("--"):
                lines += _misspelt("", {flag[2:]: yaml.safe_load(value)}, list(_TOP))
        except (OSError, yaml.YAMLError):  # the parser's own message says it
            continue
    return list(dict.fromkeys(lines))


def syntax_error(words: list[str]) -> str | None:
    """In the first of the named files that has one. The parser's own message has no file name."""
    for flag, value in _flags(words):
        if flag in _CONFIG_FLAGS and Path(value).is_file():
            try:
                yaml.compose(Path(value).read_bytes())
            except yaml.MarkedYAMLError as error:
                lines = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
                where = f"line {lines[0]}" if len(lines) == 1 else f"lines {lines[0]} to {lines[-1]}"
                return f"{value}, {where}: this is not valid YAML: {error.problem}."
            except yaml.YAMLError as error:
                return f"{value} is not valid YAML: {str(error).splitlines()[0]}. Save it as UTF-8."
    return None


def shortened(message: str) -> list[str]:
    """Without the parser's account of each type that it tried."""
    chatter = re.compile(
        r"Does not validate|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>|Problem with given"
    )
    lines = (line.strip().removeprefix("- ") for line in masked(message).splitlines())
    kept = [re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", line) for line in lines if line and not chatter.match(line)]
    return [re.sub(r'Parser key ("[^"]*"):', r"In \1:", line)[:400] for line in dict.fromkeys(kept)][:8]


class BriefParser(LightningArgumentParser):
    def __init__(self, *args: Any, words: list[str] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.words = words or []

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        if (broken := syntax_error(self.words)) is not None:
            self.exit(2, f"Error: {visible(broken)}\n")
        # A subclass may have settings that are unknown here, so the parser must have stumbled over the same name.
        found = unknown_settings(self.words)
        lines = [
            line for line in found if _UNKNOWN not in line or line.split(_UNKNOWN)[0].rpartition(".")[2] in message
        ]
        lines = found if lines else shortened(message)
        self.exit(
            2, "Error: " + "\n  ".join(map(visible, [*lines, "For all settings: lightning-grpo fit --help"])) + "\n"
        )
