"""Takes the first path that passes its check, and the same one on every rank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import REFUSALS, UnsupportedModelError, is_out_of_memory

Fallbacks = Sequence[tuple[str, Callable[[], Any]]]  # each path's name, and what checks and builds it

# Relative error in float32. Right paths stay under a tenth of it.
TOLERANCE = 2e-4

_ranks: ContextVar[Ranks | None] = ContextVar("lightning_grpo_ranks", default=None)


class _Agreed(UnsupportedModelError):
    """A failure that all ranks know of."""


@contextmanager
def voting(ranks: Ranks) -> Iterator[None]:
    """Inside, a check that fails on one of these ranks fails on all, before they run another forward pass."""
    token = _ranks.set(ranks)
    try:
        yield
    finally:
        _ranks.reset(token)


def _votes(own: bool | str) -> list[bool | str]:
    """A string is a failure. A rank whose check has raised sends it to whichever vote the others reach next."""
    return (_ranks.get() or Ranks()).gather(own)


def holds_everywhere(own: bool | str) -> bool:
    votes = _votes(own)
    if isinstance(own, str):
        raise _Agreed(own)
    for rank, vote in enumerate(votes):
        if isinstance(vote, str):
            raise _Agreed(f"on rank {rank}, {vote}")
    return all(votes)


def require_everywhere(holds: bool, complaint: str) -> None:
    holds_everywhere(holds or complaint)


def is_close(actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def require_close(actual: Tensor, expected: Tensor, complaint: str) -> None:
    require_everywhere(is_close(actual, expected), complaint)


def first_that_passes(setting: str, wanted: str, fallbacks: Fallbacks) -> tuple[Any, str]:
    """Builds the first path that passes its check, and says why each one above it did not."""
    reasons: dict[str, str] = {}
    for name, build in fallbacks:
        if wanted not in ("auto", name):
            continue
        try:
            found = build()
            holds_everywhere(True)
        except REFUSALS as error:
            if is_out_of_memory(error):
                raise
            ours = isinstance(error, UnsupportedModelError)
            reasons[name] = str(error) if ours else f"it raised {type(error).__name__}: {error}".split("\n")[0][:160]
            failure = error
            if not isinstance(error, _Agreed):
                _votes(reasons[name])
        else:
            why = "; ".join(f"not {path}: {reason}" for path, reason in reasons.items() if path != name)
            return found, f"{name} ({why})" if why else name
    advice = "This model is not supported." if wanted == "auto" else f'Set {setting}="auto".'
    name, reason = reasons.popitem()
    raise UnsupportedModelError(f"{setting}={name!r} does not hold for this model: {reason}. {advice}") from failure
