"""A run's settings as plain data, for its loggers, its report and its model card."""

import inspect
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import fields, is_dataclass
from functools import partial
from os import PathLike
from typing import Any

import lightning as L
import torch
import yaml
from peft import PeftConfig

from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.errors import visible
from lightning_grpo.redaction import masked, without_secrets

Settings = dict[str, dict[str, Any]]  # under "model", "data" and "trainer", in plain types and without secrets

_MOST_ITEMS = 32  # a longer list is data, not a setting
_URL_QUERY = re.compile(r"(\w://[^\s?]*)\?[^\s#]*")  # which may be a signature or a key
_OF_THE_TRAINER = ("max_steps", "max_epochs", "precision", "gradient_clip_val", "accumulate_grad_batches", "world_size")


def _arguments_of(value: Any) -> dict[str, Any]:
    """The attributes that are named like an argument of the class, or of one of its bases."""
    if is_dataclass(value):
        return {item.name: getattr(value, item.name) for item in fields(value)}
    kinds = [kind for kind in type(value).__mro__ if "__init__" in vars(kind) and kind is not object]
    names = [name for kind in kinds for name in inspect.signature(vars(kind)["__init__"]).parameters]
    return {name: vars(value)[name] for name in names if name in vars(value)}


def described(value: Any) -> Any:
    """This package's objects become their arguments, and any other becomes its name."""
    if isinstance(value, str | PathLike | torch.dtype):
        return str(getattr(value, "value", value)).removeprefix("torch.")
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {str(name): described(item) for name, item in value.items()}
    if isinstance(value, set):
        return described(sorted(value, key=str))
    if isinstance(value, list | tuple):
        return list(map(described, value)) if len(value) <= _MOST_ITEMS else f"{len(value)} items"
    if isinstance(value, partial):
        return {"class": described(value.func), **described(value.keywords)}
    is_ours = any(kind.__module__.startswith("lightning_grpo.") for kind in type(value).__mro__)
    if is_ours or isinstance(value, PeftConfig):
        return {"class": type(value).__name__, **described(_arguments_of(value))}
    return str(getattr(value, "name_or_path", None) or getattr(value, "__name__", type(value).__name__))


def _of_data(data: Any) -> dict[str, Any]:
    if not isinstance(data, PromptDataModule):
        return {}
    settings = _arguments_of(data) | _arguments_of(data.maker) | _arguments_of(data.maker.format)
    names = inspect.signature(PromptDataModule).parameters.keys() - {"train", "val"}  # which may be the rows themselves
    return {"train": data.paths()} | {name: value for name, value in settings.items() if name in names}


def settings_of(trainer: L.Trainer, model: dict[str, Any]) -> Settings:
    """A run's settings, from its Trainer and its module's arguments."""
    settings = {
        "model": model,
        "data": _of_data(trainer.datamodule),  # type: ignore[attr-defined]
        "trainer": {name: getattr(trainer, name) for name in _OF_THE_TRAINER},
    }
    return without_secrets(described(settings))


def log_settings(trainer: L.Trainer, settings: Settings) -> None:
    """Not through `save_hyperparameters`: LightningCLI lets those of a checkpoint overrule the YAML."""
    if trainer.enable_autolog_hparams:
        for logger in trainer.loggers:
            logger.log_hyperparams(deepcopy(settings))  # a logger may change what it is given


def shareable(text: str) -> str:
    """A name or a setting for a page that others may see: without a URL's login and query, or a key in its text."""
    return masked(_URL_QUERY.sub(r"\1", text))


def _worth_showing(value: Any) -> Any:
    """The value without the settings that are unset, and with each text made shareable."""
    if isinstance(value, dict):
        shown = {name: _worth_showing(item) for name, item in value.items()}
        return {name: item for name, item in shown.items() if item not in (None, {}, [])}
    if isinstance(value, list):
        return [_worth_showing(item) for item in value]
    return shareable(value) if isinstance(value, str) else value


def as_yaml(settings: Settings) -> str:
    """The settings for people to read."""
    shown = _worth_showing(settings)
    return visible(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100))
