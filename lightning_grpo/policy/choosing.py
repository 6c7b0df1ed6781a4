"""The runner of the start-up checks: it takes the first path that passes, and the same one on every rank."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import REFUSALS, UnsupportedModelError, reason_to_step_aside

T = TypeVar("T")
# After each comparison it yields what is wrong, or None. Then it returns the path. The ranks vote at every yield, so
# that under FSDP2 none begins a pass that another will skip.
Check = Generator[str | None, None, T]


@dataclass(frozen=True)
class Choice(Generic[T]):
    name: str
    value: T
    rejected: Mapping[str, str] = field(default_factory=dict)  # each faster path, with the reason

    def __str__(self) -> str:
        reasons = "; ".join(f"not {name}: {reason}" for name, reason in self.rejected.items())
        return f"{self.name} ({reasons})" if reasons else self.name


def unless(holds: bool, complaint: str) -> str | None:
    return None if holds else complaint


def unchecked(path: T) -> Check[T]:
    """For a path that is right by construction."""
    yield None
    return path


def _vote(ranks: Ranks, own: str | None) -> str | None:
    others = (f"on rank {rank}, {fault}" for rank, fault in enumerate(ranks.gather(own)) if fault)
    return own or next(others, None)


def _run(ranks: Ranks, check: Check[T]) -> tuple[T | None, str | None]:
    """The path, or else what is wrong with it."""
    with closing(check):
        while True:
            try:
                fault = next(check)
            except StopIteration as passed:
                return passed.value, _vote(ranks, None)
            except REFUSALS as error:
                fault = reason_to_step_aside(error)
            if fault := _vote(ranks, fault):
                return None, fault


def fault_of(ranks: Ranks, check: Check[T]) -> str | None:
    return _run(ranks, check)[1]


def choose(
    ranks: Ranks, candidates: Iterable[tuple[str, Check[T]]], setting: str = "", wanted: str = "auto"
) -> Choice[T]:
    """The first candidate that passes. A user's `setting` may allow only the one that is `wanted`."""
    rejected: dict[str, str] = {}
    for name, check in candidates:
        if wanted in ("auto", name):
            path, fault = _run(ranks, check)
            if fault is None:
                rejected.pop(name, None)  # a faster form of it
                return Choice(name, path, rejected)  # type: ignore[arg-type]
            rejected[name] = fault
    name, reason = rejected.popitem()
    raise UnsupportedModelError(f'{setting}={name!r} does not hold for this model: {reason}. Set {setting}="auto".')
