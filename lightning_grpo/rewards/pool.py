"""The worker processes of `reward_processes` and of the built-in rewards, which are killed at a limit and replaced."""

import math
import multiprocessing
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.util import Finalize
from queue import LifoQueue
from typing import Any

import cloudpickle
import psutil
from loky.backend.process import LokyProcess
from loky.backend.utils import kill_process_tree

from lightning_grpo.errors import CheckError
from lightning_grpo.rewards import checks, worker

cloudpickle.register_pickle_by_value(worker)
cloudpickle.register_pickle_by_value(checks)
CHECK_SECONDS = 5.0
MAX_BYTES = 2 << 30  # in use, beyond what a worker holds once its functions are loaded
_POLL = 0.02  # seconds


class WorkerError(Exception):
    """A task gave no result. The message goes on from the task's name: "raised ...", "needed ..." or "ended ..."."""


class MemoryLimitError(WorkerError):
    """A task needed more memory than a worker may have."""


class WorkerDied(WorkerError):
    """A task ended its process, as a segmentation fault does."""


class RemoteTraceback(Exception):
    """Stands for an exception in a worker, with its traceback and the pause that a server asked for."""

    def __init__(self, frames: str, retry_after: float) -> None:
        super().__init__(f"\n{frames}")
        self.headers = {"retry-after": retry_after}


@dataclass(frozen=True)
class Task:
    """A function for the workers. Each is sent it once, and again when its pickle has changed."""

    name: str
    pickled: bytes
    imports: tuple[str, ...] = ()  # those that it makes only when it is called


class _Worker:
    """One process and its pipe. Loky starts it, since multiprocessing would run the user's script again."""

    def __init__(self) -> None:
        self._pipe, far_pipe = multiprocessing.Pipe()
        far_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        # Every worker would otherwise start a thread, with its buffers, for each of the machine's cores.
        variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        self.process = LokyProcess(target=worker.serve, args=(far_pipe, far_lifeline), env=variables)
        with far_pipe, far_lifeline, ExitStack() as stack:
            # A daemon process, as in `datasets.map`, may have no children lest they be orphaned. Ours end with it.
            if (parent := multiprocessing.current_process()).daemon:
                parent.daemon = False
                stack.callback(setattr, parent, "daemon", True)
            self.process.start()
        self._loaded: dict[str, Task] = {}
        self._loaded_bytes = 0
        self._killing = threading.Lock()

    def load(self, task: Task) -> None:
        if self._loaded.get(task.name) != task:
            if failure := self._ask(("load", task.name, task.pickled, task.imports))[1]:
                raise RuntimeError(f"A worker process could not load the {task.name}: {failure[0]}: {failure[1]}")
            self._loaded_bytes = self._bytes_in_use()
            self._loaded[task.name] = task

    def call(self, task: Task, *arguments: object, seconds: float | None) -> tuple[Any, worker.Logged]:
        value, failure = self._ask(("call", task.name, *arguments), seconds, self._loaded_bytes + MAX_BYTES)
        if failure is None:
            return value
        kind, message, frames, retry_after = failure
        if kind == "MemoryError":
            self.kill()
            raise MemoryLimitError("ran out of memory.")
        if kind == "CheckError":  # the reward called a built-in one
            raise CheckError(message)
        raise WorkerError(f"raised {kind}: {message}") from RemoteTraceback(frames, retry_after)

    def _ask(self, request: tuple[object, ...], seconds: float | None = None, max_bytes: float = math.inf) -> Any:
        """Waits for the reply, within the limits. The kernel's limit on memory would count unused pages too."""
        pickled = cloudpickle.dumps(request)
        reply = None
        try:
            with suppress(EOFError, ConnectionError):
                self._pipe.send_bytes(pickled)
                deadline = time.monotonic() + (seconds or math.inf)
                while not self._pipe.poll(_POLL):
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    if self._bytes_in_use() > max_bytes:
                        raise MemoryLimitError(f"needed over {MAX_BYTES / 2**30:g} GiB of memory.")
                    if not self.process.is_alive():  # a program that it started may hold the pipe open
                        raise EOFError
                reply = self._pipe.recv_bytes()
        finally:
            if reply is None:  # after an interruption too: the process may still be busy
                self.kill()
        if reply is None:
            raise WorkerDied("ended its process.")
        return pickle.loads(reply)

    def _bytes_in_use(self) -> int:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).memory_info().rss
        return 0

    def kill(self) -> None:
        """Kills the process, and those that it has started."""
        with self._killing:
            if self.process.is_alive():
                kill_process_tree(self.process)
            self._lifeline.close()


class Pool:
    """Numbered places for workers, which threads borrow for one task at a time. It has one, unless it grows."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers: list[_Worker | None] = []  # each is started when it is needed
        self._idle: LifoQueue[int] = LifoQueue()  # so one that has started is used before one that has not
        self._is_closed = False
        self.grow(1)

    def grow(self, size: int) -> None:
        with self._lock:
            for place in range(len(self._workers), size):
                self._workers.append(None)
                self._idle.put(place)

    def run(
        self, task: Task, arguments: dict[str, Any], seconds: float | None, loggers: Sequence[str] = (), seed: int = 0
    ) -> tuple[Any, worker.Logged]:
        """The task's result, and what it logged. Raises WorkerError, or TimeoutError `seconds` after it is loaded."""
        place = self._idle.get()
        try:
            return self._loaded(place, task).call(task, arguments, loggers, seed, seconds=seconds)
        finally:
            self._idle.put(place)

    def _loaded(self, place: int, task: Task) -> _Worker:
        """A process that died while idle, or from a job's signal as it started, is no fault of this task."""
        for _ in range(2):
            with self._lock:
                if self._is_closed:
                    raise RuntimeError("The run has ended, and its reward processes with it.")
                member = self._workers[place]
                if member is None or not member.process.is_alive():
                    member = self._workers[place] = _Worker()
            with suppress(WorkerDied):
                member.load(task)
                return member
        raise RuntimeError(f"A worker process died as it started, or as it loaded the {task.name}.")

    def close(self) -> None:
        """Kills every worker, busy or not."""
        with self._lock:
            self._is_closed = True
        for member in filter(None, self._workers):
            member.kill()


_pools: dict[int, Pool] = {}  # by process: a forked rank must not share its parent's pipes


def shared_pool() -> Pool:
    """The pool of this process."""
    if os.getpid() not in _pools:
        _pools.setdefault(os.getpid(), Pool())
        Finalize(None, close_pool, exitpriority=20)  # a child of multiprocessing waits for its own as it exits
    return _pools[os.getpid()]


def close_pool() -> None:
    """Ends this process's workers. Later work starts new ones."""
    if (pool := _pools.pop(os.getpid(), None)) is not None:
        pool.close()


def run_check(check: Callable[..., bool | ValueError], library: str, *arguments: object) -> bool:
    """The verdict of one of `checks.py`, or else CheckError. The import of its library is not timed."""
    try:
        verdict, _ = shared_pool().run(_check_task(check, library), {"arguments": arguments}, CHECK_SECONDS)
    except TimeoutError:
        raise CheckError(f"its check took over {CHECK_SECONDS:g} s.") from None
    except WorkerError as error:
        raise CheckError(f"its check {error}") from error
    if isinstance(verdict, ValueError):
        raise verdict
    return bool(verdict)


@cache
def _check_task(check: Callable[..., bool | ValueError], library: str) -> Task:
    return Task(f"check {check.__name__}", cloudpickle.dumps(partial(checks.quietly, check)), (library,))
