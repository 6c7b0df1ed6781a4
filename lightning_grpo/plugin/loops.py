"""What this package reads from Lightning's Trainer and its loops, and the few counters that it overwrites."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import lightning as L
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint

from lightning_grpo.collect.lookahead import Upcoming
from lightning_grpo.data.feed import PromptBatch, StreamFeed
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import require
from lightning_grpo.rewards.scorer import TrainerState

C = TypeVar("C", bound=L.Callback)
UNKNOWN_BATCH = 64  # prompts, for a user's own DataLoader

# Reading


def ranks_of(trainer: L.Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size)


def is_fitting(trainer: L.Trainer | None) -> bool:
    return trainer is not None and trainer.state.fn == "fit"


def data_module(trainer: L.Trainer) -> L.LightningDataModule | None:
    return trainer.datamodule  # type: ignore[attr-defined]


def prompt_data(trainer: L.Trainer) -> PromptDataModule | None:
    data = data_module(trainer)
    return data if isinstance(data, PromptDataModule) else None


def prompts_a_step(trainer: L.Trainer, training: bool) -> int:
    """On each rank."""
    data = prompt_data(trainer)
    if training:
        return (UNKNOWN_BATCH if data is None else data.batch_size) * trainer.accumulate_grad_batches
    return UNKNOWN_BATCH if data is None else data.val_batch_size or data.batch_size


def all_callbacks(trainer: L.Trainer) -> list[L.Callback]:
    """The Trainer's own list, in the order in which it calls them."""
    return trainer.callbacks  # type: ignore[attr-defined]


def callbacks_of(trainer: L.Trainer, kind: type[C]) -> list[C]:
    return [callback for callback in all_callbacks(trainer) if isinstance(callback, kind)]


def checkpointers(trainer: L.Trainer) -> list[ModelCheckpoint]:
    """The checkpoint callbacks. Those that follow the run come before those that keep its best step."""
    return sorted(callbacks_of(trainer, ModelCheckpoint), key=lambda callback: callback.monitor is not None)


def validates_all_rows(trainer: L.Trainer) -> bool:
    """Whether the validation under way covers the held-out rows, which a short sanity check does not."""
    return not trainer.sanity_checking or trainer.num_sanity_val_steps == math.inf


def total_steps(trainer: L.Trainer) -> int:
    """The steps of this fit, once its data is known. -1 where there is no limit."""
    limits = [trainer.max_steps]
    if trainer.num_training_batches != math.inf:
        steps_an_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        limits.append(steps_an_epoch * (trainer.max_epochs or 0))
    return min((steps for steps in limits if steps > 0), default=-1)


def has_reached_limit(trainer: L.Trainer) -> bool:
    has_no_epoch_left = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch
    return trainer.global_step > 0 and (0 <= trainer.max_steps <= trainer.global_step or has_no_epoch_left)


def schedule_length(trainer: L.Trainer) -> int:
    """The steps of this fit, before its data is known. It loads the data only if it must."""
    if trainer.max_steps > 0 and trainer.max_epochs in (None, -1):
        return trainer.max_steps
    steps = trainer.estimated_stepping_batches
    require(0 < steps < math.inf, "This schedule needs the length of the run. Set the Trainer's max_steps.")
    return int(steps)


def trainer_state(trainer: L.Trainer) -> TrainerState:
    batches = trainer.num_training_batches
    share = trainer.fit_loop.epoch_loop.batch_progress.current.completed / batches if batches else 0.0
    return TrainerState(
        global_step=trainer.global_step,
        max_steps=total_steps(trainer) if is_fitting(trainer) and trainer.max_steps < 0 else trainer.max_steps,
        epoch=trainer.current_epoch + share,
        num_train_epochs=trainer.max_epochs or 0,
        is_world_process_zero=trainer.is_global_zero,
        is_local_process_zero=trainer.local_rank == 0,
    )


def _batches_a_step(trainer: L.Trainer, epoch: int) -> int:
    schedulers = callbacks_of(trainer, GradientAccumulationScheduler)
    return schedulers[0].get_accumulate_grad_batches(epoch) if schedulers else trainer.accumulate_grad_batches


def _following(
    trainer: L.Trainer, batch: PromptBatch, state: TrainerState, steps: int
) -> Iterator[tuple[PromptBatch, TrainerState]]:
    """This batch and those of so many more steps, as Lightning will count them."""
    step = state.global_step
    epoch = trainer.current_epoch
    length = trainer.num_training_batches
    index = trainer.fit_loop.batch_idx
    ends_epoch = trainer.is_last_batch
    following = batch.following()
    while True:
        yield batch, replace(state, global_step=step, epoch=epoch + index / length)
        index += 1
        if ends_epoch or index >= length:
            step += 1
            epoch += 1
            index = 0
        elif index % _batches_a_step(trainer, epoch) == 0:
            step += 1
        if step > state.global_step + steps or step == trainer.max_steps or epoch == trainer.max_epochs:
            return
        if (found := next(following, None)) is None:
            return
        batch, ends_pass = found
        ends_epoch = ends_pass and isinstance(batch.feed, StreamFeed)


def upcoming(trainer: L.Trainer, batch: PromptBatch, max_staleness: int) -> Upcoming:
    state = trainer_state(trainer)
    return Upcoming(list(_following(trainer, batch, state, 0)), _following(trainer, batch, state, max_staleness))


def is_validation_due(trainer: L.Trainer) -> bool:
    """Whether Lightning will validate after the batch that has just ended."""
    return trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]


# Overwriting. An exact resume needs each of these.


def count_epoch_as_begun(trainer: L.Trainer) -> None:
    """Resumed from an epoch's last batch, Lightning does not count the next as begun, and may later repeat it."""
    for epochs in (trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current):
        epochs.ready = epochs.started = epochs.processed + 1  # type: ignore[attr-defined]


def recount_batches(checkpoint: dict[str, Any], batches_done: int) -> None:
    """Lightning counts an epoch in batches, of which there are more or fewer with other ranks or batch sizes."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
    if progress["processed"]:
        shift = batches_done - progress["processed"]
        progress.update({name: count + shift for name, count in progress.items()})


def set_limits(trainer: L.Trainer, max_steps: int, max_epochs: int | None) -> None:
    trainer.fit_loop.epoch_loop.max_steps = max_steps
    trainer.fit_loop.max_epochs = max_epochs


def validate_now(trainer: L.Trainer) -> None:
    """Runs a validation from a hook of training."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True
