"""The fork server, and its children, each of which confines itself and runs one program.

`process.py` runs this file as a script, so it imports nothing of ours. The server never reads a program.
"""

import ctypes
import gc
import json
import marshal
import os
import resource
import runpy
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_BYTES_PER_INSTRUCTION = 8
_LANDLOCK_RESTRICT_SELF = 446  # on every architecture
_CAPABILITY_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def _call(name: str, *arguments: int) -> None:
    padded = [*arguments, 0, 0, 0, 0, 0][:5]
    if _libc[name](*map(ctypes.c_long, padded)) != 0:
        raise OSError(ctypes.get_errno(), f"{name}({arguments[0]}): {os.strerror(ctypes.get_errno())}")


def _confine(ruleset: int, call_filter: bytes) -> None:
    # With its capabilities, root could raise the limits again.
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    nothing = (ctypes.c_uint32 * 6)()
    _call("capset", ctypes.addressof(header), ctypes.addressof(nothing))
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1)
    _call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset)
    os.close(ruleset)
    program = _Filter(len(call_filter) // _BYTES_PER_INSTRUCTION, call_filter)
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def _run(run: Callable[..., Any], stdin: int, stdout: int, stderr: int, report: int, ruleset: int, file: int) -> None:
    """Reports twice: that it is confined, and then, after the job's secret, what the program came to."""
    for number, descriptor in enumerate((stdin, stdout, stderr)):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with open(file, "rb") as opened:
        job = marshal.loads(opened.read())
    os.chdir(job["scratch"])
    os.environ.update(HOME=job["scratch"], TMPDIR=job["scratch"])
    sys.path[:] = [*job["import_paths"], job["scratch"]]
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # too large a file ends the program
    for name, wanted in job["limits"].items():
        kind = getattr(resource, name)
        hard = resource.getrlimit(kind)[1]
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(kind, (limit, limit))
    _confine(ruleset, job["call_filter"])

    write, wait, encode = os.write, signal.pause, json.dumps  # the program can replace what modules hold
    write(report, b"\n")
    write(report, job["secret"] + encode(run(**job["program"])).encode() + b"\n")
    while True:  # the parent takes a last look at the limits, and has it killed
        wait()


def _become_program(run: Callable[..., Any], descriptors: list[int]) -> NoReturn:
    try:
        _run(run, *descriptors)
    except BaseException as error:  # noqa: BLE001 - whatever ends the program early is a failure
        sys.__excepthook__(type(error), error, error.__traceback__)
    finally:
        os._exit(1)  # without waiting for the program's threads


def serve() -> None:
    """Forks for each request, and kills that child at the next message, or when the trainer has gone."""
    os.environ.pop("LD_LIBRARY_PATH", None)
    trainer = socket.socket(fileno=int(sys.argv[1]))
    sys.path[:] = sys.argv[2:]
    sys.argv[:] = ["solution.py"]
    runner = runpy.run_path(os.path.join(os.path.dirname(__file__), "runner.py"))
    runner["adapt_python"]()
    while True:
        request, descriptors, *_ = socket.recv_fds(trainer, 16, 6)
        if not request:
            return
        if request == b"pytest":
            runner["load_pytest"]()
        gc.freeze()  # or a child's first collection would copy every page
        if not (pid := os.fork()):
            trainer.close()
            _become_program(runner["run"], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        trainer.send(b"%d" % pid)
        trainer.recv(1)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        trainer.send(b".")


if __name__ == "__main__":
    serve()
