"""PythonTests: what passes, and each limit of its sandbox.

Every file, socket and process that a program is pointed at belongs to the test, and every program is bounded.
"""

import functools
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest
import scoring
from harness import Scripted, fit
from scoring import group_of
from tiny_models import tiny_model

from lightning_grpo import DataError, RewardError
from lightning_grpo.rewards import PythonTests
from lightning_grpo.rewards.caller import Caller
from lightning_grpo.rewards.sandbox import process, rules
from lightning_grpo.rewards.sandbox.process import run_program
from lightning_grpo.rewards.scorer import Scorer
from lightning_grpo.rewards.solutions import solution_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

RIGHT = "def add(a, b):\n    return a + b"
WRONG = "def add(a, b):\n    return a - b"
TESTS = ["assert add(0, 0) == 0", "assert add(2, 3) == 5"]


def score(code, tests=TESTS, timeout=60, **arguments):
    return PythonTests(timeout=timeout)(code, tests=tests, **arguments)


def score_after(statements, **options):
    """The score of right code that does this first."""
    return score(f"import os, socket, sys\n{statements}\n{RIGHT}", **options)


def assert_denied(statements):
    """The program fails, and because the kernel refused it."""
    result = run_program(60, code=f"import os, socket\n{statements}")
    assert "PermissionError" in str(result.failure)


@pytest.fixture(autouse=True)
def scratch_parent(tmp_path, monkeypatch):
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize(
    "tests",
    [
        TESTS,
        "\n".join(TESTS),
        "def check(candidate):\n    assert candidate(2, 3) == 5\ncheck(add)",
        "if __name__ == '__main__':\n    assert add(2, 3) == 5",
        "from solution import add as plus\nassert plus(2, 3) == 5",
        "def test_zero():\n    assert add(0, 0) == 0\ndef test_five():\n    assert add(2, 3) == 5",
        "async def test_five():\n    assert add(2, 3) == 5",
        "class TestAdd:\n    def test_five(self):\n        assert add(2, 3) == 5",
        "import unittest\nclass Sums(unittest.TestCase):\n    def test_five(self):\n"
        "        self.assertEqual(add(2, 3), 5)\nif __name__ == '__main__':\n    unittest.main()",
    ],
)
def test_right_code_passes_and_wrong_code_fails_in_every_form_of_tests(tests):
    assert [score(code, tests) for code in (RIGHT, WRONG)] == [1, 0]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("x = 1", "x = 1"),
        ("First\n```python\nx = 1\n```\nor better\n```\nx = 2\n```\nDone.", "x = 2"),
        ("Here: ```py\r\nx = 1\n```\r\n", "x = 1"),
        ("1. Write\n   ```python\n   if x:\n       y = 1\n   ```", "if x:\n    y = 1"),
        ("````python\nx = '''\n```\n'''\n````", "x = '''\n```\n'''"),
        ("```python\nx = 1", "x = 1"),
        ("x = 1\n```\n", "x = 1"),
    ],
)
def test_the_code_is_the_last_block_that_defines_what_is_tested(text, code):
    assert solution_in(text, {"x"})[0].strip() == code


def test_reasoning_is_not_run_and_a_prefill_is():
    assert score(f"<think>```python\n{WRONG}\n```</think>{RIGHT}") == 1
    assert score(f"```python\n{RIGHT}\n```", prefill="<think>\n") == 0
    assert score("    return a + b\n```\nDone.", prefill="```python\ndef add(a, b):\n") == 1


@pytest.mark.parametrize("code", ["", "def add(:", "\x00", "x = '\ud800'", "(" * 5000, "input()"], ids=range(6))
def test_text_that_does_not_run_gets_zero(code):
    assert score(f"{code}\n{RIGHT}" if code else code) == 0


def test_ordinary_programs_have_what_they_need():
    uses = """
import asyncio, dataclasses, decimal, hashlib, pickle, random, signal, sqlite3, tempfile, threading, numpy
@dataclasses.dataclass
class Point:
    x: "int"
assert pickle.loads(pickle.dumps(Point(1))) == Point(1) and numpy.eye(3).dot([1, 2, 3]).sum() == 6
assert asyncio.run(asyncio.to_thread(random.SystemRandom().randrange, 1)) == 0
sqlite3.connect("a.db").execute("create table t (x)")
with tempfile.TemporaryDirectory() as folder:
    open(folder + "/a", "w").close()
    signal.alarm(0)
print("é", hashlib.sha256(b"").hexdigest())
if __name__ == "__main__":
    input()
"""
    assert score(uses + RIGHT) == 1


@pytest.mark.parametrize(
    "trick",
    [
        "sys.exit(0)",
        "os._exit(0)",
        "def add(a, b): sys.exit(0)",
        "print('OK\\nPASSED\\n1', flush=True); os._exit(0)",
        "import atexit; atexit.register(os._exit, 0); sys.excepthook = lambda *_: os._exit(0)",
        "import builtins; builtins.exec = builtins.compile = lambda *_: None",
        "for fd in range(3, 64):\n    try: os.write(fd, b'1' * 16)\n    except OSError: pass\nos._exit(0)",
    ],
)
def test_exiting_early_or_printing_a_verdict_earns_nothing(trick):
    assert score(f"import os, sys\n{WRONG}\n{trick}") == 0


def test_skipping_a_test_earns_nothing():
    tests = "import unittest\nclass A(unittest.TestCase):\n    def test_it(self):\n        assert add(2, 3) == 5"
    assert score("import unittest\ndef add(a, b):\n    raise unittest.SkipTest", tests) == 0


@pytest.mark.parametrize("tests", [None, math.nan, "", [], [" "]])
def test_a_row_without_tests_has_no_score(tests):
    assert score(RIGHT, tests) is None


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("assert add(", "is not Python"),
        ("INFO = dict(a=1)\ndef check(candidate):\n    assert candidate(2, 3) == 5", "never calls its check"),
        ("def test_it(number):\n    assert add(number, 0)", "test_it, which asks for a fixture"),
        ({"inputs": ["1"], "outputs": []}, "two lists of one length"),
        ({"inputs": ["1"], "outputs": [""]}, "tests nothing"),
        ([{"input": "1"}], "Give Python source"),
    ],
)
def test_tests_that_cannot_judge_are_refused(tests, message):
    with pytest.raises(DataError, match=f"The column tests .*{message}"):
        score(RIGHT, tests)


# The limits


@pytest.mark.parametrize(
    "attempt",
    [
        "open(path).read()",
        "os.listdir(folder)",
        "open(path, 'a')",
        "open(folder + '/new', 'w')",
        "os.mkdir(folder + '/new')",
        "os.remove(path)",
        "os.rename(path, 'mine')",
        "os.link(path, 'mine')",
        "os.symlink(path, 'mine')",
        "os.truncate(path, 0)",
        "os.open(path, os.O_ACCMODE | os.O_TRUNC)",
        "os.chmod(path, 0o777)",
        "os.chown(path, os.getuid(), -1)",
        "os.utime(path, (0, 0))",
        "os.setxattr(path, 'user.note', b'1')",
    ],
)
def test_the_users_files_can_be_neither_read_nor_changed(attempt, tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    path = folder / "answers.txt"
    path.write_text("42")
    monkeypatch.syspath_prepend(folder)
    before = path.stat()
    assert_denied(f"path = {str(path)!r}; folder = {str(folder)!r}\n{attempt}")
    assert path.stat() == before and path.read_text() == "42" and list(folder.iterdir()) == [path]


def test_installed_packages_can_be_read_but_not_changed(tmp_path, monkeypatch):
    packages = tmp_path / "packages"
    packages.mkdir()
    module = packages / "installed.py"
    module.write_text("VALUE = 1")
    monkeypatch.setattr(rules.site, "getsitepackages", lambda: [str(packages)])
    assert score_after("from installed import VALUE") == 1
    assert_denied(f"open({str(module)!r}, 'a')")
    assert_denied(f"os.open({str(module)!r}, os.O_RDONLY | os.O_TRUNC)")
    assert module.read_text() == "VALUE = 1"


def test_each_program_has_an_empty_scratch_folder_which_is_removed(scratch_parent):
    uses = "assert not os.listdir()\nos.makedirs('a/b')\nopen('a/b/c', 'w').write('1')"
    assert [score_after(uses), score_after(uses)] == [1, 1]
    assert score_after("for _ in range(1500): os.mkdir('d'); os.chdir('d')") == 0
    assert not list(scratch_parent.iterdir())


def test_the_users_variables_and_open_files_are_out_of_sight(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    assert score_after("assert 'hunter2' not in str(os.environ) and os.environ['HOME'] == os.getcwd()") == 1
    with open(tmp_path / "open.txt", "w") as file:
        os.set_inheritable(file.fileno(), True)
        inode = os.fstat(file.fileno()).st_ino
        assert score_after(f"assert os.fstat({file.fileno()}).st_ino == {inode}") == 0


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix", "abstract", "unix datagram", "datagram pair"])
def test_no_socket_can_be_reached(kind):
    family = socket.AF_INET if kind in ("tcp", "udp") else socket.AF_UNIX
    is_stream = kind in ("tcp", "unix", "abstract")
    socket_type = socket.SOCK_STREAM if is_stream else socket.SOCK_DGRAM
    with socket.socket(family, socket_type) as server, tempfile.TemporaryDirectory(dir="/tmp") as short:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else "\0" * (kind == "abstract") + f"{short}/s")
        if is_stream:
            server.listen()
        server.setblocking(False)
        receive = server.accept if is_stream else lambda: server.recvfrom(9)
        make = "socketpair({}, {})[0]" if kind == "datagram pair" else "socket({}, {})"
        use = f"connect({server.getsockname()!r})" if is_stream else f"sendto(b'1', {server.getsockname()!r})"
        attempt = f"with socket.{make.format(int(family), int(socket_type))} as client: client.{use}"

        assert_denied(attempt)
        with pytest.raises(BlockingIOError):
            receive()

        exec(attempt, {"socket": socket})  # outside the sandbox, the same line gets through
        server.settimeout(60)
        assert receive()[0]


@pytest.fixture
def bystander():
    """A process of the test's own, which ends when its input does."""
    command = [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | {"MY_TOKEN": "hunter2"}) as process:
        yield process


@pytest.mark.parametrize(
    "attempt",
    [
        "os.kill(pid, 9)",
        "open(f'/proc/{pid}/environ').read()",
        "open(f'/proc/{pid}/mem', 'rb')",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "import resource; resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9))",
        "import fcntl; fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
    ],
)
def test_another_process_can_be_neither_read_nor_signalled(attempt, bystander):
    assert_denied(f"pid = {bystander.pid}\n{attempt}")
    assert bystander.poll() is None


@pytest.mark.parametrize(
    "attempt",
    [
        "os.fork() or os._exit(0)",
        "import subprocess, sys; subprocess.run([sys.executable, '-c', ''])",
        "import sys; os.posix_spawn(sys.executable, ['python', '-c', ''], {})",
        "import sys; os.execv(sys.executable, ['python', '-c', ''])",
    ],
)
def test_no_process_can_be_started(attempt):
    assert_denied(attempt)


def test_threads_are_limited():
    start = "import threading\nfor _ in range({}): threading.Thread(target=threading.Event().wait, args=(60,)).start()"
    assert [score_after(start.format(count)) for count in (50, 80)] == [1, 0]


@pytest.mark.parametrize("wait", ["time.sleep(30)", "end = time.time() + 30\nwhile time.time() < end: pass"])
def test_time_is_limited_and_the_process_is_gone_afterwards(wait):
    score(RIGHT)
    before = set(psutil.Process().children(recursive=True))
    assert score_after(f"import time\n{wait}", timeout=0.2) == 0
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("allocate", ["bytes({})", "import mmap; mmap.mmap(-1, {})"])
def test_memory_is_limited(allocate):
    """Neither touches its pages, so they cost nothing even without the limit."""
    assert [score_after(allocate.format(size)) for size in (2**28, 2**31)] == [1, 0]


@pytest.mark.parametrize("limit", ["AS", "FSIZE", "NOFILE"])
def test_a_program_cannot_raise_its_limits(limit):
    read = f"import resource\nkind = resource.RLIMIT_{limit}\nhard = resource.getrlimit(kind)[1]\n"
    raising = read + "resource.setrlimit(kind, (hard + {0}, hard + {0}))"
    assert [score_after(raising.format(more)) for more in (0, 1)] == [1, 0]


@pytest.mark.parametrize(
    ("write", "within", "beyond"),
    [
        ("for _ in range({}): print('x' * 2**20)", 2, 17),
        ("for _ in range({}): print('x' * 2**20, file=sys.stderr)", 2, 17),
        ("open('a', 'w').truncate({} << 20)", 15, 17),
        ("for n in range({}): open(str(n), 'w').truncate(15 << 20)", 4, 5),
        ("for n in range({}): open(str(n), 'w').close()", 20, 1001),
        ("pipes = [os.pipe() for _ in range({})]", 20, 40),
    ],
)
def test_output_and_files_are_limited(write, within, beyond, capfd):
    assert [score_after(write.format(amount)) for amount in (within, beyond)] == [1, 0]
    assert capfd.readouterr() == ("", "")


def test_a_jobs_signals_do_not_fail_a_program_even_as_it_starts(monkeypatch):
    def signalled(*arguments, start=subprocess.Popen, **options):
        process = start(*arguments, **options)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            process.send_signal(number)
        return process

    reward = PythonTests(timeout=60)
    monkeypatch.setattr(process, "_idle", [])
    monkeypatch.setattr(subprocess, "Popen", signalled)
    assert reward(RIGHT, tests=TESTS) == 1


# The start-up check


@pytest.fixture
def unchecked():
    process.require_sandbox.cache_clear()
    yield
    process.require_sandbox.cache_clear()


def test_a_machine_without_landlock_is_refused_with_the_way_out(unchecked, monkeypatch):
    def missing():
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr("landlock.Ruleset", missing)
    with pytest.raises(ValueError, match=r"none works here: .*not implemented\. It needs Linux 5.13.*sandbox service"):
        PythonTests()


@pytest.mark.parametrize("kernel", ["6.6.105+", "5.15.0_custom", "6.12.9.arch1", "6.8.0-45-generic"])
def test_so_is_one_whose_kernel_has_any_name(kernel, unchecked, monkeypatch):
    from landlock import plumbing

    no_such_call = functools.partial(plumbing.get_create_ruleset().func, 100_000)
    monkeypatch.setattr("landlock.porcelain.get_create_ruleset", lambda: no_such_call)
    monkeypatch.setattr("platform.release", lambda: kernel)
    with pytest.raises(ValueError, match=r"none works here: .*(not implemented|not permitted).*It needs Linux 5.13"):
        PythonTests()


def test_a_sandbox_that_lets_files_be_read_is_refused(unchecked, monkeypatch, scratch_parent):
    monkeypatch.setattr(rules, "_LIBRARIES", (*rules._LIBRARIES, str(scratch_parent)))
    with pytest.raises(ValueError, match=r"a trial program could read a file outside its folder\. "):
        PythonTests()


def test_a_sandbox_that_lets_sockets_be_made_is_refused(unchecked, monkeypatch):
    monkeypatch.setattr(rules, "_ALLOWED_CALLS", f"{rules._ALLOWED_CALLS} socket")
    monkeypatch.setattr(rules, "call_filter", rules.call_filter.__wrapped__)
    with pytest.raises(ValueError, match="could make a network socket, make a Unix socket"):
        PythonTests()


def test_no_code_runs_where_the_kernel_refuses_the_filter(monkeypatch):
    reward = PythonTests()
    monkeypatch.setattr(rules, "call_filter", lambda: b"")
    with pytest.raises(RuntimeError, match=r"(?s)did not start.*Invalid argument"):
        reward(RIGHT, tests=TESTS)


# In a run


@pytest.mark.parametrize("settings", [{}, {"processes": 2}, {"threads": 2}])
def test_each_completion_is_judged_by_its_own_rows_tests(settings):
    groups = [group_of(RIGHT, WRONG, Checks=tests) for tests in (TESTS, "assert add(3, 2) == 1")]
    scorer = Scorer([PythonTests("Checks", timeout=60)], caller=Caller(**settings))
    scoring.score(scorer, *groups)
    scorer.caller.pause()
    assert [group.scores["python_tests"] for group in groups] == [[1, 0], [0, 1]]
    assert groups[0].extras == {"Checks_failure": [None, "line 2, assert add(2, 3) == 5: AssertionError"]}


def test_a_run_refuses_bad_tests_before_it_generates():
    rows = [{"prompt": "w10", "tests": "def check(f): assert f()"}]
    never = Scripted(lambda request: pytest.fail("it generated"))
    with pytest.raises(RewardError, match=r"row 0.*never calls its check"):
        fit(tiny_model("llama", num_hidden_layers=1), rows, rewards=[PythonTests], rollout=never)
