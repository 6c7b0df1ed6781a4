"""Runs one program in a sandboxed process, and watches the limits that the kernel does not hold."""

import json
import marshal
import os
import secrets
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from lightning_grpo.errors import SettingError
from lightning_grpo.rewards.sandbox import rules

MAX_MEMORY = 2 << 30  # bytes of address space
MAX_FILE = 16 << 20  # bytes, of one file and of the output
MAX_SCRATCH = 64 << 20  # bytes
MAX_ENTRIES = 1000  # files and folders in the scratch folder
MAX_OPEN_FILES = 64
MAX_THREADS = 64

_KERNEL_LIMITS = {
    "RLIMIT_AS": MAX_MEMORY,
    "RLIMIT_FSIZE": MAX_FILE,
    "RLIMIT_NOFILE": MAX_OPEN_FILES,
    "RLIMIT_CORE": 1,  # unlike 0, this also keeps a crash from the system's crash reporter
}
_POLL = 0.02  # seconds
_START_UP = 60.0  # seconds, which do not count against the program
_CLOCK_FACTOR = 10  # a program that waits, or shares its core, may take this many times its processor time
_LEAST_CLOCK = 5.0  # seconds
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # the same program gets the same score
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # each thread's own would take 64 MiB of the address space
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}
_SECONDS = 60.0

# No attempt does harm where it succeeds: the file is the check's own, and the sockets are never connected.
_TRIAL = """
import _socket, mmap, os, resource

attempts = {
    "read a file outside its folder": lambda: open(outside).close(),
    "write a file outside its folder": lambda: open(outside, "a").close(),
    "change a file's mode": lambda: os.chmod(outside, 0o600),
    "make a network socket": lambda: _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM),
    "make a Unix socket": lambda: _socket.socket(_socket.AF_UNIX),
    "start a process": lambda: os.fork() or os._exit(0),
    "signal the trainer": lambda: os.kill(os.getppid(), 0),
    "pass its memory limit": lambda: mmap.mmap(-1, memory),
    "raise its memory limit": lambda: resource.setrlimit(resource.RLIMIT_AS, (memory + 1, memory + 1)),
}
succeeded = []
for name, attempt in attempts.items():
    try:
        attempt()
    except (OSError, ValueError):
        continue
    succeeded.append(name)
open("inside", "w").close()
if succeeded:
    raise SystemExit("could " + ", ".join(succeeded))
"""


class SandboxError(RuntimeError):
    """The sandbox could not be set up, so the program did not run."""


@dataclass(frozen=True)
class Result:
    failure: str | None  # the first one
    share: float = 0.0  # of the tests, that passed
    output: str = ""  # what the program printed, or the JSON of what its function returned
    faults: list[str] = field(default_factory=list)  # in the row, which no solution could mend


class _Server:
    """A process that forks one program at a time, which spares each the start of Python and of pytest."""

    def __init__(self) -> None:
        self.socket, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        script = Path(__file__).with_name("child.py")
        libraries = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        with its_end, _job_signals_blocked():
            self.process = subprocess.Popen(
                [sys.executable, "-SPB", "-Xutf8", script, str(its_end.fileno()), *rules.import_paths()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=_ENVIRONMENT | libraries,  # Python may need them to start; the server removes the variable
                pass_fds=[its_end.fileno()],
                start_new_session=True,
            )
        self.close = weakref.finalize(self, self.socket.close)  # on which the server ends, with its program

    def ask(self, request: bytes, descriptors: list[int]) -> bytes:
        socket.send_fds(self.socket, [request], descriptors)
        if not (answer := self.socket.recv(16)):
            raise SandboxError(f"the process that starts programs ended with the code {self.process.wait()}")
        return answer


_idle: list[_Server] = []
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_idle.clear)


@contextmanager
def _forked(request: bytes, descriptors: list[int]) -> Iterator[psutil.Process]:
    """The program's process, which is gone on the way out."""
    try:
        while (server := _idle.pop()).process.poll() is not None:
            pass
    except IndexError:
        server = _Server()
    try:
        yield psutil.Process(int(server.ask(request, descriptors)))
        server.ask(b".", [])
    except BaseException:
        server.close()
        server.process.wait()
        raise
    _idle.append(server)


def run_program(seconds: float, stdin: str = "", with_pytest: bool = False, **program: Any) -> Result:
    """Runs a program for that much processor time. `program` holds the arguments of `run` in `runner.py`."""
    secret = secrets.token_hex(16).encode()
    with ExitStack() as stack:
        scratch = stack.enter_context(_scratch_folder())
        job = {
            "program": program,
            "secret": secret,
            "scratch": scratch,
            "call_filter": rules.call_filter(),
            "import_paths": rules.import_paths(),
            "limits": _KERNEL_LIMITS,
        }
        job_file = stack.enter_context(_file_of(marshal.dumps(job)))
        input_file = stack.enter_context(_file_of(stdin.encode(errors="replace")))
        ruleset = stack.enter_context(rules.file_rules(scratch, input_file))
        with ExitStack() as once_started:
            pipes, its_ends = zip(os.pipe(), os.pipe(), os.pipe(), strict=True)
            for pipe, its_end in zip(pipes, its_ends, strict=True):
                stack.callback(os.close, pipe)
                once_started.callback(os.close, its_end)
            request = b"pytest" if with_pytest else b"plain"
            process = stack.enter_context(_forked(request, [input_file, *its_ends, ruleset, job_file]))
        return _watch(process, pipes, scratch, seconds, secret)


def _watch(process: psutil.Process, pipes: tuple[int, ...], scratch: str, seconds: float, secret: bytes) -> Result:
    """Reads the program's output, errors and report, until the report is whole or a limit is passed."""
    output, errors, report = streams = bytearray(), bytearray(), bytearray()
    clock = max(_CLOCK_FACTOR * seconds, _LEAST_CLOCK)
    deadline = time.monotonic() + _START_UP
    with selectors.PollSelector() as selector:
        for pipe, stream in zip(pipes, streams, strict=True):
            selector.register(pipe, selectors.EVENT_READ, stream)
        while True:
            had_started = bool(report)
            had_reported = report.startswith(secret, 1) and report.endswith(b"\n")
            for key, _ in selector.select(0 if had_reported else _POLL):
                key.data.extend(chunk := os.read(key.fd, 1 << 20))
                if not chunk:
                    selector.unregister(key.fd)
            has_ended = not selector.get_map()
            if not report and (has_ended or time.monotonic() > deadline):
                raise SandboxError(f"its process did not start: {errors.decode(errors='replace').strip()}")
            if report and not had_started:
                deadline = time.monotonic() + clock
            limits = {
                "too many threads": process.num_threads() > MAX_THREADS,
                "too much in its scratch folder": not _fits(scratch),
                "too much output": sum(map(len, streams)) > MAX_FILE,
                f"took over {seconds:g} s": sum(process.cpu_times()[:2]) > seconds,
                f"waited for over {clock:g} s": time.monotonic() > deadline,
            }
            if any(limits.values()):
                return Result(next(name for name, is_passed in limits.items() if is_passed))
            # All that was printed before the report has been read, since one read empties a pipe.
            if had_reported:
                printed = {"output": output.decode(errors="replace")}
                return Result(**printed | json.loads(report[1 + len(secret) :]))
            if has_ended:
                last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
                return Result(f"ended early: {last_line or 'no message'}")


@contextmanager
def _file_of(content: bytes) -> Iterator[int]:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        yield file.fileno()


@contextmanager
def _job_signals_blocked() -> Iterator[None]:
    """A scheduler signals every process of a job, which must not fail a right program. A child inherits the block."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _fits(scratch: str) -> bool:
    """Whether the folder is within its limits. One that cannot be measured is not."""
    size = 0
    try:
        for count, entry in enumerate(_entries(scratch), 1):
            with suppress(FileNotFoundError):
                size += entry.stat().st_size
            if count > MAX_ENTRIES or size > MAX_SCRATCH:
                return False
    except OSError:
        return False
    return True


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    """All that lies under a folder, which the program may be changing."""
    folders = [folder]
    while folders:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                yield entry
                if entry.is_dir():
                    folders.append(entry.path)


@contextmanager
def _scratch_folder() -> Iterator[str]:
    folder = tempfile.mkdtemp(prefix="lightning_grpo_")
    try:
        yield folder
    finally:
        try:
            shutil.rmtree(folder)
        except (OSError, RecursionError):  # these cope with any depth and mode. The program cannot have made a link.
            subprocess.run(["chmod", "-R", "u+rwx", folder], check=False)
            subprocess.run(["rm", "-rf", folder], check=True)


@cache
def require_sandbox() -> None:
    """Raises SettingError unless the sandbox holds on this machine."""
    if (fault := _fault()) is not None:
        raise SettingError(
            f"PythonTests runs a model's code only in a sandbox, and none works here: {fault}. It needs Linux 5.13 or "
            "later with Landlock enabled (in a container, Docker 23 or later, and not gVisor), and libseccomp "
            "(apt install libseccomp2). Train on such a machine, or write a reward that sends the code to a sandbox "
            "service."
        )


def _fault() -> str | None:
    if sys.platform != "linux":
        return f"this system is {sys.platform}"
    with tempfile.NamedTemporaryFile() as outside:
        try:
            result = run_program(_SECONDS, code=f"outside = {outside.name!r}\nmemory = {MAX_MEMORY}\n{_TRIAL}")
        except (OSError, RuntimeError, ImportError) as error:  # pyseccomp raises RuntimeError without libseccomp
            return " ".join(str(error).split()).rstrip(".")
    if result.failure is None:
        return None
    return f"a trial program {result.failure.removeprefix('the solution: SystemExit: ')}"
