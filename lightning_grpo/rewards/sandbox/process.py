"""Runs one program in a sandboxed process, and watches the limits that the kernel does not hold."""

import marshal
import os
import secrets
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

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
_CONFINED = b"."
_OUTPUT_KEPT = 2000  # bytes


class SandboxError(RuntimeError):
    """The sandbox could not be set up, so the program did not run."""


@dataclass(frozen=True)
class Result:
    failure: str | None  # in one line; None if the tests ran to their end, within every limit
    output: str  # the end of what the program wrote to stdout and stderr

    @property
    def passed(self) -> bool:
        return self.failure is None


def run_program(code: str, tests: str, seconds: float) -> Result:
    """Runs the code and then the tests, in one namespace."""
    secret = secrets.token_bytes(16)
    with ExitStack() as stack:
        scratch = stack.enter_context(_scratch_folder())
        output = stack.enter_context(tempfile.TemporaryFile())
        process, report = stack.enter_context(_started(code, tests, secret, scratch, output))
        if _read(report, len(_CONFINED), _START_UP) != _CONFINED:
            raise SandboxError(f"its process did not start: {_end_of(output).strip()}")

        deadline = time.monotonic() + seconds
        while True:
            verdict = _read(report, len(secret), _POLL)
            if psutil.Process(process.pid).num_threads() > MAX_THREADS:
                return Result("too many threads", _end_of(output))
            if not _fits(scratch):
                return Result("too much in its scratch folder", _end_of(output))
            if verdict == secret:
                return Result(None, _end_of(output))
            if verdict is not None:
                text = _end_of(output)
                last_line = text.strip().rpartition("\n")[2]
                return Result(f"ended early: {last_line or 'no output'}", text)
            if time.monotonic() > deadline:
                return Result(f"took over {seconds:g} s", _end_of(output))


@contextmanager
def _started(
    code: str, tests: str, secret: bytes, scratch: str, output: IO[bytes]
) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """The process, which is killed on the way out, and the pipe on which it reports."""
    with ExitStack() as afterwards:
        report, childs_end = os.pipe()
        afterwards.callback(os.close, report)
        with ExitStack() as once_started:
            once_started.callback(os.close, childs_end)
            ruleset = once_started.enter_context(rules.file_rules(scratch))
            job_file = once_started.enter_context(tempfile.TemporaryFile())
            job = {
                "code": code,
                "tests": tests,
                "secret": secret,
                "confined": _CONFINED,
                "report": childs_end,
                "ruleset": ruleset,
                "call_filter": rules.call_filter(),
                "import_paths": [*rules.import_paths(), scratch],
                "limits": _KERNEL_LIMITS,
            }
            job_file.write(marshal.dumps(job))
            job_file.seek(0)
            once_started.enter_context(_job_signals_blocked())
            process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-B", "-X", "utf8", str(Path(__file__).with_name("child.py"))],
                stdin=job_file,
                stdout=output,
                stderr=output,
                cwd=scratch,
                env=_environment(scratch),
                pass_fds=(childs_end, ruleset),
                start_new_session=True,
            )
            afterwards.callback(process.wait)
            afterwards.callback(process.kill)
        yield process, report


@contextmanager
def _job_signals_blocked() -> Iterator[None]:
    """A scheduler signals every process of a job, which must not fail a right program. A child inherits the block."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _environment(scratch: str) -> dict[str, str]:
    variables = {
        "HOME": scratch,
        "TMPDIR": scratch,
        "PYTHONHASHSEED": "0",  # the same program gets the same score
        "OMP_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",  # each thread's own would take 64 MiB of the address space
    }
    if "LD_LIBRARY_PATH" in os.environ:  # Python may need it to start; the child removes it
        variables["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    return variables


def _read(pipe: int, size: int, seconds: float) -> bytes | None:
    """What arrives in that time: None if nothing does, and no bytes if the process has ended."""
    with selectors.PollSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        return os.read(pipe, size) if selector.select(seconds) else None


def _end_of(output: IO[bytes]) -> str:
    start = max(0, os.fstat(output.fileno()).st_size - _OUTPUT_KEPT)
    return os.pread(output.fileno(), _OUTPUT_KEPT, start).decode(errors="replace")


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
        if os.listdir(folder):
            # Unlike shutil.rmtree, these cope with any depth. The program cannot have made a link.
            subprocess.run(["chmod", "-R", "u+rwx", folder], check=False)
            subprocess.run(["rm", "-rf", folder], check=True)
        else:
            os.rmdir(folder)
