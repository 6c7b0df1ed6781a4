"""A time limit for a function on the main thread, where it may use `signal.alarm` or a sqlite connection."""

import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

from lightning_grpo.errors import Blame, RewardError
from lightning_grpo.rewards.loop import start_thread

_POLL = 0.05  # seconds
_CLEAN_UP = 1.0  # seconds for an interrupted function's `finally` blocks, before it is interrupted again


class _Overdue(BaseException):
    """Passes through a function's `except Exception`."""


def can_interrupt() -> bool:
    return threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer")


@contextmanager
def _cpu_timer(seconds: float, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Calls the handler often after so much CPU time. It uses SIGVTALRM, which leaves SIGALRM to users' code."""
    previous = signal.signal(signal.SIGVTALRM, handler)
    outer_timer = signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _POLL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *outer_timer)
        if callable(previous):  # by default, a signal that is still on its way would end the process
            signal.signal(signal.SIGVTALRM, previous)


def letting_threads_run(after: float) -> AbstractContextManager[None]:
    """A regular expression or a huge power lets no other thread run, except while a signal is handled."""
    return _cpu_timer(after, lambda number, frame: None) if can_interrupt() else nullcontext()


def _is_in_signal_handler(frame: FrameType | None) -> bool:
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(caller.f_code in handlers for caller, _ in traceback.walk_stack(frame))


class Alarm:
    """Interrupts one call on the main thread. A CPU timer ends busy work, and a thread ends a wait."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._armed = False
        self._rang = False
        self._over = threading.Event()

    def call(self, title: str, work: Callable[[], Any]) -> Any:
        with _cpu_timer(self._seconds, self._ring):
            waker = start_thread(self._wake_main_thread)
            try:
                with Blame(title):
                    self._armed = True
                    result = work()
                    self._armed = False
            except (RewardError, _Overdue):
                if not self._rang:
                    raise
            finally:
                self._armed = False
                self._over.set()
                waker.join()
        if self._rang:  # also where the function caught the interruption, and returned something
            raise TimeoutError
        return result

    def _wake_main_thread(self) -> None:
        while not self._over.wait(max(self._deadline - time.monotonic(), _POLL)):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

    def _ring(self, number: int, frame: FrameType | None) -> None:
        # Another signal's handler may be writing a checkpoint.
        if self._armed and time.monotonic() >= self._deadline and not _is_in_signal_handler(frame):
            self._rang = True
            self._deadline = time.monotonic() + _CLEAN_UP
            raise _Overdue
