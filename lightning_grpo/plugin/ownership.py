"""Ties a run to its job's folders, on rank 0 and for all ranks at once."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import lightning as L
from filelock import BaseFileLock

from lightning_grpo.checkpoint import folders
from lightning_grpo.checkpoint.job import Job
from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import SettingError
from lightning_grpo.plugin.loops import checkpointers, is_fitting, ranks_of

T = TypeVar("T")

# Their states hold the other job's paths, which they would write to and delete, and its best scores.
_BOUND_TO_A_JOB = {"best_model_path", "wait_count", "folder"}


def on_first_rank(ranks: Ranks, work: Callable[[], T]) -> T:
    """Runs work on files once. All ranks must call it, and all get its result or its refusal."""
    outcome: Any = None
    if ranks.rank == 0:
        try:
            outcome = work()
        except SettingError as error:
            outcome = error
    if isinstance(outcome := ranks.gather(outcome)[0], SettingError):
        raise outcome
    return outcome


def results_folder(trainer: L.Trainer, job: Job, adopt: bool, wanted: str | Path | None = None) -> Path:
    """Where this run's report, export and config go: by default the Trainer's log folder. All ranks must call it."""
    wanted = str(wanted or trainer.log_dir or "")
    folder = Path("lightning_logs" if "://" in wanted else wanted)

    def claim() -> Path:
        folders.check_writable(folder, "that folder, or the Trainer's default_root_dir")
        return folders.claim_for_results(folder, job, is_fitting(trainer), adopt)

    return on_first_rank(ranks_of(trainer), claim)


def forget_other_jobs_files(checkpoint: dict[str, Any]) -> None:
    states = checkpoint.get("callbacks", {})
    for key in [key for key, state in states.items() if isinstance(state, dict) and state.keys() & _BOUND_TO_A_JOB]:
        del states[key]


@dataclass
class Locks:
    _held: list[BaseFileLock] = field(default_factory=list)

    def take(self, ranks: Ranks, folder: Path, purpose: str, setting: str) -> None:
        """Locks the folder for this run. All ranks must call it."""
        on_first_rank(ranks, lambda: self._held.append(folders.lock(folder, purpose, setting)))

    def take_checkpoint_folders(self, trainer: L.Trainer) -> None:
        for name in sorted({str(callback.dirpath) for callback in checkpointers(trainer)}):
            if "://" not in name:
                self.take(ranks_of(trainer), Path(name), "checkpoints", "default_root_dir or dirpath")

    def release(self) -> None:
        while self._held:
            held = self._held.pop()
            with suppress(OSError):
                Path(held.lock_file).unlink()  # while it is held, so that it is not the next run's
            held.release()
