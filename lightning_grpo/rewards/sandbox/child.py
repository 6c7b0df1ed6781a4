"""The sandboxed process: it confines itself, and then runs the code and its tests.

`process.py` runs this file as a script, once for each program. So it imports little, and nothing of ours.
"""

import _signal  # type: ignore[import-not-found]  # `signal` is slow to import
import ctypes
import marshal
import os
import resource
import sys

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


def _set_limits(limits: dict[str, int]) -> None:
    for name, wanted in limits.items():
        kind = getattr(resource, name)
        hard = resource.getrlimit(kind)[1]
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(kind, (limit, limit))


def _drop_capabilities() -> None:
    """With its capabilities, root could raise the limits again."""
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    nothing = (ctypes.c_uint32 * 6)()
    _call("capset", ctypes.addressof(header), ctypes.addressof(nothing))


def _confine(ruleset: int, call_filter: bytes) -> None:
    _drop_capabilities()
    _call("prctl", _PR_SET_PDEATHSIG, _signal.SIGKILL)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1)
    _call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset)
    os.close(ruleset)
    program = _Filter(len(call_filter) // _BYTES_PER_INSTRUCTION, call_filter)
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def main() -> None:
    """Reports twice: that it is confined, and then, with the job's secret, that the tests ran to their end."""
    _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)  # too large a file, or too much output, ends the program
    job = marshal.loads(sys.stdin.buffer.read())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ.pop("LD_LIBRARY_PATH", None)
    sys.path[:] = job["import_paths"]
    _set_limits(job["limits"])
    _confine(job["ruleset"], job["call_filter"])
    os.write(job["report"], job["confined"])

    # Taken before the code runs, since it can replace what modules and the builtins hold.
    run = exec
    write = os.write
    wait = _signal.pause
    tests = compile(job["tests"], "<tests>", "exec")

    module = type(sys)("solution")
    names = vars(module)
    sys.modules["solution"] = sys.modules["__main__"] = module
    run(compile(job["code"], "<solution>", "exec"), names)
    names["__name__"] = "__main__"
    run(tests, names)
    write(job["report"], job["secret"])
    while True:  # the parent takes a last look at the limits, and kills it
        wait()


if __name__ == "__main__":
    try:
        main()
    except BaseException as error:  # noqa: BLE001 - whatever ends the program early is a failure
        sys.__excepthook__(type(error), error, error.__traceback__)
    finally:
        os._exit(1)  # without waiting for the program's threads
