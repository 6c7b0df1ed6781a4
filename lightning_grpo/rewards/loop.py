"""The event loop on which users' async code runs."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from lightning_grpo.errors import RewardError

T = TypeVar("T")
_POLL = 0.05  # seconds


class EventLoop:
    """One for a module's life, since users' clients bind to it. It runs in a thread, since a notebook has its own."""

    def __init__(self) -> None:
        self._loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process: a forked rank needs its own
        self._thread = threading.Thread()

    def __reduce__(self) -> tuple[Any, ...]:
        return EventLoop, ()

    @property
    def _loop(self) -> asyncio.AbstractEventLoop:
        if os.getpid() not in self._loops:
            self._loops[os.getpid()] = asyncio.new_event_loop()
        return self._loops[os.getpid()]

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if not self._thread.is_alive():
            self._thread = threading.Thread(target=self._loop.run_forever, name="lightning_grpo", daemon=True)
            self._thread.start()
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def result(self, future: Future[T], longest_block: float | None, check: Callable[[], None]) -> T:
        """Waits for it. A task that holds the loop cannot be cancelled, so it is an error, under the task's name."""
        running, since = None, 0.0
        while not wait([future], _POLL).done:
            check()
            if not self._thread.is_alive():
                raise KeyboardInterrupt  # nothing else gets out of a task
            if (task := asyncio.current_task(self._loop)) is not running:
                running, since = task, time.monotonic()
            elif task is not None and time.monotonic() - since > (longest_block or math.inf):
                raise RewardError(
                    f"{task.get_name()} has blocked the event loop for over {longest_block:g} s. In an async function, "
                    "await slow calls, or pass them to asyncio.to_thread."
                )
        return future.result()

    def pause(self) -> None:
        """Ends the thread, and keeps the loop for later. One that is blocked is left behind."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(1.0)
            if self._thread.is_alive():
                self._loops, self._thread = {}, threading.Thread()
