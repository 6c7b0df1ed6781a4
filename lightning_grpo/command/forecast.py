"""How long a whole run will take and how much memory, from the one step that `check` has measured."""

import math
import sys
from dataclasses import dataclass

import lightning as L
import psutil
import torch
from lightning.pytorch.callbacks import Timer

from lightning_grpo.plugin.loops import callbacks_of, prompt_data, total_steps


@dataclass(frozen=True)
class RunLength:
    steps: int | None  # None where nothing limits them, or the data's length is not known
    validations: int
    val_batches: list[int]  # the rows that a rank has in each batch of one validation
    time_limit: float | None  # seconds


def _periodic_validations(trainer: L.Trainer, steps: int) -> tuple[int, bool]:
    """How many validations Lightning runs, and whether one follows the last step. Those by the clock are left out."""
    interval = trainer.val_check_batch
    epoch = trainer.num_training_batches
    if interval is None or interval == math.inf:
        return 0, False
    batches = steps * trainer.accumulate_grad_batches
    every_n_epochs = trainer.check_val_every_n_epoch
    if every_n_epochs is None or epoch == math.inf:
        return int(batches // interval), batches % interval == 0
    whole_epochs, steps_left = divmod(steps, math.ceil(epoch / trainer.accumulate_grad_batches))
    count = whole_epochs // every_n_epochs * int(epoch // interval)
    if not steps_left:
        return count, whole_epochs % every_n_epochs == 0 and epoch % interval == 0
    if (whole_epochs + 1) % every_n_epochs:
        return count, False
    batches_left = steps_left * trainer.accumulate_grad_batches
    return count + int(batches_left // interval), batches_left % interval == 0


def _val_batches(trainer: L.Trainer) -> list[int]:
    data = prompt_data(trainer)
    if data is None or "val" not in data.feeds:
        return []
    rows = math.ceil((data.feeds["val"].size or 0) / trainer.world_size)
    size = data.val_batch_size or data.batch_size
    batches = [min(size, rows - start) for start in range(0, rows, size)]
    limit = trainer.limit_val_batches
    return batches[: limit if isinstance(limit, int) else int(limit * len(batches))]


def run_length(trainer: L.Trainer, validates_first: bool) -> RunLength:
    """Call it once training has started, when Lightning knows the data."""
    steps = total_steps(trainer)
    periodic, validates_last = _periodic_validations(trainer, max(steps, 0))
    val_batches = _val_batches(trainer)
    validations = validates_first + periodic + (not validates_last) if val_batches else 0
    limits = [timer.time_remaining() for timer in callbacks_of(trainer, Timer)]
    return RunLength(steps if steps > 0 else None, validations, val_batches, next(iter(limits), None))


@dataclass(frozen=True)
class Pace:
    """What was measured on one rank."""

    start_up_seconds: float  # to read the data and to load and check the model
    step_seconds: float
    completions: int  # in one batch that was sampled
    sampling_seconds: float  # to generate and score that batch
    on_cpu: bool

    def batch_seconds(self, completions: int) -> float:
        """A batch that is narrower than the measured one saves a CPU time, but an accelerator hardly any."""
        widths = completions / max(self.completions, 1)
        return self.sampling_seconds * (widths if self.on_cpu else max(widths, 1.0))


def run_seconds(length: RunLength, pace: Pace, val_generations: int) -> float | None:
    if length.steps is None:
        return length.time_limit
    validation = sum(pace.batch_seconds(rows * val_generations) for rows in length.val_batches)
    seconds = pace.start_up_seconds + length.steps * pace.step_seconds + length.validations * validation
    return seconds if length.time_limit is None else min(seconds, length.time_limit)


def peak_bytes(device: torch.device) -> int:
    """The most that this process has held on a GPU, or else in the host's memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":  # it keeps no peak, but its cache has not shrunk since the update
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # Windows has none

    unit = 1 if psutil.MACOS else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
