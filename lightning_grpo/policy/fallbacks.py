"""Takes the first path that passes its check, and the same one on every rank."""

import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from torch import Tensor

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import REFUSALS, FastPathWarning, NonFiniteError, UnsupportedModelError, is_out_of_memory

T = TypeVar("T")
Fallbacks = Sequence[tuple[str, Callable[[], T]]]  # each path's name, and what checks and builds it

# Relative error in float32. Right paths stay under a tenth of it.
TOLERANCE = 2e-4
ROUNDING_MARGIN = 3  # two honest computations in half precision differ from the exact one by unlike amounts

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


def _raised_by_us(error: Exception) -> str | None:
    """The place in this package that raised it, if one did. A call into torch counts as its caller's."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package != "torch" and not frame.f_code.co_name.startswith("__torch_"):
            return f"{module}, line {line}" if package == "lightning_grpo" else None
    return None


def reason_to_step_aside(error: Exception, subject: str = "it") -> str:
    """Why a fast path is not taken, after it raised this. Running out of memory is no reason, and is raised again."""
    if is_out_of_memory(error):
        raise error
    if isinstance(error, UnsupportedModelError):
        return str(error)
    raised = f"raised {type(error).__name__}: {error}".splitlines()[0][:160]
    if not isinstance(error, NonFiniteError) and (place := _raised_by_us(error)) is not None:
        advice = "The run goes on by a slower path. Please report this, with the model's name."
        warnings.warn(f"A fault in {place} {raised}. {advice}", FastPathWarning, stacklevel=1)
    return f"{subject} {raised}"


def first_that_passes(setting: str, wanted: str, fallbacks: Fallbacks[T]) -> tuple[T, str]:
    """Builds the first path that passes its check, and says why each one above it did not."""
    reasons: dict[str, str] = {}
    for name, build in fallbacks:
        if wanted not in ("auto", name):
            continue
        try:
            found = build()
            holds_everywhere(True)
        except REFUSALS as error:
            reasons[name] = reason_to_step_aside(error)
            failure = error
            if not isinstance(error, _Agreed):
                _votes(reasons[name])
        else:
            why = "; ".join(f"not {path}: {reason}" for path, reason in reasons.items() if path != name)
            return found, f"{name} ({why})" if why else name
    advice = "This model is not supported." if wanted == "auto" else f'Set {setting}="auto".'
    name, reason = reasons.popitem()
    raise UnsupportedModelError(f"{setting}={name!r} does not hold for this model: {reason}. {advice}") from failure
