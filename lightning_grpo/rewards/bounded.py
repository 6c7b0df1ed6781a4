"""One process for the checks that a model's text can make endless. It ends itself at a limit, and another starts."""

import os
import pickle
import subprocess
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

SECONDS = 5.0


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(BrokenPipeError), process:  # closes the pipes, and waits
        pass


class _Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        self.process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, _end, self.process)

    def start(self, task: str, arguments: tuple[Any, ...]) -> None:
        try:
            self.process.stdin.write(pickle.dumps((sys.path, SECONDS, task, arguments)))
            self.process.stdin.flush()
            pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError) as error:
            raise RuntimeError(f"{sys.executable} cannot import math_verify or jsonschema. Install them.") from error


@cache
def _idle(pid: int) -> tuple[threading.Lock, list[_Worker]]:
    """By process, since a forked rank must not share its parent's pipes."""
    return threading.Lock(), []


def holds(task: str, *arguments: Any) -> bool:
    """The verdict of this function in `worker.py`, or False where it cannot reach one."""
    lock, idle = _idle(os.getpid())
    with lock:
        worker = idle.pop() if idle and idle[0].process.poll() is None else _Worker()
        worker.start(task, arguments)
        try:
            result = pickle.load(worker.process.stdout)
        except EOFError:
            warnings.warn(
                f"A built-in reward could not judge a completion within {SECONDS:g} s: it gets 0.", stacklevel=1
            )
            return False
        idle[:] = [worker]  # not after an interruption, which would leave a reply unread
    if isinstance(result, ValueError):
        raise result
    return result
