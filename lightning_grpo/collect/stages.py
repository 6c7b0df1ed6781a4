"""Generation and rewards as stages, each of which may run in a thread beside the update."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from queue import SimpleQueue
from types import TracebackType
from typing import Any, TypeVar

import torch

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import EngineError, RewardError, on_all_ranks
from lightning_grpo.log import log

T = TypeVar("T")
GRACE = 10.0  # seconds for a thread to end, once it is told to
_POLL = 0.05


class Stage:
    """Runs work in the order in which it was given: in a thread of its own, or else at once."""

    def __init__(self, name: str, device: torch.device, threaded: bool) -> None:
        self.name = name
        self.device = device
        self.threaded = threaded
        self.failed: Future[None] = Future()  # holds the first error, after which no work runs
        self._closed = False
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"lightning_grpo {name}", daemon=True)
        self.latest: Future[Any] = finished(None)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if not self.threaded:
            return finished(work())
        future: Future[T] = Future()
        self._queue.put((future, work))
        self.latest = future
        if self._thread.ident is None:
            self._thread.start()
        return future

    def check(self) -> None:
        """Long work calls this between its parts, so that it ends when the run does."""
        if self._closed:
            raise CancelledError

    def _serve(self) -> None:
        with torch.accelerator.device_index(self.device.index):  # a new thread starts on the first device
            while item := self._queue.get():
                self._run(*item)
                del item  # and with it the rollout

    def _run(self, future: Future[T], work: Callable[[], T]) -> None:
        with _HandOver(self.failed, future):
            self.check()
            if self.failed.done():
                self.failed.result()
            future.set_result(work())

    def stop(self) -> None:
        self._closed = self.threaded
        self._queue.put(None)

    def join(self, interrupt: Callable[[], None] = lambda: None) -> None:
        deadline = time.monotonic() + GRACE
        while self._thread.is_alive() and time.monotonic() < deadline:
            if not self.latest.done():
                interrupt()
            self._thread.join(_POLL)
        if self._thread.is_alive():
            log.warning("A call of the %s stage is still running. It is left to end by itself.", self.name)


class _HandOver:
    """Gives an error to these futures, so that the main thread raises it, with its own traceback."""

    def __init__(self, *futures: Future[Any]) -> None:
        self.futures = futures

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        for future in self.futures:
            if error is not None and not future.done():
                future.set_exception(error)
        return True


def finished(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


class Stages:
    """With `fail_together`, a rank whose stage fails waits for the others, so that they can write a checkpoint."""

    def __init__(self, generation: Stage, rewards: Stage, ranks: Ranks, fail_together: bool) -> None:
        self.generation = generation
        self.rewards = rewards
        self.ranks = ranks
        self.fail_together = fail_together

    def score(self, work: Callable[[], T]) -> Future[T]:
        try:
            return self.rewards.submit(work)
        except RewardError as error:  # of a stage with no thread
            self.rewards.failed.set_exception(error)
            return self.rewards.failed  # type: ignore[return-value]

    def wait(self, future: Future[Any]) -> None:
        """Waits until the future is done, or either stage has failed."""
        while not wait([future, self.generation.failed, self.rewards.failed], _POLL, FIRST_COMPLETED).done:
            pass  # a wait without end would sleep through a signal that came just before it

    def agree(self) -> None:
        """Waits for the other ranks, which must all call it, and raises the error of any rank's stage."""
        failure = next((s.failed.exception() for s in (self.generation, self.rewards) if s.failed.done()), None)
        if failure is not None and not self.fail_together:
            raise failure
        own = failure and (RewardError if isinstance(failure, RewardError) else EngineError, str(failure))
        for rank, found in enumerate(self.ranks.gather(own)):
            if found:
                raise on_all_ranks(failure or found[0](f"On rank {rank}: {found[1]}"))

    def close(self, cancel_generation: Callable[[], None]) -> None:
        self.generation.stop()
        self.rewards.stop()
        self.generation.join(cancel_generation)
        self.rewards.join()
