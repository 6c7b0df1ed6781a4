"""Runs the checks of `worker.py` in a process that exits at a limit on time or memory, and is then replaced."""

import os
import pickle
import subprocess
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

SECONDS = 5.0

Task = Literal["equivalent", "matches", "fits_schema"]  # the functions of `worker.py`


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(BrokenPipeError), process:  # closes the pipes, and waits
        pass


class _Worker:
    """A worker process. It is killed when this object is dropped."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests = self._process.stdin
        self._replies = self._process.stdout
        weakref.finalize(self, _kill, self._process)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, task: Task, arguments: tuple[object, ...]) -> bool | ValueError | None:
        """The task's result, or None if the process exited at a limit."""
        try:
            self._requests.write(pickle.dumps((sys.path, SECONDS, task, arguments)))
            self._requests.flush()
            pickle.load(self._replies)  # its imports are done
        except (EOFError, BrokenPipeError) as error:
            raise RuntimeError(f"{sys.executable} cannot import math_verify or jsonschema. Install them.") from error
        try:
            return pickle.load(self._replies)
        except EOFError:
            return None


@dataclass
class _Pool:
    """A pool of one worker, which threads use in turn."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    idle: _Worker | None = None

    def run(self, task: Task, arguments: tuple[object, ...]) -> bool | ValueError | None:
        with self.lock:
            worker = self.idle
            self.idle = None  # until it has replied: after an interruption, its reply would go to the next task
            if worker is None or not worker.is_alive():
                worker = _Worker()
            result = worker.run(task, arguments)
            if result is not None:
                self.idle = worker
            return result


@cache
def _pool_of(pid: int) -> _Pool:
    """The pool of this process. A forked rank must not share its parent's pipes."""
    return _Pool()


def check(task: Task, *arguments: object) -> bool:
    """The task's verdict on these arguments. Past a limit it is False, with a warning."""
    result = _pool_of(os.getpid()).run(task, arguments)
    if result is None:
        warnings.warn(f"A built-in reward could not judge a completion within {SECONDS:g} s: it gets 0.", stacklevel=1)
        return False
    if isinstance(result, ValueError):
        raise result
    return result
