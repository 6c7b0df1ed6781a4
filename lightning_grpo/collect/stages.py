"""Generation and rewards as stages, each in a thread beside the update."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from functools import partial
from typing import Any, TypeVar

import torch

from lightning_grpo.log import log
from lightning_grpo.rewards.loop import JobThread, use_device

T = TypeVar("T")
GRACE = 10.0  # seconds for a thread to end, once it is told to
_POLL = 0.05


class Stage:
    """Runs work in a thread of its own, in order, until the first error."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.failed: Future[None] = Future()  # holds that error, which the main thread raises
        self.latest: Future[Any] = finished(None)
        self.is_closed = False
        self._jobs = JobThread()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self.latest = self._jobs.submit(partial(self._run, work))
        self._jobs.thread.name = f"lightning_grpo {self.name}"
        return self.latest

    def check(self) -> None:
        """Long work calls this between its parts, so that it ends when the run does."""
        if self.is_closed:
            raise CancelledError

    def _run(self, work: Callable[[], T]) -> T:
        if self.failed.done():
            self.failed.result()
        try:
            self.check()
            use_device(self.device)
            return work()
        except BaseException as error:
            self.failed.set_exception(error)
            raise

    def join(self, interrupt: Callable[[], None] = lambda: None) -> None:
        thread = self._jobs.close()
        deadline = time.monotonic() + GRACE
        while thread.is_alive() and time.monotonic() < deadline:
            if not self.latest.done():
                interrupt()
            thread.join(_POLL)
        if thread.is_alive():
            log.warning("A call of the %s stage is still running. It is left to end by itself.", self.name)


def finished(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


class Stages:
    """The two threads beside the update. One that is given no work never starts."""

    def __init__(self, device: torch.device) -> None:
        self.generation = Stage("generation", device)
        self.rewards = Stage("reward", device)

    def wait(self, future: Future[Any]) -> None:
        """Waits until the future is done, or either stage has failed."""
        while not wait([future, self.generation.failed, self.rewards.failed], _POLL, FIRST_COMPLETED).done:
            pass  # a wait without end would sleep through a signal that came just before it

    @property
    def failure(self) -> BaseException | None:
        failed = (stage.failed for stage in (self.generation, self.rewards))
        return next((future.exception() for future in failed if future.done()), None)

    def close(self, cancel_generation: Callable[[], None]) -> None:
        self.generation.is_closed = self.rewards.is_closed = True
        self.generation.join(cancel_generation)
        self.rewards.join()
