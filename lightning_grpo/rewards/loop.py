"""The threads and the event loop on which users' code runs, and how work that overruns there is ended."""

import asyncio
import ctypes
import inspect
import math
import os
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from lightning_grpo.errors import INTERRUPTIONS, Blame, RewardError

T = TypeVar("T")
_POLL = 0.05  # seconds
_CLEAN_UP = 3.0  # seconds
_TICKS = 10
_NESTED_TASKS = 32


class _ThreadState(threading.local):
    device: torch.device | None = None


_state = _ThreadState()


def use_device(device: torch.device | None) -> None:
    """Makes "cuda" mean this device in the calling thread. Each new thread starts on the first one."""
    _state.device = device
    if device is not None and device.type != "cpu" and device.index is not None:
        torch.accelerator.set_device_index(device.index)


def current_device() -> torch.device | None:
    """The device of the run that this thread works for, if there is one."""
    return _state.device


def start_thread(target: Callable[[], object], device: torch.device | None = None) -> threading.Thread:
    """Starts a thread on this device, or the caller's. It is a daemon, so one that hangs does not block the exit."""
    device = device or current_device()

    def run() -> None:
        use_device(device)
        target()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def blamed(title: str, work: Callable[[], T]) -> T:
    """Calls a user's function beside the main thread. No signal comes there, so every exception is the function's."""
    with Blame(title, lets_pass=()):
        return work()


def _settle(future: Future[Any], work: Callable[[], Any]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:  # noqa: BLE001 - it is raised where the future is awaited
        future.set_exception(error)


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job  # and with it all that it holds


class JobThread:
    """Runs work in the order in which it was given. Unlike an executor's thread, it can be left behind."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.thread = threading.Thread()

    def __reduce__(self) -> tuple[Any, ...]:
        return JobThread, ()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if not self.thread.is_alive():
            self._jobs = SimpleQueue()
            self.thread = start_thread(partial(_serve, self._jobs))
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put(partial(_settle, future, work))
        return future

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(work))

    def close(self) -> threading.Thread:
        """Returns the thread, which ends after its work. Later work starts another."""
        self._jobs.put(None)
        ending, self.thread = self.thread, threading.Thread()
        return ending

    def interrupt(self) -> None:
        """Raises SystemExit in the thread at its next line of Python. Left to loop, it would starve the trainer."""
        if self.thread.is_alive() and (ident := self.thread.ident):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(SystemExit))
        self.close()


async def _let_cancellations_arrive() -> None:
    """A cancellation passes one task in each turn of the loop, so this counts turns, not seconds."""
    for _ in range(_NESTED_TASKS):
        await asyncio.sleep(0)


async def _let_cancelled_tasks_end() -> None:
    """Their `finally` blocks may have sandboxes to close."""
    await _let_cancellations_arrive()
    if ending := [task for task in asyncio.all_tasks() if task.cancelling()]:
        await asyncio.wait(ending, timeout=_CLEAN_UP)


class EventLoop:
    """One for a module's life, since users' clients bind to it. It runs in a thread, since a notebook has its own."""

    def __init__(self) -> None:
        self._loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process: a forked rank needs its own
        self._thread = threading.Thread()
        self.device: torch.device | None = None  # of its thread, and of those that it starts

    def __reduce__(self) -> tuple[Any, ...]:
        return EventLoop, ()

    @property
    def _loop(self) -> asyncio.AbstractEventLoop:
        if os.getpid() not in self._loops:
            loop = asyncio.new_event_loop()
            loop.set_default_executor(ThreadPoolExecutor(initializer=lambda: use_device(self.device)))
            self._loops[os.getpid()] = loop
        return self._loops[os.getpid()]

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if not self._thread.is_alive():
            self._thread = start_thread(self._loop.run_forever, self.device)
            self._thread.name = "lightning_grpo"
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def result(self, future: Future[T], longest_block: float | None, check: Callable[[], None]) -> T:
        """Waits for it. A task that holds the loop cannot be cancelled, so it is an error, under the task's name."""
        watch = BlockWatch(self)
        while not wait([future], _POLL).done:
            check()
            if watch.held_for() > (longest := longest_block or math.inf):
                raise RewardError(watch.complaint(longest))
        return future.result()

    def cancel(self, future: Future[T]) -> None:
        """Returns when the cancellation has reached the innermost task, unless the loop is blocked for long."""
        if future.cancel() and self._thread.is_alive():
            wait([self.submit(_let_cancellations_arrive())], _CLEAN_UP)

    def running_task(self) -> asyncio.Task[Any] | None:
        if not self._thread.is_alive():
            raise KeyboardInterrupt  # nothing else gets out of a task
        return asyncio.current_task(self._loop)

    def close(self) -> None:
        self.pause()
        self._loop.close()

    def pause(self) -> None:
        """Ends the thread, and keeps the loop for later. One that is blocked is left behind."""
        if self._thread.is_alive():
            wait([self.submit(_let_cancelled_tasks_end())], _CLEAN_UP + 0.1)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(1.0)
            if self._thread.is_alive():
                self._loops = {}
                self._thread = threading.Thread()


class BlockWatch:
    """Tells another thread, which must ask often, for how long one task has held the loop."""

    def __init__(self, loop: EventLoop) -> None:
        self.loop = loop
        self._task: asyncio.Task[Any] | None = None
        self._since = 0.0

    def held_for(self) -> float:
        if (task := self.loop.running_task()) is not self._task:
            self._task = task
            self._since = time.monotonic()
        return 0.0 if task is None else time.monotonic() - self._since

    def complaint(self, seconds: float) -> str:
        return (
            f"{self._task and self._task.get_name()} has blocked the event loop for over {seconds:g} s. In an async "
            "function, await slow calls, or pass them to asyncio.to_thread. Or make it a plain def."
        )


async def gather_or_cancel(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs them at once. The first that fails cancels the others."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def call_user(
    title: str, work: Callable[[], Any], seconds: float | None, activity: Callable[[], object] = lambda: None
) -> Any:
    """Runs a user's function, in a thread unless it is async. Raises RewardError, or TimeoutError after `seconds`."""

    async def run() -> Any:
        with closing(JobThread()) as thread:
            result = None if inspect.iscoroutinefunction(work) else await thread.run(partial(blamed, title, work))
        with Blame(title, lets_pass=(*INTERRUPTIONS, asyncio.CancelledError, GeneratorExit)):
            result = work() if inspect.iscoroutinefunction(work) else result
            return await result if inspect.isawaitable(result) else result

    return await within(title, run(), seconds, activity)


async def within(
    title: str, work: Coroutine[Any, Any, T], seconds: float | None, activity: Callable[[], object] = lambda: None
) -> T:
    """Awaits the work, and raises TimeoutError after `seconds`.

    The clock starts again when `activity` changes. It counts the loop's turns, so it stands while that is blocked.
    """
    task = asyncio.create_task(work, name=title)
    seen = activity()
    ticks = 0
    try:
        while not (await asyncio.wait([task], timeout=seconds and seconds / _TICKS))[0]:
            before = seen
            seen = activity()
            if (ticks := ticks + 1 if seen == before else 0) == _TICKS:
                raise TimeoutError
    finally:
        task.cancel()  # `wait_for` would await the cancellation, which the task may ignore
    if task.cancelled():
        raise RewardError(f"{title} raised CancelledError.")
    return task.result()
