"""Errors that callers can catch, and checks for settings."""

import math
import numbers
import re
import sys
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from traceback import extract_tb, format_list, walk_tb
from types import TracebackType
from typing import Any, TypeVar

import torch

E = TypeVar("E", bound=BaseException)

# How other people's models and templates say that they cannot take a call.
REFUSALS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError)
INTERRUPTIONS = (KeyboardInterrupt, SystemExit)
# Control characters but for new line and tab, those that reorder text, and lone surrogates.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str, limit: int | None = None) -> str:
    """Spells out what a terminal would act on. A text over the limit loses its middle."""
    if limit is not None and len(text) > limit:
        text = f"{text[: limit // 2]} […] {text[len(text) - limit // 2 :]}"
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _Quoting(Exception):
    """Its message may quote a file, a model or a server."""

    def __str__(self) -> str:
        return visible(super().__str__(), 4000)


class DataError(_Quoting, ValueError):
    """A file or a row cannot be used."""


class RewardError(_Quoting, RuntimeError):
    """A user's reward or environment failed, or returned something unusable."""

    def report(self) -> str:
        """The frames of the user's code, the message and its notes: a traceback without the trainer's part."""
        cause = self.__cause__
        if cause is not None and cause.__traceback__ is None:  # it stands for an exception in a worker process
            frames = str(cause).lstrip("\n")
        else:
            every = extract_tb(cause.__traceback__ if cause is not None else None)
            package = Path(__file__).parent
            frames = "".join(format_list([frame for frame in every if package not in Path(frame.filename).parents]))
        return visible("\n".join([f"{frames}Error: {self}", *vars(self).get("__notes__", ())]))


class CheckError(RuntimeError):
    """A built-in reward reached no verdict on a completion. In a run, that counts as a time-out does."""


class SettingError(ValueError):
    """A setting cannot be used. Its message says it all, so the command shows no traceback."""


class NonFiniteError(FloatingPointError):
    """The model's outputs or gradients are NaN or infinite."""


class UnsupportedModelError(ValueError):
    """A model, or a path forced on it, failed its start-up check."""


class EngineError(_Quoting, RuntimeError):
    """A rollout engine is missing, unreachable, or out of step with the policy."""


class FastPathWarning(RuntimeWarning):
    """This package's own code raised an exception in a fast path, which then stepped aside. Tests make it an error."""


def is_out_of_memory(error: BaseException) -> bool:
    # Only accelerators have an error class for it; the CPU allocator, oneDNN and MPS raise RuntimeError.
    signs = ["can't allocate memory", "not enough memory", "out of memory", "bad_alloc", "could not create a primitive"]
    signs += ["_STATUS_ALLOC_FAILED", "_ALLOCATION_FAILED", "cudaErrorMemoryAllocation"]  # cuBLAS, cuDNN and their kin
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def _raised_by_us(error: Exception) -> str | None:
    """The place in this package that raised it, if one did. A call into torch counts as its caller's."""
    for frame, line in reversed(list(walk_tb(error.__traceback__))):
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


def on_all_ranks(error: E) -> E:
    """Marks an error that every rank raises at the same point, so that they can still write a checkpoint together."""
    vars(error)["on_all_ranks"] = True
    return error


@dataclass
class Blame:
    """Turns a failure in a user's code into a `RewardError` that says whose code it was, and on which row."""

    culprit: str
    lets_pass: tuple[type[BaseException], ...] = INTERRUPTIONS  # those that may come from outside that code

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        called_exit = kind is SystemExit  # SIGTERM raises a subclass
        if error is not None and (called_exit or not isinstance(error, self.lets_pass)):
            raise RewardError(f"{self.culprit} raised {type(error).__name__}: {error}") from error


def require(holds: bool, message: str) -> None:
    if not holds:
        raise SettingError(message)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    require(value in list(choices), f"{name}={value!r} is unknown. Choose one of: {', '.join(map(str, choices))}.")


def require_counts(minimum: int = 1, **settings: int | None) -> None:
    """Each setting is None or a whole number of at least `minimum`."""
    for name, value in settings.items():
        if value is not None:
            require_count(name, value, minimum)


def require_number(
    name: str,
    value: Any,
    *,
    above: float = -math.inf,
    at_least: float = -math.inf,
    at_most: float = math.inf,
    optional: bool = False,
) -> None:
    """The setting is a finite number within these bounds. An optional one may be None."""
    if value is None and optional:
        return
    bounds = {"above": above, "at least": at_least, "at most": at_most}
    limits = " and".join(f" {word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound))
    wanted = f"a finite number{',' if limits else ''}{limits}{', or None' if optional else ''}"
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    fits = is_number and abs(value) <= sys.float_info.max and value > above and at_least <= value <= at_most
    require(fits, f"{name}={value!r} must be {wanted}.")


def require_flag(name: str, value: object, optional: bool = False) -> None:
    """The text "false" would count as true."""
    require(value in (True, False) or (optional and value is None), f"{name}={value!r} must be true or false.")


def require_text(name: str, value: object) -> None:
    require(isinstance(value, str) and bool(value), f"{name}={value!r} must be non-empty text.")


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def require_count(name: str, value: object, minimum: int = 1) -> None:
    whole = isinstance(value, int) and not isinstance(value, bool) and value >= minimum
    require(whole, f"{name}={value!r} must be a whole number of at least {minimum}.")
