"""The threads in which users' code runs: their device, and how one that overruns is ended."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from lightning_grpo.errors import Blame, RewardError

T = TypeVar("T")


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


def start_thread(target: Callable[[], object]) -> threading.Thread:
    """Starts a thread on the caller's device. It is a daemon, so one that hangs does not block the exit."""
    device = current_device()

    def run() -> None:
        use_device(device)
        target()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def end_thread(thread: threading.Thread) -> None:
    """Raises SystemExit in a thread at its next line of Python. Left to loop, it would starve the trainer."""
    if thread.is_alive() and thread.ident is not None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))


def run_into(future: Future[T], title: str, work: Callable[[], T]) -> None:
    """Gives the future the work's result, or a RewardError for whatever it raises."""
    try:
        with Blame(title, lets_pass=()):  # signals go to the main thread, so every exception here is the work's own
            result = work()
    except RewardError as error:
        future.set_exception(error)
    else:
        future.set_result(result)
