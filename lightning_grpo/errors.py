"""Errors that callers can catch, and checks for settings."""

from collections.abc import Collection
from types import TracebackType

import torch

# How models say that they cannot take a call.
REFUSALS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError)


class DataError(ValueError):
    """A file or a row cannot be used."""


class RewardError(RuntimeError):
    """A user's reward or environment failed, or returned something unusable."""


class NonFiniteError(FloatingPointError):
    """The model's outputs or gradients are NaN or infinite."""


class UnsupportedModelError(ValueError):
    """A model, or a path forced on it, failed its start-up check."""


class EngineError(RuntimeError):
    """A rollout engine is missing, unreachable, or out of step with the policy."""


def is_out_of_memory(error: BaseException) -> bool:
    # Only accelerators have an error class for it; the CPU allocator, oneDNN and MPS raise RuntimeError.
    signs: tuple[str, ...]
    signs = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc", "could not create a primitive")
    signs += ("_STATUS_ALLOC_FAILED", "_ALLOCATION_FAILED", "cudaErrorMemoryAllocation")  # cuBLAS, cuDNN and their kin
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


class Blame:
    """Turns a failure in a user's code into a `RewardError` that says whose code it was, and on which row."""

    def __init__(self, culprit: str) -> None:
        self.culprit = culprit

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, Exception):
            raise RewardError(f"{self.culprit} raised {type(error).__name__}: {error}") from error


def require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    require(value in choices, f"{name}={value!r} is unknown. Choose one of: {', '.join(map(str, choices))}.")


def require_counts(minimum: int = 1, **settings: int | None) -> None:
    """Each setting is None or a whole number of at least `minimum`."""
    for name, value in settings.items():
        whole = isinstance(value, int) and not isinstance(value, bool) and value >= minimum
        require(value is None or whole, f"{name}={value!r} must be a whole number of at least {minimum}.")
