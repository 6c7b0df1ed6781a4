"""One user function: which arguments it takes, what it may return, and one call of it with its attempts."""

import hashlib
import inspect
import math
import numbers
import pickle
import pkgutil
import re
import sys
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain, count
from types import SimpleNamespace
from typing import Any, Literal, Self

import cloudpickle
import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from lightning_grpo.errors import Blame, RewardError, SettingError, require
from lightning_grpo.records import Group, Row, own_copy
from lightning_grpo.rewards import worker
from lightning_grpo.rewards.model import RewardModel
from lightning_grpo.rewards.pool import Task, WorkerError, shared_pool

PER_RUN = ("trainer_state", "log_metric", "log_extra")
PLURALS = {"prompt": "prompts", "completion": "completions", "environment": "environments"}
_OWN_ARGUMENTS: dict[str, Collection[str]] = {
    "completion": PLURALS.keys(),
    "group": ("prompt", "group", "environments"),
    "batch": PLURALS.values(),
}
LARGEST_SCORE = float(np.finfo(np.float32).max)  # advantages and logs are float32

_WHAT_IT_TAKES = (
    "Rename the column or the parameter. A reward takes either "
    "`completion` (one sample), `group` (those of one prompt) or `completions` (a batch)."
)
Scope = Literal["completion", "group", "batch"]  # what one call scores
_SCOPES: dict[str, Scope] = {"completions": "batch", "completion": "completion", "group": "group"}  # by parameter
Entry = tuple[Group, int]  # a completion, by its group and its place there


def resolve(given: Any) -> Callable[..., Any]:
    """A callable, from itself, its class or its import path."""
    if isinstance(given, str):
        try:
            given = pkgutil.resolve_name(given)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(
                f"Cannot import {given!r}: {error}. Write module.function, with the file in the working directory. "
                "For a reward model, use lightning_grpo.rewards.RewardModel."
            ) from error
    if isinstance(given, PreTrainedModel):
        return RewardModel(given)
    require(callable(given), f"{given!r} is not callable. Give a function, or its import path.")
    function: Any = given() if inspect.isclass(given) else given
    return function


def _name_of(function: Any) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(function).__name__).lower()
    return getattr(function, "__name__", snake).strip("<>")


def unique_name(function: object, taken_names: Collection[str]) -> str:
    stem = _name_of(function)
    names = chain([stem], (f"{stem}_{number}" for number in count(2)))
    return next(name for name in names if name not in taken_names)


@dataclass(frozen=True)
class Parameters:
    """What a user's function asks for."""

    named: list[str]
    required: list[str]  # those of `named` that have no default
    takes_all: bool  # it has **kwargs

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        every = inspect.signature(function).parameters.values()
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = [p.name for p in named if p.default is p.empty]
        return cls([p.name for p in named], required, any(p.kind is p.VAR_KEYWORD for p in every))


def lacking_column(who: str, name: str, row: Row, way_out: str) -> RewardError:
    has = ", ".join(row.columns) or "none"
    return RewardError(f"{who} needs {name!r}, but {row.where} has no such column (it has: {has}). {way_out}")


class RewardFunction:
    def __init__(self, given: Any, taken_names: Collection[str] = ()) -> None:
        self.function = function = resolve(given)
        self.name = unique_name(function, taken_names)
        parameters = Parameters.of(getattr(function, "forward", function))
        self.named = parameters.named
        self.takes_all = parameters.takes_all
        self.scope: Scope = next((scope for name, scope in _SCOPES.items() if name in self.named), "batch")
        self.required = [*parameters.required, *getattr(function, "needs_columns", ())]
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self.is_built_in = str(getattr(function, "__module__", "")).startswith("lightning_grpo.")
        self.is_self_limiting = str(getattr(function, "__module__", "")).startswith("lightning_grpo.rewards.")

    @property
    def can_leave_trainer(self) -> bool:
        """Whether `reward_processes` may send it to a worker. The built-in rewards send their slow parts themselves."""
        if self.is_async or self.is_built_in or self.reward_model is not None:
            return False
        return not {"environment", "environments"}.intersection(self.named)

    @property
    def reward_model(self) -> RewardModel | None:
        function = self.function.func if isinstance(self.function, partial) else self.function
        return function if isinstance(function, RewardModel) else None

    def check_columns(self, row: Row) -> None:
        known = {*row.columns, *_OWN_ARGUMENTS[self.scope], *PER_RUN, "completion_ids", "prefill", "agent_reward"}
        for name in self.required:
            if name not in known and name.lower() not in known:
                raise lacking_column(f"The reward {self.name}", name, row, _WHAT_IT_TAKES)
        if hasattr(self.function, "check_row"):
            with Blame(f"On {row.where}, the reward {self.name}"):
                self.function.check_row(row.columns)

    @property
    def columns(self) -> list[str]:
        """The names that it asks for, which may be those of columns."""
        return list(dict.fromkeys([*self.named, *self.required]))

    def wants(self, name: str) -> bool:
        return self.takes_all or name in map(str.lower, self.named)

    def select(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        found = {name: name if name in arguments else name.lower() for name in self.named}
        chosen = {name: arguments[key] for name, key in found.items() if key in arguments}
        return {**arguments, **chosen} if self.takes_all else chosen

    def values(self, result: Any, rows: Sequence[str]) -> list[float]:
        """One number for each row of a call, with NaN where there is none. It may be infinite."""
        if isinstance(result, Tensor | np.ndarray):
            result = result.tolist()
        if self.scope == "completion":
            result = [result]
        if not isinstance(result, list | tuple) or len(result) != len(rows):
            got = f"{len(result)} values" if isinstance(result, list | tuple) else f"a {type(result).__name__}"
            raise RewardError(
                f"The reward {self.name} returned {got} for the {len(rows)} completions from {rows[0]} on. Return a "
                "list with one number for each, or name the parameter `completion` to score one at a time."
            )
        return [self._number(value, row) for value, row in zip(result, rows, strict=True)]

    def _number(self, value: Any, row: str) -> float:
        if isinstance(value, Tensor | np.generic | np.ndarray) and value.ndim == 0:
            value = value.item()
        if value is None:
            return math.nan
        if not isinstance(value, numbers.Real):
            raise RewardError(f"The reward {self.name} returned {value!r:.80} for {row}. Return a number or None.")
        size: Any = abs(value)  # a float cannot hold every integer
        if LARGEST_SCORE < size < math.inf:
            raise RewardError(f"The reward {self.name} returned a number beyond ±3e38 for {row}. Scale or clip it.")
        return float(value)


def task_of(reward: RewardFunction) -> Task:
    """The reward as it is sent to a worker process."""
    # No worker imports the user's script. In a rank that was spawned, the script is not named __main__.
    cloudpickle.register_pickle_by_value(sys.modules["__main__"])
    try:
        return Task(f"reward {reward.name}", cloudpickle.dumps(reward.function))
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise SettingError(
            f"reward_processes cannot send the reward {reward.name} to another process: {error}. Open its clients, "
            "connections and locks when it is called, or use reward_threads instead."
        ) from error


@dataclass(eq=False)
class Call:
    reward: RewardFunction
    entries: list[Entry]
    arguments: dict[str, Any]
    values: list[float] = field(default_factory=list)  # one for each entry, once it has succeeded
    metrics: list[tuple[str, Any]] = field(default_factory=list)  # what its last attempt logged
    extras: dict[str, list[Any]] = field(default_factory=dict)
    retries: int = 0
    failure: str | None = None
    started: float | None = None  # when the attempt under way began
    pending: Awaitable[Any] | None = None  # what a plain function has left to be awaited

    @property
    def rows(self) -> list[str]:
        return [group.prompt.row.where for group, _ in self.entries]

    @property
    def title(self) -> str:
        rows = list(dict.fromkeys(self.rows))
        return f"On {'; '.join(rows[:4])}{'; …' if len(rows) > 4 else ''}, the reward {self.reward.name}"

    @property
    def can_leave_trainer(self) -> bool:
        """An episode's environment is a live object, so a call that gets one stays beside it."""
        given = self.reward.select(self.arguments)
        return self.reward.can_leave_trainer and not {"environment", "environments"}.intersection(given)

    @property
    def seed(self) -> int:
        """It follows from what is scored, so neither the worker nor the order of calls changes what a reward draws."""
        scored = [(group.prompt.ids, index, group.completions[index].ids) for group, index in self.entries]
        key = self.reward.name, self.arguments["trainer_state"].global_step, self.retries, scored
        return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())

    def seeded_attempt(self) -> Any:
        """Draws as it would in a worker. Any thread but the main one would disturb the trainer's own draws."""
        if self.reward.is_built_in or threading.current_thread() is not threading.main_thread():
            return self.attempt()
        with worker.seeded(self.seed):
            return self.attempt()

    def attempt(self) -> Any:
        return self.reward.function(**own_copy(self.reward.select(self.arguments | self._new_loggers())))

    async def awaited_attempt(self) -> Any:
        pending, self.pending = self.pending, None
        return await (pending or self.attempt())

    def attempt_in_process(self, task: Task, seconds: float | None) -> Any:
        """Waits for a worker, which is killed after `seconds`."""
        offered = self._new_loggers()
        arguments = self.reward.select(self.arguments | offered)
        loggers = {name: arguments.pop(name) for name in offered if name in arguments}
        if "trainer_state" in arguments:  # its class would import torch in the worker
            arguments["trainer_state"] = SimpleNamespace(**asdict(arguments["trainer_state"]))
        try:
            with Blame(self.title, lets_pass=(TimeoutError, WorkerError)):
                result, logged = shared_pool().run(task, arguments, seconds, list(loggers), self.seed)
        except WorkerError as error:
            raise RewardError(f"{self.title} {error}") from error.__cause__ or error
        except RewardError as error:
            error.add_note("That was on the way to or from a worker. reward_processes=0 keeps it in the trainer.")
            raise
        with Blame(self.title):
            for logger, name, value in logged:
                loggers[logger](name, value)
        return result

    def _new_loggers(self) -> dict[str, Callable[[str, Any], None]]:
        # An earlier attempt that timed out may still be running, and must not write into these.
        metrics = self.metrics = []
        extras = self.extras = {}

        def log_extra(column: str, values: Any) -> None:
            extras[column] = [values] if self.reward.scope == "completion" else list(values)
            given, count = len(extras[column]), len(self.entries)
            require(given == count, f"log_extra({column!r}) got {given} values for {count} rows.")

        return {"log_metric": lambda name, value: metrics.append((name, value)), "log_extra": log_extra}

    def accept(self, result: Any) -> None:
        """Takes what an attempt returned and logged. What cannot be used is a bug, so it is never tried again."""
        self.values = self.reward.values(result, self.rows)
        self.metrics = [(name, self._logged_numbers(name, value)) for name, value in self.metrics]

    def _logged_numbers(self, name: Any, value: Any) -> list[float]:
        if not (isinstance(name, str) and name):
            raise RewardError(f"{self.title} called log_metric with {name!r:.80} for a name. Give a text.")
        items = np.array(value.tolist() if hasattr(value, "tolist") else value, object).flat
        try:
            return [float(item) for item in items]
        except (TypeError, ValueError, OverflowError) as error:
            raise RewardError(f"{self.title} gave log_metric({name!r}) no usable number: {error}.") from error


def first_failures(calls: Sequence[Call]) -> dict[str, str | None]:
    """By reward: None if it gave a number, or else its first failure. One that did neither is left out."""
    outcomes = {call.reward.name: call.failure for call in reversed(calls) if call.failure}
    return outcomes | {call.reward.name: None for call in calls if not all(map(math.isnan, call.values))}
