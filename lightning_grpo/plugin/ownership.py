"""Ties a run to its folders, on rank 0 and for all ranks at once."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from filelock import BaseFileLock

from lightning_grpo.checkpoint import folders
from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import SettingError

T = TypeVar("T")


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


@dataclass
class Locks:
    _held: list[BaseFileLock] = field(default_factory=list)

    def take(self, ranks: Ranks, folder: Path, purpose: str, setting: str) -> None:
        """Locks the folder for this run. All ranks must call it."""
        on_first_rank(ranks, lambda: self._held.append(folders.lock(folder, purpose, setting)))

    def release(self) -> None:
        while self._held:
            held = self._held.pop()
            with suppress(OSError):
                Path(held.lock_file).unlink()  # while it is held, so that it is not the next run's
            held.release()
