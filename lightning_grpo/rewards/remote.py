"""A user's reward in a worker process: what is sent there, and how its outcome comes back."""

import pickle
import sys
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace
from typing import Any

import cloudpickle

from lightning_grpo.errors import Blame, RewardError, SettingError
from lightning_grpo.rewards.function import RewardFunction
from lightning_grpo.rewards.loop import call_user
from lightning_grpo.rewards.pool import MemoryLimitError, Task, WorkerDied, shared_pool

_LOGGERS = ("log_metric", "log_extra")


class RemoteTraceback(Exception):
    """Stands for an exception in a worker, with its traceback and the pause that a server asked for."""

    def __init__(self, failure: SimpleNamespace) -> None:
        super().__init__(f"\n{failure.traceback}")
        self.headers = {"retry-after": failure.retry_after}


def task_of(reward: RewardFunction) -> Task:
    # No worker imports the user's script. In a rank that was spawned, the script is not named __main__.
    cloudpickle.register_pickle_by_value(sys.modules["__main__"])
    try:
        return Task(f"reward {reward.name}", cloudpickle.dumps(reward.function))
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise SettingError(
            f"reward_processes cannot send the reward {reward.name} to another process: {error}. Open its clients, "
            "connections and locks when it is called, or use reward_threads instead."
        ) from error


async def call(title: str, task: Task, arguments: Mapping[str, Any], seconds: float | None) -> Any:
    """The reward's result. Raises RewardError, or TimeoutError or MemoryLimitError once its worker is killed."""
    loggers = [name for name in _LOGGERS if name in arguments]
    sent = {name: value for name, value in arguments.items() if name not in loggers}
    if "trainer_state" in sent:  # its class would import torch in the worker
        sent["trainer_state"] = SimpleNamespace(**asdict(sent["trainer_state"]))

    try:
        outcome = await call_user(title, partial(shared_pool().run, task, sent, seconds, loggers), None)
    except RewardError as error:
        if isinstance(error.__cause__, TimeoutError | MemoryLimitError):
            raise error.__cause__ from None
        if isinstance(error.__cause__, WorkerDied):
            raise RewardError(f"{title} {error.__cause__}.") from error.__cause__
        error.add_note("That was on the way to or from a worker process. reward_processes=0 keeps it in the trainer.")
        raise

    if outcome.failure is not None:
        raise RewardError(f"{title} raised {outcome.failure.summary}") from RemoteTraceback(outcome.failure)
    with Blame(title):
        for logger, name, value in outcome.logged:
            arguments[logger](name, value)
    return outcome.result
