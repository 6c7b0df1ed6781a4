"""Runs the checks of `checks.py` in a worker process, within limits on time and memory."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Literal

import cloudpickle

from lightning_grpo.rewards import checks
from lightning_grpo.rewards.pool import MemoryLimitError, Task, WorkerDied, shared_pool

cloudpickle.register_pickle_by_value(checks)

SECONDS = 5.0

Check = Literal["equivalent", "matches", "fits_schema"]

# Each check with the library that it needs, whose import does not count against the time limit.
_CHECKS: dict[Check, tuple[Callable[..., bool | ValueError], str]] = {
    "equivalent": (checks.equivalent, "math_verify"),
    "matches": (checks.matches, "re"),
    "fits_schema": (checks.fits_schema, "jsonschema"),
}


@cache
def _task(name: Check) -> Task:
    function, library = _CHECKS[name]
    return Task(f"check {name}", cloudpickle.dumps(partial(checks.quietly, function)), (library,))


def check(name: Check, *arguments: object) -> bool:
    """The check's verdict on these arguments. Past a limit it is False, with a warning."""
    verdict = None
    with suppress(TimeoutError, MemoryLimitError, WorkerDied):
        verdict = shared_pool().run(_task(name), {"arguments": arguments}, SECONDS).result
    if verdict is None:
        warnings.warn(f"A built-in reward could not judge a completion within {SECONDS:g} s: it gets 0.", stacklevel=1)
        return False
    if isinstance(verdict, ValueError):
        raise verdict
    return verdict
