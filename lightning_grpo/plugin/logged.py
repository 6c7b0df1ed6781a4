"""Hands a step's values to Lightning's loggers and callbacks."""

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_grpo.log import log
from lightning_grpo.ops.transfer import send
from lightning_grpo.plugin.loops import callbacks_of, is_fitting
from lightning_grpo.plugin.results import Validation

_LARGEST = torch.finfo(torch.float32).max


def _log(module: L.LightningModule, stage: str, values: dict[str, float], step: int) -> None:
    named = {f"{stage}/{name}": value for name, value in values.items()}
    # Lightning would number a step by those before it. Given a step, it leaves the epoch to us.
    named |= {"step": step, "epoch": module.current_epoch}
    numbers = send(torch.tensor(list(named.values()), dtype=torch.float32), module.device)
    for name, number in zip(named, numbers, strict=True):  # equal on all ranks already
        module.log(name, number, prog_bar=name == f"{stage}/reward", batch_size=1, sync_dist=stage == "val")


def log_step(module: L.LightningModule, values: dict[str, float], step: int) -> None:
    """Call it from `optimizer_step`."""
    results = module.trainer._results
    assert results is not None
    results.reset(fx="optimizer_step")  # Lightning would log an earlier step's value again for a name that this lacks
    _log(module, "train", values, step)


def _monitors(trainer: L.Trainer) -> dict[str, str]:
    """The held-out values that Lightning's own callbacks watch, each with "min" or "max"."""
    watchers = callbacks_of(trainer, EarlyStopping), callbacks_of(trainer, ModelCheckpoint)
    monitors = {str(one.monitor): one.mode for some in watchers for one in some}
    return {name.removeprefix("val/"): mode for name, mode in monitors.items() if name.startswith("val/")}


def log_validation(module: L.LightningModule, validation: Validation) -> None:
    """A value with a flaw reaches the loggers, but callbacks that watch it see the worst value there is."""
    trainer = module.trainer
    values = dict(validation.values)
    withheld = {}
    for name, mode in _monitors(trainer).items():
        is_ours = name in values or validation.has_gaps
        if not is_fitting(trainer) or trainer.sanity_checking or not is_ours or not (flaw := validation.flaw(name)):
            continue
        if name in values:
            withheld[name] = values.pop(name)
        trainer.callback_metrics[f"val/{name}"] = torch.tensor(_LARGEST if mode == "min" else -_LARGEST)
        if trainer.is_global_zero:
            log.warning("The validation of step %d is passed over for val/%s: %s.", validation.step, name, flaw)
    _log(module, "val", values, validation.step)
    if withheld:
        log_directly(trainer, withheld, validation.step)


def log_directly(trainer: L.Trainer, held_out: dict[str, float], step: int) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({f"val/{name}": value for name, value in held_out.items()}, step)
